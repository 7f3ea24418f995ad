"""Reading Parquet and Arrow data that is too large for memory, as panels of whole series.

The rows are only dealt out to pieces here. The ordinary reader then makes each piece's panel, so
it puts the rows in order, finds gaps and duplicates, and refuses what it always does.
"""

import array
import dataclasses
import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxtrain._base import InputError, local_path, scratch_folder, some, writing
from jaxtrain._tables import (
    ARROW,
    PARQUET,
    ColumnarFile,
    Notation,
    Table,
    column_kind,
    evident_decimal,
    fold,
    names_an_id,
    read_numbers,
)
from jaxtrain._text import File
from jaxtrain.forecast._io import _folders, _gluonts
from jaxtrain.forecast._io._layout import Layout, work_out
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._io._read import read_panel
from jaxtrain.forecast._io._sequences import ID, START, TARGET, Entry
from jaxtrain.forecast._io._spacing import ticks_for
from jaxtrain.forecast._io._time_columns import read_time_columns
from jaxtrain.forecast._series._frequency import Frequency
from jaxtrain.forecast._series._panel import Panel

_CELLS_IN_A_PIECE = 1 << 20
_FILES_TO_SURVEY = 32
_ROW = " row"  # Counted over all the files. No column of a table starts with a space.


def read_in_pieces(source: Any, options: DataOptions) -> Iterator[Panel]:
    """Yield the series of any data, each whole and once. Only large columnar data is cut up."""
    files = _Files.at(source)
    if files is None or sum(x.size[1] for x in files.each) <= _CELLS_IN_A_PIECE:
        yield read_panel(source, options)
        return
    if _gluonts.has_whole_series(files.head(0, 1)):
        yield from _from_records(files, options)
        return
    notation = Notation(decimal=options.decimal, date_format=options.date_format)
    sample = dataclasses.replace(files.sample(), given=notation)
    layout = work_out(sample, options, {})
    files = dataclasses.replace(files, keys=sample.keys)
    if layout.kind == "rows":
        tables = _by_rows(files, layout)
    elif layout.id:
        tables = _by_ids(files, layout)
    else:
        _refuse_hidden_ids(sample, layout, options)
        tables = _by_columns(files, layout)
    frequencies, decimal = set(), evident_decimal(sample)  # One column may show it for the others.
    until, has_gaps = None, False
    for table in tables:
        own = dataclasses.replace(table, evident_decimal=decimal)
        panel = read_panel(own, _settled(options, layout, table), until=until)
        if until is None and panel.schema.get("absent") == "zero" and layout.id and layout.time:
            if has_gaps:
                raise InputError(
                    f"{files.name}: only some of its series seem to have no rows for their zeros. "
                    "Give --absent zero or --absent missing."
                )
            options = dataclasses.replace(options, absent="zero")
            until = _last_tick(files, layout, notation, panel.clock.step)
            panel = read_panel(own, _settled(options, layout, table), until=until)
        has_gaps |= bool(np.isnan(panel.values).any())
        frequencies.add(str(panel.clock.step))
        if len(frequencies) > 1:
            raise InputError(
                f"{files.name}: its series seem to have the steps {some(sorted(frequencies))}. "
                "Give --freq if rows are only missing, or else make a data set of each."
            )
        yield panel


