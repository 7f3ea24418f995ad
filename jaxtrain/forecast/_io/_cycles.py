"""Tables that spread one series over the parts of a cycle, such as a column for each month."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._base import InputError, some
from jaxtrain._tables import MONTHS, Table, as_text, cell_kind, fold, names_an_id, read_numbers
from jaxtrain.forecast._io._time_columns import unit_of

_YEAR = r"(1[6-9]|2[01])\d\d(\.0)?"
_WEEKDAY = r"mon(day)?|tue(s|sday)?|wed(nesday)?|thu(rs?|rsday)?|fri(day)?|sat(urday)?|sun(day)?"
_QUARTER = r"(?:q|qtr|quarter)_?([1-4])"
_NUMBERED_MONTH = r"(?:m|month)_?(0?[1-9]|1[0-2])"
_NUMBERED_HOUR = r"(h|he|hr|hour)_?\d\d?"
_PARTS_OF_A_YEAR = {4: "quarters", 12: "months", 52: "weeks", 53: "weeks"}


def year_column(table: Table) -> str | None:
    """Return the first column that holds years and is not named as a month, quarter or id."""
    for column in list(table.columns)[:10]:
        cells = table.sample(column)
        is_other = _first_month(column) or names_an_id(column)
        if cells and not is_other and all(re.fullmatch(_YEAR, x) for x in cells):
            return column
    return None


def unfolded(table: Table) -> Table:
    """Turn a row a year, with its months or quarters as columns, into a row a point.

    The result has the columns `ds` and `y`, and the other columns that the table had. Any other
    table is returned as it is, and so is one whose year starts in another month than January.
    """
    months = _month_columns(table)
    if not months:
        return table
    year = year_column(table)
    if year is None or year in months or table.find("ds") or table.find("y"):
        return table
    values = np.stack([read_numbers(table, column) for column in months], axis=1)
    # The last year's empty cells are the months that are still to come.
    rows, parts = np.nonzero(~np.isnan(values))
    if not len(rows):
        return table
    endings = pa.array([f"{month:02}-01" for month in months.values()])
    years = pc.replace_substring_regex(as_text(table.columns[year]), r"\.0$", "")
    points = {
        "ds": pc.binary_join_element_wise(years.take(rows), endings.take(parts), "-"),
        "y": pa.chunked_array([values[rows, parts]]),
    }
    columns: dict[str, pa.ChunkedArray] = {}
    for column, cells in table.columns.items():
        if column == year:
            columns |= points
        elif column not in months:
            columns[column] = cells.take(rows)
    return dataclasses.replace(
        table,
        columns=columns,
        place=lambda row: table.place(rows[row]),
        parts=(),
    )


def refuse_cycle(name: str, ids: Sequence[str], layout: str, time: Sequence[str]) -> None:
    """Raise if the series `ids` are the months, quarters, weekdays or hours of one series."""
    cycle = _cycle_of([fold(x) for x in ids[:300]], layout)
    if layout == "wide" and [unit_of(column) for column in time] == ["year"]:
        is_counted = {x.lstrip("0") for x in ids} == {str(n + 1) for n in range(len(ids))}
        if is_counted:
            cycle = _PARTS_OF_A_YEAR.get(len(ids))
    if cycle:
        raise InputError(
            f"{name}: {some(ids, 3)} seem to be the {cycle} of one series. Give each point a row, "
            f"with its whole date. If they are separate series, give --layout {layout}."
        )


def _month_columns(table: Table) -> dict[str, int]:
    """Return the first month of each column, if they make up a year that starts in January."""
    months = {column: month for column in table.columns if (month := _first_month(column))}
    months = months or {x: int(x) for x in table.columns if re.fullmatch(r"\d{1,9}", x)}
    order = list(months.values())
    numbered_quarters = len(order) == 4 and all(map(str.isdecimal, months))
    if sorted(order) not in (list(range(1, 13)), [1, 4, 7, 10]) or numbered_quarters:
        return {}
    # A pivot table sorts its columns by name. Any other order may be that of a fiscal year.
    is_sorted = order in (sorted(order), sorted(order)[::-1]) or list(months) == sorted(months)
    return months if is_sorted else {}


def _first_month(column: str) -> int | None:
    """Return the month in which the month or quarter that a column is named after starts."""
    name = fold(column).rstrip(".")
    if quarter := re.fullmatch(_QUARTER, name):
        return 3 * int(quarter[1]) - 2
    if month := re.fullmatch(_NUMBERED_MONTH, name):
        return int(month[1])
    return MONTHS.get(name)


def _cycle_of(names: list[str], layout: str) -> str | None:
    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in names)

    # Most European languages share several of the months' first letters with English.
    alike = {MONTHS.get(name[:3]) for name in names} - {None}
    if len(alike) >= 5 and (12 <= len(names) <= 14 or all(name in MONTHS for name in names)):
        return "months"
    if count(_QUARTER) == 4 and len(names) <= 5:
        return "quarters"
    if count(_WEEKDAY) >= 5:
        return "weekdays"
    if layout == "wide":
        times_of_day = sum(cell_kind(name) == "time of day" for name in names)
        if count(_NUMBERED_HOUR) in (24, 25) or times_of_day >= 4:
            return "hours"
    return None
