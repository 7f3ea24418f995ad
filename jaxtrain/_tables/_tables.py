"""The one reader of users' tables: text, Parquet, spreadsheets and pandas frames."""

import dataclasses
import re
from pathlib import Path

import pandas as pd
import pyarrow as pa

from jaxtrain._base import InputError
from jaxtrain._tables._delimited import read_delimited
from jaxtrain._tables._excel import read_excel
from jaxtrain._tables._header import check_distinct
from jaxtrain._tables._numbers import evident_decimal
from jaxtrain._tables._table import UNNAMED, Notation, Table
from jaxtrain._text import read_bytes

_PARQUET = (".parquet", ".pq")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_PARQUET, *_SPREADSHEETS)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(path: Path, given: Notation | None = None, usual: Notation | None = None) -> Table:
    """Read a file, gzipped or not. `given` and `usual` are as in `Table`."""
    given, usual = given or Notation(), usual or Notation()
    if suffix_of(path) in _PARQUET:
        table = _read_parquet(str(path), read_bytes(path))
    elif suffix_of(path) in _SPREADSHEETS:
        table = read_excel(str(path), read_bytes(path), given, usual)
    else:
        # An earlier decimal comma must not join the columns of a comma-separated file.
        table = read_delimited(path, given.decimal or ("." if usual.decimal == "." else None))
    return dataclasses.replace(
        table, given=given, usual=usual, evident_decimal=evident_decimal(table)
    )


def frame_table(frame: pd.DataFrame, name: str) -> Table:
    """Convert a frame. Its index becomes columns, unless it only numbers the rows."""
    labels = ["/".join(map(str, c)) if isinstance(c, tuple) else str(c).strip() for c in frame]
    columns = [frame.iloc[:, n] for n in range(len(labels))]
    headed = not isinstance(frame.columns, pd.RangeIndex)
    for level in reversed(range(frame.index.nlevels)):
        index = frame.index.get_level_values(level)
        numbering = index.name is None and frame.index.nlevels == 1 and index.dtype.kind in "iu"
        if not numbering and str(index.name) not in labels:
            labels.insert(0, f"{UNNAMED}{level}" if index.name is None else str(index.name))
            columns.insert(0, pd.Series(index))
    if not len(frame) or not labels:
        raise InputError(f"{name} has no rows of data.")
    arrays = dict(zip(check_distinct(name, labels), map(_to_arrow, columns), strict=True))
    keys = labels[: len(labels) - frame.shape[1]] if frame.index.nlevels > 1 else []
    return Table(name, arrays, _row_number, headed=headed, keys=tuple(keys))


def _row_number(row: int) -> str:
    return f"row {row + 1}"


def _to_arrow(column: pd.Series) -> pa.ChunkedArray:
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    try:
        values = pa.array(column, from_pandas=True)
        # Arrow would move times with differing offsets into the zone of the first.
        mixed = column.dtype == object and pa.types.is_timestamp(values.type)
    except (pa.ArrowException, OverflowError):
        mixed = True
    if mixed:
        values = pa.array(list(map(str, column)), pa.string(), mask=column.isna().to_numpy())
    return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])


def _read_parquet(name: str, content: bytes) -> Table:
    import pyarrow.parquet

    try:
        names = pyarrow.parquet.read_schema(pa.BufferReader(content)).names
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(content), read_dictionary=names)
        stored = file.read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} cannot be read as Parquet ({error}). Copy it again.") from None
    if not stored.num_rows:
        raise InputError(f"{name} has no rows of data.")
    columns = {}
    for field, values in zip(stored.schema, stored.columns, strict=True):
        if "pandas.period" in f"{field.type}{field.metadata}":
            values = _to_arrow(stored.select([field.name]).to_pandas().reset_index()[field.name])
        columns[re.sub(r"^__index_level_(\d+)__$", rf"{UNNAMED}\1", field.name.strip())] = values
    return Table(name, columns, _row_number)
