"""The time of any position of any series."""

import dataclasses
import datetime
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain.forecast._series._frequency import DAY, MONTH, Frequency

_WEEKDAYS = ("THU", "FRI", "SAT", "SUN", "MON", "TUE", "WED")  # From 1970-01-01.


@dataclasses.dataclass(frozen=True, eq=False)
class Clock:
    """One regular grid for each series.

    Attributes:
        step: The distance between two points.
        origins: Each series' first point on the axis of `step`, int64, shape (series,).
        zone: The time zone of dated series that have one.
        stated: The frequency that undated series are said to have.
    """

    step: Frequency
    origins: np.ndarray
    zone: datetime.tzinfo | None = None
    stated: Frequency | None = None

    @property
    def dated(self) -> bool:
        return self.step.unit != "number"

    @property
    def freq(self) -> str | None:
        """A name that `--freq` accepts, with the anchor if all series share it."""
        if not self.dated:
            return str(self.stated) if self.stated else None
        anchors: set[str] = set()
        if self.step.unit == "month":
            days = np.unique(self.origins % MONTH // DAY)
            anchors = {{0: "S", 30: "E"}.get(day, "") for day in days}
        elif self.step.unit == "day" and self.step.count % 7 == 0:
            anchors = {f"-{_WEEKDAYS[day]}" for day in np.unique(self.origins // DAY % 7)}
        return str(self.step) + (anchors.pop() if len(anchors) == 1 else "")

    @property
    def seconds(self) -> float | None:
        """The nominal length of one step."""
        return self.step.seconds if self.dated else None

    @property
    def season(self) -> int:
        return (self.stated or self.step).season

    def times(self, series: np.ndarray, positions: np.ndarray) -> pd.Index:
        """Return dates, or int64 for undated series. Positions may lie outside the series."""
        ticks = self.ticks(series, positions)
        if not self.dated:
            return pd.Index(ticks)
        times = pd.DatetimeIndex(ticks.astype("M8[us]"))
        if self.zone is None:
            return times
        if self.step.follows_wall_clock:
            earlier = np.ones(len(times), bool)
            return times.tz_localize(self.zone, ambiguous=earlier, nonexistent="shift_forward")
        return times.tz_localize("UTC").tz_convert(self.zone)

    def positions(self, series: np.ndarray, times: Any) -> np.ndarray:
        """Return the position of the last grid point at or before each time.

        A date without a zone is taken to be in the zone of the series.
        """
        if not self.dated:
            return self.locate(series, np.asarray(times, np.int64))
        return self.locate(series, self.ticks_of(pd.DatetimeIndex(times)))

    def format(self, times: Any) -> list[str]:
        """Return ISO 8601 text, or plain integers for undated series."""
        if not self.dated:
            return [str(time) for time in np.asarray(times, np.int64)]
        codes, distinct = pd.DatetimeIndex(times).factorize()
        starts = self.step.from_axis(self.origins)
        dates_only = self.step.grain >= DAY and not np.any(starts % DAY)
        texts = [(time.date() if dates_only else time).isoformat() for time in distinct]
        return [texts[code] for code in codes]

    def advanced(self, steps: np.ndarray) -> "Clock":
        """Return the clock on which series `i` starts `steps[i]` later."""
        return dataclasses.replace(self, origins=self.origins + steps * self.step.span)

    def ticks(self, series: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Like `times`, in microseconds: of the wall clock if the step follows it, else of UTC."""
        steps = np.asarray(positions, np.int64)
        return self.step.from_axis(self.origins[series] + steps * self.step.span)

    def ticks_of(self, times: pd.DatetimeIndex) -> np.ndarray:
        if times.tz is not None and self.zone is not None:
            times = times.tz_convert(self.zone)
        if self.zone is None or self.step.follows_wall_clock:
            times = times.tz_localize(None)
        elif times.tz is None:
            earlier = np.ones(len(times), bool)
            times = times.tz_localize(self.zone, ambiguous=earlier, nonexistent="shift_forward")
        return times.as_unit("us").asi8

    def locate(self, series: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """Like `positions`, for ticks."""
        positions = (self.step.to_axis(ticks) - self.origins[series]) // self.step.span
        if self.step.unit == "month":
            # In a short month the grid point comes sooner than the axis has it.
            positions += self.ticks(series, positions + 1) <= ticks
        return positions
