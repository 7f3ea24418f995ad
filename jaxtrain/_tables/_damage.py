"""Refusing a text table that could be parsed, but is not what was written."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._base import InputError
from jaxtrain._tables._kinds import cell_kind, column_kind
from jaxtrain._tables._numbers import is_number
from jaxtrain._tables._table import Table, as_text

_FEWEST_ROWS, _ROWS_TO_COMPARE = 8, 40
_FRACTION = re.compile(r"[.,]\d\d?$|[.,]\d{4,}$|\.\d{3}$|\.\d+[eE]")


def count_in_rows(columns: Iterable[pa.ChunkedArray], text: str) -> np.ndarray:
    """Count `text` in each row's cells. The result may be a lone 0 if there is none."""
    counts = np.zeros(1, np.int32)
    for values in columns:
        # Looking through the bytes is many times quicker than counting in each cell.
        distinct = (getattr(chunk, "dictionary", chunk) for chunk in values.chunks)
        if any(text.encode() in bytes(chunk.buffers()[2] or b"") for chunk in distinct):
            found = pc.count_substring(values.cast(pa.string()), text)
            counts = counts + found.fill_null(0).to_numpy()
    return counts


def refuse_stray_quotes(table: Table, delimiter: str) -> None:
    """Two stray quotes make one cell of all the rows between them."""
    breaks = count_in_rows(table.columns.values(), "\n")
    if not breaks.any():
        return
    delimiters = count_in_rows(table.columns.values(), delimiter)
    rows = np.flatnonzero((breaks > 0) & (delimiters > 0))
    kinds = [column_kind(table, column) for column in table.columns]
    cells = [values.take(rows).to_pylist() for values in table.columns.values()]
    for row, *texts in zip(rows, *cells, strict=True):
        lines = delimiter.join(text or "" for text in texts).split("\n")
        if sum(_is_row(line.split(delimiter), kinds) for line in lines) > 1:
            raise InputError(
                f"{table.name}, {table.place(row)}: a quote opens here that makes the next "
                f"{breaks[row]} lines part of one cell, though they are rows. Remove the quote."
            )


def _is_row(cells: Sequence[str], kinds: Sequence[str]) -> bool:
    """Whether a line has dates and numbers just where the table's rows have them."""
    places = [n for n, kind in enumerate(kinds) if kind not in ("text", "empty")]
    if not places or len(cells) <= max(places[-1], 1):
        return False
    found = [cell_kind(cells[n]) for n in places]
    return "text" not in found and any(kind != "empty" for kind in found)


def refuse_if_cut_short(table: Table) -> None:
    """A download that broke off ends in a number that has lost some of its whole digits."""
    last_column = list(table.columns.values())[-1]
    *above, last = as_text(last_column[-_ROWS_TO_COMPARE:]).to_pylist()
    has_fraction = _FRACTION.search(last)
    if len(above) < _FEWEST_ROWS or has_fraction or not all(map(is_number, (*above, last))):
        return
    wholes = [_whole_part(number) for number in above]
    low, high, kept = min(wholes), max(wholes), _whole_part(last)
    # It is far below the others, and would be like them with more digits.
    if 0 < kept <= low / 5 and any(low / 1.5 <= kept * 10**n <= high * 1.5 for n in range(1, 20)):
        raise InputError(
            f"{table.name}, {table.place(len(table) - 1)}: the file seems to be cut short. It has "
            f"no line end, and ends in {last!r} below values such as {above[-1]!r}. Copy it "
            "again or, if that value is right, end its line."
        )


def _whole_part(number: str) -> float:
    return float(re.sub(r"\D", "", _FRACTION.split(number)[0]) or 0)
