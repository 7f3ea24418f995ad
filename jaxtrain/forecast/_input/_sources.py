"""Opening whatever a user gives as data."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxtrain._base import InputError, InputTypeError, local_path
from jaxtrain._tables import (
    TABLE_SUFFIXES,
    Notation,
    Table,
    evident_decimal,
    frame_table,
    read_start,
    read_table,
    suffix_of,
)
from jaxtrain.forecast._input._sequences import Sequences, from_arrays, read_json_lines, read_tsf
from jaxtrain.forecast._panel import offsets_of

IN_MEMORY = "the data"
ID_COLUMN = "unique_id"


def open_source(source: Any, given: Notation, usual: Notation) -> Table | Sequences:
    opened = _open(source, given, usual)
    if isinstance(opened, Table):
        return dataclasses.replace(opened, given=given, usual=usual)
    starts = opened.starts and dataclasses.replace(opened.starts, given=given, usual=usual)
    return dataclasses.replace(opened, starts=starts)


def _open(source: Any, given: Notation, usual: Notation) -> Table | Sequences:
    if isinstance(source, str | os.PathLike):
        return _open_path(local_path(source), given, usual)
    if isinstance(source, Mapping) and source and all(map(_is_dated, source.values())):
        source = pd.concat(source, names=[ID_COLUMN, "ds"]).rename("y")
    if isinstance(source, pd.Series | pd.DataFrame):
        return frame_table(pd.DataFrame(source), IN_MEMORY)
    if isinstance(source, Mapping):
        return from_arrays(IN_MEMORY, source)
    if isinstance(source, list | tuple):
        several = any(np.ndim(item) for item in source[:1])
        return from_arrays(IN_MEMORY, dict(enumerate(source if several else [source])))
    if not hasattr(source, "__array__"):
        raise InputTypeError(
            "The data must be a path, a pandas frame or series, an array, or a list or dict of "
            f"arrays; got {type(source).__name__}."
        )
    array = np.asanyarray(source)
    if array.ndim not in (1, 2):
        raise InputError(f"An array must have shape (time,) or (time, series); got {array.shape}.")
    return from_arrays(IN_MEMORY, dict(enumerate(np.atleast_2d(array.T))))


def _is_dated(series: Any) -> bool:
    dates = pd.DatetimeIndex | pd.PeriodIndex
    return isinstance(series, pd.Series) and isinstance(series.index, dates)


def _open_path(path: Path, given: Notation, usual: Notation) -> Table | Sequences:
    if path.is_dir():
        return _read_folder(path, given, usual)
    start = read_start(path, 1 << 14).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \r\n")
    if suffix_of(path) in (".json", ".jsonl", ".ndjson") or start.startswith(b'{"'):
        return read_json_lines(path)
    if suffix_of(path) == ".tsf" or b"\n@attribute " in start:
        return read_tsf(path)
    return read_table(path, given, usual)


def _read_folder(folder: Path, given: Notation, usual: Notation) -> Table:
    """Stack the folder's tables, with the name of each file as the id of its rows."""
    paths = [
        path
        for path in sorted(folder.iterdir())
        if suffix_of(path) in TABLE_SUFFIXES
        and path.is_file()
        and not path.name.lower().startswith((".", "~$", "readme", "licen"))
    ]
    if not paths:
        raise InputError(f"{folder} has no CSV, Parquet or Excel files. Give the file to read.")
    tables = [read_table(path, given, usual) for path in paths]
    offsets = offsets_of(np.array([len(table) for table in tables]))
    files = np.repeat(np.arange(len(paths), dtype=np.int32), np.diff(offsets))
    columns = {
        name: _stack(
            [table.columns[table.require(name, f"as in {paths[0].name}")] for table in tables]
        )
        for name in tables[0].columns
    }
    if tables[0].find(ID_COLUMN) is None:
        stems = [path.name[: path.name.lower().rindex(suffix_of(path))] for path in paths]
        columns[ID_COLUMN] = pa.chunked_array([pa.DictionaryArray.from_arrays(files, stems)])
    places = [table.place for table in tables]

    def place(row: int) -> str:
        return f"{places[files[row]](row - offsets[files[row]])} of {paths[files[row]].name}"

    plain_points = all(table.plain_points for table in tables)
    stacked = Table(str(folder), columns, place, plain_points=plain_points)
    return dataclasses.replace(stacked, evident_decimal=evident_decimal(stacked))


def _stack(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    if len({column.type for column in columns}) > 1:
        columns = [column.cast(pa.string()) for column in columns]
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks])
