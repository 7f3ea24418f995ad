"""Putting records on the grid of a clock."""

import dataclasses
from typing import NoReturn

import numpy as np
import pandas as pd

from jaxtrain._base import LOG, InputError
from jaxtrain.forecast._io._month_edges import onto_edges, onto_working_days
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._io._records import Records
from jaxtrain.forecast._series._clock import Clock
from jaxtrain.forecast._series._frequency import Frequency
from jaxtrain.forecast._series._opening_hours import have_changed, is_within
from jaxtrain.forecast._series._panel import Covariate, Panel, offsets_of

# Limits on the steps without a row, so that one mistyped year cannot fill the memory.
# Each is so many steps a row, but within these bounds.
EMPTY_STEPS_A_ROW = 100
ONE_GAP, ALL_GAPS = (50_000, 1_000_000), (20_000_000, 200_000_000)

_CHUNK = 1 << 20


def in_order(records: Records) -> Records:
    """Sort by series and then time. Ties keep the order of the table."""
    key = records.series
    if records.times is not None:
        key = key * np.int64(len(records.times.instants)) + records.times.codes
    if np.all(key[:-1] <= key[1:]):
        return records
    order = np.argsort(key, kind="stable").astype(np.int32)
    del key
    return records.take(order)


def count_within(series: np.ndarray) -> np.ndarray:
    """Return 0, 1, 2... for the records of each series, which are in order."""
    return np.arange(len(series)) - offsets_of(np.bincount(series))[series]


def in_opening_hours(records: Records, step: Frequency, *, may_change: bool = True) -> Records:
    """Leave out the rows at times that the step does not have, unless a series has no others.

    Without `may_change`, such rows must be rare openings, and not the table's new hours.
    """
    if records.times is None or not step.has_opening_hours:
        return records
    wall = records.times.wall
    is_open = is_within(step.rule.partition(" ")[2], wall, step.span)
    kept = is_open[records.times.codes]
    if kept.all() or not np.isin(records.series, records.series[kept]).all():
        return records
    first = int(kept.argmin())
    problem = (
        f"{records.where(first)}: {records.times.show(first)} is outside the opening hours "
        f"({step}), with {(~kept).sum():,} rows in all."
    )
    if not may_change and have_changed(wall, is_open):
        raise InputError(
            f"{problem} The hours seem to have changed. Update the run with --load, with times in "
            f"the local zone, or give --freq '{step}' to leave such rows out."
        )
    LOG.warning(f"{problem} They are left out.")
    return records.take(np.flatnonzero(kept))


def locate(
    records: Records, clock: Clock, ticks: np.ndarray, *, since: int | None = None
) -> np.ndarray:
    """Return each record's position. Raises for one off the grid, unless it is before `since`.

    `ticks` has the tick of each distinct time of the records.
    """
    assert records.times is not None
    ticks = onto_working_days(ticks, clock.step)
    positions = np.empty(len(records.series), np.int64)
    off_grid = np.empty(len(positions), bool)
    for start in range(0, len(positions), _CHUNK):
        part = slice(start, start + _CHUNK)
        series, actual = records.series[part], ticks[records.times.codes[part]]
        positions[part], off_grid[part] = _place(clock, series, actual)
    if since is not None:
        off_grid &= positions >= since - 1
    if off_grid.any():
        record = int(off_grid.argmax())
        own = np.flatnonzero(records.series == records.series[record])
        if since is None and off_grid[own[1:]].all() and len(own) > 2:
            # The grid starts at the first row, so that is the stray if no other agrees with it.
            record = own[0]
        raise InputError(
            f"{records.where(record)}: {records.times.show(record)} is not on the series' grid, "
            f"whose step is {clock.step}. Correct it, or give the right step with --freq."
        )
    return positions


