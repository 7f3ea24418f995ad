"""Training one network on many data sets, real or synthetic."""
