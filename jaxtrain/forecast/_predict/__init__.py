"""Prediction. `_predictors.py` shows it from top to bottom."""
