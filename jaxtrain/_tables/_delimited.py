"""Text tables with any delimiter."""

import csv
import dataclasses
import io
import itertools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jaxtrain._base import InputError, check_memory
from jaxtrain._tables._damage import count_in_rows, refuse_if_cut_short, refuse_stray_quotes
from jaxtrain._tables._formulas import unescaped
from jaxtrain._tables._header import SAMPLE_ROWS, assemble, columns_of, find_header
from jaxtrain._tables._kinds import cell_kind
from jaxtrain._tables._numbers import is_number
from jaxtrain._tables._table import Table
from jaxtrain._text import File, decode, encoding_of, read_text

# Commas come last because they are also decimal marks.
_DELIMITERS = "\t;|,"
_BLOCK = 1 << 22
_COPIES_WHEN_WHOLE = 3  # As bytes, as text and as cells.


def read_delimited(file: File, decimal: str | None, encoding: str | None) -> Table:
    """Read a plain file's cells as text. A large UTF-8 one is streamed, and is never whole."""
    name, size, table = file.name, file.path.stat().st_size, None
    check_memory(size / 2, f"Reading {name}", "Give a part of it.")
    with file.path.open("rb") as stream:
        head = stream.read(_BLOCK).rpartition(b"\n")[0]
        stream.seek(max(size - 1, 0))
        has_line_end = stream.read() in b"\r\n"
    if size > _BLOCK and head and encoding_of(head, encoding) in ("utf-8", "utf-8-sig"):
        start = decode(head, name)
        delimiter = _delimiter(name, start, decimal)
        with pa.OSFile(str(file.path)) as source:
            table = _read_regular(name, start, delimiter, source)
    if table is None:
        mend = "Save it as UTF-8 with as many cells in each row, or as Parquet."
        check_memory(_COPIES_WHEN_WHOLE * size, f"Reading {name}", mend)
        text = read_text(file, encoding)
        start, has_line_end = text[:_BLOCK], text.endswith("\n")
        delimiter = _delimiter(name, start, decimal)
        table = _read_regular(name, start, delimiter, pa.BufferReader(text.encode()))
        table = table or _read_ragged(name, text, delimiter)
    refuse_stray_quotes(table, delimiter)
    if not has_line_end:
        refuse_if_cut_short(table)
    columns = {unescaped(label): values for label, values in table.columns.items()}
    return dataclasses.replace(table, columns=columns, is_csv=True, plain_points=delimiter in ", ")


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
    if delimiter not in ", " or not all(cell_kind(x) in ("number", "percent") for x in split):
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


def _read_regular(name: str, start: str, delimiter: str, source: pa.NativeFile) -> Table | None:
    """Read with Arrow. Returns None for what only the csv module can read or explain."""
    rows, lines = _rows(name, start, delimiter, SAMPLE_ROWS)
    header, first = find_header(rows)
    spaced = f'{delimiter} "' in start
    if first == len(rows) or delimiter == " " or spaced or lines[-1] != len(rows) + 1:
        return None
    names = [str(n) for n in range(max(len(rows[first]), len(header or ())))]
    reading = pyarrow.csv.ReadOptions(
        column_names=names, skip_rows=first, block_size=_BLOCK, use_threads=False
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=delimiter, ignore_empty_lines=False, newlines_in_values=True
    )
    # Ids and dates repeat themselves, and so take little memory as dictionaries.
    types = dict.fromkeys(names, pa.dictionary(pa.int32(), pa.string()))
    cells = pyarrow.csv.ConvertOptions(
        column_types=types, null_values=[""], strings_can_be_null=True
    )
    try:
        columns = pyarrow.csv.read_csv(source, reading, parsing, cells).columns
    except (pa.ArrowInvalid, OSError):
        return None
    # A quote that is never closed swallows the rest of the file into one cell.
    if not len(columns[-1]) or "\n" in (columns[-1][-1].as_py() or ""):
        return None
    starts: Any = range(1, first + len(columns[0]) + 1)
    if (breaks := count_in_rows(columns, "\n")).any():
        starts += np.concatenate([np.zeros(first + 1, int), np.cumsum(breaks[:-1])])
    return assemble(name, rows[:first], header, columns, starts, "line")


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
    return assemble(name, rows[:first], header, [x[1:] for x in columns], lines, "line")
