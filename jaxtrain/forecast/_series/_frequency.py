"""The step between two points of a series. pandas parses its names."""

import dataclasses
import functools
import re
import warnings
from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from jaxtrain._base import InputError
from jaxtrain.forecast._series import _opening_hours

# Times are int64 microseconds ("ticks"), which reach any year that a user can type.
SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MONTH = 31 * DAY

Unit = Literal["number", "tick", "day", "month", "rule"]

# For some of pandas's aliases, the words and the older aliases that mean the same.
_SYNONYMS = {
    "YE": "y a as ys ye year yearly annual annually",
    "QE": "q qs qe quarter quarterly",
    "2QE": "hye hys",
    "ME": "m ms me month monthly",
    "W": "w week weekly",
    "D": "d day daily",
    "B": "b c business businessday businessdaily weekday",
    "h": "h hour hourly",
    "30min": "halfhourly",
    "min": "min t minute minutely",
    "s": "s sec second secondly",
    "ms": "l millisecond",
    "us": "us u microsecond",
    "ns": "n",
    "bh": "bh cbh",
    "SME": "sm sme",
    "BME": "bm bme cbm cbme",
    "BMS": "bms cbms",
    "3BME": "bq bqe",
    "3BMS": "bqs",
    "6BME": "bhye",
    "6BMS": "bhys",
    "12BME": "ba by bye",
    "12BMS": "bas bys",
}
_ALIASES = {word: alias for alias, words in _SYNONYMS.items() for word in words.split()}
_CALENDAR_STEPS: dict[str, tuple[Unit, int]] = {
    "YE": ("month", 12),
    "QE": ("month", 3),
    "ME": ("month", 1),
    "W": ("day", 7),
    "D": ("day", 1),
}
_NAMES: dict[Unit, dict[int, str]] = {
    "month": {12: "Y", 3: "Q", 1: "M"},
    "day": {7: "W", 1: "D"},
    "tick": {HOUR: "h", MINUTE: "min", SECOND: "s", 1000: "ms", 1: "us"},
}
_CYCLES: dict[Unit, int] = {"tick": DAY, "day": 7, "month": 12}
_WEEKLY_RULES = {"B": 5, "bh": 8}  # With their seasons. Other rules repeat after 400 years.
_FIRST_MONDAY = pd.Timestamp("2001-01-01").as_unit("us")


