"""Text tables with any delimiter."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxtrain._base import InputError
from jaxtrain._tables._header import SAMPLE_ROWS, assemble, columns_of, find_header
from jaxtrain._tables._numbers import is_number
from jaxtrain._tables._table import Table
from jaxtrain._text import decode, read_text

# Commas come last because they are also decimal marks.
_DELIMITERS = "\t;|,"
_BLOCK = 1 << 22


def read_delimited(path: Path, decimal: str | None) -> Table:
    """Read every cell as text. A large UTF-8 file is streamed, and is never whole in memory."""
    name = str(path)
    head = read_start(path, _BLOCK)
    if len(head) == _BLOCK and b"\0" not in head and b"\n" in head:
        start = decode(head[: head.rfind(b"\n") + 1], name)
        delimiter = _delimiter(name, start, decimal)
        if table := _read_regular(name, start, delimiter, lambda: _stream(path)):
            return table
    text = read_text(path)
    delimiter = _delimiter(name, text[:_BLOCK], decimal)
    table = _read_regular(name, text[:_BLOCK], delimiter, lambda: pa.BufferReader(text.encode()))
    return table or _read_ragged(name, text, delimiter)


def _stream(path: Path) -> pa.NativeFile:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return pa.input_stream(path, compression="gzip" if gzipped else None)


def read_start(path: Path, size: int) -> bytes:
    """Return the first bytes, unpacked. A pipe, or a file that fails, is left for a full read."""
    if not path.is_file():
        return b""
    try:
        with _stream(path) as stream:
            return stream.read(size)
    except OSError:
        return b""


def _rows(
    name: str, text: str, delimiter: str, limit: int | None = None, *, strict: bool = False
) -> tuple[list[list[str]], list[int]]:
    """Return the rows, and the line on which each starts."""
    lines = io.StringIO(text) if limit is None else (m[0] for m in re.finditer(".*\n|.+", text))
    if delimiter == " ":
        lines = (line.strip() for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    rows, starts = [], [1]
    try:
        for row in itertools.islice(reader, limit):
            rows.append(row)
            starts.append(reader.line_num + 1)
    except csv.Error as error:
        raise InputError(
            f"{name}, line {starts[-1]}: this row cannot be read ({error}). Check its quotes."
        ) from None
    return rows, starts


def _delimiter(name: str, text: str, decimal: str | None) -> str:
    """Return the delimiter that splits the longest run of lines."""
    lines = text.split("\n", SAMPLE_ROWS)[:SAMPLE_ROWS]
    lines = [re.sub(r'"[^"]*"', "x", line[:2000]).strip(" ") for line in lines if line.strip()]

    def longest_run(delimiter: str) -> int:
        runs = itertools.groupby(delimiter in line for line in lines)
        return max((len(list(run)) for split, run in runs if split), default=0)

    delimiter = max(_DELIMITERS, key=longest_run)
    if not longest_run(delimiter):
        widths = {len(line.split()) for line in lines}
        if len(widths) != 1 or widths == {1}:
            return ","
        delimiter = " "
    # One column of numbers such as 1,5 or 1 234 looks like several columns.
    split = [line for line in lines[1:] if delimiter in line]
    if delimiter not in ", " or not all(map(is_number, split)):
        return delimiter
    lone_header = delimiter not in lines[0] and not is_number(lines[0])
    if lone_header or decimal == delimiter:
        return ";"
    is_one_cell = is_number(lines[0]) or delimiter == " " or ", " in lines[0]
    if split and is_one_cell and decimal is None:
        raise InputError(
            f"{name}: a line such as {split[0]!r} could be one number or several. If it is one, "
            "give the file a header of one word. If it is several, give --decimal '.'."
        )
    return delimiter


def _read_regular(
    name: str, start: str, delimiter: str, open_stream: Callable[[], pa.NativeFile]
) -> Table | None:
    """Read with Arrow. Returns None for what only the csv module can read or explain."""
    rows, lines = _rows(name, start, delimiter, SAMPLE_ROWS)
    header, first = find_header(rows)
    spaced = f'{delimiter} "' in start
    if first == len(rows) or delimiter == " " or spaced or lines[-1] != len(rows) + 1:
        return None
    names = [str(n) for n in range(max(len(rows[first]), len(header or ())))]
    try:
        with open_stream() as stream:
            batches = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    column_names=names, skip_rows=first, block_size=_BLOCK, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter, ignore_empty_lines=False, newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
            columns = _gather(batches)
    except (pa.ArrowInvalid, OSError):
        return None
    # A quote that is never closed swallows the rest of the file into one cell.
    if not len(columns[-1]) or "\n" in (columns[-1][-1].as_py() or ""):
        return None
    table = assemble(name, header, columns, range(first + 1, first + 1 + len(columns[0])), "line")
    return dataclasses.replace(table, plain_points=delimiter == ",")


def _gather(batches: pyarrow.csv.CSVStreamingReader) -> list[pa.ChunkedArray]:
    """Join the batches. Long columns that repeat themselves, as ids and dates do, are encoded."""
    chunks: list[list[pa.Array]] = [[] for _ in batches.schema]
    repeats: list[bool] = []
    for batch in batches:
        repeats = repeats or [
            len(values) > 20_000 and len(values.unique()) < len(values) / 2 for values in batch
        ]
        for column, values, encode in zip(chunks, batch, repeats, strict=True):
            column.append(pc.dictionary_encode(values) if encode else values)
    return [pa.chunked_array(column or [[]], None if column else pa.string()) for column in chunks]


def _read_ragged(name: str, text: str, delimiter: str) -> Table:
    rows, lines = _rows(name, text, delimiter, strict=text.count('"') % 2 == 1)
    header, first = find_header(rows[:SAMPLE_ROWS])
    for row, line in zip(rows[first:], lines[first:], strict=False):
        if header and any(cell.strip() for cell in row[len(header) :]):
            raise InputError(
                f"{name}, line {line}: this row has {len(row)} cells, but the header has "
                f"{len(header)}. Put quotes round a value that has a {delimiter!r} in it."
            )
    columns = columns_of([[""] * len(header or ()), *rows[first:]])
    table = assemble(name, header, [values[1:] for values in columns], lines[first:], "line")
    return dataclasses.replace(table, plain_points=delimiter in ", ")
