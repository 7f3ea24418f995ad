"""Times that are plain numbers: dates such as 20240301, weeks, and a spreadsheet's day numbers."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._tables._date_order import Refuse
from jaxtrain._tables._table import Table, all_match, fold

NUMBERED = ("spreadsheet", "steps")  # The date formats that say what plain numbers are.
_RECENT_SERIALS = range(40_179, 51_136)  # The years 2010 to 2039.
_NAMES_A_DATE = re.compile(r"(?<!up)(?<!i)(?<!man)date|^month$|^week$")  # Not update or candidate.
_NAMES_A_TIME = ("ds", "timestamp", "day")
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_NUMBERED_DATES = (
    r"(19|20)\d\d(0[1-9]|[1-4]\d|5[0-3])",  # A month or a week.
    r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d\d){0,3}",
    r"(19|20)\d\d\.(0[1-9]|1[0-2]?)",  # A spreadsheet shortens October to 2024.1.
)
# Between working days, weeks, fortnights, months and quarters.
_GAPS_IN_DAYS = ({1, 2, 3, 4}, {7}, {14}, {28, 29, 30, 31}, {89, 90, 91, 92})


def compact_pattern(texts: list[str]) -> str | None:
    """Return the pattern of digits such as 20240301, if most of `texts` are dates in it."""
    pattern = _COMPACT.get(len(texts[0])) if texts else None
    if pattern is None:
        return None
    # Longer numbers that start with 18 are more likely to be seconds since 1970.
    form = re.compile(r"(18(?=\d{6}$)|19|20)\d\d(0[1-9]|1[0-2])((0[1-9]|[12]\d|3[01])\d*)?")
    dates = sum(len(text) == len(texts[0]) and bool(form.fullmatch(text)) for text in texts)
    return pattern if dates >= 0.75 * len(texts) else None


def are_numbered_dates(texts: Sequence[str]) -> bool:
    """Whether numbers are a run of dates, such as 202403, 20240301, 2024.03 or 45352."""
    if len(texts) < 2:
        return False
    is_compact = any(all(re.fullmatch(form, x) for x in texts) for form in _NUMBERED_DATES)
    if not is_compact and not all(re.fullmatch(r"[3-5]\d{4}", x) for x in texts):
        return False
    gaps = np.diff([float(text) for text in texts])
    gaps *= np.sign(gaps[0])
    if is_compact:
        return bool(gaps.min() > 0)
    return any(set(gaps) <= usual for usual in _GAPS_IN_DAYS)


def without_serials(
    texts: pa.Array, table: Table, column: str, refuse: Refuse, *, is_sure: bool
) -> pa.Array:
    """Spell out a spreadsheet's day numbers, such as 45352 for 1 March 2024."""
    if not all_match(texts, r"^\d{5}([.,]\d+)?$" if is_sure else r"^[2-5]\d{4}([.,]\d+)?$"):
        return texts
    days = pc.replace_substring(texts, ",", ".").cast(pa.float64()).to_numpy()
    times = np.datetime64("1899-12-30") + np.round(days * 86400).astype("m8[s]")
    if is_sure or _NAMES_A_DATE.search(fold(column)):
        return pa.array(times.astype(str))
    if int(days.max()) not in _RECENT_SERIALS:
        return texts
    fractions = days % 1 > 0
    if _has_hours(days) or _skips(times) or (fractions.any() and fold(column) in _NAMES_A_TIME):
        return pa.array(times.astype(str))
    if fractions.any():
        refuse(
            fractions,
            f"may be seconds or the like, or a spreadsheet's date, {times[fractions][0]}. For "
            "dates, give --date-format spreadsheet. Otherwise multiply them into whole numbers.",
        )
    if not table.usual.counts_steps:
        refuse(
            np.ones(len(texts), bool),
            f"may be a count of steps, or a spreadsheet's number for {times[0].astype('M8[D]')}. "
            "Give --date-format steps or --date-format spreadsheet.",
        )
    return texts


def _has_hours(days: np.ndarray) -> bool:
    """Hours and minutes make endless decimals of a day, which no count of seconds has."""
    minutes = days * 1440
    return bool((days.round(4) != days).any() and (abs(minutes - minutes.round()) < 0.02).all())


def _skips(times: np.ndarray) -> bool:
    """Whether days have the uneven gaps of months or weekends, which no count of steps has."""
    days = np.unique(times.astype("M8[D]"))
    gaps = np.diff(days).astype(int)
    if len(gaps) < 10 or gaps.min() == gaps.max():
        return False
    are_months = gaps.min() >= 28 and np.ptp(np.diff(days.astype("M8[M]")).astype(int)) == 0
    return bool(are_months or (np.median(gaps) == 1 and np.is_busday(days).all()))


def with_weeks(texts: pa.Array, *, named: bool) -> pa.Array:
    """Spell out weeks such as 202352. Their column's name shows them, or the turn of a year."""
    form = r"^((?:19|20)\d\d)(0[1-9]|[1-4]\d|5[0-3])$"
    if not all_match(texts, form):
        return texts
    years, weeks = np.divmod(texts.cast(pa.int64()).to_numpy(), 100)
    if named or (np.ptp(years) and weeks.max() >= 52):
        return pc.replace_substring_regex(texts, form, r"\1-W\2")
    return texts
