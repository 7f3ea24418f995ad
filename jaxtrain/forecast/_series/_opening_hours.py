"""Series that have only some times of the week, such as a market's hours.

Their frequency is written as a step and those times: `30min Mon-Fri 09:30-15:30, Sat 10:00-12:30`,
or `D Mon-Sat`. A range ends with its last step. Times here are microseconds since Monday, 00:00.
"""

import itertools
import re

import numpy as np

_MINUTE = 60_000_000
_DAY = 1440 * _MINUTE
_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_NAME, _HOURS = f"(?:{'|'.join(_DAYS)})", r"(?:[01]\d|2[0-3]):[0-5]\d"
_PART = rf"{_NAME}(?:-{_NAME})?(?: {_HOURS}-{_HOURS})*"
PATTERN = re.compile(rf"(\w+) ({_PART}(?:, {_PART})*)")
_FEWEST_DAYS, _FEWEST_WEEKS = 3, 3
_BY_CHANCE = 0.001
_RECENT_WEEKS = 4


def times_of(hours: str, step: int) -> np.ndarray:
    """Return the times that text such as `Mon-Fri 09:00-16:00` stands for, in order."""
    found = []
    for part in hours.split(", "):
        days, *ranges = part.split()
        first, last = _DAYS.index(days[:3]), _DAYS.index(days[-3:])
        for day in range(first, first + (last - first) % 7 + 1):
            for each in ranges or ["00:00-23:59"]:
                start, end = (_MINUTE * (60 * int(x[:2]) + int(x[3:])) for x in each.split("-"))
                end += (end < start) * _DAY
                found.append((day * _DAY + np.arange(start, end + 1, step)) % (7 * _DAY))
    return np.unique(np.concatenate(found))


def is_within(hours: str, wall: np.ndarray, step: int) -> np.ndarray:
    """Say which of these ticks fall in a step that `hours` has."""
    times, own = times_of(hours, step), (wall + 3 * _DAY) % (7 * _DAY)
    return (own - times[times.searchsorted(own, "right") - 1]) % (7 * _DAY) < step


def text_of(times: np.ndarray, step: int) -> str:
    """Undo `times_of`."""

    def hours_of(day: int) -> str | None:
        own = times[times // _DAY == day] % _DAY
        if not len(own) or np.array_equal(own, np.arange(0, _DAY, step)):
            return "" if len(own) else None
        runs = np.split(own // _MINUTE, np.flatnonzero(np.diff(own) != step) + 1)
        ends = ([f"{x // 60:02}:{x % 60:02}" for x in (run[0], run[-1])] for run in runs)
        return "".join(f" {first}-{last}" for first, last in ends)

    parts = []
    for hours, days in itertools.groupby(range(7), hours_of):
        first, *more = (_DAYS[day] for day in days)
        if hours is not None:
            parts.append("-".join([first, *more[-1:]]) + hours)
    return ", ".join(parts)


def find_times(wall: np.ndarray, step: int) -> np.ndarray | None:
    """Return the times of the week that these distinct ticks keep to, unless that is all of them.

    A time counts as closed only if gaps like those in the open times could not have left it empty.
    """
    if step % _MINUTE or _DAY % step or (step < _DAY and (wall % _MINUTE).any()):
        return None
    ticks = (wall // _DAY * _DAY if step == _DAY else wall) + 3 * _DAY  # 1970 began on a Thursday.
    if np.ptp(ticks % step):
        return None
    times = _kept_to(ticks, 7 * _DAY, step, _FEWEST_WEEKS)
    if times is None and step < _DAY:
        # There are too few weeks to tell the days apart, but all that are open may be alike.
        days = _kept_to(np.unique(ticks // _DAY * _DAY), 7 * _DAY, _DAY, 1)
        days = _DAY * np.arange(7) if days is None else days
        open_days = np.unique(ticks // _DAY, return_inverse=True)[1]
        daily = _kept_to(open_days * _DAY + ticks % _DAY, _DAY, step, _FEWEST_DAYS)
        times = None if daily is None else (days[:, None] + daily).ravel()
    return times


def have_changed(wall: np.ndarray, is_open: np.ndarray) -> bool:
    """Whether each of the last three days, or of the last three weeks, has a time outside."""
    for span in (_DAY, 7 * _DAY):
        ago = (wall.max() // _DAY - wall // _DAY) * _DAY // span
        latest = np.unique(ago)[:3]
        if len(latest) == 3 and np.isin(latest, ago[~is_open]).all():
            return True
    return False


def current_times(hours: str, wall: np.ndarray, step: int, *, may_close: bool) -> np.ndarray:
    """Return the times of `hours`, as the last weeks of these distinct ticks have changed them."""
    times = times_of(hours, step)
    own = ((wall // _DAY * _DAY if step == _DAY else wall) + 3 * _DAY) % (7 * _DAY)
    if ((own - times[0]) % step).any():  # The data has another step.
        return times
    is_recent = wall > wall.max() - _RECENT_WEEKS * 7 * _DAY
    if have_changed(wall, np.isin(own, times)):
        times = np.union1d(times, own[is_recent])
    kept = find_times(wall[is_recent], step)
    if may_close and kept is not None:
        # A time that the data never had was made a step on purpose, with --freq.
        times = np.setdiff1d(times, np.setdiff1d(own, kept))
    return times


def _kept_to(ticks: np.ndarray, period: int, step: int, fewest: int) -> np.ndarray | None:
    times, counts = np.unique(ticks % period, return_counts=True)
    periods = (np.ptp(ticks) + step) / period
    if len(times) == period // step or periods <= fewest - 1 + (fewest == 1):
        return None
    chances = (ticks.max() - times) // period - (ticks.min() - 1 - times) // period
    missing = 1 - counts.sum() / chances.sum()
    return times if missing ** int(periods) * (period // step) < _BY_CHANCE else None
