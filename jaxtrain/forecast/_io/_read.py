"""Reading users' series into a `Panel`, and saying what was chosen."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxtrain._base import LOG, InputError, some
from jaxtrain.forecast._io._absent import meaning_of_absent, rows_of, with_zeros
from jaxtrain.forecast._io._grid import count_within, in_opening_hours, locate, to_panel
from jaxtrain.forecast._io._load import load, open_with, table_of
from jaxtrain.forecast._io._options import COVARIATE_ROLES, DataOptions
from jaxtrain.forecast._io._records import Records
from jaxtrain.forecast._io._spacing import make_clock, ticks_for, with_current_hours
from jaxtrain.forecast._io._strays import refuse_stray_times
from jaxtrain.forecast._series._panel import Panel

_NO_OPTIONS = DataOptions()
_LAYOUTS = {
    "long": "a row a point",
    "wide": "a column a series",
    "matrix": "a column a series",
    "rows": "a row a series",
}


def read(data: Any, **columns: Any) -> Panel:
    """Return the series in `data` as a transform is given them.

    Args:
        data: As for `train`.
        **columns: How to read it, such as `id`, `time`, `target` and `known`.

    Examples:
        >>> sales = pd.DataFrame({"day": pd.date_range("2024-03-01", periods=3), "y": [4, 5, 6]})
        >>> panel = jt.forecast.read(sales)
        >>> panel.values.tolist(), panel.clock.times(*panel.points()).day.tolist()
        ([4.0, 5.0, 6.0], [1, 2, 3])
    """
    return read_panel(data, DataOptions.from_keywords(columns))


def read_panel(
    source: Any,
    options: DataOptions = _NO_OPTIONS,
    *,
    remembered: Mapping[str, Any] | None = None,
    counts: bool = False,
    groups: Sequence[str] = (),
    until: int | None = None,
    learns_hours: bool = False,
) -> Panel:
    """Read a file, a folder, a pandas frame or series, an array, or a list or dict of arrays.

    Args:
        remembered: The schema of an earlier panel. It applies where it fits this source, and
            where `options` say nothing.
        counts: Refuse a target that is negative or fractional.
        groups: Columns to read like static covariates, if they are there, but not to remember.
        until: If the source is part of a table, the tick up to which any zeros are filled in.
        learns_hours: Follow the source's last weeks if its opening hours have changed.
    """
    remembered = remembered or {}
    opened = open_with(source, options, remembered)
    static = options.static or remembered.get("static", ())
    taken = map(table_of(opened).find, (*options.covariates, *static))
    free = set(table_of(opened).columns) - set(taken)
    groups = [name for name in groups if table_of(opened).find(name) in free]
    if groups:
        options = dataclasses.replace(options, static=(*static, *groups))
    loaded = load(opened, options, remembered)
    del opened
    # Arrow would otherwise keep the memory of the table's text for itself.
    pa.default_memory_pool().release_unused()
    records = loaded.records
    if counts:
        _check_counts(records)
    absent = options.absent or remembered.get("absent")
    if learns_hours and not loaded.options.freq:
        freq = with_current_hours(records, remembered.get("freq"), may_close=absent != "zero")
        remembered = {**remembered, "freq": freq}
    clock = make_clock(records, loaded.options.freq, remembered, is_sparse=absent == "zero")
    kept = in_opening_hours(records, clock.step, may_change=bool(loaded.options.freq))
    if kept is not records:
        records, clock = kept, make_clock(kept, clock.freq, {})
    if records.times is None:
        positions = count_within(records.series)
    else:
        positions = locate(records, clock, ticks_for(clock.step, records.times))
    gaps = options.gaps or remembered.get("gaps")
    if gaps != "keep":
        # An early stray does not move a forecast, so it only matters to what is learnt.
        refuse_stray_times(records, clock.step, early_too=not remembered)
    panel = to_panel(records, positions, clock, loaded.options)
    more: dict[str, Any] = {"freq": clock.freq, "step": None if clock.dated else clock.step.count}
    if absent is None:
        absent = meaning_of_absent(records, positions, str(clock.step))
        if absent and remembered:  # Training says so as it describes the data.
            LOG.warning(f"{records.name} has no rows for its zeros, so they are filled in.")
    if absent == "zero":
        panel = with_zeros(panel, rows_of(panel, records.series, positions), until)
    if absent:
        more["absent"] = absent
    more["outliers"] = options.outliers or remembered.get("outliers", "mask")
    if gaps:
        more["gaps"] = gaps
    return _set_apart(dataclasses.replace(panel, schema=loaded.schema | more), groups)


def _set_apart(panel: Panel, groups: Sequence[str]) -> Panel:
    static = dict(panel.static)
    apart = {name: static.pop(name) for name in dict.fromkeys(groups)}
    categorical = [name for name in panel.schema["categorical"] if name not in apart]
    schema = panel.schema | {"static": list(static), "categorical": categorical}
    return dataclasses.replace(panel, static=static, groups=apart, schema=schema)


def describe(panel: Panel) -> str:
    """Return a line on the series, and a line on how they were read."""
    schema, clock = panel.schema, panel.clock
    shortest, longest = panel.lengths.min(), panel.lengths.max()
    lengths = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    facts = [f"{len(panel):,} series of {lengths} points"]
    facts += [] if clock.dated else ["undated"]
    facts += [f"frequency {clock.freq}"] if clock.freq else []
    if missing := int(np.isnan(panel.values).sum()):
        facts.append(f"{missing:,} missing")
    choices = [_LAYOUTS.get(schema["layout"], schema["layout"])]
    columns = {**schema, "time": [schema["time"]] if schema["time"] else []}
    if schema["layout"] in ("wide", "matrix") and not schema["target"]:
        choices[0] += f" ({some(panel.ids)})"
    for role in ("id", "time", "target", *COVARIATE_ROLES, "categorical", "ignored"):
        choices += [f"{role} {some(columns[role])}"] if columns[role] else []
    choices += [f"dates {schema['date_format']}"] if schema["date_format"] else []
    if schema.get("absent") == "zero":
        choices.append("a time without a row is 0 (--absent zero)")
    elif missing and schema["time"]:
        choices.append("a time without a row is missing (--absent missing)")
    return f"{panel.name}: {', '.join(facts)}.\nRead as {'; '.join(choices)}."


def _check_counts(records: Records) -> None:
    wrong = (records.values < 0) | (records.values % 1 > 0)
    if wrong.any():
        record = int(wrong.argmax())
        raise InputError(
            f"{records.where(record)}: {records.values[record]:.15g} is not a count. A count head "
            "needs whole numbers of at least 0. Correct it, or choose another head."
        )
