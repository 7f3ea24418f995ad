"""Choosing windows, and cutting them out of the series as batches."""
