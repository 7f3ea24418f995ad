"""A forecaster as one JAX program: what prediction does on the host, for any number of steps."""
