"""The step between two points of a series, and its names."""

import dataclasses
import re
from typing import Literal

import numpy as np

from jaxtrain._base import InputError

# Times are int64 microseconds ("ticks"), which reach any year that a user can type.
SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MONTH = 31 * DAY

Unit = Literal["number", "tick", "day", "business day", "month"]

_SPANS: dict[Unit, int] = {"number": 1, "tick": 1, "day": DAY, "business day": DAY, "month": MONTH}
# Each row is a unit, a count of it, and its names with our own first. Longer steps come first.
_NAMES: tuple[tuple[Unit, int, str], ...] = (
    ("month", 12, "Y a ys ye as year yearly annual annually"),
    ("month", 3, "Q qs qe quarter quarterly"),
    ("month", 1, "M ms me month monthly"),
    ("day", 7, "W week weekly"),
    ("day", 1, "D day daily"),
    ("business day", 1, "B business businessday businessdaily weekday"),
    ("tick", HOUR, "h hour hourly"),
    ("tick", MINUTE, "min t minute minutely"),
    ("tick", SECOND, "s sec second secondly"),
    ("tick", 1000, "ms l millisecond"),
    ("tick", 1, "us u microsecond"),
    ("number", 1, ""),
)
_CYCLES: dict[Unit, int] = {"tick": DAY, "day": 7, "business day": 5, "month": 12}
_EPOCH = np.datetime64("1970-01-01")


@dataclasses.dataclass(frozen=True)
class Frequency:
    """`count` units. Ticks are absolute time; days and months follow the wall clock.

    Each unit has an axis on which its steps are equally long. The axis of business days has no
    weekends, and that of months gives every month 31 days.
    """

    unit: Unit
    count: int = 1

    @classmethod
    def parse(cls, name: str) -> "Frequency":
        """Read a pandas alias, old or new, or a word. The data gives anchors such as `-SAT`."""
        text = re.sub(r"[\s_]", "", str(name))
        text = re.sub(r"(?i)^half-?hourly$", "30min", text)
        match = re.fullmatch(r"([1-9]\d{0,8})?([A-Za-z]*)(-[A-Za-z]{3})?", text)
        # A small m means minutes to some and months to others.
        if text and match and match[2] != "m":
            word = "millisecond" if match[2] == "ms" else match[2].lower()
            for unit, count, names in _NAMES:
                known = names.lower().split(" ")
                if word in known or (len(word) > 3 and word.removesuffix("s") in known):
                    return cls(unit, count * int(match[1] or 1))
        raise InputError(
            f"{name!r} is not a frequency. Give --freq one of s, min, h, D, B (business days), "
            "W, M, Q and Y, or a multiple such as 15min."
        )

    def __str__(self) -> str:
        size, name = next(
            (count, names.split(" ")[0])
            for unit, count, names in _NAMES
            if unit == self.unit and self.count % count == 0
        )
        return name if name and self.count == size else f"{self.count // size}{name}"

    @property
    def span(self) -> int:
        """The length of one step on the axis."""
        return self.count * _SPANS[self.unit]

    @property
    def follows_wall_clock(self) -> bool:
        return self.unit not in ("number", "tick")

    @property
    def seconds(self) -> float:
        return self.count * 365.25 * 86400 / 12 if self.unit == "month" else self.span / SECOND

    @property
    def season(self) -> int:
        cycle = _CYCLES.get(self.unit, 1)
        if self.unit == "day" and self.count % 7 == 0:
            cycle = 52 * 7
        return cycle // self.count if cycle % self.count == 0 else 1

    def to_axis(self, ticks: np.ndarray) -> np.ndarray:
        """A time in a weekend becomes the last moment of its Friday."""
        if self.unit == "month":
            months = ticks.astype("M8[us]").astype("M8[M]").astype(np.int64)
            return months * MONTH + ticks - _month_start(months)
        if self.unit == "business day":
            days, time = np.divmod(ticks, DAY)
            dates = days.astype("M8[D]")
            return np.busday_count(_EPOCH, np.busday_offset(dates, 0, "backward")) * DAY + np.where(
                np.is_busday(dates), time, DAY - 1
            )
        return ticks

    def from_axis(self, axis: np.ndarray) -> np.ndarray:
        """A day that its month lacks becomes that month's last."""
        if self.unit == "month":
            months, rest = np.divmod(axis, MONTH)
            last_day = _month_start(months + 1) - DAY
            return np.minimum(_month_start(months) + rest, last_day + rest % DAY)
        if self.unit == "business day":
            days, time = np.divmod(axis, DAY)
            return np.busday_offset(_EPOCH, days).astype(np.int64) * DAY + time
        return axis


MONTHLY = Frequency("month")


def is_month_end(ticks: np.ndarray) -> np.ndarray:
    return MONTHLY.to_axis(ticks + DAY) % MONTH < DAY


def is_weekday(ticks: np.ndarray) -> np.ndarray:
    return np.is_busday((ticks // DAY).astype("M8[D]"))


def _month_start(months: np.ndarray) -> np.ndarray:
    return months.astype("M8[M]").astype("M8[us]").astype(np.int64)
