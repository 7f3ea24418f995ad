"""Optimisers and learning-rate schedules by name, and gradient estimators."""

from jaxtrain.optim._estimators import (
    GRADIENTS,
    Anchor,
    Estimator,
    aged,
    as_estimator,
    corrected,
    first_anchor,
    global_norm,
    has_anchor,
    refresh,
)
from jaxtrain.optim._inspect import learning_rate, settings
from jaxtrain.optim._named import OPTIMIZERS, NamedOptimizer, named
from jaxtrain.optim._schedules import SCHEDULES, Rates

__all__ = ["Estimator", "named"]
