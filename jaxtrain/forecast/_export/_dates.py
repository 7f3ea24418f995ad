"""Calendar features and profiles in JAX. What depends on the date alone is looked up in tables."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxtrain.forecast._features._calendar import FULL_SCALE, _features
from jaxtrain.forecast._features._profiles import _DAYS_AROUND, _YEAR, _working_days
from jaxtrain.forecast._model._config import ForecasterConfig
from jaxtrain.forecast._series._frequency import Frequency
from jaxtrain.forecast._series._weeks import FIRST_DAY, WEEKLY

_MINUTES = 24 * 60
# The calendar repeats after 400 years, with its weekdays. These are the days since 1970.
_MONTHS, _DAYS = np.arange(12 * 400).astype("M8[M]"), 146_097
_MONTH_STARTS = _MONTHS.astype("M8[D]").astype(np.int32)
_KEYS = 35  # In a month: five of each weekday.


def dated_features(
    config: ForecasterConfig, values: jax.Array, times: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """Return the calendar and any profile of one series' last window.

    `values` has shape (steps,), and `times`, in minutes, (steps + horizon,).
    """
    values = jnp.pad(values, (0, config.horizon), constant_values=np.nan)
    start = jnp.argmax(~jnp.isnan(values))
    has_started, days = jnp.arange(values.shape[0]) >= start, times // _MINUTES

    def in_window(features: jax.Array) -> jax.Array:
        return jnp.where(has_started[:, None], features, 0)[-config.spec.history - config.horizon :]

    calendar = in_window(_calendar(config, days, times % _MINUTES))
    if config.profile == "monthly":
        table = _working_days(pd.DatetimeIndex(_MONTHS.astype("M8[s]")))
        return calendar, in_window(jnp.asarray(table, np.float32)[_month(days)])
    if config.profile == "daily":
        return calendar, in_window(_daily_profile(values, days, start))
    return calendar, None


def _month(days: jax.Array) -> jax.Array:
    return jnp.searchsorted(_MONTH_STARTS, days % _DAYS, side="right") - 1


def _days_since(days: jax.Array, month: jax.Array) -> jax.Array:
    return days % _DAYS - jnp.asarray(_MONTH_STARTS)[month]


def _calendar(config: ForecasterConfig, days: jax.Array, minutes: jax.Array) -> jax.Array:
    first_day = config.schema.get(FIRST_DAY)
    if first_day is not None and Frequency.parse(config.schema["freq"]) == WEEKLY:
        days = (days - int(np.datetime64(first_day, "D").astype(int))) // 7 * 7
    # Each has all the times of one cycle, and each step's place among them.
    year = pd.date_range("1972", periods=366), _days_since(days, _month(days) // 12 * 12)
    shorter = {
        "day": (pd.date_range("1970", periods=_MINUTES, freq="min"), minutes),
        "week": (pd.date_range("1970", periods=7), days % 7),
    }
    columns = []
    for name in config.calendar:
        cycle, places = shorter.get(name, year)
        table = np.round(FULL_SCALE * np.stack(_features(name, cycle), axis=1))
        columns.append(jnp.asarray(table, np.int8)[places])
    return jnp.concatenate(columns, axis=1)


def _daily_profile(values: jax.Array, days: jax.Array, start: jax.Array) -> jax.Array:
    """Return what `profile_of` does, shape (steps, 3)."""
    steps = values.shape[0]
    around = jnp.arange(steps)[:, None] + np.arange(-_DAYS_AROUND, _DAYS_AROUND + 1, 7)
    oddness = values - jnp.median(values[around.clip(start, steps - 1)], axis=1)
    height = _rolling_mean(values, 10, 10, fewest=7) - _rolling_mean(values, _YEAR - 1, 0, fewest=1)

    month = _month(days)
    day, years = _days_since(days, month), (month // 12 - month[start] // 12) % 400
    date, weekday = (_KEYS * (month % 12) + x for x in (day, day // 7 * 7 + days % 7))

    def earlier_mean(x: jax.Array, keys: jax.Array) -> jax.Array:
        terms = jnp.stack([jnp.nan_to_num(x), ~jnp.isnan(x)], axis=1)
        by_year = jnp.zeros((steps // _YEAR + 3, 12 * _KEYS, 2)).at[years + 1, keys].add(terms)
        total, count = by_year.cumsum(0)[years, keys].T
        return total / (count + 0.5)

    columns = [(oddness, date), (oddness, weekday), (height, date)]
    return jnp.stack([earlier_mean(*column) for column in columns], axis=1)


def _rolling_mean(values: jax.Array, before: int, after: int, *, fewest: int) -> jax.Array:
    total, count = (
        jax.lax.reduce_window(x, 0.0, jax.lax.add, (before + 1 + after,), (1,), [(before, after)])
        for x in (jnp.nan_to_num(values), (~jnp.isnan(values)).astype(np.float32))
    )
    return jnp.where(count >= fewest, total / count, np.nan)
