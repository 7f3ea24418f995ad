"""What a network is given besides the target: covariates, the calendar and the season."""
