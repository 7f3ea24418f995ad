"""The statistics that prediction takes of a history, here in JAX.

Each function takes one series of shape (steps,), which has NaN where a value is missing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.forecast._series._statistics import _RARE, _REGULARLY_ZERO, _RETURNS
from jaxtrain.forecast._transforms._new_items import _LONGEST_NEW_HISTORY
from jaxtrain.forecast._transforms._outlier_rule import (
    _DOZEN,
    _FAR,
    _FEW_SALES,
    _PLAUSIBLE,
    _SMALL_GAP,
    _STEADY,
)
from jaxtrain.zoo import ForecastSpec, normal_scores


def movement(values: jax.Array) -> jax.Array:
    """Return the mean absolute change from one value to the next."""
    return jnp.nan_to_num(jnp.nanmean(jnp.abs(jnp.diff(_without_gaps(values)))))


def seasonal_naive(values: jax.Array, spec: ForecastSpec, levels: np.ndarray) -> jax.Array:
    """Return the last cycle in its normal band, shape (horizon, levels)."""
    season, leads, places = spec.season, np.arange(spec.horizon), jnp.arange(values.shape[0])
    phases = (places - places[-1] - 1) % season
    latest = jnp.full(season, -1).at[phases].max(jnp.where(jnp.isnan(values), -1, places))
    seasonal, stepwise = (jnp.nanmean((values[x:] - values[:-x]) ** 2) for x in (season, 1))
    variance = jnp.nan_to_num(jnp.where(jnp.isnan(seasonal), stepwise, seasonal))
    spread = jnp.sqrt(variance * (1 + leads // season))
    return values[latest[leads % season], None] + spread[:, None] * normal_scores(levels)


def is_new(values: jax.Array) -> jax.Array:
    return (_count(values) <= _LONGEST_NEW_HISTORY) & (jnp.nanmin(values) == jnp.nanmax(values))


def is_mostly_zero(values: jax.Array) -> jax.Array:
    zeros, sales, returns = _signs(values)
    return (zeros > sales) & (sales > 4 * returns)


def is_sales_with_zeros(values: jax.Array) -> jax.Array:
    (zeros, sales, returns), count = _signs(values), _count(values)
    # The slack is for float32, in which a share of the steps is rounded.
    are_rare = returns <= jnp.minimum(_RETURNS * sales, _RARE * count) + 1e-3
    return (zeros + 1e-3 >= _REGULARLY_ZERO * count) & are_rare


def may_have_outliers(values: jax.Array) -> jax.Array:
    """Whether it has what `_outlier_rule.py` calls a far value. Only those can be outliers."""
    values, count = _without_gaps(values), _count(values)
    median, usual = _median_and_usual_distance(values, count)
    distances = abs(values - median)
    is_plausible = (values * jnp.sign(median) >= 0) & (abs(values) <= _PLAUSIBLE * abs(median))
    gap = jnp.where(usual < _STEADY * abs(median), _SMALL_GAP, _FAR)
    is_far = _has_a_gap(distances, (distances <= _FAR * usual) | is_plausible, gap)

    around = abs(jnp.arange(values.shape[0])[:, None] + np.arange(-2, 3))
    mirrored = abs(jnp.minimum(around, 2 * (count - 1) - around))
    ratios = values / jnp.median(values[mirrored], axis=1)
    may_spike = (jnp.nanmin(values) > 0) & (jnp.nanmax(values) > _FAR * median)
    return is_far | (may_spike & _has_a_gap(ratios - 1, ratios <= _PLAUSIBLE, _FAR))


def _median_and_usual_distance(values: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    count -= count % 2 ** jnp.maximum(jnp.frexp(count.astype(np.float32))[1] - 5, 0)
    own = jnp.where(jnp.arange(values.shape[0]) < count, values, np.nan)  # NaN is sorted last.
    median = jnp.sort(own)[(count - 1) // 2]
    usual = jnp.sort(jnp.abs(own - median))[count - 1 - count // 8]
    sales = (jnp.abs(own) > 0).sum()
    is_slow = (5 * sales < count) | ((10 * sales < 7 * count) & (sales < _FEW_SALES))
    usual = jnp.where(is_slow, _DOZEN * jnp.sort(jnp.abs(own))[count - 1 - sales // 2], usual)
    return median, jnp.where(sales == 0, np.inf, usual)


def _has_a_gap(sizes: jax.Array, is_ordinary: jax.Array, gap: Any) -> jax.Array:
    ladder = jnp.sort(jnp.maximum(sizes, sizes.max(where=is_ordinary, initial=0)))
    return (ladder[1:] > gap * ladder[:-1]).any()


def _without_gaps(values: jax.Array) -> jax.Array:
    """Move the NaNs to the end."""
    return values[jnp.argsort(jnp.isnan(values), stable=True)]


def _count(values: jax.Array) -> jax.Array:
    return (~jnp.isnan(values)).sum()


def _signs(values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    return (values == 0).sum(), (values > 0).sum(), (values < 0).sum()
