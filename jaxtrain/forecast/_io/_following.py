"""Reading what comes after a history: its actual values, or its known covariates."""

import dataclasses
import datetime
import itertools
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import LOG, InputError, check_choice, some
from jaxtrain._tables import Table, Times
from jaxtrain.forecast._io._absent import following_with_zeros, meaning_of_absent, rows_of
from jaxtrain.forecast._io._grid import (
    count_within,
    in_opening_hours,
    in_order,
    locate,
    to_panel,
)
from jaxtrain.forecast._io._load import Loaded, load, open_with, table_of
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._io._records import Records
from jaxtrain.forecast._io._spacing import ticks_for
from jaxtrain.forecast._series._clock import Clock
from jaxtrain.forecast._series._panel import Panel, blocks, concatenate, joined, offsets_of

_NO_OPTIONS = DataOptions()


def read_following(
    source: Any, history: Panel, options: DataOptions = _NO_OPTIONS, *, want: str
) -> Panel:
    """Return the series of `history`, each from the step after its end.

    With `want="target"` the source has the actual values, and those known covariates that it
    also has are read. With `want="known"` it must have every known covariate. A series that
    the source lacks has length 0 or only zeros, and whatever repeats the history is dropped.
    """
    check_choice("want", want, ("target", "known"))
    return _placed(_load(source, history, options, want), history, want)


def read_plan(source: Any, history: Panel, options: DataOptions) -> tuple[Panel, Panel]:
    """Like `want="known"`, but first return the history with an empty series for each new item.

    A series without a history takes the static covariates that it lacks from the plan.
    """
    loaded = _load(source, history, options, "known")
    if loaded.schema["layout"] == "long":
        history = _with_new_series(history, loaded.records)
    plan = _placed(loaded, history, "known")
    static = dict(history.static)
    for name in loaded.options.static:
        own = history.static[name]
        rows = np.arange(len(history)) + len(history) * own.is_missing
        static[name] = joined([own, plan.static[name]]).take(rows)
    return dataclasses.replace(history, static=static), plan


def _with_new_series(history: Panel, records: Records) -> Panel:
    """Add those with a row after the end of the history. They start where that ends."""
    is_new = ~pd.Index(records.ids).isin(history.ids)
    if is_new.all() and history.known:  # More likely the ids are wrong.
        return history
    ends = history.clock.ticks(np.arange(len(history)), history.lengths)
    if records.times is not None and is_new.any():
        is_later = _ticks(records.name, records.times, history.clock) >= ends.max()
        is_new &= np.bincount(records.series, is_later[records.times.codes], len(is_new)) > 0
    if not is_new.any():
        return history
    latest, lengths = np.full(is_new.sum(), ends.argmax()), np.zeros(is_new.sum(), int)
    new = history.rearranged(latest, lengths[:0], lengths)
    new = dataclasses.replace(
        new,
        ids=tuple(itertools.compress(records.ids, is_new)),
        has_integer_ids=records.has_integer_ids,
        clock=new.clock.advanced(history.lengths[latest]),
        static={name: column.blanked(lengths == 0) for name, column in new.static.items()},
    )
    return concatenate([history, new])


def _placed(loaded: Loaded, history: Panel, want: str) -> Panel:
    records = _as_history(loaded, history, shared=want == "known")
    records = in_opening_hours(records, history.clock.step)
    clock = history.clock.advanced(history.lengths)
    if records.times is None:
        positions = count_within(records.series) - _repeated(records, history)[records.series]
    else:
        positions = locate(records, clock, _ticks(records.name, records.times, clock), since=0)
    later = np.flatnonzero(positions >= 0)
    if not len(later):
        first = records.series[:1]
        expected = clock.format(clock.times(first, np.zeros(1, int)))[0]
        raise InputError(
            f"{records.name} has nothing after the end of {history.name}. Series "
            f"{history.ids[first[0]]!r}, for one, should go on from {expected}."
        )
    if want == "known":  # Its values then tell which steps have a row.
        records = dataclasses.replace(records, values=np.zeros(len(positions)))
    records, positions = records.take(later), positions[later]
    is_old = (history.observed_lengths() > 0)[records.series]
    static = {name: records.covariates[name].blanked(is_old) for name in loaded.options.static}
    records = dataclasses.replace(records, covariates=records.covariates | static)
    panel = to_panel(records, positions, clock, loaded.options)
    if want == "target" and records.times is not None:
        absent = history.schema.get("absent")
        if absent is None and meaning_of_absent(records, positions, str(clock.step)):
            LOG.warning(f"{records.name} has no rows for its zeros, so they are filled in.")
            absent = "zero"
        if absent == "zero":
            panel = following_with_zeros(history, panel, rows_of(panel, records.series, positions))
    return dataclasses.replace(
        panel,
        has_integer_ids=history.has_integer_ids,
        static=history.static | panel.static,
        schema=history.schema,
    )


