"""Optimisers by name."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import optax

from jaxtrain._base import InputError, check_choice, check_count, check_number
from jaxtrain.optim._holding import hold_back
from jaxtrain.optim._muon import muon_direction
from jaxtrain.optim._schedules import (
    OPEN_ENDED,
    SCHEDULES,
    Rates,
    make_rates,
    momentum_cycle,
    rate_schedule,
)

_DEFAULT_MOMENTUM = {
    "sgd": 0.9,
    "adam": 0.9,
    "adamw": 0.9,
    "rmsprop": 0.0,
    "adagrad": 0.0,
    "muon": 0.95,
}
# These decay the weights directly, by default this much. The others add an L2 term to the gradient.
_DIRECT_DECAY = {"adamw": 0.01, "muon": 0.1}
OPTIMIZERS = tuple(_DEFAULT_MOMENTUM)


@dataclasses.dataclass(frozen=True)
class NamedOptimizer:
    """A recipe for an optimiser, which `fit` completes with the length of the run."""

    name: str
    lr: float
    schedule: str
    warmup: int
    steps: int | None
    momentum: float
    weight_decay: float
    factor: float
    patience: int
    hold: tuple[str, ...] = ()
    hold_steps: int = 0

    def build(self, run_steps: int | None = None) -> optax.GradientTransformation:
        """Return the Optax optimiser for a run of `run_steps` updates."""
        return self.at(self.rates(run_steps))

    def rates(self, run_steps: int | None) -> Rates:
        steps = self.steps or run_steps
        if steps is None and self.schedule not in OPEN_ENDED:
            raise InputError(
                f"The {self.schedule} schedule needs the length of the run, which is not known "
                "here. Pass jt.optim.named(..., steps=N)."
            )
        return make_rates(self.schedule, self.lr, steps or 1, self.warmup)

    def at(self, rates: Rates) -> optax.GradientTransformation:
        """Return the Optax optimiser with these rates, which may be traced."""
        rate = rate_schedule(self.schedule, rates, self.factor)
        if self.schedule == "one-cycle" and self.momentum:
            momentum = momentum_cycle(self.momentum, rates)
            direction: Any = optax.inject_hyperparams(self._direction)(momentum=momentum)
        else:
            direction = self._direction(self.momentum)
        chain = [direction, optax.scale_by_learning_rate(rate)]
        if self.weight_decay:
            place = 1 if self.name in _DIRECT_DECAY else 0
            chain.insert(place, optax.add_decayed_weights(self.weight_decay))
        if self.hold and self.hold_steps:
            chain.append(hold_back(self.hold, self.hold_steps))
        return optax.chain(*chain)

    def _direction(self, momentum: Any) -> optax.GradientTransformation:
        if self.name in ("adam", "adamw"):
            return optax.scale_by_adam(b1=momentum)
        if self.name == "muon":
            return muon_direction(momentum)
        scalings = {"sgd": optax.identity, "rmsprop": optax.scale_by_rms}
        scaling = scalings.get(self.name, optax.scale_by_rss)()
        return optax.chain(scaling, optax.trace(momentum)) if self.momentum else scaling


def named(
    name: str = "adam",
    *,
    lr: float = 1e-3,
    schedule: str = "constant",
    warmup: int = 0,
    steps: int | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    factor: float = 0.1,
    patience: int = 3,
    hold: Sequence[str] = (),
    hold_steps: int = 0,
) -> NamedOptimizer:
    """Describe an optimiser and its schedule for `jt.fit` or `jt.Step`.

    Args:
        name: `sgd`, `adam`, `adamw`, `rmsprop`, `adagrad` or `muon`.
        lr: The peak learning rate.
        schedule: `constant`, `cosine`, `exponential`, `step`, `one-cycle` or `reduce-on-plateau`.
        warmup: Steps in which the rate rises to its peak.
        steps: The schedule's length. By default, the length of the run when it first starts.
        momentum: The momentum, or Adam's first decay. By default 0.9, but 0.95 for Muon, and 0 for
            RMSprop and Adagrad.
        weight_decay: By default 0.01 for AdamW, 0.1 for Muon, and otherwise 0.
        factor: Each cut of `step` and `reduce-on-plateau` multiplies the rate by this.
        patience: `reduce-on-plateau` cuts after this many evaluations without improvement.
        hold: Paths of parameters, or of whole layers, that stay as they are at first.
        hold_steps: For how many steps they do.

    Examples:
        >>> optimizer = jt.optim.named("adamw", lr=3e-3, schedule="cosine", warmup=100)
        >>> optimizer.weight_decay
        0.01
    """
    name = str(name).lower()
    schedule = str(schedule).lower().replace("_", "-")
    check_choice("optimizer", name, OPTIMIZERS)
    check_choice("schedule", schedule, SCHEDULES)
    if momentum is None:
        momentum = _DEFAULT_MOMENTUM[name]
    if weight_decay is None:
        weight_decay = _DIRECT_DECAY.get(name, 0.0)
    check_number("lr", lr, 0)
    check_number("momentum", momentum, 0, 0.9999)
    check_number("weight_decay", weight_decay, 0)
    check_number("factor", factor, 0, 1, strict=True)
    check_count("warmup", warmup, 0)
    check_count("patience", patience)
    check_count("hold_steps", hold_steps, 0)
    if steps is not None:
        check_count("steps", steps)
    held = (hold,) if isinstance(hold, str) else tuple(hold)
    return NamedOptimizer(
        name,
        lr,
        schedule,
        warmup,
        steps,
        momentum,
        weight_decay,
        factor,
        patience,
        held,
        hold_steps,
    )
