"""Refusing a table whose rows or columns may belong to its series in another way than was read."""

import numpy as np

from jaxtrain._base import InputError
from jaxtrain._tables import Table, case_twins
from jaxtrain.forecast._input._layout import Layout
from jaxtrain.forecast._input._records import Records
from jaxtrain.forecast._panel import offsets_of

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


def refuse_split_by_case(records: Records) -> None:
    """Raise if two ids differ only in case, and together they make one series."""
    twins = case_twins(records.ids)
    if records.times is None or not twins:
        return
    numbers = {name: number for number, name in enumerate(records.ids)}
    offsets = offsets_of(np.bincount(records.series))
    for pair in twins:
        one, other = (np.arange(offsets[numbers[x]], offsets[numbers[x] + 1]) for x in pair)
        codes = np.sort(records.times.codes[np.r_[one, other]])
        gaps = np.diff(codes)
        if len(codes) > 2 and gaps.min() > 0 and gaps.mean() < _MOST_MEAN_GAP:
            raise InputError(
                f"{records.where(other[0])}: this seems to be more of the series {pair[0]!r}. "
                "Write both in the same case or, if they are two series, rename one."
            )
