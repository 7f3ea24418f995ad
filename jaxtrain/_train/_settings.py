"""The arguments of `fit` that say how to train, checked."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from jaxtrain._base import InputTypeError, check_choice, check_count, check_number, check_seed
from jaxtrain._model import Model
from jaxtrain._run import EarlyStopping, Record
from jaxtrain._train._optimizers import Optimizer, describe_optimizer
from jaxtrain.optim import Estimator

PRECISIONS = {"float32": None, "bfloat16": jnp.bfloat16}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """`fit` documents the fields."""

    optimizer: Optimizer
    epochs: int
    seed: int
    stopper: EarlyStopping | None
    keep_every: int | None
    clip_norm: float | None
    accumulate: int
    precision: str
    ema: float | None
    gradient: Estimator
    strata: Any
    full_batch: bool
    max_nonfinite: int
    eval_every: int | None
    evaluate: Callable[[Model], Mapping[str, Any]] | None
    on_step: Callable[[Record], object] | None
    on_step_every: int
    on_epoch: Callable[[Record], object] | None
    progress: bool
    profile: bool

    def __post_init__(self) -> None:
        if not isinstance(self.stopper, EarlyStopping | None):
            raise InputTypeError(f"stopper must be a jt.EarlyStopping; got {self.stopper!r:.60}.")
        for name in ("epochs", "accumulate", "max_nonfinite", "on_step_every"):
            check_count(name, getattr(self, name))
        for name in ("eval_every", "keep_every"):
            if (count := getattr(self, name)) is not None:
                check_count(name, count)
        check_seed(self.seed)
        check_choice("precision", self.precision, PRECISIONS)
        if self.clip_norm is not None:
            check_number("clip_norm", self.clip_norm, 0, strict=True)
        if self.ema is not None:
            check_number("ema", self.ema, 0, 1, strict=True)

    def recorded(self) -> dict[str, Any]:
        """Return those that every run records."""
        names = "epochs seed optimizer stopper clip_norm accumulate precision ema eval_every"
        found = {name: getattr(self, name) for name in names.split()}
        return found | {"optimizer": describe_optimizer(self.optimizer)}
