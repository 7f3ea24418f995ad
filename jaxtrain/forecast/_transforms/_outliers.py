"""Keeping outliers out of training and of forecasts. `_outlier_rule.py` finds them."""

import dataclasses

import numpy as np

from jaxtrain._base import LOG, check_count, some
from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._series._statistics import mase_units, seasonal_naive
from jaxtrain.forecast._transforms._outlier_rule import Found, find_outliers
from jaxtrain.forecast._transforms._transform import (
    NormalScores,
    Transform,
    Transformed,
    Undo,
    unchanged,
)

_RECENT_STEPS, _RECENT_SEASONS = 5, 3
_ONE_IN_EIGHT = 1.15  # The normal score above which an eighth lies.


@dataclasses.dataclass(frozen=True)
class Outliers(Transform):
    """Reads typing errors and codes such as -9999 as missing, and names them in a warning.

    Every forecaster does this first, unless it is given `outliers="keep"`. Give that too, if you
    place this among your own transforms.

    Attributes:
        season: The steps in a cycle. By default it follows from the frequency.

    Examples:
        >>> panel = jt.forecast.read([12.0, 9.0, 11.0, -9999.0, 10.0, 0.0, 31.0, 12.0])
        >>> jt.forecast.Outliers().apply(panel)[0].values.tolist()
        [12.0, 9.0, 11.0, nan, 10.0, 0.0, 31.0, 12.0]
    """

    season: int | None = None

    def __post_init__(self) -> None:
        if self.season is not None:
            check_count("season", self.season)

    def apply(self, panel: Panel, origins: Origins | None = None) -> tuple[Panel, Undo]:
        """Judge each series as a whole, since an outlier would also spoil the validation loss."""
        found = self._find(panel, Origins(np.arange(len(panel)), panel.lengths))
        if found:
            panel = _put(panel, _points([(own.window, own.positions) for own in found]), np.nan)
        return panel, unchanged

    def apply_to_windows(self, panel: Panel, origins: Origins, normal: NormalScores) -> Transformed:
        """Replace the outliers, and widen the forecast towards one that may start a new level.

        An eighth of the distribution moves by half the level, so a mean moves by a sixteenth.
        """
        copies, copied, rows = self.replaced(panel, origins)
        if not len(rows):
            return Transformed(copies, copied, unchanged)
        likely = copies.last_values(copied.take(rows))
        sides = np.sign(panel.last_values(origins.take(rows)) - likely)[:, None, None]
        levels = np.fmax(np.abs(likely), mase_units(copies, copied.take(rows), 1))[:, None, None]

        def undo(forecasts: np.ndarray) -> np.ndarray:
            scores = np.broadcast_to(normal(rows), forecasts[rows].shape)[:, :1]
            forecasts[rows] += sides * levels / 2 * (sides * scores > _ONE_IN_EIGHT)
            return forecasts

        return Transformed(copies, copied, undo)

    def replaced(self, panel: Panel, origins: Origins) -> tuple[Panel, Origins, np.ndarray]:
        """Put likely values in place of outliers, since a network may never have seen a gap.

        Returns:
            The new series, the windows in them, and which of those may end in a new level.
        """
        found = self._find(panel, origins)
        rows = np.array([own.window for own in found if own.may_be_a_new_level], int)
        if not found:
            return panel, origins, rows
        copies, copied, outliers = _copies(panel, origins, found)
        season = self.season or panel.clock.season
        return _filled(_put(copies, outliers, np.nan), outliers, season), copied, rows

    def _find(self, panel: Panel, origins: Origins) -> list[Found]:
        found = list(find_outliers(panel, origins, self.season or panel.clock.season))
        if found:
            _warn(panel, _points([(origins.series[own.window], own.positions) for own in found]))
        return found


def _points(each: list[tuple[int, np.ndarray]]) -> Origins:
    """Join the positions of several series."""
    series, positions = zip(*each, strict=True)
    return Origins(np.repeat(series, [len(own) for own in positions]), np.concatenate(positions))


def _copies(panel: Panel, origins: Origins, found: list[Found]) -> tuple[Panel, Origins, Origins]:
    """Copy a series for its windows that disagree. Return the copies, windows and outliers."""
    versions = np.zeros(len(origins.series), int)  # Version 0 of a series has no outliers.
    kept: list[Found] = []
    latest: dict[int, int] = {}
    for own in sorted(found, key=lambda own: -origins.positions[own.window]):
        series, position = origins.take(own.window)
        later = kept[latest[int(series)] - 1].positions if series in latest else np.empty(0)
        if not np.array_equal(later[later < position], own.positions):
            kept.append(own)
            latest[int(series)] = len(kept)
        versions[own.window] = latest[int(series)]
    keys = origins.series * (len(kept) + 1) + versions
    _, firsts, copies = np.unique(keys, return_index=True, return_inverse=True)
    outliers = _points([(copies[own.window], own.positions) for own in kept])
    return panel.take(origins.series[firsts]), origins._replace(series=copies), outliers


def _put(panel: Panel, points: Origins, new: np.ndarray | float) -> Panel:
    values = panel.values.copy()
    values[panel.offsets[points.series] + points.positions] = new
    return panel.with_values(values)


def _filled(panel: Panel, gaps: Origins, season: int) -> Panel:
    """Fill in the median of the last seasons' values, each moved as the last few steps have."""
    recent = gaps.positions[:, None] - np.arange(1, _RECENT_STEPS + 1)
    places, guesses = panel.offsets[gaps.series, None] + recent, []
    for seasons in range(1, _RECENT_SEASONS + 1):  # A change of level misleads only one of them.
        lags = season * np.clip(recent[:, -1:] // season, 1, seasons)
        now, then = (panel.values.take(places - x, mode="clip") for x in (0, lags))
        changes = np.ma.masked_invalid(np.where(recent >= lags, now - then, np.nan))
        earlier = gaps._replace(positions=gaps.positions + season - lags[:, 0])
        before = seasonal_naive(panel, earlier, season, 1, [0.5])[:, 0, 0]
        guesses.append(before + np.ma.median(changes, axis=1).filled(0))
    lowest = panel.before(gaps, lambda values: np.fmin.accumulate(values, axis=1))
    return _put(panel, gaps, np.median(guesses, axis=0).clip(np.where(lowest >= 0, 0, -np.inf)))


def _warn(panel: Panel, points: Origins) -> None:
    places = panel.offsets[points.series] + points.positions
    places, firsts = np.unique(places, return_index=True)
    points = points.take(firsts)
    times = panel.clock.format(panel.clock.times(*points))
    named = (
        f"{value:.10g} in {panel.ids[series]!r} at {time}"
        for value, series, time in zip(panel.values[places], points.series, times, strict=True)
    )
    count = "1 outlier is" if len(places) == 1 else f"{len(places):,} outliers are"
    LOG.warning(
        f"{panel.name}: {count} read as missing: {some(named)}. "
        "Correct any error, or give --outliers keep."
    )
