"""Which days a step covers. A week or a quarter may be dated by its first day, or by its last.

Training settles that, and notes the first day of its first step in the panel's schema. From then on
a date stands for the step that has it, so data may be dated either way.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxtrain.forecast._series._frequency import DAY, Frequency
from jaxtrain.forecast._series._holiday_calendar import holidays_around
from jaxtrain.forecast._series._panel import Panel, filled_forward

FIRST_DAY = "first_day"
WEEKLY = Frequency("day", 7)
_MONDAY, _FRIDAY = 0, 4
_DECISIVE = 15  # Twice the logarithm of a likelihood ratio. Chance gives it once in a hundred.
_LARGEST_JUMP = 5  # In a series' mean jumps. It keeps an outlier from deciding.


def with_first_day(panel: Panel, first_day: str | None) -> Panel:
    if first_day is None:
        return panel
    return dataclasses.replace(panel, schema=panel.schema | {FIRST_DAY: first_day})


def wall_ticks(panel: Panel, series: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return panel.clock.times(series, positions).tz_localize(None).as_unit("us").asi8


def days_of_steps(panel: Panel) -> np.ndarray:
    """Return each step's first day and the next step's, as days since 1970, shape (2, points)."""
    series, positions = panel.points()
    edges = np.array([wall_ticks(panel, series, positions + more) // DAY for more in (0, 1)])
    months = _months_in_a_step(panel)
    if months and FIRST_DAY in panel.schema:
        own, first = (
            edges.astype("M8[D]").astype("M8[M]"),
            np.datetime64(panel.schema[FIRST_DAY], "M"),
        )
        return (own - (own - first).astype(int) % months).astype("M8[D]").astype(int)
    if panel.clock.step.unit == "month":  # A date in a month stands for that month.
        return edges.astype("M8[D]").astype("M8[M]").astype("M8[D]").astype(int)
    if panel.clock.step == WEEKLY and FIRST_DAY in panel.schema:
        return edges - (edges - np.datetime64(panel.schema[FIRST_DAY], "D").astype(int)) % 7
    return edges


def find_first_day(panel: Panel, holidays: str | None) -> str | None:
    """Return the first day of the first step, or None unless the steps are weeks or months.

    A date in a month's last week ends its quarter or year. A Friday, Saturday or Sunday is taken to
    end its week, and another day to start it, unless the holidays explain the series clearly better
    the other way.
    """
    months = _months_in_a_step(panel)
    if not (months or panel.clock.step == WEEKLY) or not len(panel.values):
        return None
    if months:
        day = np.datetime64(
            int(wall_ticks(panel, np.arange(len(panel)), np.zeros(len(panel), int)).min() // DAY),
            "D",
        )
        month = day.astype("M8[M]")
        is_an_end = (day + 7).astype("M8[M]") > month
        return str((month - (months - 1) * is_an_end).astype("M8[D]"))
    dates = wall_ticks(panel, *panel.points()) // DAY
    first = dates.min()
    weekday = (first + 3) % 7
    usual, other = (first - 6, first) if weekday >= _FRIDAY else (first, first - 6)
    if holidays is not None:
        jumps = _jumps(panel).groupby((dates - first) // 7).mean().dropna()
        calendar = holidays_around(holidays, dates)
        left, left_by_days_around = (
            [_unexplained(jumps, calendar, start, days) for start in (usual, other)]
            for days in ([0], range(-3, 4))
        )
        needed = np.exp(_DECISIVE / max(len(jumps), 1))
        # A rush before a holiday can look like the holiday's own effect, in weeks dated otherwise.
        is_a_rush = left_by_days_around[1] > needed * left_by_days_around[0]
        if weekday == _MONDAY:  # Few weeks end on one.
            needed = max(needed, 2)
        if left[0] > needed * left[1] and not is_a_rush:
            usual = other
    return str(np.datetime64(int(usual), "D"))


def _months_in_a_step(panel: Panel) -> int:
    """Return 0 unless the steps are whole months, whether dated by business days or by any."""
    step = panel.clock.step
    return step.count if step.unit == "month" or step.rule in ("BME", "BMS") else 0


def _jumps(panel: Panel) -> pd.Series:
    """Return how far each week is from the median of those around it, in its series' own unit."""

    def jumps(values: np.ndarray) -> np.ndarray:
        padded = np.pad(filled_forward(values), [(0, 0), (3, 3)], mode="edge")
        return values - np.median(np.lib.stride_tricks.sliding_window_view(padded, 7, 1), axis=-1)

    found = pd.Series(panel.running(jumps))
    found /= found.abs().groupby(panel.points().series).transform("mean")
    return found.clip(-_LARGEST_JUMP, _LARGEST_JUMP)


def _unexplained(
    jumps: pd.Series, calendar: pd.DataFrame, first_day: int, days: Sequence[int]
) -> float:
    """Return the sum of squares left by an effect on each of these days from each holiday."""
    near = calendar.merge(pd.DataFrame({"day": days}), how="cross")
    weeks = (near["date"] + near["day"] - first_day) // 7
    counts = pd.crosstab(weeks, [near["name"], near["day"]])
    design = counts.reindex(jumps.index, fill_value=0).to_numpy(float)
    effects = np.linalg.lstsq(design, jumps.to_numpy())[0]
    return float(np.square(jumps - design @ effects).sum()) + 1e-9
