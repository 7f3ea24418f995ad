"""The ways in which people write one date and time. The standard library parses each."""

import datetime
import functools
import re
from collections.abc import Sequence

from dateutil.parser import parserinfo

ORDERS = ("day-first", "month-first", "year-first")
LAST_YEAR = 2049  # That two digits usually stand for.
DAY = 86_400_000_000
TIME_OF_DAY = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s*[AaPp]\.?[Mm]\.?)?"
# Both Python and Arrow read these patterns. A range of times or days stands for its start.
PARTS = (
    rf"^(?P<day>.*?)(?:[T\s,]+(?P<time>{TIME_OF_DAY})"
    r"\s*(?P<offset>Z|UTC|GMT|(?:UTC|GMT)?[+-]\d\d(?::?\d\d)?)?)?$"
)
RANGE = (
    rf"^(.*?{TIME_OF_DAY})\s*(?:-\s|–|—|to\s|-\d:).*$|^(\d[\d./-]{{7,9}})(?: - | ?– ?| to |/)"
    r"\d[\d./-]{7,9}$"
)

MONTHS = {
    name.lower()[:length]: number
    for number, names in enumerate(parserinfo.MONTHS, 1)
    for name in names
    for length in (4, None)
}
_NOISE = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|(?<=\d)(st|nd|rd|th)\b")
_QUARTERS = {"1": "jan", "2": "apr", "3": "jul", "4": "oct"}
# The format for each shape of a date. Y is four digits, n is one or two, and b a month's name.
# fmt: off
_FORMATS = {
    "Y n n": "%Y %m %d", "YY": "%Y%m%d", "Y n": "%Y %m", "n Y": "%m %Y", "Y m n": "%Y m %m",
    "Y b n": "%Y %m %d", "n b Y": "%d %m %Y", "n b n": "%d %m %y", "b n Y": "%m %d %Y",
    "b n n": "%m %d %y", "Y b": "%Y %m", "b Y": "%m %Y", "b n": "%m %y", "Y w n n": "%G w %V %u",
}
_ORDERED = {
    "day-first": {"n n Y": "%d %m %Y", "n n n": "%d %m %y"},
    "month-first": {"n n Y": "%m %d %Y", "n n n": "%m %d %y"},
    "year-first": {"n n n": "%y %m %d"},
}
# fmt: on
_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)


@functools.lru_cache(1 << 14)  # The files of a folder have the same dates.
def parse_day(text: str, order: str, last_year: int = LAST_YEAR) -> int | None:
    """Return days since 1970. A month, a quarter or a week stands for its first day."""
    if re.fullmatch(r"[+-].*|\d{4}[.,]\d", text):
        return None
    spaced = " ".join(re.findall(r"\d+|[^\W\d_]+", _NOISE.sub("", text.lower())))
    spaced = re.sub(r"\bq ([1-4])\b", lambda quarter: _QUARTERS[quarter[1]], spaced)
    words = re.sub(r" w \d\d?$", r"\g<0> 1", spaced).split()
    shape = " ".join("b" if word in MONTHS else word for word in words)
    shape = re.sub(r"\b\d\d?\b", "n", re.sub(r"\d{4}", "Y", shape))
    if not (form := _FORMATS.get(shape) or _ORDERED[order].get(shape)):
        return None
    try:
        date = datetime.datetime.strptime(" ".join(str(MONTHS.get(x, x)) for x in words), form)
        if "%y" in form:
            date = date.replace(with_century(date.year, last_year))
    except ValueError:
        return None
    return (date - _EPOCH).days


def with_century(year: int, last_year: int) -> int:
    """Return the latest year up to `last_year` that ends in the same two digits."""
    return last_year - (last_year - year) % 100


def parse_time(text: str) -> int | None:
    """Return microseconds since midnight, for text that is empty or matches `TIME_OF_DAY`."""
    digits = re.sub(r"^\d:", r"0\g<0>", text).rstrip("AaPpMm. \t\u00a0\u202f") or "00:00"
    if re.fullmatch("24[:.,0]+", digits):
        return DAY
    try:
        time = datetime.time.fromisoformat(digits)
    except ValueError:
        return None
    if half := re.search("[ap]", text.lower()):
        time = time.replace(time.hour % 12 + (12 if half[0] == "p" else 0))
    return (datetime.datetime.combine(_EPOCH, time) - _EPOCH) // _MICROSECOND


def parse_offset(text: str) -> int | None:
    """Return microseconds ahead of UTC."""
    try:
        ahead = datetime.time.fromisoformat(f"00:00{text.lstrip('UTCGM') or 'Z'}").utcoffset()
    except ValueError:
        return None
    return ahead // _MICROSECOND if text and ahead is not None else None


def is_date(text: str) -> bool:
    """Only a likely year counts, so that an id such as 1001-2 is not taken for a month."""
    parts = re.match(PARTS, re.sub(RANGE, r"\1\2", text[:100]), re.DOTALL)
    days = (parse_day(parts["day"], order) for order in ORDERS[:2]) if parts else ()
    return any(day is not None and 1600 <= 1970 + day / 365.25 < 2300 for day in days)


def are_dotted_months(texts: Sequence[str]) -> bool:
    """Whether cells such as 03.2024 or 2024.03 are months, though each is also a number."""
    form = r"(0[1-9]|1[0-2])\.(19|20)\d\d|(19|20)\d\d\.(0[1-9]|1[0-2])"
    # A price may stay near 10.2, but has no leading zero.
    return all(re.fullmatch(form, x) for x in texts) and not all(
        x[2] == "." and x[0] == "1" for x in texts
    )
