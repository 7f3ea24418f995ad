"""A bank of classical forecasts of one window, each with its errors inside that window.

A forecast is a *base* (nothing, a drift, or an average of earlier cycles) plus a smoothed *level*
of what the base leaves. That spans the naive, drift, Theta, simple-smoothing and airline methods.

A *robust* bank has one more base for each period, which gives little weight to surprising values.
It also measures how surprising each step of the cycle usually is, its *spread*. That base's level
counts in spreads, so a cloudy noon says nothing about the night.

Inside this file time is the first axis and rows are the last, which makes each filter one product
of matrices. Those products ask for the highest precision: an accelerator would round a counter's
values by more than the counter's steps differ.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.layers import join
from jaxtrain.zoo import ForecastSpec

ANCHORS = 3  # Errors are measured for near, middle and far leads.
LEVELS = 6
_ORIGINS = 20
_LEADS = 5
_SMALLEST_ERROR = 0.003
_STEPS_PER_DAY = (24, 48, 96, 144, 288)
# The weight of a cycle against the next, for each base of the first and of the second period.
_MEMORIES = (1e-3, 0.5, 0.85), (1e-3, 0.7)
_ROBUST_MEMORY, _SPREAD_MEMORY = 0.9, 0.95
_CYCLES_TO_TRUST = 2.0  # A step's own spread counts half once it has been seen so often.
_LARGEST_SURPRISE = 6.0
_RECENT = 512


class Bank(NamedTuple):
    """Forecast (b, l) at step h is `bases[:, b, h] + growth[:, b, h] * levels[:, b, l]`."""

    bases: jax.Array  # (rows, bases, horizon)
    growth: jax.Array  # (rows or 1, bases, horizon)
    levels: jax.Array  # (rows, bases, LEVELS)
    log_errors: jax.Array  # (rows, ANCHORS, bases, LEVELS)
    usable: jax.Array  # (rows, bases): whether the history reaches back far enough.
    spreads: list[jax.Array]  # (rows, horizon), for each period of a robust bank.


class _Family(NamedTuple):
    """Bases that are known at the same steps."""

    values: jax.Array  # (context + horizon, bases, rows)
    known: jax.Array  # (context + horizon, 1, rows), 1 or 0.
    growth: np.ndarray  # (bases, horizon)
    spread: jax.Array  # (context + horizon, bases, rows or 1)

    def after(self, steps: int) -> "_Family":
        return _Family(self.values[steps:], self.known[steps:], self.growth, self.spread[steps:])


def cycles_of(season: int) -> tuple[int, ...]:
    """Return the season and, where it looks like a day, the week."""
    return () if season == 1 else (season, 7 * season) if season in _STEPS_PER_DAY else (season,)


@dataclasses.dataclass(frozen=True)
class Smoothers:
    """The fixed filters for windows of one size."""

    spec: ForecastSpec
    robust: bool = True

    @property
    def periods(self) -> list[int]:
        return [period for period in cycles_of(self.spec.season) if period <= self.spec.context]

    @property
    def bases(self) -> int:
        return 3 + sum(len(memories) + self.robust for memories in _MEMORIES[: len(self.periods)])

    @property
    def reach(self) -> int:
        """The longest lead that is tried inside the window.

        Past one season, a seasonal base would have seen values from after the trial's origin.
        """
        return max(min(self.spec.horizon, self.spec.context // 3, *self.periods), 1)

    @property
    def recent(self) -> int:
        """The steps at the end of the window that trends and levels come from, to save time."""
        # Known covariates send gradients through the bank. With a cut window, jaxlib 0.10 crashes
        # on a CPU in the kernel that pads them.
        if self.spec.known or not self.robust:
            return self.spec.context
        return min(self.spec.context, max(_RECENT, 6 * self.spec.horizon, 2 * self.spec.season))

    def __call__(self, x: jax.Array, observed: jax.Array) -> Bank:
        """Forecast from `x` and its mask, both of shape (rows, context)."""
        x, observed, context = x.T, observed.T, self.recent
        cycles = [self._cycles(x, observed, *each) for each in zip(self.periods, _MEMORIES)]  # noqa: B905
        cycles = [each.after(self.spec.context - context) for each in cycles]
        x, observed = x[-context:], observed[-context:]
        families = [self._lines(x, observed), *cycles]
        masks = [each.known[:context] * observed[:, None] for each in families]
        # Side by side: each family's residuals and then, once for them all, its mask.
        sizes = [len(each.growth) for each in families]
        mask_of = np.repeat(self.bases + np.arange(len(sizes)), sizes)
        residuals = [
            (x[:, None] - each.values[:context]) * mask / each.spread[:context]
            for each, mask in zip(families, masks, strict=True)
        ]
        columns = join([*residuals, *masks], axis=1)
        usable = jnp.stack([each.known[context:, 0].mean(0) >= 0.5 for each in families])
        rows = x.shape[1] if self.robust else 1
        parts = [jnp.broadcast_to(each.spread, (*each.values.shape[:2], rows)) for each in families]
        spread = jnp.concatenate(parts, axis=1)
        growth = np.concatenate([each.growth for each in families]).astype(np.float32)
        return Bank(
            bases=jnp.concatenate([each.values[context:] for each in families], axis=1).T,
            growth=spread[context:].T * growth,
            levels=self._levels(columns, mask_of, np.array([context]))[0][0].T,
            log_errors=self._log_errors(jax.lax.stop_gradient(columns), mask_of, spread),
            usable=usable[mask_of - self.bases].T,
            spreads=[each.spread[context:, -1].T for each in cycles if self.robust],
        )

    def _lines(self, x: jax.Array, observed: jax.Array) -> _Family:
        """No trend, the window's trend, and the recent one, from changes over a season."""
        context, horizon = self.recent, self.spec.horizon
        lag = self.spec.season if 2 * self.spec.season <= context else 1
        pairs = observed[lag:] * observed[:-lag]
        memories = np.array([[context], [max(horizon, 4)]])
        weights = np.exp(-np.arange(context - lag)[::-1] / memories)
        changes = _filter(weights, pairs * (x[lag:] - x[:-lag]))
        slopes = changes / (lag * (_filter(weights, pairs) + 0.5))
        times = np.arange(1 - context, horizon + 1, dtype=np.float32)[:, None, None]
        lines = jnp.pad(slopes, ((1, 0), (0, 0))) * times
        return _Family(lines, jnp.ones_like(lines[:, :1]), np.ones((3, horizon)), _even(lines))

    def _cycles(
        self, x: jax.Array, observed: jax.Array, period: int, memories: tuple[float, ...]
    ) -> _Family:
        """Average the same step of all earlier cycles."""
        context, horizon = self.spec.context, self.spec.horizon
        pad = -context % period
        count = (context + pad) // period
        last = np.minimum(np.arange(count + -(-horizon // period)), count) - 1
        ages = last[:, None] - np.arange(count)

        def totals(memories: tuple[float, ...], values: jax.Array) -> jax.Array:
            """Return (memories, context + horizon, rows). The constant bridges any gap."""
            weights = (np.power.outer(memories, np.abs(ages)) + 1e-30) * (ages >= 0)
            folded = jnp.pad(values, ((pad, 0), (0, 0))).reshape(count, period, -1)
            summed = _filter(weights, folded)
            return summed.reshape(len(memories), -1, x.shape[1])[:, pad : pad + context + horizon]

        means, known = _ratio(totals(memories, x * observed), totals(memories, observed))
        spread = _even(means.swapaxes(0, 1))
        if self.robust:
            tried = known[0, :context] * observed
            misses = jax.lax.stop_gradient(jnp.abs(x - means[-1, :context])) * tried
            surprise = misses * (tried.sum(0) + 1e-3) / (misses.sum(0) + 1e-3)
            trust = observed / (1 + jnp.where(tried > 0, surprise, 1) ** 2)
            robust, _ = _ratio(*(totals((_ROBUST_MEMORY,), term) for term in (x * trust, trust)))
            terms = jnp.minimum(surprise, _LARGEST_SURPRISE), tried
            usual, seen = (totals((_SPREAD_MEMORY,), term) + _CYCLES_TO_TRUST for term in terms)
            means, memories = jnp.concatenate([means, robust]), (*memories, _ROBUST_MEMORY)
            spread = jnp.ones_like(means).at[-1:].set(usual / seen).swapaxes(0, 1)
        growth = 1 + np.outer(1 - np.array(memories), np.arange(horizon) // period)
        return _Family(means.swapaxes(0, 1), known[0, :, None], growth, spread)

    def _levels(
        self, columns: jax.Array, mask_of: np.ndarray, origins: np.ndarray
    ) -> tuple[jax.Array, jax.Array]:
        """Smooth up to each origin. Returns (origins, LEVELS, bases, rows), and where known."""
        ages = origins[:, None] - np.arange(self.recent)
        memories = np.geomspace(1.5, max(self.recent, 8), LEVELS - 2)
        # The steep power law picks the last value, however long ago that was.
        last = np.maximum(ages, 1.0) ** -10
        weights = np.stack([last, *(last + np.exp(-np.abs(ages) / m) for m in memories)], axis=1)
        totals = _filter(weights * (ages[:, None] > 0), columns)
        levels, known = _ratio(totals[:, :, : self.bases], totals[:, :, mask_of])
        # The last level is 0, which leaves the base as it is.
        return jnp.pad(levels, ((0, 0), (0, 1), (0, 0), (0, 0))), known[:, :1]

    def _log_errors(self, columns: jax.Array, mask_of: np.ndarray, spread: jax.Array) -> jax.Array:
        """Try each forecast from earlier origins, and return the log of its mean error."""
        context = self.recent
        span = min(max(6 * self.spec.horizon, 4 * self.spec.season, _ORIGINS), context - 1)
        # Origins thin out with age, and so don't fall in step with the season.
        ranks = np.arange(1, _ORIGINS + 1)
        ages = ranks + max(span - _ORIGINS, 0) * (ranks / _ORIGINS) ** 1.7
        origins = np.unique(np.maximum(context - np.round(ages).astype(int), 1))
        leads = np.unique(np.round(np.geomspace(1, self.reach, _LEADS)).astype(int))
        places = origins + leads[:, None] - 1
        shares = nearness(leads, self.reach)[..., None] * (places < context)

        levels, known = self._levels(columns, mask_of, origins)
        later, spread = (x[np.minimum(places, context - 1), None] for x in (columns, spread))
        counted = later[..., mask_of, :] * known
        errors = jnp.abs(later[..., : self.bases, :] - levels) * spread
        # Bases are tried at different points, so each is compared with the last value on its own.
        counts, naive, own = (
            _filter(shares, counted * term, 2) for term in (1, errors[:, :, :1, :1], errors)
        )
        naive = _SMALLEST_ERROR + (naive + 0.5) / (counts + 0.5)
        own = _SMALLEST_ERROR + own / jnp.maximum(counts, 1e-6)
        log_errors = jnp.log(naive[:, :, :1]) + jnp.log(own / naive) * counts / (counts + 2)
        return log_errors.transpose(3, 0, 2, 1)


def nearness(leads: np.ndarray, longest: int) -> np.ndarray:
    """Share each lead between the anchors, which lie evenly on a log scale. (ANCHORS, leads)."""
    if longest == 1:
        return np.full((ANCHORS, len(leads)), 1 / ANCHORS)
    places = (ANCHORS - 1) * np.log(leads) / np.log(longest)
    return np.maximum(1 - np.abs(places - np.arange(ANCHORS)[:, None]), 0)


def _even(values: jax.Array) -> jax.Array:
    return jnp.ones_like(values[..., :1])


def _filter(weights: np.ndarray, values: jax.Array, axes: int = 1) -> jax.Array:
    """Sum over the last axes of `weights` and the first of `values`."""
    return jnp.tensordot(weights.astype(np.float32), values, axes, precision="highest")


def _ratio(totals: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    known = weights > 1e-34
    return totals / jnp.where(known, weights, 1), known.astype(totals.dtype)
