"""From a source to its records in order, and the schema that says how they were read."""

import dataclasses
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from jaxtrain._base import LOG
from jaxtrain._tables import UNNAMED, Notation, Table, read_times
from jaxtrain.forecast._io import _doubts
from jaxtrain.forecast._io._cycles import refuse_cycle, unfolded, year_column
from jaxtrain.forecast._io._grid import count_within, in_order
from jaxtrain.forecast._io._layout import Layout, work_out
from jaxtrain.forecast._io._options import COVARIATE_ROLES, DataOptions
from jaxtrain.forecast._io._records import Records, read_records
from jaxtrain.forecast._io._sequences import ID, START, TARGET, Sequences
from jaxtrain.forecast._io._sources import open_source
from jaxtrain.forecast._io._spacing import times_from_starts
from jaxtrain.forecast._series._frequency import Frequency

Schema = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Loaded:
    """`options` are those given, completed from the remembered ones and the source itself."""

    records: Records
    options: DataOptions
    schema: Schema


def open_with(
    source: Any, options: DataOptions, remembered: Mapping[str, Any]
) -> Table | Sequences:
    if options.layout == "rows" and isinstance(source, np.ndarray):
        source = source.T
    names = ("decimal", "date_format", "sheet", "encoding")
    given = Notation(**{name: getattr(options, name) for name in names})
    earlier: dict[str, Any] = {name: remembered.get(name) for name in names}
    usual = Notation(**earlier, counts_steps=bool(remembered.get("step")))
    opened = open_source(source, given, usual)
    if isinstance(opened, Sequences) or options.layout or options.target or options.time:
        return opened
    by_month = unfolded(opened)
    if by_month is not opened and remembered.get("time") == year_column(opened):
        return opened  # The run was trained on years.
    return by_month


def table_of(opened: Table | Sequences) -> Table:
    return opened if isinstance(opened, Table) else opened.table


def load(
    opened: Table | Sequences,
    options: DataOptions,
    remembered: Mapping[str, Any],
    *,
    targets: bool = True,
) -> Loaded:
    table = table_of(opened)
    options = _complete(table, options, remembered)
    if isinstance(opened, Sequences):
        layout = Layout("long", (ID,), (), (TARGET,), every_number=True)
    else:
        layout = work_out(table, options, remembered, targets=targets)
    _doubts.refuse_lost_columns(table, layout)
    _doubts.refuse_unclear_blanks(table, layout)
    records = in_order(read_records(table, layout, _kinds(table, options, remembered)))
    is_settled = options.layout or options.id or options.target
    if isinstance(opened, Table) and not is_settled and remembered.get("layout") != layout.kind:
        refuse_cycle(table.name, records.ids, layout.kind, layout.time)
    if layout.id:
        _doubts.refuse_split_by_spelling(records)
    schema = _schema(table, layout, options, records)
    if isinstance(opened, Sequences):
        schema |= {"layout": opened.kind, "id": []}
        records = dataclasses.replace(records, has_integer_ids=opened.has_integer_ids)
        options = dataclasses.replace(options, freq=options.freq or opened.freq)
        if targets and opened.lengths.sum() < len(table):
            records = records.take(
                np.flatnonzero(count_within(records.series) < opened.lengths[records.series])
            )
        records = _dated(records, opened, options.freq or remembered.get("freq"))
    return Loaded(records, options, schema)


def _complete(table: Table, options: DataOptions, remembered: Mapping[str, Any]) -> DataOptions:
    roles: dict[str, Any] = {}
    for role in COVARIATE_ROLES:
        given = [name for group in getattr(options, role) for name in _members(table, group)]
        roles[role] = given or remembered.get(role, [])
        for name in roles[role]:
            table.require(name, f"named by --{role}" if given else f"a {role} covariate of the run")
    duplicates = options.duplicates or remembered.get("duplicates")
    encoding = options.encoding or remembered.get("encoding")
    return dataclasses.replace(options, duplicates=duplicates, encoding=encoding, **roles)


def _members(table: Table, name: str) -> list[str]:
    """A GluonTS field such as feat_static_cat stands for all of its columns."""
    if not re.match("(past_)?feat_", name) or table.find(name):
        return [name]
    return [c for c in table.columns if re.fullmatch(rf"{re.escape(name)}_\d+", c)] or [name]


def _kinds(
    table: Table, options: DataOptions, remembered: Mapping[str, Any]
) -> dict[str, bool | None]:
    """Return whether each covariate is categorical, or None where nothing says."""
    forced = [
        table.require(name, "named by --categorical")
        for group in options.categorical
        for name in _members(table, group)
    ]
    earlier = {
        name: name in remembered.get("categorical", ())
        for role in COVARIATE_ROLES
        for name in remembered.get(role, ())
    }
    return {
        name: table.find(name) in forced
        or bool(re.match(r".*feat_\w+_cat", name))
        or earlier.get(name)
        for name in options.covariates
    }


def _dated(records: Records, sequences: Sequences, freq: str | None) -> Records:
    if sequences.starts is None:
        return records
    starts = read_times(sequences.starts, START)
    if freq is None:
        LOG.warning(
            f"{records.name} does not say its frequency, so its start dates are not used. "
            "Give --freq."
        )
        return records
    if not starts.dated and Frequency.parse(freq).unit == "month" and starts.instants[0] >= 1000:
        years = dataclasses.replace(sequences.starts, given=Notation(date_format="%Y"))
        starts = read_times(years, START)
    if not starts.dated:
        LOG.warning(
            f"{records.name}: its starts, such as {starts.show(0)}, are not dates, so they are "
            "not used. Write them as 2024-03-01, or give --date-format."
        )
        return records
    steps = count_within(records.series)
    times = times_from_starts(starts, Frequency.parse(freq), records.series, steps)
    return dataclasses.replace(records, times=times)


def _schema(table: Table, layout: Layout, options: DataOptions, records: Records) -> Schema:
    used = {*layout.id, *layout.target, *layout.time, *map(table.find, options.covariates)}
    unused = [column for column in (*table.columns, *table.left_out) if column not in used]
    # A column of times of day that follows the dates is found again anyway.
    time = "+".join(x for x in layout.time if x != layout.clock) or None

    def lasting(columns: Iterable[str | None], given: Container[str | None]) -> list[str]:
        """A column without a name is known by its number, which means nothing in another table."""
        return [
            column
            for column in filter(None, columns)
            if column in given or (table.headed and not column.startswith(UNNAMED))
        ]

    schema: Schema = {
        "layout": layout.kind,
        "id": lasting(layout.id, options.id),
        "time": next(iter(lasting([time], [options.time])), None),
        "target": [] if layout.every_number else lasting(layout.target, options.target),
        **{role: list(getattr(options, role)) for role in COVARIATE_ROLES},
        "categorical": [n for n, c in records.covariates.items() if c.categories is not None],
        "duplicates": options.duplicates,
        "decimal": options.decimal,
        "date_format": options.date_format or (records.times and records.times.order),
        "sheet": options.sheet,
        "ignored": [c for c in unused if not c.startswith(UNNAMED)],
    }
    if options.encoding:
        schema["encoding"] = options.encoding
    if layout.kind == "rows" and (not layout.id or all(map(str.isdecimal, records.ids))):
        # Such a table looks just like a matrix.
        schema["numeric_rows"] = True
    return schema
