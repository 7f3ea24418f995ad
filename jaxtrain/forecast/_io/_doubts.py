"""Refusing a table whose rows or columns may belong to its series in another way than was read."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._base import InputError
from jaxtrain._tables import Table
from jaxtrain.forecast._io._layout import Layout
from jaxtrain.forecast._io._records import Records
from jaxtrain.forecast._series._panel import offsets_of

_MOST_MEAN_GAP = 1.25  # Among the table's times. A series may lack a few of them.


def refuse_lost_columns(table: Table, layout: Layout) -> None:
    """Raise if every column of numbers is data, and only some of a folder's files have one."""
    if table.left_out and layout.every_number:
        column, file = next(iter(table.left_out.items()))
        raise InputError(
            f"{file} has the column {column!r}, which {table.parts[0].name} lacks. Give all the "
            "files the same columns, or name the one to forecast with --target."
        )


def refuse_unclear_blanks(table: Table, layout: Layout) -> None:
    """Raise for blank rows that may or may not be steps, in a table without times."""
    if layout.time or layout.kind == "rows":
        return
    for part in table.parts or (table,):
        blanks = len(part.blank_rows)
        is_double_spaced = blanks > 1 and (np.diff(part.blank_rows) == 2).all()
        if len(part.columns) == 1:  # Its blank rows are missing values, and count in its length.
            is_unclear = is_double_spaced and 2 * blanks + 2 >= len(part) > 5
        else:
            is_unclear = 0 < blanks < len(part) - 1 and layout.kind == "matrix"
        if is_unclear:
            raise InputError(
                f"{part.name}, line {part.blank_rows[0]}: this row is blank, and there are no "
                "times to show whether it is a step. If blank rows are missing steps, write NA in "
                "them. If not, remove them."
            )


def refuse_split_by_spelling(records: Records) -> None:
    """Raise if ids differ only in case, width or a last full stop, and together make one series."""
    plain = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(pa.array(records.ids), "NFKC")), ".")
    groups = pc.dictionary_encode(plain).indices.to_numpy()
    firsts = np.unique(groups, return_index=True)[1][groups]
    twins = np.flatnonzero(firsts != np.arange(len(groups)))
    if records.times is None or not len(twins):
        return
    offsets = offsets_of(np.bincount(records.series))
    for pair in zip(firsts[twins], twins, strict=True):
        rare, usual = sorted((np.arange(offsets[x], offsets[x + 1]) for x in pair), key=len)
        gaps = np.diff(np.sort(records.times.codes[np.r_[rare, usual]]))
        if len(gaps) > 1 and gaps.min() > 0 and gaps.mean() < _MOST_MEAN_GAP:
            raise InputError(
                f"{records.where(rare[0])}: this seems to be more of the series "
                f"{records.ids[records.series[usual[0]]]!r}. Spell both in the same way or, if "
                "they are two series, rename one."
            )
