"""Refusing a time that lies far from all the others, as a mistyped year does."""

import numpy as np

from jaxtrain._base import InputError
from jaxtrain.forecast._io._records import Records
from jaxtrain.forecast._io._spacing import ticks_for
from jaxtrain.forecast._series._frequency import DAY, Frequency

# A gap sets times apart if it has 10 steps for each of them, and is 3 times as long as any other.
_STEPS_A_STRAY, _TIMES_OTHER_GAPS = 10, 3
# An outage of a few days is ordinary, however short the steps are.
_SHORTEST_DATED_GAP, _SHORTEST_UNDATED_GAP = 27 * DAY, 50


def refuse_stray_times(records: Records, step: Frequency, *, early_too: bool) -> None:
    """Raise if a few times come long after all the rest of the table or, with `early_too`, before.

    The gaps are those of the table as a whole, since those of a series that rarely sells, or of
    a shop that has just reopened, are no sign of a mistake.
    """
    if records.times is None:
        return
    used = np.flatnonzero(np.bincount(records.times.codes))
    ticks = ticks_for(step, records.times)[used]
    steps = np.diff(step.to_axis(ticks)) / step.span
    if records.times.dated:
        is_long = np.diff(ticks) > _SHORTEST_DATED_GAP
    else:
        is_long = steps > _SHORTEST_UNDATED_GAP
    for gap in _outer_gaps(steps, is_long):
        _refuse_if_crossed(records, used[gap], steps[gap], step, is_late=True)
    if early_too:
        for from_end in _outer_gaps(steps[::-1], is_long[::-1]):
            gap = len(steps) - 1 - from_end
            _refuse_if_crossed(records, used[gap], steps[gap], step, is_late=False)


def _outer_gaps(steps: np.ndarray, is_long: np.ndarray) -> list[int]:
    """Return which gaps in the second half set the times after them apart."""
    if len(steps) < 2:
        return []
    quarter = len(steps) // 4
    later = np.arange((len(steps) + 1) // 2, len(steps))
    longest_before = np.maximum.accumulate(steps[quarter:])[later - 1 - quarter]
    times_after = len(steps) - later
    least = np.maximum(_STEPS_A_STRAY * times_after, _TIMES_OTHER_GAPS * longest_before)
    return later[is_long[later] & (steps[later] > least)].tolist()


def _refuse_if_crossed(
    records: Records, code: int, steps: float, step: Frequency, *, is_late: bool
) -> None:
    """Raise if a series has rows on both sides of the gap that follows the time `code`."""
    assert records.times is not None
    is_after = records.times.codes > code
    crossings = ~is_after[:-1] & is_after[1:] & (records.series[:-1] == records.series[1:])
    if crossings.any():
        record = int(crossings.argmax()) + is_late
        raise InputError(
            f"{records.where(record)}: {records.times.show(record)} leaves a gap of "
            f"{steps - 1:,.0f} steps of {step} to the rest of the table. Correct the time or, if "
            "it is right, give --gaps keep."
        )
