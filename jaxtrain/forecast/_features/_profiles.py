"""What its date says about each point of a series, where a window is too short to show it.

A *daily* profile has what earlier years did on that day: how odd it was on the same date and on the
same weekday of the month, as holidays are, and how high the weeks around it lay. A *monthly* one
has the month's days and working days.
"""

import numpy as np
import pandas as pd

from jaxtrain.forecast._series._panel import Panel, blocks

COLUMNS = {None: 0, "daily": 3, "monthly": 2}
_YEAR = 365
# A profile comes from values that are at least 350 days older, so it is known this far ahead.
_LONGEST_HORIZON = 340
_DAYS_AROUND = 14
_LARGEST = 1e30


def useful_profile(panel: Panel, horizon: int) -> str | None:
    step = panel.clock.step
    if not panel.clock.dated or step.count != 1 or step.unit not in ("day", "month"):
        return None
    if step.unit == "month":
        return "monthly"
    has_last_year = np.median(panel.lengths) > 1.3 * _YEAR
    return "daily" if has_last_year and horizon <= _LONGEST_HORIZON else None


def profile_of(panel: Panel, kind: str) -> np.ndarray:
    """Return shape (points, columns). A daily profile is in the data's units."""
    profile = np.zeros((len(panel.values), COLUMNS[kind]), np.float32)
    for series, places in blocks(panel.offsets[:-1], panel.lengths):
        rows, steps = np.indices(places.shape).reshape(2, -1)
        codes, times = pd.factorize(panel.clock.times(series[rows], steps))
        if kind == "monthly":
            profile[places.ravel()] = _working_days(times)[codes]
            continue
        values, day = panel.values[places], times.day - 1
        month = 35 * (12 * rows + (times.month - 1).to_numpy()[codes])
        date, weekday = (
            month + x.to_numpy()[codes] for x in (day, day // 7 * 7 + times.day_of_week)
        )
        odd = _oddness(values)
        columns = [(odd, date), (odd, weekday), (_height(values), date)]
        means = np.stack([_earlier_mean(x.ravel(), keys) for x, keys in columns], axis=1)
        profile[places.ravel()] = means.clip(-_LARGEST, _LARGEST)
    return profile


def _working_days(times: pd.DatetimeIndex) -> np.ndarray:
    months = times.tz_localize(None).to_numpy().astype("M8[M]")
    first, stop = months.astype("M8[D]"), (months + 1).astype("M8[D]")
    days, working = (stop - first).astype(int), np.busday_count(first, stop)
    return np.stack([days - 365.25 / 12, working - days * 5 / 7], axis=1) / 3


def _oddness(values: np.ndarray) -> np.ndarray:
    """Return how far each day is from the same weekday of the weeks around it."""
    padded = np.pad(values, [(0, 0), (_DAYS_AROUND, _DAYS_AROUND)], mode="edge")
    around = np.lib.stride_tricks.sliding_window_view(padded, 2 * _DAYS_AROUND + 1, axis=1)
    return values - np.median(around[..., ::7], axis=-1)


def _height(values: np.ndarray) -> np.ndarray:
    """Return how far the three weeks around each day are above the year before it."""
    frame = pd.DataFrame(values.T)
    near = frame.rolling(21, center=True, min_periods=7).mean()
    return (near - frame.rolling(_YEAR, min_periods=1).mean()).to_numpy().T


def _earlier_mean(values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the mean of the earlier values with the same key, drawn towards 0 if they are few."""
    seen = ~np.isnan(values)
    terms = pd.DataFrame({"total": np.where(seen, values, 0), "count": seen * 1.0})
    earlier = terms.groupby(keys).shift(fill_value=0).groupby(keys).cumsum()
    return (earlier["total"] / (earlier["count"] + 0.5)).to_numpy()
