"""A table in any layout as one record for each point, in the order of the table."""

import dataclasses
import re
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxtrain._base import LOG, InputError
from jaxtrain._tables import (
    BOOLEANS,
    MISSING,
    Table,
    Times,
    are_numbered_dates,
    cell_kind,
    column_kind,
    is_text,
    read_numbers,
    read_times,
)
from jaxtrain.forecast._io._layout import Layout, year_in
from jaxtrain.forecast._io._time_columns import read_time_columns
from jaxtrain.forecast._series._panel import Covariate

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    """Record `i` is a point of the series `ids[series[i]]`.

    Attributes:
        times: None if the points of each series simply follow one another.
        place: Says where a record came from, such as "line 12".
        has_integer_ids: As in `Panel`.
    """

    name: str
    ids: tuple[str, ...]
    series: np.ndarray
    times: Times | None
    values: np.ndarray
    covariates: dict[str, Covariate]
    place: Callable[[int], str]
    has_integer_ids: bool = False

    def where(self, record: int) -> str:
        return f"{self.name}, series {self.ids[self.series[record]]!r}, {self.place(record)}"

    def take(self, records: np.ndarray) -> "Records":
        place = self.place
        return dataclasses.replace(
            self,
            series=self.series[records],
            times=self.times and self.times.take(records),
            values=self.values[records],
            covariates={name: values.take(records) for name, values in self.covariates.items()},
            place=lambda record: place(records[record]),
        )


def read_records(table: Table, layout: Layout, categorical: Mapping[str, bool | None]) -> Records:
    """`categorical` has the covariates to read, with None where their contents are to decide."""
    series, ids = _read_ids(table, layout.id) if layout.id else (np.zeros(len(table), "i4"), ())

    def place(row: int) -> str:
        return f"series {ids[series[row]]!r}, {table.place(row)}" if ids else table.place(row)

    times = read_time_columns(table, layout.time) if layout.time else None
    columns = [read_numbers(table, column, place) for column in layout.target]
    columns = columns or [np.full(len(table), np.nan)]
    covariates = {
        name: _read_covariate(table, table.find(name) or name, choice, place)
        for name, choice in categorical.items()
    }
    ids = ids or layout.target or ("0",)
    are_integers = _are_integers(table, layout, ids)
    records = Records(
        table.name, ids, series, times, columns[0], covariates, table.place, are_integers
    )
    if layout.kind == "rows":
        return _from_rows(records, table, layout, np.stack(columns, axis=1))
    if len(columns) == 1:
        return records
    return dataclasses.replace(
        records.take(np.tile(np.arange(len(table), dtype=np.int32), len(columns))),
        series=np.repeat(np.arange(len(columns), dtype=np.int32), len(table)),
        values=np.concatenate(columns),
    )


