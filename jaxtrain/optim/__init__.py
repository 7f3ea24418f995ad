"""Optimisers and learning-rate schedules by name, and gradient estimators."""

from jaxtrain.optim._estimators import Estimator
from jaxtrain.optim._named import named

__all__ = ["Estimator", "named"]
