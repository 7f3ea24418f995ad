"""Series that fall on the first or the last working day of a month, as market data does.

They are put on the month's *edge*: its first or last day, which is day 0 or 30 of the monthly axis.
"""

import numpy as np

from jaxtrain.forecast._series._frequency import (
    DAY,
    MONTH,
    MONTHLY,
    Frequency,
    is_month_end,
    is_weekday,
)

FIRST, LAST = 0, 30
_EDGE_OF = {"BMS": FIRST, "BME": LAST}
_REACH = 5 * DAY  # A weekend between two holidays, as at Easter, and the working day itself.


def shared_edge(ticks: np.ndarray) -> int | None:
    """Return the edge that all the times are near, unless they keep to one day of the month."""
    days = MONTHLY.to_axis(ticks) % MONTH // DAY
    if ((days == days.max()) | is_month_end(ticks)).all():
        return None
    return next((edge for edge in (FIRST, LAST) if _is_near(ticks, edge).all()), None)


def axis_at(ticks: np.ndarray, days: np.ndarray | int) -> np.ndarray:
    """Return the place on the monthly axis of those days of the times' own months."""
    return MONTHLY.to_axis(ticks) // MONTH * MONTH + days * DAY + ticks % DAY


def onto_edges(ticks: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Move each time that is near the edge on which its series has its origin."""
    days = origins % MONTH // DAY
    moves = ((days == FIRST) & _is_near(ticks, FIRST)) | ((days == LAST) & _is_near(ticks, LAST))
    return np.where(moves, MONTHLY.from_axis(axis_at(ticks, days)), ticks)


def onto_working_days(ticks: np.ndarray, step: Frequency) -> np.ndarray:
    """A holiday moves a month's first or last working day. Put it back where the rule has it."""
    if step.rule not in _EDGE_OF:
        return ticks
    months = MONTHLY.from_axis(axis_at(ticks, FIRST))
    days = step.rolled_forward(step.to_axis(months - ticks % DAY))
    moved = step.from_axis(days) + ticks % DAY
    return np.where(_is_near(ticks, _EDGE_OF[step.rule]), moved, ticks)


def _is_near(ticks: np.ndarray, edge: int) -> np.ndarray:
    shifted = ticks if edge == FIRST else ticks + _REACH
    return is_weekday(ticks) & (MONTHLY.to_axis(shifted) % MONTH < _REACH)
