"""Reading users' files and frames into a `Panel`, and laying forecasts out as frames."""