def _place(clock: Clock, series: np.ndarray, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of these times, and which of them are off the grid."""
    positions = clock.locate(series, ticks)
    off_grid = clock.ticks(series, positions) != ticks
    if clock.step.unit == "month" and off_grid.any():
        series = series[off_grid]
        ticks = onto_edges(ticks[off_grid], clock.origins[series])
        positions[off_grid] = clock.locate(series, ticks)
        off_grid[off_grid] = clock.ticks(series, positions[off_grid]) != ticks
    return positions, off_grid


def to_panel(records: Records, positions: np.ndarray, clock: Clock, options: DataOptions) -> Panel:
    """`records` are in order. A series without any has length 0."""
    static = {name: _one_a_series(records, name) for name in options.static}
    records, positions = _without_duplicates(records, positions, options.duplicates)
    ends = offsets_of(np.bincount(records.series, minlength=len(records.ids)))
    lengths = np.where(np.diff(ends), positions[ends[1:] - 1] + 1, 0)
    offsets, slots = offsets_of(lengths), None
    if offsets[-1] > len(positions):
        slots = offsets[records.series] + positions
        _check_gaps(records, slots, clock)

    def spread(values: np.ndarray, missing: float) -> np.ndarray:
        if slots is None:
            return np.array(values)
        grid = np.full(offsets[-1], missing, values.dtype)
        grid[slots] = values
        return grid

    def covariates(names: tuple[str, ...]) -> dict[str, Covariate]:
        chosen = {name: records.covariates[name] for name in names}
        return {
            n: Covariate(spread(c.values, _missing(c)), c.categories) for n, c in chosen.items()
        }

    return Panel(
        name=records.name,
        ids=records.ids,
        has_integer_ids=records.has_integer_ids,
        offsets=offsets,
        values=spread(records.values, np.nan),
        clock=clock,
        known=covariates(options.known),
        past=covariates(options.past),
        static=static,
    )


def _missing(covariate: Covariate) -> float:
    return np.nan if covariate.categories is None else -1


def _without_duplicates(
    records: Records, positions: np.ndarray, how: str | None
) -> tuple[Records, np.ndarray]:
    """Combine the targets of equal times. Their covariates are those of the last row."""
    repeated = (positions[:-1] == positions[1:]) & (records.series[:-1] == records.series[1:])
    if records.times is None or not repeated.any():
        return records, positions
    if how is None:
        first = int(repeated.argmax())
        one, two = records.place(first), records.place(first + 1)
        word, _, number = one.partition(" ")
        both = f"{word}s {number} and {two.removeprefix(f'{word} ')}"
        raise InputError(
            f"{records.name}: series {records.ids[records.series[first]]!r} has two rows for "
            f"{records.times.show(first)} ({both}).\n"
            "Remove one, or combine them with --duplicates sum|mean|last. If they are of different "
            "series, name the columns that tell those apart with --id instead."
        )
    groups = pd.Series(records.values).groupby(np.cumsum(np.r_[False, ~repeated]))
    values = groups.sum(min_count=1) if how == "sum" else groups.agg(how)
    lasts = np.flatnonzero(np.r_[~repeated, True])
    return dataclasses.replace(records.take(lasts), values=values.to_numpy()), positions[lasts]


def _check_gaps(records: Records, slots: np.ndarray, clock: Clock) -> None:
    """Refuse a grid that is too empty."""
    assert records.times is not None
    gaps = np.diff(slots, prepend=-1) - 1
    record, gap, empty = int(gaps.argmax()), int(gaps.max()), int(gaps.sum())
    own = np.flatnonzero(records.series == records.series[record])
    if own[0] < record and record - own[0] < own[-1] + 1 - record:
        record -= 1
    problem = (
        f"{records.where(record)}: {records.times.show(record)} leaves a gap of {gap:,} steps "
        f"of {clock.step} in its series"
    )
    longest, most = (np.clip(EMPTY_STEPS_A_ROW * len(slots), *x) for x in (ONE_GAP, ALL_GAPS))
    if gap > longest:
        raise InputError(
            f"{problem}, where the limit is {longest:,}. Correct the time, remove the row, or give "
            "the right step with --freq."
        )
    if empty > most:
        raise InputError(
            f"{problem}, and {empty:,} steps in all would be empty, where the limit is {most:,}. "
            "Sum the rows into longer steps, or give the right step with --freq."
        )


def _one_a_series(records: Records, name: str) -> Covariate:
    covariate = records.covariates[name]
    present = np.flatnonzero(~covariate.is_missing)
    series, values = records.series[present], covariate.values[present]
    changes = (series[:-1] == series[1:]) & (values[:-1] != values[1:])
    if changes.any():
        _refuse_change(records, name, *present[changes.argmax() :][:2])
    result = np.full(len(records.ids), _missing(covariate), values.dtype)
    result[series] = values
    return Covariate(result, covariate.categories)


def _refuse_change(records: Records, name: str, before: int, after: int) -> NoReturn:
    covariate = records.covariates[name]
    old, new = (
        repr(covariate.categories[value]) if covariate.categories else f"{value:g}"
        for value in covariate.values[[before, after]]
    )
    raise InputError(
        f"{records.where(after)}: the static covariate {name!r} changes from {old} "
        f"({records.place(before)}) to {new}. Correct it, or give it as --known or --past."
    )
