"""From `fit`'s `optimizer` to what the step needs, for one model or each member of an ensemble."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from jaxtrain._base import InputError, InputTypeError
from jaxtrain._run import EarlyStopping
from jaxtrain.optim import NamedOptimizer, Rates, named, settings

Optimizer: TypeAlias = optax.GradientTransformation | NamedOptimizer


def as_optimizer(optimizer: Any) -> Optimizer:
    if isinstance(optimizer, str):
        return named(optimizer)
    if isinstance(optimizer, optax.MultiSteps):
        return optimizer.gradient_transformation()
    if not isinstance(optimizer, NamedOptimizer | optax.GradientTransformation):
        raise InputTypeError(
            "optimizer must be an Optax optimiser such as optax.adam(1e-3), a jt.optim.named(...) "
            f"or a name; got {optimizer!r:.60}."
        )
    return optimizer


def describe_optimizer(optimizer: Optimizer) -> Any:
    return optimizer if isinstance(optimizer, NamedOptimizer) else settings(optimizer)


def rates_of(optimizer: Optimizer, steps: Any, own: Sequence[float] | None) -> Rates | None:
    """Return a named optimiser's schedule. For an ensemble, `steps` lists each member's."""
    if not isinstance(optimizer, NamedOptimizer):
        return None
    if not isinstance(steps, list):
        return optimizer.rates(steps)
    recipes = [dataclasses.replace(optimizer, lr=x) for x in own or [optimizer.lr] * len(steps)]
    return jax.tree.map(lambda *x: np.stack(x), *map(NamedOptimizer.rates, recipes, steps))


def scales_of(optimizer: Optimizer, members: int, own: Sequence[float] | None) -> list[float]:
    """Return the factors on an Optax optimiser's updates that give members their `own` rates."""
    if own is None or isinstance(optimizer, NamedOptimizer):
        return [1.0] * members
    if not (usual := settings(optimizer)["settings"].get("learning_rate")):
        raise InputError(
            "Members' own learning rates need an optimiser whose rate is one number, such as "
            "optax.adam(1e-3). For a schedule, use jt.optim.named(...)."
        )
    return [rate / usual for rate in own]


def plateau_of(optimizer: Optimizer, stopper: EarlyStopping | None, loss: str) -> Any:
    """Return the judge of `reduce-on-plateau`, which follows the stopper's metric or the loss."""
    if not isinstance(optimizer, NamedOptimizer) or optimizer.schedule != "reduce-on-plateau":
        return None
    judge = stopper or EarlyStopping(loss)
    return dataclasses.replace(judge, patience=optimizer.patience, baseline=None, min_epochs=0)
