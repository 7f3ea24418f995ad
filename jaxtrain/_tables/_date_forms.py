"""The ways in which people write one date and time."""

import datetime
import re
from collections.abc import Sequence

ORDERS = ("day-first", "month-first", "year-first")
LAST_YEAR = 2049  # That two digits usually stand for.
TIME_OF_DAY = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s*[AaPp]\.?[Mm]\.?)?"
# Both Python and Arrow read this pattern.
PARTS = (
    rf"^(?P<day>.*?)(?:[T\s,]+(?P<time>{TIME_OF_DAY})"
    r"\s*(?P<offset>Z|UTC|GMT|(?:UTC|GMT)?[+-]\d\d(?::?\d\d)?)?)?$"
)

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, len(name))
}
_NOISE = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|(?<=\d)(st|nd|rd|th)\b")
_FIELDS = {
    "Y": r"(?P<year>[12]\d{3}|[3-9]\d{3}(?= ))",
    "y": r"(?P<year>\d{4}|\d\d)",
    "m": r"(?P<month>\d\d?)",
    "M": r"(?P<month>\d\d)",
    "b": r"(?P<month>[a-z]{3,9})",
    "d": r"(?P<day>\d\d?)",
    "D": r"(?P<day>\d\d)",
    "q": r"q (?P<quarter>[1-4])",
    "w": r"w (?P<week>\d\d?)",
    "n": "m",
    " ": " ",
}


def _compile(*forms: str) -> list[re.Pattern[str]]:
    return [re.compile("".join(_FIELDS[letter] for letter in form)) for form in forms]


_PLAIN = _compile(
    "Y m d", "YMD", "Y m", "m Y", "Y n m", "Y q", "q y", "Y w",
    "d b y", "b d y", "Y b d", "b y", "Y b",
)  # fmt: skip
_ORDERED = dict(zip(ORDERS, _compile("d m y", "m d y", "y m d"), strict=True))
_EPOCH = datetime.date(1970, 1, 1)


def parse_day(text: str, order: str, last_year: int = LAST_YEAR) -> int | None:
    """Return days since 1970. A month, a quarter or a week stands for its first day."""
    if re.fullmatch(r"[+-].*|\d{4}[.,]\d", text):
        return None
    words = " ".join(re.findall(r"\d+|[^\W\d_]+", _NOISE.sub("", text.lower())))
    for form in (*_PLAIN, _ORDERED[order]):
        if match := form.fullmatch(words):
            try:
                return (_date(last_year, **match.groupdict()) - _EPOCH).days
            except ValueError:
                return None
    return None


def _date(
    last_year: int, year: str, month: str = "1", day: str = "1", quarter: str = "", week: str = ""
) -> datetime.date:
    full_year = int(year) if len(year) == 4 else with_century(int(year), last_year)
    if week:
        return datetime.date.fromisocalendar(full_year, int(week), 1)
    number = 3 * int(quarter) - 2 if quarter else MONTHS.get(month) or int(month)
    return datetime.date(full_year, number, int(day))


def with_century(year: int, last_year: int) -> int:
    """Return the latest year up to `last_year` that ends in the same two digits."""
    return last_year - (last_year - year) % 100


def parse_time(text: str) -> int | None:
    """Return microseconds since midnight, for text that is empty or matches `TIME_OF_DAY`."""
    fields = re.findall(r"\d+(?:\.\d+)?", text.replace(",", "."))
    hour, minute, second = map(float, [*fields, 0, 0, 0][:3])
    if half := re.search("[ap]", text.lower()):
        hour = hour % 12 + (12 if half[0] == "p" else 0)
    seconds = hour * 3600 + minute * 60 + second
    return round(seconds * 1e6) if max(minute, second) < 60 and seconds <= 86400 else None


def parse_offset(text: str) -> int | None:
    """Return microseconds ahead of UTC."""
    digits = re.sub(r"\D", "", text).ljust(4, "0")
    minutes = int(digits[:2]) * 60 + int(digits[2:])
    return (-1 if "-" in text else 1) * minutes * 60_000_000 if text and minutes < 1440 else None


def is_date(text: str) -> bool:
    """Only a likely year counts, so that an id such as 1001-2 is not taken for a month."""
    parts = re.match(PARTS, text, re.DOTALL)
    days = (parse_day(parts["day"], order) for order in ORDERS[:2]) if parts else ()
    return any(day is not None and 1600 <= 1970 + day / 365.25 < 2300 for day in days)


def are_dotted_months(texts: Sequence[str]) -> bool:
    """Whether cells such as 03.2024 or 2024.03 are months, though each is also a number."""
    form = r"(0[1-9]|1[0-2])\.(19|20)\d\d|(19|20)\d\d\.(0[1-9]|1[0-2])"
    # A price may stay near 10.2, but has no leading zero.
    return all(re.fullmatch(form, x) for x in texts) and not all(
        x[2] == "." and x[0] == "1" for x in texts
    )
