"""Calendar features of dated series."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._series._weeks import WEEKLY

_DAY = 86_400
_YEAR = 365.25 * _DAY
# For each cycle: its seconds, and its number of features.
_CYCLES = {"day": (_DAY, 2), "week": (7 * _DAY, 4), "year": (_YEAR, 2)}
_PARTS_OF_A_YEAR = {"half-year": 2, "four-months": 3}
_CHUNK = 500_000
FULL_SCALE = 127


def useful_cycles(panel: Panel, *, fine: bool = False) -> list[str]:
    """Return the cycles that are longer than a step, and that some series shows twice.

    With `fine`, a year brings its harmonics.
    """
    seconds = panel.clock.seconds
    if seconds is None:
        return []
    span = seconds * panel.lengths.max()
    cycles = [name for name, (size, _) in _CYCLES.items() if 1.5 * seconds < size <= span / 1.9]
    return [*cycles, *_PARTS_OF_A_YEAR] if fine and "year" in cycles else cycles


def count_features(cycles: Sequence[str]) -> int:
    return sum(_CYCLES.get(name, _CYCLES["year"])[1] for name in cycles)


def calendar_features(
    panel: Panel, cycles: Sequence[str], first_day: str | None = None
) -> np.ndarray:
    """Return shape (points, features), as bytes in which `FULL_SCALE` stands for 1.

    With `first_day`, a year starts with that week, so it does not matter which day dates a week.
    """
    features = np.zeros((len(panel.values), count_features(cycles)), np.int8)
    for start in range(0, len(features) if cycles else 0, _CHUNK):
        points = np.arange(start, min(start + _CHUNK, len(features)))
        series = np.searchsorted(panel.offsets, points, side="right") - 1
        places, times = pd.factorize(panel.clock.times(series, points - panel.offsets[series]))
        if first_day is not None and panel.clock.step == WEEKLY:
            weeks = (times.tz_localize(None) - pd.Timestamp(first_day).as_unit("us")).days // 7
            times = pd.DatetimeIndex((7 * weeks.to_numpy()).astype("M8[D]"))
        columns = [column for name in cycles for column in _features(name, times)]
        features[points] = np.round(FULL_SCALE * np.stack(columns, axis=1))[places]
    return features


def _features(cycle: str, times: pd.DatetimeIndex) -> list[np.ndarray]:
    flags = []
    if cycle == "day":
        phase = (times.hour + times.minute / 60) / 24
    elif cycle == "week":
        phase = times.day_of_week / 7
        flags = [times.day_of_week == 5, times.day_of_week == 6]
    else:
        phase = _PARTS_OF_A_YEAR.get(cycle, 1) * (times.day_of_year - 1) / 365.25
    angle = 2 * np.pi * np.asarray(phase)
    return [np.sin(angle), np.cos(angle), *flags]
