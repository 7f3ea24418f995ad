"""Series on a regular grid of times, and places in them."""
