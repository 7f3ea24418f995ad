"""A time that is split over columns: year, month and day, or a date and an hour."""

import dataclasses
import re
from collections.abc import Sequence

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._tables import Notation, Table, Times, as_text, column_kind, fold, read_times

_UNITS = ("year", "quarter", "month", "week", "day", "hour", "minute")
_SHORT_NAMES = {"yr": "year", "qtr": "quarter", "mo": "month", "dy": "day", "hr": "hour"}
_NEXT = {"year": "month", "month": "day", "day": "hour", "date": "hour", "hour": "minute"}
# What goes before each unit's number, to make a date that can be parsed.
_PREFIXES = {"quarter": "-Q", "month": "-", "week": "-W", "day": "-", "hour": " ", "minute": ":"}
_MOST_COVER = 1.25  # A batch may repeat the last days of the one before.


def unit_of(column: str) -> str | None:
    """Return the part of a time that a column is named after."""
    name = _SHORT_NAMES.get(fold(column), fold(column))
    return name if name in _UNITS else None


def named_after_units(table: Table, columns: Sequence[str]) -> list[str]:
    """Return the parts of a time. MO and HR may as well be Missouri and a heart rate."""
    parts = [column for column in columns if unit_of(column)]
    sure = [column for column in parts if fold(column) not in ("mo", "dy", "hr")]
    are_enough = len(parts) == 1 or table.count(*sure) == len(table)
    return sure if are_enough else parts


def calendar_columns(columns: Sequence[str]) -> tuple[str, ...]:
    """Return the year and the finer columns that go with it, or nothing if there is a hole."""
    found = {unit: column for column in columns if (unit := unit_of(column))}
    units = ["year"]
    while _NEXT.get(units[-1]) in found:
        units.append(_NEXT[units[-1]])
    if len(units) == 1:
        units += [unit for unit in ("week", "quarter") if unit in found][:1]
    is_whole = "year" in found and {*found} - {"quarter", "week"} <= {*units}
    return tuple(found[unit] for unit in units) if is_whole else ()


def are_whole_days(table: Table, columns: Sequence[str]) -> bool:
    """Whether these columns give dates, and no times of day."""
    if len(columns) != 1:
        return len(columns) == 3 and not {*map(unit_of, columns)} & {"hour", "minute"}
    has_times = any(re.search(r"[1-9]\d?:\d\d|:0?[1-9]", x) for x in table.sample(columns[0]))
    return column_kind(table, columns[0]) == "date" and not has_times


def clock_after(table: Table, column: str, ids: Sequence[str]) -> str | None:
    """Return the next column if it has times of day. Ranges of them may be ids instead."""
    names = list(table.columns)
    for after in names[names.index(column) + 1 :][:1]:
        is_id = after in ids and any(re.search("-|–|to", x) for x in table.sample(after, 1))
        if column_kind(table, after) == "time of day" and not is_id:
            return after
    return None


def hour_columns(table: Table, columns: Sequence[str]) -> tuple[str, ...]:
    """Return the hour with any minute, or else a column of times of day, or nothing."""
    found = {unit_of(column): column for column in columns}
    if "hour" in found:
        return tuple(found[unit] for unit in ("hour", "minute") if unit in found)
    return tuple(x for x in columns[:40] if _has_times_of_day(table, x))[:1]


def _has_times_of_day(table: Table, column: str) -> bool:
    cells = table.sample(column) if fold(column) == "time" else []
    lacks_colons = cells and all(re.fullmatch(r"([01]\d|2[0-4])[0-5]\d", x) for x in cells)
    return bool(lacks_colons) or column_kind(table, column) == "time of day"


def read_time_columns(table: Table, columns: Sequence[str]) -> Times:
    """The first column has years or dates. Any other is the unit of its name, or else the next."""
    if len(columns) == 1:
        return read_times(table, columns[0])
    unit = "date" if column_kind(table, columns[0]) == "date" else "year"
    first, order = as_text(table.columns[columns[0]]), None
    pattern = table.given.date_format or table.usual.date_format or ""
    if unit == "date" and not re.search("%[HI]", pattern):  # It is not for the joined columns.
        days = read_times(table, columns[0])
        first, order = pa.array(days.wall.astype("M8[us]").astype(str)).take(days.codes), days.order
        table = dataclasses.replace(table, given=Notation(), parts=())
    pieces = [_replace(first, r"[T ]00:00:00[.0]*$|\.0$", "")]
    for column in columns[1:]:
        unit = unit_of(column) or _NEXT.get(unit, "minute")
        texts = _replace(as_text(table.columns[column]), r"^(\d+)\.0$", r"\1")
        if column_kind(table, column) == "time of day":
            unit = "hour"
        elif unit == "hour":  # 7, 0700, or 7-8 for the hour from 7.
            texts = _replace(texts, r"^(\d\d?)(\d\d)$", r"\1:\2")
            minutes = ":00" if column == columns[-1] else ""
            texts = _replace(texts, r"^(\d+)(\s*[-–]\s*\d+)?$", rf"\1{minutes}")
        elif unit in ("quarter", "week", "minute"):
            texts = _replace(texts, r"^\D+", "")
            texts = pc.utf8_lpad(texts, 2, "0") if unit == "minute" else texts
        pieces += [_PREFIXES.get(unit, "-"), texts]
    name = "+".join(columns)
    joined = pc.binary_join_element_wise(*pieces, "")
    times = read_times(dataclasses.replace(table, columns={name: joined}), name)
    return dataclasses.replace(times, order=order or times.order)


def follow_one_another(table: Table, time: Sequence[str], column: str) -> bool:
    """Whether the values of `column` have a period each, with little overlap, as batches do."""
    codes = pd.Series(read_time_columns(table, time).codes)
    periods = codes.groupby(table.distinct(column)[0]).agg(["min", "max"]).sort_values("min")
    advance = (periods.diff()[1:] > 0).all(axis=None)
    covered = (periods["max"] - periods["min"] + 1).sum()
    return bool(advance and covered < _MOST_COVER * (codes.max() + 1))


def _replace(texts: pa.ChunkedArray, pattern: str, replacement: str) -> pa.ChunkedArray:
    return pc.replace_substring_regex(texts, pattern, replacement)
