"""How many returns make a year."""

import math
from typing import Any

from jaxtrain._base import check_count, check_number

_TRADING_DAYS, _DAYS = 252, 365
_USUAL_COUNTS = (52, 26, 12, 4, 2, 1)


def check_periods(periods_per_year: Any, horizon: Any) -> None:
    check_count("horizon", horizon)
    if periods_per_year is not None:
        check_number("periods_per_year", periods_per_year, 0, strict=True)


def horizons_per_year(dates: Any, periods_per_year: float | None, horizon: int) -> float:
    """Return how many spans of `horizon` dates a year has. `dates` is a sorted pandas index."""
    found = _dates_per_year(dates)
    if periods_per_year is None:
        return (found or _TRADING_DAYS) / horizon
    # Where the dates show that the given number counts such spans, it is not divided again.
    if found and math.isclose(periods_per_year * horizon, found, rel_tol=0.1):
        return periods_per_year
    return periods_per_year / horizon


def _dates_per_year(dates: Any) -> float | None:
    """Return None if the dates don't tell."""
    if dates.dtype.kind != "M" or len(dates) < 2:
        return None
    days = dates.normalize().unique()
    step = days.diff().median().days if len(days) > 1 else 1
    if step <= 3:  # From a Friday to a Monday.
        every_weekday = len(set(days.day_of_week)) == 7
        times_a_day = dates.normalize().value_counts().median()
        return float(times_a_day * (_DAYS if every_weekday else _TRADING_DAYS))
    count = _DAYS / step
    return next((x for x in _USUAL_COUNTS if math.isclose(x, count, rel_tol=0.1)), count)
