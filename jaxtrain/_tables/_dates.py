"""A column of times: dates in any common form, or whole numbers."""

import dataclasses
import datetime
import re
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._base import InputError
from jaxtrain._tables._date_forms import DAY, PARTS, RANGE, parse_offset, parse_time, with_century
from jaxtrain._tables._date_order import (
    ADVICE,
    Refuse,
    last_year_of,
    needs_an_order,
    parse_each,
    settle_order,
)
from jaxtrain._tables._numbered_times import NUMBERED, compact_pattern, with_weeks, without_serials
from jaxtrain._tables._table import Table, all_match, as_text, fold, matches


@dataclasses.dataclass(frozen=True, eq=False)
class Times:
    """Row `i` is at `instants[codes[i]]`.

    Attributes:
        instants: Distinct and ascending int64: microseconds since 1970, or the whole numbers.
        wall: The same times as a clock on the wall showed them. `instants` is in UTC.
        zone: For a column of several offsets, the latest one.
        order: "day-first" or "month-first", if the dates could be read in more than one way.
    """

    codes: np.ndarray
    instants: np.ndarray
    wall: np.ndarray
    dated: bool = True
    zone: datetime.tzinfo | None = None
    order: str | None = None

    def take(self, rows: np.ndarray) -> "Times":
        return dataclasses.replace(self, codes=self.codes[rows])

    def show(self, row: int) -> str:
        tick = self.wall[self.codes[row]]
        return re.sub(
            r"( 00:00:00)$", "", str(pd.Timestamp(tick, unit="us") if self.dated else tick)
        )


def read_times(table: Table, column: str) -> Times:
    """Read each distinct cell once. Raises for an empty cell, and for what is not a time."""
    codes, values = table.distinct(column)
    texts = as_text(values)

    def refuse(wrong: np.ndarray, problem: str) -> NoReturn:
        first = int(wrong.argmax())
        where = f"{table.name}, {table.place(int((codes == first).argmax()))}"
        if not texts[first].as_py():
            raise InputError(f"{where}: column {column!r} is empty. Fill it in, or remove the row.")
        raise InputError(f"{where}: {texts[first].as_py()!r} in column {column!r} {problem}")

    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        if values.null_count:
            refuse(np.asarray(values.is_null()), "")
        times = _from_index(pd.DatetimeIndex(values.to_pandas(date_as_object=False)))
    elif table.parts and needs_an_order(texts).any():
        codes, times = _of_each_file(table, column)
    else:
        times = _from_text(table, column, texts, refuse)
    instants, first, ranks = np.unique(times.instants, return_index=True, return_inverse=True)
    return dataclasses.replace(
        times, codes=ranks.astype(np.int32)[codes], instants=instants, wall=times.wall[first]
    )


def _from_index(index: pd.DatetimeIndex) -> Times:
    index = index.as_unit("us")
    return Times(np.arange(len(index)), index.asi8, index.tz_localize(None).asi8, zone=index.tz)


def _of_each_file(table: Table, column: str) -> tuple[np.ndarray, Times]:
    """One file's order of day and month says nothing of another's."""
    each, codes, row, count = [], [], 0, 0
    for part in table.parts:
        own = {column: table.columns[column].slice(row, len(part))}
        each.append(read_times(dataclasses.replace(part, columns=own), column))
        if (each[-1].dated, each[-1].zone is None) != (each[0].dated, each[0].zone is None):
            raise InputError(
                f"{part.name} has another kind of time than {table.parts[0].name}. Give all the "
                "files dates, and all of them a UTC offset or none."
            )
        codes.append(each[-1].codes + count)
        row, count = row + len(part), count + len(each[-1].instants)
    orders = {times.order for times in each} - {None}
    return np.concatenate(codes), dataclasses.replace(
        max(each, key=lambda times: times.instants[-1]),
        instants=np.concatenate([times.instants for times in each]),
        wall=np.concatenate([times.wall for times in each]),
        order=orders.pop() if len(orders) == 1 else None,
    )


