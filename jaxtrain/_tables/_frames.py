"""Tables that are in memory: pandas's frames, and through narwhals any other library's."""

import numbers
from typing import Any

import narwhals as nw
import pandas as pd
import pyarrow as pa

from jaxtrain._base import InputError
from jaxtrain._tables._header import check_distinct
from jaxtrain._tables._table import UNNAMED, Table


def is_frame(source: Any) -> bool:
    if isinstance(source, pd.Series | pd.DataFrame | pa.RecordBatch):
        return True
    return isinstance(nw.from_native(source, pass_through=True), nw.DataFrame | nw.LazyFrame)


def frame_table(source: Any, name: str) -> Table:
    if isinstance(source, pd.Series | pd.DataFrame):
        return _from_pandas(pd.DataFrame(source), name)
    if isinstance(source, pa.Table | pa.RecordBatch):
        return arrow_table(pa.table(source), name)
    frame = nw.from_native(source)
    eager = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    return arrow_table(eager.to_arrow(), name)


def arrow_table(stored: pa.Table, name: str) -> Table:
    if not stored.num_rows or not stored.num_columns:
        raise InputError(f"{name} has no rows of data.")
    labels = [x.strip().replace("__index_level_", UNNAMED) for x in stored.column_names]
    labels = [x.rstrip("_") if x.startswith(UNNAMED) else x for x in labels]
    columns = dict(zip(check_distinct(name, labels), stored.columns, strict=True))
    for label, field in zip(labels, stored.schema, strict=True):
        if "pandas.period" in f"{field.type}{field.metadata}":
            periods = stored.select([field.name]).to_pandas().reset_index()[field.name]
            columns[label] = _to_arrow(periods)
        elif pa.types.is_string_view(field.type):  # Few of Arrow's functions take it.
            columns[label] = columns[label].cast(pa.large_string())
    return Table(name, columns, _row_number)


def _from_pandas(frame: pd.DataFrame, name: str) -> Table:
    """The index becomes columns, unless it only numbers the rows."""
    labels = ["/".join(map(str, c)) if isinstance(c, tuple) else str(c).strip() for c in frame]
    columns = [frame.iloc[:, n] for n in range(len(labels))]
    headed = not (isinstance(frame.columns, pd.RangeIndex) and frame.columns.start == 0)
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
    has_integer_labels = headed and any(isinstance(label, numbers.Integral) for label in frame)
    return Table(
        name,
        arrays,
        _row_number,
        headed=headed,
        has_integer_labels=has_integer_labels,
        keys=tuple(keys),
    )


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