def _load(source: Any, history: Panel, options: DataOptions, want: str) -> Loaded:
    opened = open_with(source, options, history.schema)
    table = table_of(opened)
    known = [name for name in history.known if want == "known" or table.find(name)]
    remembered = history.schema | {"known": known, "past": [], "static": []}
    if not history.clock.dated:
        remembered["freq"] = None
    if want == "known":
        remembered["target"] = []
        remembered["static"] = [name for name in history.static if table.find(name)]
    options = _fitting(options, table, history)
    return load(opened, options, remembered, targets=want == "target")


def _fitting(options: DataOptions, table: Table, history: Panel) -> DataOptions:
    """Drop the options that describe the history rather than this table."""
    earlier = history.schema
    stale: dict[str, Any] = dict.fromkeys(("known", "past", "static", "categorical", "freq"))
    for name in ("layout", "id", "time", "target"):
        value = getattr(options, name)
        if (list(value) if isinstance(value, tuple) else value) == earlier.get(name):
            stale[name] = None
    if options.target and not any(map(table.find, options.target)):
        stale["target"] = None
    return dataclasses.replace(options, **stale)


def _as_history(loaded: Loaded, history: Panel, *, shared: bool) -> Records:
    """Number the records' series as `history` does, and drop the series that it lacks."""
    records = loaded.records
    numbers = pd.Index(history.ids).get_indexer(pd.Index(records.ids))
    has_ids = loaded.schema["layout"] in ("long", "rows")
    if shared and not has_ids and loaded.schema["layout"] in ("wide", "matrix"):
        return _shared(records, history)
    numbered = records.ids == tuple(map(str, range(len(records.ids))))
    unnamed = not has_ids and (numbered or len(history) == 1)
    if unnamed and len(records.ids) == len(history) and (numbers < 0).all():
        numbers = np.arange(len(history))
    unknown = [repr(name) for name, number in zip(records.ids, numbers, strict=True) if number < 0]
    if len(unknown) == len(numbers):
        raise InputError(
            f"{records.name} has none of the series of {history.name}: it has {some(unknown)}, "
            f"not {some(map(repr, history.ids))}. Check the ids, and --id."
        )
    if unknown:
        LOG.warning(
            f"{records.name}: ignored {len(unknown)} series that {history.name} lacks: "
            f"{some(unknown)}."
        )
    records = records.take(np.flatnonzero(numbers[records.series] >= 0))
    return in_order(dataclasses.replace(records, ids=history.ids, series=numbers[records.series]))


def _shared(records: Records, history: Panel) -> Records:
    """Give every series the covariates of a table without ids."""
    if len(history) > 1 and history.schema.get("layout") not in ("wide", "matrix"):
        raise InputError(
            f"{records.name} has no column that says which series a row belongs to. "
            f"Add {some(history.schema.get('id') or ['unique_id'])}."
        )
    series, rows = np.indices((len(history), len(records.series))).reshape(2, -1)
    return dataclasses.replace(records.take(rows), ids=history.ids, series=series)


def _repeated(records: Records, history: Panel) -> np.ndarray:
    """Return the length of each series' history if its records start with it, and otherwise 0."""
    offsets = offsets_of(np.bincount(records.series, minlength=len(history)))
    pairs = [(records.values, history.values)]
    if np.isnan(records.values).all():
        pairs = [
            (covariate.values, history.known[name].values)
            for name, covariate in records.covariates.items()
            if covariate.categories is None and name in history.known
        ]

    matches = (np.diff(offsets) >= history.lengths) & bool(pairs)
    for series, places in blocks(history.offsets[:-1], history.lengths * matches):
        own = places + (offsets - history.offsets)[series, None]
        for new, old in pairs:
            matches[series] &= _are_copies(new[own], old[places])
    # A short, flat series can match by chance, so most series must agree.
    return history.lengths * (matches & (2 * matches.sum() > np.count_nonzero(np.diff(offsets))))


def _are_copies(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    # Rounding is measured against the range, since all values near 1e9 are relatively close.
    spread = np.nan_to_num(np.fmax.reduce(old, axis=1) - np.fmin.reduce(old, axis=1))
    return np.isclose(new, old, rtol=1e-12, atol=1e-4 * spread[:, None], equal_nan=True).all(1)


def _ticks(name: str, times: Times, clock: Clock) -> np.ndarray:
    """Return the distinct times as ticks of the history's clock."""
    if times.dated != clock.dated:
        kinds = ("whole numbers", "dates")
        raise InputError(
            f"The times of {name} are {kinds[times.dated]}, but those of the history are "
            f"{kinds[clock.dated]}. Give both the same kind of time."
        )
    if clock.zone is None:
        return times.wall
    if times.zone is None:
        return clock.ticks_of(pd.DatetimeIndex(times.wall.astype("M8[us]")))
    if isinstance(clock.zone, datetime.timezone):
        # A bare offset says nothing of daylight saving, so each time keeps its own wall clock.
        return ticks_for(clock.step, times)
    return clock.ticks_of(pd.DatetimeIndex(times.instants.astype("M8[us]"), tz="UTC"))
