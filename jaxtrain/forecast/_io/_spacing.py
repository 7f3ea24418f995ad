"""Working out the frequency of series, and where each one starts."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import InputError
from jaxtrain._tables import Times
from jaxtrain.forecast._io._month_edges import axis_at, onto_working_days, shared_edge
from jaxtrain.forecast._io._records import Records
from jaxtrain.forecast._series import _opening_hours
from jaxtrain.forecast._series._clock import Clock
from jaxtrain.forecast._series._frequency import (
    BUSINESS_DAILY,
    DAY,
    HOUR,
    MINUTE,
    MONTH,
    MONTHLY,
    Frequency,
    Unit,
    is_month_end,
    is_weekday,
)

_USUAL_STEPS = {("tick", HOUR), ("day", 7), ("month", 3), ("month", 12)}
_AS_OPENING_HOURS = {"B": "D Mon-Fri", "bh": "h Mon-Fri 09:00-16:00"}


@dataclasses.dataclass(frozen=True)
class _Gaps:
    """Each distinct pair of neighbouring times, as codes of `times`, and how often it occurs."""

    times: Times
    before: np.ndarray
    after: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, series: np.ndarray, times: Times) -> "_Gaps":
        before, after, size = times.codes[:-1], times.codes[1:], np.int64(len(times.instants))
        inside = (series[:-1] == series[1:]) & (before != after)
        pairs = pd.Series(before[inside] * size + after[inside], copy=False).value_counts()
        return cls(
            times, pairs.index.to_numpy() // size, pairs.index.to_numpy() % size, pairs.values
        )

    def across(self, values: np.ndarray) -> np.ndarray:
        return values[self.after] - values[self.before]

    def share(self, chosen: np.ndarray) -> float:
        return float(self.counts[chosen].sum() / self.counts.sum())

    def in_steps(self, step: Frequency) -> np.ndarray:
        axis = step.to_axis(ticks_for(step, self.times))
        if step.unit == "month":
            return self.across(axis // MONTH) / step.count
        return self.across(axis) / step.span


def ticks_for(step: Frequency, times: Times) -> np.ndarray:
    return times.wall if step.follows_wall_clock else times.instants


def make_clock(
    records: Records, freq: str | None, remembered: Mapping[str, Any], *, is_sparse: bool = False
) -> Clock:
    """`records` are in order of series and time, and every series has one.

    With `is_sparse`, the series share a clock, and each may have few of its times.
    """
    times = records.times
    given = Frequency.parse(freq) if freq else None
    earlier = Frequency.parse(remembered["freq"]) if remembered.get("freq") else None
    if times is None or not times.dated:
        stated = given if given and given.unit != "number" else earlier
        if times is None:
            return Clock(Frequency("number"), np.ones(len(records.ids), np.int64), stated=stated)
        step = given if given and given.unit == "number" else _infer(_gaps_of(records, is_sparse))
        if is_sparse and not given and remembered.get("step"):
            step = None
        step = step or Frequency("number", remembered.get("step") or 1)
        return Clock(step, _origins(step, records.series, times), stated=stated)
    if given and given.unit == "number":
        raise InputError(f"{records.name} has dates, so --freq needs a unit, as in {given}D.")
    if given and earlier and earlier.has_opening_hours and given.span == earlier.span:
        given = earlier  # The run's season is counted in those hours.
    step = given or _dated_step(records.name, _gaps_of(records, is_sparse), earlier)
    origins = _origins(step, records.series, times)
    if step.unit == "month" and (edge := shared_edge(times.wall)) is not None:
        origins = axis_at(step.from_axis(origins), edge)
    return Clock(step, origins, times.zone)


def _gaps_of(records: Records, is_sparse: bool) -> _Gaps:
    """Return those within each series, or else those between the times of the whole table."""
    assert records.times is not None
    if not is_sparse:
        return _Gaps.of(records.series, records.times)
    used = np.flatnonzero(np.bincount(records.times.codes))
    return _Gaps(records.times, used[:-1], used[1:], np.ones(len(used) - 1, int))


def times_from_starts(
    starts: Times, step: Frequency, series: np.ndarray, steps: np.ndarray
) -> Times:
    """Return the times that lie `steps` after the start of each record's series."""
    origins = step.rolled_forward(_origins(step, np.arange(len(starts.codes)), starts))
    clock = Clock(step, origins, starts.zone)
    codes, ticks = pd.factorize(clock.ticks(series, steps), sort=True)
    ahead = int(starts.wall[-1] - starts.instants[-1])
    instants = ticks - ahead if step.follows_wall_clock else ticks
    return Times(codes.astype(np.int32), instants, instants + ahead, zone=starts.zone)