@dataclasses.dataclass(frozen=True)
class _Files:
    """A file, or those of a folder. `keys` are the columns that their paths stand for."""

    source: File
    each: list[ColumnarFile]
    parts: list[Path]
    keys: tuple[str, ...] = ()

    @classmethod
    def at(cls, source: Any) -> "_Files | None":
        """Return None unless it is all Parquet or Arrow."""
        if not isinstance(source, str | os.PathLike):
            return None
        top, parts = File.at(local_path(source)), [Path()]
        if top.path.is_dir():
            found = _folders.contents_of(top)
            top, parts = found.folder, found.data
        files = [top / part if part.name else top for part in parts]
        if not all(x.path.suffix.lower() in (*PARQUET, *ARROW) and x.path.is_file() for x in files):
            return None
        pairs = zip(map(ColumnarFile, files), parts, strict=True)
        kept = [(file, part) for file, part in pairs if file.size[0]]
        return cls(top, [file for file, _ in kept], [part for _, part in kept])

    @property
    def name(self) -> str:
        return self.source.name

    def head(self, index: int, cells: int) -> Table:
        return next(self.each[index].pieces(cells))

    def sample(self) -> Table:
        """Return the first rows of some of the files, as the ordinary reader would join them."""
        chosen = np.unique(np.linspace(0, len(self.each) - 1, _FILES_TO_SURVEY).astype(int))
        heads = [self.head(index, _CELLS_IN_A_PIECE // len(chosen)) for index in chosen]
        if not self.parts[0].name:
            return heads[0]
        if not _folders.are_one_table(self.parts):
            return _folders.series_a_file(self.source, [self.each[x].file for x in chosen], heads)
        keys = tuple(dict.fromkeys(key for part in self.parts for key in _partitions(part)))
        keyed = dataclasses.replace(self, keys=keys)
        tables = [pa.table(keyed._with_keys(x, y)) for x, y in zip(chosen, heads, strict=True)]
        return dataclasses.replace(keyed.table(tables), place=heads[0].place)

    def pieces(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield all the rows in order, with these columns and their numbers."""
        first, stored = 0, [name for name in columns if name not in self.keys]
        for index, file in enumerate(self.each):
            for piece in file.pieces(_CELLS_IN_A_PIECE, stored):
                purpose = f"as in {self.each[0].file.name}"
                own = {name: piece.columns[piece.require(name, purpose)] for name in stored}
                keyed = self._with_keys(index, dataclasses.replace(piece, columns=own))
                numbers = np.arange(first, first + len(piece))
                yield pa.table({name: keyed[name] for name in columns} | {_ROW: numbers})
                first += len(piece)

    def table(self, pieces: Iterable[pa.Table]) -> Table:
        """Join pieces. A message about one of the rows says where it is in the files."""
        try:
            joined = pa.concat_tables(pieces, promote_options="permissive")
        except pa.ArrowException as error:
            raise self.mismatch(error) from None
        columns = dict(zip(joined.column_names, joined.columns, strict=True))
        numbers = columns.pop(_ROW, None)

        def place(row: int) -> str:
            index, own = self.locate(numbers[int(row)].as_py())
            return f"row {own + 1}" + (f" of {self.parts[index]}" if self.parts[0].name else "")

        keys = tuple(key for key in self.keys if key in columns)
        return Table(self.name, columns, place, keys=keys, pieces=keys, untyped=frozenset(keys))

    def locate(self, numbers: Any) -> tuple[Any, Any]:
        """Return the file of each of these rows, and its number there."""
        starts = np.cumsum([0, *(file.size[0] for file in self.each)])
        index = starts.searchsorted(numbers, "right") - 1
        return index, numbers - starts[index]

    def mismatch(self, error: Exception) -> InputError:
        return InputError(
            f"{self.name}: its files have columns of different types ({error}). Write them alike."
        )

    def _with_keys(self, index: int, piece: Table) -> dict[str, Any]:
        values = {_folders.ID_COLUMN: self.each[index].file.stem}
        if _folders.are_one_table(self.parts[index : index + 1]):
            values |= _partitions(self.parts[index])
        keys = {x: pa.repeat(pa.scalar(values.get(x), pa.string()), len(piece)) for x in self.keys}
        return keys | {x: _decoded(y) for x, y in piece.columns.items() if x not in keys}


def _partitions(part: Path) -> dict[str, Any]:
    pairs = (folder.partition("=") for folder in part.parent.parts)
    return {x: None if y == "__HIVE_DEFAULT_PARTITION__" else unquote(y) for x, _, y in pairs}


def _decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A few rows would otherwise carry the whole of their dictionary."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _settled(options: DataOptions, layout: Layout, table: Table) -> DataOptions:
    """Return options that leave nothing about the columns for a piece to decide."""
    if layout.kind == "rows":
        return dataclasses.replace(options, layout="rows", id=layout.id or (ID,))
    target = tuple(name for name in layout.target if name in table.columns)
    time = "+".join(layout.time) or None
    return dataclasses.replace(options, layout=layout.kind, id=layout.id, time=time, target=target)


def _last_tick(files: _Files, layout: Layout, notation: Notation, step: Frequency) -> int:
    """Return the last time that has a value, which a piece of slow sellers may not show."""
    ticks = []
    for piece in files.pieces([*layout.time, *layout.target]):
        table = dataclasses.replace(files.table([piece]), given=notation)
        times = read_time_columns(table, layout.time)
        has_value = ~np.isnan(read_numbers(table, layout.target[0]))
        ticks += np.sort(ticks_for(step, times)[times.codes[has_value]])[-1:].tolist()
    return max(ticks)


def _from_records(files: _Files, options: DataOptions) -> Iterator[Panel]:
    """Each row has a list of values, and is a series of its own."""
    folder = files.source.path if files.parts[0].name else files.source.path.parent
    freq, records = _gluonts.freq_in_metadata(folder), itertools.count()
    wanted = (ID, START, TARGET, f"{TARGET}._np_shape", "freq")
    for file in files.each:
        entries: list[Entry] = []
        cells = 0
        for piece in file.pieces(_CELLS_IN_A_PIECE, wanted):
            piece.require(TARGET, f"as in {files.each[0].file.name}")
            numbers = pa.chunked_array([list(itertools.islice(records, len(piece)))])
            if not piece.find(ID):
                piece = dataclasses.replace(piece, columns=piece.columns | {ID: numbers})
            for entry in _gluonts.entries_of_table(piece):
                if cells >= _CELLS_IN_A_PIECE // 2 and not entry.row:
                    yield read_panel(_gluonts.data_set(file.file.name, entries, freq), options)
                    entries, cells = [], 0
                entries.append(entry)
                cells += len(entry.steps[TARGET])
        if cells:
            yield read_panel(_gluonts.data_set(file.file.name, entries, freq), options)


def _by_rows(files: _Files, layout: Layout) -> Iterator[Table]:
    for piece in files.pieces([*layout.id, *layout.target]):
        yield files.table([piece if layout.id else piece.add_column(0, ID, piece[_ROW])])


def _by_columns(files: _Files, layout: Layout) -> Iterator[Table]:
    """Each column is a series, so the files are read once for each few of them."""
    if not layout.time and len(files.each) > 1:
        raise _unordered(files)
    at_once = max(_CELLS_IN_A_PIECE // sum(file.size[0] for file in files.each), 1)
    for start in range(0, len(layout.target), at_once):
        yield files.table(files.pieces([*layout.time, *layout.target[start : start + at_once]]))


def _by_ids(files: _Files, layout: Layout) -> Iterator[Table]:
    """Deal the rows out by their ids, through a file, so that they may come in any order."""
    columns = [*layout.id, *layout.time, *layout.target]
    count = math.ceil(sum(x.size[0] for x in files.each) * len(columns) / _CELLS_IN_A_PIECE)
    spans = [array.array("q") for _ in range(count)]  # Where each pile's rows start and stop.
    folder, types = scratch_folder(), None
    with tempfile.TemporaryFile(dir=folder) as scratch:
        for piece in files.pieces(columns):
            types = types or piece.select(layout.id).schema
            piles = _hashes(files, piece.select(layout.id), types) % count
            order = np.argsort(piles, kind="stable")
            used, starts = np.unique(piles[order], return_index=True)
            for pile, rows in zip(used, np.split(order, starts[1:]), strict=True):
                spans[pile].append(scratch.tell())
                with writing(folder), pa.ipc.new_stream(scratch, piece.schema) as writer:
                    writer.write(piece.take(rows))
                spans[pile].append(scratch.tell())
        for own in filter(None, spans):
            pieces = []
            for start, stop in zip(own[::2], own[1::2], strict=True):
                scratch.seek(start)
                pieces.append(pa.ipc.open_stream(scratch.read(stop - start)).read_all())
            table = files.table(pieces)
            if not layout.time:
                _check_in_one_file(files, table, layout, pieces)
            yield table


def _hashes(files: _Files, ids: pa.Table, types: pa.Schema) -> np.ndarray:
    """Return a number for each row, which is the same for ids that may be of one series."""
    try:
        table = files.table([ids.cast(types)])
    except pa.ArrowException as error:
        raise files.mismatch(error) from None
    hashes = np.zeros(len(table), np.uint64)
    for column in table.columns:
        codes, labels = table.labels(column)
        plain = np.array([label.lower().rstrip(".") for label in labels], object)
        hashes = hashes * np.uint64(31) + pd.util.hash_array(plain)[codes]
    return hashes


def _check_in_one_file(files: _Files, table: Table, layout: Layout, pieces: list[pa.Table]) -> None:
    index, _ = files.locate(np.concatenate([piece[_ROW].to_numpy() for piece in pieces]))
    located = dataclasses.replace(table, columns=table.columns | {_ROW: pa.chunked_array([index])})
    if located.count(*layout.id, _ROW) > located.count(*layout.id):
        raise _unordered(files)


def _unordered(files: _Files) -> InputError:
    return InputError(
        f"{files.name}: a series goes on from one file to another, and no time says in which "
        "order. Add a column of times or steps, and name it with --time."
    )


def _refuse_hidden_ids(sample: Table, layout: Layout, options: DataOptions) -> None:
    """The first rows may all be of one series, and so not show which column tells them apart."""
    for column in () if options.layout else sample.columns:
        is_label = names_an_id(column) or fold(column).endswith("_id")
        if column not in layout.time and (is_label or column_kind(sample, column) == "text"):
            raise InputError(
                f"{sample.name} is too large to look through for its ids. If {column!r} tells its "
                f"series apart, give --id {column}. If each column is a series, give --layout "
                f"{layout.kind}."
            )
