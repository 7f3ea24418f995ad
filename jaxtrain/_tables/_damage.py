"""Signs that a text table which could be read is not what was written."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._base import LOG
from jaxtrain._tables._numbers import is_number
from jaxtrain._tables._table import Table, as_text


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


def warn_of_stray_quotes(table: Table, delimiter: str) -> None:
    """Two stray quotes make one cell of all the rows between them."""
    if not (breaks := count_in_rows(table.columns.values(), "\n")).any():
        return
    delimiters = count_in_rows(table.columns.values(), delimiter)
    if (
        rows := np.flatnonzero((breaks > 0) & (delimiters >= breaks * (len(table.columns) - 1)))
    ).size:
        LOG.warning(
            f"{table.name}, {table.place(rows[0])}: a quote opens here that makes the next "
            f"{breaks[rows[0]]} lines part of one cell. If they are rows, remove the quote."
        )


def warn_if_cut_short(table: Table) -> None:
    """A download that broke off ends in a number with fewer whole digits than those above it."""
    *above, last = as_text(list(table.columns.values())[-1][-20:]).to_pylist()
    *usual, digits = (len(re.split(r"[.,]\d\d?$|\.\d{4,}$|$", x)[0]) for x in (*above, last))
    if len(above) > 3 and all(map(is_number, above)) and digits < min(usual):
        LOG.warning(
            f"{table.name}, {table.place(len(table) - 1)}: the file may have been cut short. It "
            f"has no line end, and ends in {last!r} below values such as {above[-1]!r}. Copy it "
            "again, or end that line."
        )
