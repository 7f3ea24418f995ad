"""The one reader of users' table files: text, Parquet, Arrow and spreadsheets."""

import dataclasses
from pathlib import Path

import numpy as np
import pyarrow as pa

from jaxtrain._tables._delimited import read_delimited
from jaxtrain._tables._excel import read_excel
from jaxtrain._tables._numbers import evident_decimal
from jaxtrain._tables._parquet import ARROW, PARQUET, read_columnar
from jaxtrain._tables._table import UNNAMED, Notation, Table
from jaxtrain._text import File, unpacked

_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET, *ARROW, *_SPREADSHEETS)


def read_table(
    path: Path | File, given: Notation | None = None, usual: Notation | None = None
) -> Table:
    """Read a file, compressed or not. `given` and `usual` are as in `Table`."""
    given, usual = given or Notation(), usual or Notation()
    with unpacked(File.at(path)) as file:
        if file.suffix in (*PARQUET, *ARROW):
            table = read_columnar(file)
        elif file.suffix in _SPREADSHEETS:
            table = read_excel(file, given, usual)
        else:
            # An earlier decimal comma must not join the columns of a comma-separated file.
            decimal = given.decimal or ("." if usual.decimal == "." else None)
            table = read_delimited(file, decimal, given.encoding or usual.encoding)
    return dataclasses.replace(
        table, given=given, usual=usual, evident_decimal=evident_decimal(table)
    )


def stack(name: str, tables: list[Table]) -> Table:
    """Put the tables of several files under one another. All must have the first one's columns."""
    first = tables[0]
    columns = {}
    for column in first.columns:
        parts = [x.columns[x.require(column, f"as in {first.name}")] for x in tables]
        if len({part.type for part in parts}) > 1:
            parts = [part.cast(pa.string()) for part in parts]
        columns[column] = pa.chunked_array([chunk for part in parts for chunk in part.chunks])
    left_out = {
        column: table.name
        for table in tables
        for column in table.columns
        if not first.find(column) and not column.startswith(UNNAMED)
    }
    ends = np.cumsum([len(table) for table in tables])
    places = [(table.place, len(table), Path(table.name).name) for table in tables]

    def place(row: int) -> str:
        index = int(ends.searchsorted(row, "right"))
        own, length, file = places[index]
        return f"{own(row - ends[index] + length)} of {file}"

    is_csv = any(table.is_csv for table in tables)
    return Table(
        name,
        columns,
        place,
        untyped=first.untyped,
        is_csv=is_csv,
        left_out=left_out,
        parts=tuple(tables),
        given=first.given,
        usual=first.usual,
    )