def _read_ids(table: Table, columns: tuple[str, ...]) -> tuple[np.ndarray, tuple[str, ...]]:
    codes, ids = np.zeros(len(table), np.int32), np.zeros(0, object)
    for column in columns:
        part, labels = _id_labels(table, column)
        if "" in labels:
            raise InputError(
                f"{table.name}, {table.place(int((part == labels.index('')).argmax()))}: "
                f"the id in column {column!r} is empty. Fill it in, or remove the row."
            )
        if column == columns[0]:
            codes, ids = part, np.array(labels, object)
        else:
            codes, pairs = pd.factorize(codes * np.int64(len(labels)) + part)
            ids = ids[pairs // len(labels)] + "/" + np.array(labels, object)[pairs % len(labels)]
    if len(columns) > 1 and (names := pd.Index(ids)).has_duplicates:
        raise InputError(
            f"{table.name}: two series are both called {names[names.duplicated()][0]!r} once "
            "their ids are joined with '/'. Rename one."
        )
    return codes.astype(np.int32, copy=False), tuple(ids)


def _id_labels(table: Table, column: str) -> tuple[np.ndarray, list[str]]:
    """Like `Table.labels`, but whole numbers saved as 7.0 or 1e+10 are in plain digits."""
    codes, labels = table.labels(column)
    cells = table.columns[column]
    if pa.types.is_floating(cells.type):
        numbers = [float(label or "nan") for label in labels]
        if not all(x.is_integer() and abs(x) < 2**53 for x in numbers):  # Larger ones are rounded.
            return codes, labels
        digits = [str(int(number)) for number in numbers]
    elif column in table.untyped and any("." in label for label in labels):
        digits = [re.sub(r"\.0+$", "", label) for label in labels]
        if not all(map(_INTEGER.fullmatch, digits)):
            return codes, labels
    else:
        return codes, labels
    merged, names = pd.factorize(np.array(digits, object))
    return merged.astype(np.int32)[codes], list(names)


def _are_integers(table: Table, layout: Layout, ids: tuple[str, ...]) -> bool:
    """Whether the ids are whole numbers. 007 is not, and nor is text in a frame or in Parquet."""
    if layout.id:
        column = layout.id[0]
        may_be_numbers = column in table.untyped or not is_text(table.columns[column])
    else:
        may_be_numbers = table.has_integer_labels and layout.kind != "rows"
    if not may_be_numbers or not all(map(_INTEGER.fullmatch, ids)):
        return False
    return pd.Index([int(name) for name in ids]).dtype != object  # They fit in 64 bits.


def _read_covariate(
    table: Table, column: str, categorical: bool | None, place: Callable[[int], str]
) -> Covariate:
    if categorical is None:
        categorical = column_kind(table, column) not in ("number", "percent", "boolean", "empty")
    if not categorical:
        advice = f" If the column holds categories, train with --categorical {column}."
        return Covariate(read_numbers(table, column, place, advice))
    codes, labels = table.labels(column)
    names = [_category(label) for label in labels]
    categories = sorted({name for name in names if name is not None})
    ranks = pd.Index(categories, object).get_indexer(pd.Index(names, object))
    return Covariate(ranks.astype(np.int32)[codes], tuple(categories))


def _category(label: str) -> str | None:
    """Spell a category in the same way whichever program saved it."""
    if label.lower() in MISSING - {"none", "nil"}:
        return None
    return BOOLEANS.get(label.lower()) or re.sub(r"^(-?\d+)\.0$", r"\1", label)


def _from_rows(records: Records, table: Table, layout: Layout, values: np.ndarray) -> Records:
    """Unroll `values`, shape (rows, steps), without the empty cells that pad each row."""
    times = _times_in_header(table, layout.target)
    if not layout.id:
        numbers = np.arange(len(values), dtype=np.int32)
        records = dataclasses.replace(records, ids=tuple(map(str, numbers)), series=numbers)
    if times is None and len(records.ids) < len(values):
        second = int(pd.Index(records.series).duplicated().argmax())
        raise InputError(
            f"{records.where(second)}: this series already has a row. Remove one, or name the "
            "columns that tell the rows apart with --id."
        )
    others = np.nansum(values[:-1], axis=0)
    if len(values) > 2 and others.any() and np.allclose(np.nan_to_num(values[-1]), others, 1e-4):
        LOG.warning(
            f"{records.where(len(values) - 1)}: this row is the sum of the others, and is read as "
            "a series too. If it is only their total, remove it."
        )
    observed = ~np.isnan(values)
    observed[:, 0] = True
    rows, steps = np.nonzero(np.logical_or.accumulate(observed[:, ::-1], axis=1)[:, ::-1])
    return dataclasses.replace(
        records.take(rows), times=times and times.take(steps), values=values[rows, steps]
    )


def _times_in_header(table: Table, columns: tuple[str, ...]) -> Times | None:
    names = [year_in(name) or name for name in columns]
    column = "date"
    if are_numbered_dates(names):
        names = [re.sub(r"\.1$", ".10", name) for name in names]
        if any(len(name) == 6 and name[4:] > "12" for name in names):
            column = "week"
    elif not all(cell_kind(x) == "date" or re.fullmatch(r"(1[789]|20)\d{2,6}", x) for x in names):
        return None
    header = Table(table.name, {column: pa.chunked_array([names])}, lambda _: "header")
    return read_times(dataclasses.replace(header, given=table.given, usual=table.usual), column)