def _dated_step(name: str, gaps: _Gaps, earlier: Frequency | None) -> Frequency:
    step = _infer(gaps)
    if earlier and earlier.has_opening_hours and (step is None or step.span == earlier.span):
        return earlier
    if step and (earlier is None or earlier.rule):
        step = _rule_for(gaps) or step
    if step and earlier is None:
        step = _with_opening_hours(step, gaps.times) or step
    if earlier is None or step == earlier:
        if step is None:
            raise InputError(f"{name}: no series has two times to show the step. Give --freq.")
        return step
    steps = gaps.in_steps(earlier)
    # A few rows with gaps between them can look like a longer step.
    if step is None or (
        gaps.share((steps >= 1) & (steps % 1 == 0)) > 0.75
        and (1 in steps or gaps.counts.sum() < 3 or gaps.share(gaps.in_steps(step) == 1) <= 0.5)
        and (earlier != BUSINESS_DAILY or is_weekday(gaps.times.wall).all())
    ):
        return earlier
    raise InputError(
        f"{name} has the frequency {step}, but the run was trained on {earlier}. Resample the "
        f"data, or give --freq {earlier} if rows are only missing."
    )


def _infer(gaps: _Gaps) -> Frequency | None:
    """Return the commonest step, in the longest unit that most gaps are a whole number of."""
    times = gaps.times
    if not len(gaps.counts):
        return None
    if not times.dated:
        return _commonest(gaps, "number")
    elapsed = gaps.across(times.wall)
    ends, day = is_month_end(times.wall), MONTHLY.to_axis(times.wall) % MONTH
    shift = gaps.across(day)
    clipped = (ends[gaps.after] & (shift < 0)) | (ends[gaps.before] & (shift > 0))
    months = (elapsed >= 28 * DAY) & ((shift == 0) | (clipped & (shift % DAY == 0)))
    # February alone has four weeks, so a month and 28 days are told apart by the other gaps.
    if gaps.share(months) >= 0.5 and gaps.share(months) >= gaps.share(elapsed == 28 * DAY):
        return _commonest(gaps, "month")
    if (
        elapsed.min() > 21 * DAY
        and elapsed.max() > 28 * DAY
        and shared_edge(times.wall) is not None
    ):
        return _commonest(gaps, "month")
    absolute = gaps.share(gaps.across(times.instants) % DAY == 0)
    days = gaps.share((elapsed % DAY == 0) & (elapsed > 0))
    if days < 0.5 or absolute > days:
        return _commonest(gaps, "tick")
    step = _commonest(gaps, "day")
    weekend = gaps.across(times.wall // DAY) > gaps.in_steps(BUSINESS_DAILY)
    if step.count in (1, 3) and is_weekday(times.wall).all() and weekend.any():
        business = _commonest(gaps, "rule", "B")
        return business if business.count == 1 else step
    return step


def _rule_for(gaps: _Gaps) -> Frequency | None:
    """Return the rule, such as half months or business hours, that explains uneven gaps."""
    wall = gaps.times.wall
    elapsed = gaps.across(wall)
    if len(wall) < 4 or elapsed.min() == elapsed.max():
        return None
    with warnings.catch_warnings(action="ignore"):  # That it will return an offset, as it may.
        names = [pd.infer_freq(pd.DatetimeIndex(wall[:60].astype("M8[us]")))]
    if 13 * DAY <= elapsed.min() <= 17 * DAY:
        names += ["SME", "SMS"]
    if elapsed.min() > 21 * DAY and shared_edge(wall) is not None:
        names += ["BME", "BMS"]
    for rule in (Frequency.parse(name).rule for name in names if name):
        step = Frequency("rule", rule=rule)
        if rule not in ("", "B") and (step.from_axis(step.to_axis(wall)) == wall).all():
            step = _commonest(gaps, "rule", rule)
            if gaps.share(gaps.in_steps(step) == 1) > 0.75 and step.count in (1, 3, 6, 12):
                return step
    return None


def _with_opening_hours(step: Frequency, times: Times) -> Frequency | None:
    """Times of the week that the data never has are not steps."""
    repeats_an_hour = len(np.unique(times.wall)) < len(times.wall)  # As the clocks go back.
    if step.unit not in ("tick", "day") or repeats_an_hour:
        return None
    if (found := _opening_hours.find_times(times.wall, step.span)) is None:
        return None
    return Frequency("rule", rule=f"{step} {_opening_hours.text_of(found, step.span)}")


def with_current_hours(records: Records, freq: str | None, *, may_close: bool) -> str | None:
    """Return a run's frequency, with the opening hours that these records have lately kept."""
    if freq is None or records.times is None or not records.times.dated:
        return freq
    name, _, hours = _AS_OPENING_HOURS.get(freq, freq).partition(" ")
    step, hours = Frequency.parse(name), hours or "Mon-Sun"
    is_in_days = step.unit == "day" and step.count == 1
    is_in_minutes = step.unit == "tick" and not (DAY % step.span or step.span % MINUTE)
    if not (is_in_days or is_in_minutes):
        return freq
    times = _opening_hours.current_times(hours, records.times.wall, step.span, may_close=may_close)
    if not len(times) or np.array_equal(times, _opening_hours.times_of(hours, step.span)):
        return freq
    if len(times) == 7 * DAY // step.span:
        return name
    return f"{name} {_opening_hours.text_of(times, step.span)}"


def _commonest(gaps: _Gaps, unit: Unit, rule: str = "") -> Frequency:
    sizes = gaps.in_steps(Frequency(unit, rule=rule))
    whole = (sizes >= 1) & (sizes % 1 == 0)
    counts = pd.Series(gaps.counts[whole]).groupby(sizes[whole].astype(np.int64)).sum()
    step = int(counts.idxmax())
    # A stray time must be reported, not fitted by a finer grid. Sparse series have many "strays".
    strays = sizes % step != 0
    is_usual = (unit, step) in _USUAL_STEPS and (unit == "tick" or gaps.counts[strays].sum() <= 4)
    if not is_usual and gaps.share(strays) > 0.25:
        divisor = int(np.gcd.reduce(counts.index))
        step = divisor if unit != "tick" or divisor * 4 >= counts.index[0] else step
    return Frequency(unit, step, rule)


def _origins(step: Frequency, series: np.ndarray, times: Times) -> np.ndarray:
    ticks = onto_working_days(ticks_for(step, times), step)
    firsts = np.flatnonzero(np.r_[True, series[1:] != series[:-1]])
    axis = step.to_axis(ticks)
    origins = axis[times.codes[firsts]]
    if step.unit != "month":
        return origins
    # A series that starts on the last day of a short month may belong to a later day.
    ends, days = is_month_end(ticks), (axis % MONTH // DAY).astype(np.int8)
    latest = np.maximum.reduceat(days[times.codes], firsts)
    month_ends = np.logical_and.reduceat(ends[times.codes], firsts)
    anchors = np.where(month_ends & ~np.isin(latest, days[~ends]), 30, latest).astype(np.int64)
    first = times.codes[firsts]
    return origins + ends[first] * (anchors - days[first]) * DAY
