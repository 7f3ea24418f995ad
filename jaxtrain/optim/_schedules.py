"""Learning-rate schedules. Each is a shape over the run's progress, from 0 to 1."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

SCHEDULES = ("constant", "cosine", "exponential", "step", "one-cycle", "reduce-on-plateau")
OPEN_ENDED = ("constant", "reduce-on-plateau")

# The last rate as a share of the peak. It is not 0, so that an extended run still learns.
_FINAL = 0.01
_CYCLE_START = 0.04
_CYCLE_RISE = 0.3
_CYCLE_MOMENTUM_DIP = 0.1

Schedule = Callable[[ArrayLike], jax.Array]


class Rates(NamedTuple):
    """A schedule's numbers. The step takes them as arguments, so one program serves any."""

    peak: Any
    rise: Any  # Steps until the peak.
    steps: Any


def make_rates(name: str, peak: float, steps: int, warmup: int) -> Rates:
    rise = warmup or (round(_CYCLE_RISE * steps) if name == "one-cycle" else 0)
    return Rates(np.float64(peak), np.int32(rise), np.int32(min(steps, 2**31 - 1)))


def rate_schedule(name: str, rates: Rates, factor: float) -> Schedule:
    """Return the rate after `count` updates. From update `steps` on, it holds its last value."""
    peak, warmup, steps = rates
    if name == "one-cycle":

        def cycle(count: ArrayLike) -> jax.Array:
            rise, fall = _cycle_phases(count, rates)
            return peak * _ease(_CYCLE_START, 1, rise) * _ease(1, _FINAL, fall)

        return cycle

    def schedule(count: ArrayLike) -> jax.Array:
        progress = _progress(count, warmup, steps - 1)
        rate = peak * jnp.minimum((jnp.asarray(count) + 1) / jnp.maximum(warmup, 1), 1)
        if name == "cosine":
            return rate * _ease(1, _FINAL, progress)
        if name == "exponential":
            return rate * _FINAL**progress
        if name == "step":
            return rate * factor ** jnp.minimum(jnp.floor(3 * progress), 2)
        return rate

    return schedule


def momentum_cycle(top: float, rates: Rates) -> Schedule:
    """Return the momentum of `one-cycle`, which dips while the rate peaks."""
    low = max(top - _CYCLE_MOMENTUM_DIP, 0)

    def schedule(count: ArrayLike) -> jax.Array:
        rise, fall = _cycle_phases(count, rates)
        return _ease(_ease(top, low, rise), top, fall)

    return schedule


def _cycle_phases(count: ArrayLike, rates: Rates) -> tuple[jax.Array, jax.Array]:
    return _progress(count, 0, rates.rise), _progress(count, rates.rise, rates.steps - 1)


def _progress(count: ArrayLike, start: Any, end: Any) -> jax.Array:
    return jnp.clip((jnp.asarray(count) - start) / jnp.maximum(end - start, 1), 0, 1)


def _ease(start: ArrayLike, end: ArrayLike, progress: jax.Array) -> jax.Array:
    """Go from `start` to `end` along half a cosine."""
    share = (1 - jnp.cos(jnp.pi * progress)) / 2
    return (1 - share) * start + share * end