@dataclasses.dataclass(frozen=True)
class Frequency:
    """`count` units. Ticks are absolute time; days, months and rules follow the wall clock.

    A rule is an alias of pandas with uneven steps, such as `B` for business days, or else a step
    with opening hours. Each unit has an axis on which its steps are equally long. That of months
    gives every month 31 days, and that of a rule has only the rule's own days or hours.
    """

    unit: Unit
    count: int = 1
    rule: str = ""

    @classmethod
    def parse(cls, name: Any) -> "Frequency":
        """Read a pandas alias, old or new, or a word. The data gives anchors such as `-SAT`."""
        if match := _opening_hours.PATTERN.fullmatch(str(name).strip()):
            step = cls.parse(match[1])
            if step.unit in ("tick", "day") and not (DAY % step.span or step.span % MINUTE):
                return cls("rule", rule=f"{step} {match[2]}")
        text = re.sub(r"[\s_]|(?<=alf)-", "", str(getattr(name, "freqstr", name)))
        if re.fullmatch(r"[1-9]\d{0,8}", text):
            return cls("number", int(text))
        count, offset = _offset(text)
        alias = offset.rule_code.partition("-")[0] if offset is not None else ""
        if alias in _CALENDAR_STEPS and 0 < count < 1e9:
            unit, size = _CALENDAR_STEPS[alias]
            return cls(unit, count * size)
        if not isinstance(offset, pd.offsets.Tick | None) and 0 < count < 1e9:
            return cls(
                "rule", count, offset.rule_code.removesuffix("-15")
            )  # That is the usual day.
        if isinstance(offset, pd.offsets.Tick) and count > 0:
            ticks, rest = divmod(count * offset.base.nanos, 1000)
            if not rest:
                return cls("tick", ticks)
            raise InputError(f"{name!r} is finer than a microsecond. Give the times as integers.")
        raise InputError(
            f"{name!r} is not a frequency. Give --freq one of pandas's, such as s, 15min, h, D, "
            "B (business days), W, M, BME (a month's last business day), Q or Y. Opening hours "
            "are written as in '30min Mon-Fri 09:30-15:30'."
        )

    def __str__(self) -> str:
        names = _NAMES.get(self.unit, {1: self.rule})
        size = next(size for size in names if self.count % size == 0)
        return f"{self.count // size}{names[size]}" if self.count > size else names[size] or "1"

    @property
    def has_opening_hours(self) -> bool:
        return " " in self.rule

    @property
    def grain(self) -> int:
        """The length of one unit on the axis."""
        if self.has_opening_hours:
            return Frequency.parse(self.rule.split()[0]).span
        if self.unit == "rule":
            return HOUR if self.rule == "bh" else DAY
        return {"day": DAY, "month": MONTH}.get(self.unit, 1)

    @property
    def span(self) -> int:
        """The length of one step on the axis."""
        return self.count * self.grain

    @property
    def follows_wall_clock(self) -> bool:
        return self.unit not in ("number", "tick")

    @property
    def seconds(self) -> float:
        if self.unit == "month" or (self.rule and not _is_weekly(self.rule)):
            return self.count * 365.25 * 86400 / self._cycle
        return self.span / SECOND

    @property
    def season(self) -> int:
        cycle = 52 * 7 if self.unit == "day" and self.count % 7 == 0 else self._cycle
        return cycle // self.count if cycle % self.count == 0 else 1

    @property
    def _cycle(self) -> int:
        if self.unit != "rule":
            return _CYCLES.get(self.unit, 1)
        if self.has_opening_hours:  # The cycle is a day if all days are alike, and else a week.
            _, counts = np.unique(_points(self.rule)[:-1] // DAY, return_counts=True)
            return int(counts[0] if counts.min() == counts.max() > 1 else counts.sum())
        return _WEEKLY_RULES.get(self.rule) or round((len(_points(self.rule)) - 1) / 400)

    def to_axis(self, ticks: np.ndarray) -> np.ndarray:
        """A time that a rule lacks, as in a weekend, becomes the last moment before it."""
        if self.unit == "month":
            months = ticks.astype("M8[us]").astype("M8[M]").astype(np.int64)
            return months * MONTH + ticks - _month_start(months)
        if self.unit == "rule":
            points = _points(self.rule)
            turns, rest = np.divmod(ticks - points[0], points[-1] - points[0])
            index = points.searchsorted(points[0] + rest, "right") - 1
            since = np.minimum(points[0] + rest - points[index], self.grain - 1)
            return (turns * (len(points) - 1) + index) * self.grain + since
        return ticks

    def from_axis(self, axis: np.ndarray) -> np.ndarray:
        """A day that its month lacks becomes that month's last."""
        if self.unit == "month":
            months, rest = np.divmod(axis, MONTH)
            last_day = _month_start(months + 1) - DAY
            return np.minimum(_month_start(months) + rest, last_day + rest % DAY)
        if self.unit == "rule":
            points, (units, since) = _points(self.rule), np.divmod(axis, self.grain)
            turns, index = np.divmod(units, len(points) - 1)
            return turns * (points[-1] - points[0]) + points[index] + since
        return axis

    def rolled_forward(self, axis: np.ndarray) -> np.ndarray:
        """Move each time that a rule lacks to its next one, as from a weekend to the Monday."""
        return axis + (axis % self.grain == self.grain - 1) if self.unit == "rule" else axis


MONTHLY, BUSINESS_DAILY = Frequency("month"), Frequency("rule", rule="B")


def is_month_end(ticks: np.ndarray) -> np.ndarray:
    return MONTHLY.to_axis(ticks + DAY) % MONTH < DAY


def is_weekday(ticks: np.ndarray) -> np.ndarray:
    return np.is_busday((ticks // DAY).astype("M8[D]"))


def _month_start(months: np.ndarray) -> np.ndarray:
    return months.astype("M8[M]").astype("M8[us]").astype(np.int64)


def _offset(text: str) -> tuple[int, Any]:
    """Return a count, and pandas's offset of which it is a multiple, or None."""
    times = 1
    if match := re.fullmatch(r"(\d{0,9})([A-Za-z]+)(-[A-Za-z]{3})?", text):
        if match[2] == "m":  # Minutes to some, and months to others.
            return 0, None
        word = "l" if match[2] == "ms" else match[2].lower()
        if alias := _ALIASES.get(word) or (len(word) > 3 and _ALIASES.get(word.removesuffix("s"))):
            times, text = int(match[1] or 1), alias
    try:
        with warnings.catch_warnings(action="ignore"):
            offset = to_offset(text)
    except (ValueError, OverflowError):
        return 0, None
    return times * offset.n, offset


def _is_weekly(rule: str) -> bool:
    return rule in _WEEKLY_RULES or " " in rule


@functools.cache
def _points(rule: str) -> np.ndarray:
    """Return a rule's ticks over the period after which it repeats, with both ends."""
    step, _, hours = rule.partition(" ")
    if hours:
        times = _opening_hours.times_of(hours, Frequency.parse(step).span)
        return _FIRST_MONDAY.value // 1000 + np.append(times, times[0] + 7 * DAY)
    first = to_offset(rule).rollforward(_FIRST_MONDAY)
    if rule in _WEEKLY_RULES:
        return pd.date_range(first, first + np.timedelta64(7, "D"), freq=rule, unit="us").asi8
    # The calendar repeats after 400 years. Pandas 2 can't follow some rules beyond 2262.
    ticks = pd.date_range("1800-01-01", "2199-12-31", freq=rule, unit="us").asi8
    start, period = first.value // 1000, 146_097 * DAY
    return np.append(np.sort(start + (ticks - start) % period), start + period)
