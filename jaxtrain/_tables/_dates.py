"""A column of times: dates in any common form, or whole numbers."""

import dataclasses
import datetime
import logging
import re
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._base import InputError
from jaxtrain._tables._date_forms import PARTS, parse_offset, parse_time, with_century
from jaxtrain._tables._date_order import ADVICE, Refuse, last_year_of, parse_each, settle_order
from jaxtrain._tables._table import Table, as_text, fold

_DAY = 86_400_000_000
_RECENT_SERIALS = range(40_179, 51_136)  # The years 2010 to 2039.
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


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
    else:
        times = _from_text(table, column, texts, refuse)
    instants, first, ranks = np.unique(times.instants, return_index=True, return_inverse=True)
    return dataclasses.replace(
        times, codes=ranks.astype(np.int32)[codes], instants=instants, wall=times.wall[first]
    )


def compact_pattern(texts: list[str]) -> str | None:
    """Return the pattern of digits such as 20240301, if most of `texts` are dates in it."""
    pattern = _COMPACT.get(len(texts[0])) if texts else None
    if pattern is None:
        return None
    # Longer numbers that start with 18 are more likely to be seconds since 1970.
    form = re.compile(r"(18(?=\d{6}$)|19|20)\d\d(0[1-9]|1[0-2])((0[1-9]|[12]\d|3[01])\d*)?")
    dates = sum(len(text) == len(texts[0]) and bool(form.fullmatch(text)) for text in texts)
    return pattern if dates >= 0.75 * len(texts) else None


def _from_index(index: pd.DatetimeIndex) -> Times:
    index = index.as_unit("us")
    return Times(np.arange(len(index)), index.asi8, index.tz_localize(None).asi8, zone=index.tz)


def _from_text(table: Table, column: str, texts: pa.Array, refuse: Refuse) -> Times:
    pattern = table.given.date_format
    if not pattern and "%" in (usual := table.usual.date_format or ""):
        pattern = usual if _strptime(texts[0].as_py(), usual) else None
    if not pattern:
        texts = _without_serials(texts, table.name, column)
        texts = _with_weeks(texts, named="week" in fold(column))
    whole = np.asarray(pc.match_substring_regex(texts, r"^[+-]?\d{1,18}(\.0*)?$"))
    if "%" not in (pattern or "") and whole.mean() > 0.5:
        texts = pc.replace_substring_regex(texts, r"^\+|\.0*$", "")
        years = pc.all(pc.match_substring_regex(texts, r"^[12]\d{3}$")).as_py()
        named = fold(column) in ("year", "date")
        pattern = "%Y" if years and named else compact_pattern(texts[:1000].to_pylist())
        if pattern is None:
            if not whole.all():
                refuse(~whole, "is not a whole number, as the other times are. Correct it.")
            numbers = texts.cast(pa.int64()).to_numpy()
            return Times(np.arange(len(numbers)), numbers, numbers, dated=False)
    if pattern and "%" in pattern:
        texts = _as_iso(texts, pattern, refuse)
    return _from_dates(table, texts, refuse)


def _without_serials(texts: pa.Array, name: str, column: str) -> pa.Array:
    """Spell out a spreadsheet's day numbers, such as 45352 for 1 March 2024.

    Their column's name shows them or, for recent dates, a fraction, which no count of steps has.
    """
    if not pc.all(pc.match_substring_regex(texts, r"^[2-5]\d{4}(\.\d+)?$")).as_py():
        return texts
    days = texts.cast(pa.float64()).to_numpy()
    times = np.datetime64("1899-12-30") + np.round(days * 86400).astype("m8[s]")
    is_recent = int(days.max()) in _RECENT_SERIALS
    if re.search("date|^month$|^week$", fold(column)) or (is_recent and (days % 1).any()):
        return pa.array(times.astype(str))
    if is_recent:
        logging.getLogger("jaxtrain").warning(
            f"{name}: column {column!r} is read as a count of steps. If {days[0]:.0f} is a "
            f"spreadsheet's number for {times[0].astype('M8[D]')}, call the column 'date'."
        )
    return texts


def _with_weeks(texts: pa.Array, *, named: bool) -> pa.Array:
    """Spell out weeks such as 202352. Their column's name shows them, or the turn of a year."""
    form = r"^((?:19|20)\d\d)(0[1-9]|[1-4]\d|5[0-3])$"
    if not pc.all(pc.match_substring_regex(texts, form)).as_py():
        return texts
    years, weeks = np.divmod(texts.cast(pa.int64()).to_numpy(), 100)
    if named or (np.ptp(years) and weeks.max() >= 52):
        return pc.replace_substring_regex(texts, form, r"\1-W\2")
    return texts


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
    day, time, offset = (part.fill_null("") for part in pc.extract_regex(texts, PARTS).flatten())
    days, order = settle_order(table, day, refuse)
    clock, ahead = parse_each(time, parse_time), parse_each(offset, parse_offset)
    if np.isnan(clock).any():
        refuse(np.isnan(clock), f"has no valid time of day. {ADVICE}")
    wall = days.astype(np.int64) * _DAY + clock.astype(np.int64)
    rows, naive = np.arange(len(wall)), np.isnan(ahead)
    if naive.all():
        return Times(rows, wall, wall, order=order)
    if naive.any():
        refuse(naive, "has no UTC offset, though other times have. Give all of them one, or none.")
    instants = wall - ahead.astype(np.int64)
    zone = datetime.timezone(datetime.timedelta(microseconds=ahead[instants.argmax()]))
    return Times(rows, instants, wall, zone=zone, order=order)