def _from_text(table: Table, column: str, texts: pa.Array, refuse: Refuse) -> Times:
    pattern, usual = table.given.date_format, table.usual.date_format or ""
    if not pattern and (usual in NUMBERED or _strptime(texts[0].as_py(), usual)):
        pattern = usual
    if pattern in (None, "spreadsheet"):
        texts = without_serials(texts, table, column, refuse, is_sure=bool(pattern))
        texts = with_weeks(texts, named="week" in fold(column))
    whole = matches(texts, r"^[+-]?\d{1,18}(\.0*)?$")
    if "%" not in (pattern or "") and whole.mean() > 0.5:
        texts = pc.replace_substring_regex(texts, r"^\+|\.0*$", "")
        years = all_match(texts, r"^[12]\d{3}$")
        named = fold(column) in ("year", "date")
        if pattern != "steps":
            pattern = "%Y" if years and named else compact_pattern(texts[:1000].to_pylist())
        if pattern in (None, "steps"):
            if not whole.all():
                refuse(~whole, "is not a whole number, as the other times are. Correct it.")
            numbers = texts.cast(pa.int64()).to_numpy()
            return Times(np.arange(len(numbers)), numbers, numbers, dated=False)
    if pattern and "%" in pattern:
        texts = _as_iso(texts, pattern, refuse)
    return _from_dates(table, texts, refuse)


def _as_iso(texts: pa.Array, pattern: str, refuse: Refuse) -> pa.Array:
    read = [_strptime(text, pattern) for text in texts.to_pylist()]
    times = [time for time in read if time is not None]
    if len(times) < len(read):
        refuse(pd.isna(read), f"is not a date of the form {pattern}. {ADVICE}")
    written = [time.isoformat() for time in times]
    if "%y" in pattern:
        last = last_year_of(time.year for time in times)
        written = [f"{with_century(int(text[:4]), last)}{text[4:]}" for text in written]
    return pa.array(written)


def _strptime(text: str, pattern: str) -> datetime.datetime | None:
    try:
        return datetime.datetime.strptime(text, pattern)
    except (ValueError, re.error):
        return None


def _from_dates(table: Table, texts: pa.Array, refuse: Refuse) -> Times:
    texts = pc.replace_substring_regex(texts, RANGE, r"\1\2")
    day, time, offset = (part.fill_null("") for part in pc.extract_regex(texts, PARTS).flatten())
    days, order = settle_order(table, day, refuse)
    clock, ahead = parse_each(time, parse_time), parse_each(offset, parse_offset)
    if np.isnan(clock).any():
        refuse(np.isnan(clock), f"has no valid time of day. {ADVICE}")
    wall = days.astype(np.int64) * DAY + clock.astype(np.int64)
    rows, naive = np.arange(len(wall)), np.isnan(ahead)
    if naive.all() or _are_ranges(clock, offset):
        return Times(rows, wall, wall, order=order)
    if naive.any():
        refuse(naive, "has no UTC offset, though other times have. Give all of them one, or none.")
    instants = wall - ahead.astype(np.int64)
    zone = datetime.timezone(datetime.timedelta(microseconds=ahead[instants.argmax()]))
    return Times(rows, instants, wall, zone=zone, order=order)


def _are_ranges(starts: np.ndarray, offsets: pa.Array) -> bool:
    """Tell 08:00-09:00 from a time with a UTC offset: a range's end moves with its start."""
    if not all_match(offsets, r"^-\d\d:\d\d$"):
        return False
    ends = parse_each(pc.utf8_slice_codeunits(offsets, 1), parse_time)
    are_equally_long = np.ptp((ends - starts) % DAY) == 0 < np.ptp(starts)
    return bool(are_equally_long or ends.max() > DAY / 2)  # No zone is that far behind.
