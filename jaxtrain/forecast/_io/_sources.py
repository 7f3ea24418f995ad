"""Opening whatever a user gives as data."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, InputTypeError, local_path
from jaxtrain._tables import (
    Notation,
    Table,
    column_kind,
    frame_table,
    is_frame,
    read_partitioned,
    read_table,
)
from jaxtrain._text import File, encoding_of, unpacked
from jaxtrain.forecast._io import _folders, _gluonts
from jaxtrain.forecast._io._folders import ID_COLUMN
from jaxtrain.forecast._io._sequences import Entry, Sequences, from_arrays, read_tsf

IN_MEMORY = "the data"


def open_source(source: Any, given: Notation, usual: Notation) -> Table | Sequences:
    if isinstance(source, str | os.PathLike):
        opened = _open_path(File.at(local_path(source)), given, usual)
    else:
        opened = _open_object(source)
    if isinstance(opened, Table):
        return dataclasses.replace(opened, given=given, usual=usual)
    starts = opened.starts and dataclasses.replace(opened.starts, given=given, usual=usual)
    return dataclasses.replace(opened, starts=starts)


def files_of(*sources: Any) -> Iterator[Path]:
    """Yield the files that reading these sources may open."""
    for path in (local_path(x) for x in sources if isinstance(x, str | os.PathLike)):
        yield from (path, *(path.parent / x for x in _gluonts.METADATA))
        if path.is_dir():
            yield from (path / x for x in _gluonts.METADATA)
            with contextlib.suppress(InputError):
                found = _folders.contents_of(File.at(path))
                yield from (found.folder.path / part for part in (*found.data, *found.doubtful))


def _open_object(source: Any) -> Table | Sequences:
    if isinstance(source, Table | Sequences):
        return source
    if isinstance(source, Mapping) and source and all(map(_is_dated, source.values())):
        source = pd.concat(source, names=[ID_COLUMN, "ds"]).rename("y")
    if is_frame(source):
        table = frame_table(source, IN_MEMORY)
        if not _gluonts.has_whole_series(table):
            return table
        return _gluonts.data_set(IN_MEMORY, _gluonts.entries_of_table(table))
    if isinstance(source, Mapping):
        return from_arrays(IN_MEMORY, source)
    if isinstance(source, list | tuple):
        if source and isinstance(source[0], Mapping):
            items = ((f"item {n}", item) for n, item in enumerate(source, 1))
            return _gluonts.data_set(IN_MEMORY, _gluonts.entries_of(IN_MEMORY, items))
        several = any(np.ndim(item) for item in source[:1])
        return from_arrays(IN_MEMORY, _by_position(source if several else [source]))
    if not hasattr(source, "__array__"):
        raise InputTypeError(
            "The data must be a path, a frame or series, an array, or a list or dict of arrays; "
            f"got {type(source).__name__}."
        )
    array = np.asanyarray(source)
    if array.ndim not in (1, 2):
        raise InputError(f"An array must have shape (time,) or (time, series); got {array.shape}.")
    return from_arrays(IN_MEMORY, _by_position(np.atleast_2d(array.T)))


def _by_position(arrays: Iterable[Any]) -> dict[str, Any]:
    return {str(position): array for position, array in enumerate(arrays)}


def _is_dated(series: Any) -> bool:
    dates = pd.DatetimeIndex | pd.PeriodIndex
    return isinstance(series, pd.Series) and isinstance(series.index, dates)


def _open_path(source: File, given: Notation, usual: Notation) -> Table | Sequences:
    with unpacked(source) as opened:
        if opened.path.is_dir():
            return _open_folder(opened, given, usual, is_archive=not source.path.is_dir())
        content = _read_file(opened, given, usual)
    if isinstance(content, list):
        freq = _gluonts.freq_in_metadata(source.path.parent)
        return _gluonts.data_set(source.name, content, freq)
    return content


def _open_folder(
    top: File, given: Notation, usual: Notation, *, is_archive: bool
) -> Table | Sequences:
    found = _folders.contents_of(top)
    folder = found.folder
    if _folders.are_one_table(found.data):
        _folders.warn_of_left_out(folder, found.others + found.doubtful)
        return read_partitioned(folder, found.data)
    read = {part: _read_file(folder / part, given, usual) for part in found.data}
    for part in found.doubtful:
        with contextlib.suppress(InputError):  # It is prose, and is named below.
            content = _read_file(folder / part, given, usual)
            if _have_same_columns(content, read[found.data[0]]):
                read[part] = content
    _folders.warn_of_left_out(folder, [x for x in found.others + found.doubtful if x not in read])
    parts = sorted(read)
    contents = [read[part] for part in parts]
    if len(parts) == 1 and isinstance(contents[0], Sequences):
        return contents[0]
    if tables := _all_of(Table, contents):
        if len(tables) == 1 and is_archive:
            return tables[0]
        return _folders.series_a_file(folder, [folder / part for part in parts], tables)
    if not (records := _all_of(list, contents)):
        raise InputError(f"The files of {folder.name} can't be read together. Give one.")
    freq = _gluonts.freq_in_metadata(folder.path)
    return _gluonts.data_set(folder.name, [x for each in records for x in each], freq)


def _have_same_columns(one: Any, other: Any) -> bool:
    if not isinstance(one, Table) or not isinstance(other, Table):
        return False
    has_numbers = any(column_kind(one, column) == "number" for column in one.columns)
    return has_numbers and all(map(one.find, other.columns))


def _all_of(kind: type, contents: list[Any]) -> list[Any]:
    return contents if all(isinstance(content, kind) for content in contents) else []


def _read_file(packed: File, given: Notation, usual: Notation) -> Table | Sequences | list[Entry]:
    encoding = given.encoding or usual.encoding
    with unpacked(packed) as file:
        with file.path.open("rb") as stream:
            head = stream.read(1 << 14)
        start = head.decode(encoding_of(head, encoding), "replace")
        if file.suffix in _gluonts.JSON or start.lstrip().startswith('{"'):
            return _gluonts.read_json_lines(file, encoding)
        if file.suffix == ".tsf" or "\n@attribute " in start:
            return read_tsf(file, encoding)
        table = read_table(file, given, usual)
    return _gluonts.entries_of_table(table) if _gluonts.has_whole_series(table) else table
