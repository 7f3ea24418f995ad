"""The effects of known covariates. `_effects.py` is the transform, and the place to start."""
