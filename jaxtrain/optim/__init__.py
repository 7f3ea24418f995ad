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
from jaxtrain.optim._inspect import injected_settings, learning_rate, proportional_rate
from jaxtrain.optim._named import OPTIMIZERS, NamedOptimizer, named
from jaxtrain.optim._optax import (
    Optimizer,
    as_optimizer,
    describe_optimizer,
    edit_copies,
    evaluation_point,
    extra_arguments,
    has_evaluation_point,
    holding,
)
from jaxtrain.optim._schedules import SCHEDULES, Rates
from jaxtrain.optim._trees import with_nested_tree

__all__ = ["Estimator", "named"]
