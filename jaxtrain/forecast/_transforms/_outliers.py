"""Finding outliers, such as typing errors and codes for "missing", and masking them.

A value is an outlier if it is one of a few that lie far beyond all the rest of its series, and
nothing explains it. A flood rises and falls through the values between, so it leaves no gap.
"""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import LOG, some
from jaxtrain.forecast._series._panel import Origins, Panel, blocks
from jaxtrain.forecast._transforms._holidays import COLUMN as HOLIDAY
from jaxtrain.forecast._transforms._transform import (
    NormalScores,
    Transform,
    Transformed,
    Undo,
    unchanged,
)

_FEWEST_POINTS = 8
_LONGEST_RUN = 3
_RECENT_STEPS = 5
# These are distances from the median, in multiples of that of the furthest ordinary value.
_FAR = 8
_FAR_FOR_A_SALE = 100  # In a series that is often 0, and has had few sales.
_FURTHER_FOR_MANY = 12  # Times those, for up to a tenth of the values.
_ABSURD = 1000  # No covariate explains that, nor a single repeat.
_SMALLEST_REACH = 0.1  # Of the median. An ordinary value may always lie this far from it.
_MOSTLY_ZEROS, _FEW_SALES = 0.3, 100
# In days, to the same date or weekday.
_WEEK, _MONTH, _QUARTER = (7,), (28, 29, 30, 31, 35), (89, 90, 91, 92)
_YEAR = (364, 365, 366, 371, 350, 357, 378, 385, 354, 355, 383, 384)  # Easter and lunar feasts too.


@dataclasses.dataclass(frozen=True)
class Outliers(Transform):
    """Masks outliers, unless the panel was read with `outliers="keep"`."""

    season: int

    def apply(self, panel: Panel, origins: Origins | None = None) -> tuple[Panel, Undo]:
        """Judge each series as a whole, since an outlier would also spoil the validation loss."""
        ends = Origins(np.arange(len(panel)), panel.observed_lengths())
        found = _find(panel, ends, self.season)
        places = [panel.offsets[series] + at for series, own in found.items() for at in own]
        return _masked(panel, places), unchanged

    def apply_to_windows(self, panel: Panel, origins: Origins, normal: NormalScores) -> Transformed:
        return Transformed(*self.replaced(panel, origins), unchanged)

    def replaced(self, panel: Panel, origins: Origins) -> tuple[Panel, Origins]:
        """Replace the outliers that each origin sees, which knows nothing of what follows it.

        A network that was trained without gaps reads one badly, so a likely value stands in.
        Windows of one series that differ in their outliers get a copy of the series each.
        """
        found = _find(panel, origins, self.season)
        if not found:
            return panel, origins
        copies: dict[tuple[int, tuple[int, ...]], int] = {}
        series = [
            copies.setdefault((index, found.get(window, ())), len(copies))
            for window, index in enumerate(origins.series.tolist())
        ]
        copied = panel.take(np.array([index for index, _ in copies]))
        places = [copied.offsets[copy] + at for (_, own), copy in copies.items() for at in own]
        cleaned = _masked(copied, places)
        for (_, own), copy in copies.items():
            for at in own:
                cleaned.series(copy)[at] = _likely_next(cleaned.series(copy)[:at], self.season)
        return cleaned, Origins(np.array(series), origins.positions)


def _likely_next(before: np.ndarray, season: int) -> float:
    """Return the value of a season ago, moved as the last few have moved since, or else NaN."""
    if len(before) < season or np.isnan(before[-season]):
        return np.nan
    changes = (before[season:] - before[:-season])[-_RECENT_STEPS:]
    changes = changes[~np.isnan(changes)]
    value = before[-season] + (np.median(changes) if len(changes) else 0)
    return max(value, 0) if np.nanmin(before) >= 0 else value


def _masked(panel: Panel, places: list[int]) -> Panel:
    if not places:
        return panel
    values = panel.values.copy()
    values[places] = np.nan
    return panel.with_values(values)


def _find(panel: Panel, origins: Origins, season: int) -> dict[int, tuple[int, ...]]:
    """Return the positions of the outliers before each origin that has any."""
    found: dict[int, tuple[int, ...]] = {}
    if panel.schema.get("outliers") == "keep":
        return found
    lengths = np.where(origins.positions < _FEWEST_POINTS, 0, origins.positions)
    for windows, places in blocks(panel.offsets[origins.series], lengths):
        values = panel.values[places]
        distances = _distances(values)
        distances = np.where(distances == 0, _distances_from_neighbours(values), distances)
        for row in np.flatnonzero(distances.any(1)):
            series = origins.series[windows[row]]
            outliers = _unexplained(panel, series, distances[row], season)
            if outliers:
                found[int(windows[row])] = outliers
    if found:
        _warn(panel, {(origins.series[window], at) for window, own in found.items() for at in own})
    return dict(sorted(found.items()))


def _distances(values: np.ndarray) -> np.ndarray:
    """Return how far out each value of (series, steps) lies, with its sign. Most get 0."""
    counts, rows = (~np.isnan(values)).sum(1), np.arange(len(values))
    median = np.sort(values, axis=1)[rows, counts // 2, None]
    deviations = np.nan_to_num(values - median)
    few = np.minimum(counts // _FEWEST_POINTS, 5) + counts // 200
    most = np.maximum(few, counts // 10)
    largest = np.sort(np.abs(deviations), axis=1)[:, ::-1][:, : most.max() + 2]
    reach = np.maximum(largest[:, 1:], _SMALLEST_REACH * np.abs(median))
    zeros, ranks = (values == 0).sum(1), np.arange(reach.shape[1])
    sells_rarely = (zeros >= _MOSTLY_ZEROS * counts) & (counts - zeros < _FEW_SALES)
    far = np.where(sells_rarely, _FAR_FOR_A_SALE, _FAR)[:, None]
    far = np.where(ranks < few[:, None], far, _FURTHER_FOR_MANY * far)
    gaps = (largest[:, :-1] > far * reach) & (reach > 0) & (ranks < most[:, None])
    last_gap = gaps.shape[1] - 1 - gaps[:, ::-1].argmax(1)
    ordinary = np.where(gaps.any(1), reach[rows, last_gap], np.inf)[:, None]
    return np.where(np.abs(deviations) > ordinary, deviations / ordinary, 0)


def _distances_from_neighbours(values: np.ndarray) -> np.ndarray:
    """Do the same for each value over the median of those around it, where all are positive.

    In a series that grows, an early error fills the gap below a late one, as a flood would.
    """
    distances = np.zeros(values.shape)
    lowest, highest = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    rows = np.flatnonzero((lowest > 0) & (highest > _FAR * lowest))
    rows = rows[highest[rows] > _FAR * np.nanmedian(values[rows], axis=1)]
    if len(rows):
        own = values[rows]
        around = pd.DataFrame(own.T).rolling(2 * _LONGEST_RUN + 1, 1, center=True).median()
        found = _distances(own / around.to_numpy().T)
        highest_other = np.fmax.reduce(np.where(found > 0, 0, own), axis=1, keepdims=True)
        distances[rows] = np.where(own > highest_other, found, 0)
    return distances


def _unexplained(panel: Panel, series: int, distances: np.ndarray, season: int) -> tuple[int, ...]:
    far, outliers = np.flatnonzero(distances), []
    values = panel.series(series)[: len(distances)]
    present = np.flatnonzero(~np.isnan(values))
    for run in np.split(far, np.flatnonzero(np.diff(present.searchsorted(far)) > 1) + 1):
        is_absurd = bool(np.abs(distances[run]).min() > _ABSURD)
        if run[-1] == present[-1]:
            is_a_new_level = len(run) > 1
        else:  # A meter that is out of order repeats one value.
            is_a_new_level = len(run) > _LONGEST_RUN and np.ptp(values[run]) > 0 and not is_absurd
        for at in () if is_a_new_level else run.tolist():
            alike = far[np.abs(np.log(np.abs(distances[far] / distances[at]))) < 1.5]
            recurs = _recurs(panel, at, alike, season, len(values), may_be_a_pair=not is_absurd)
            if not recurs and (is_absurd or not _is_planned(panel, series, at, distances)):
                outliers.append(at)
    return tuple(outliers)


def _recurs(
    panel: Panel, at: int, alike: np.ndarray, season: int, length: int, *, may_be_a_pair: bool
) -> bool:
    """Whether most values like this one come each season, week, month, quarter, year, or evenly."""

    def comes_every(lags: tuple[int, ...], times: np.ndarray, span: float) -> bool:
        linked: Any = np.isin(np.abs(times[:, None] - times).round(), lags).any(1)
        # Two errors may be such a lag apart by chance, so a long history must show three.
        is_enough = linked.sum() > 2 or (may_be_a_pair and span < 4 * lags[0])
        is_linked = linked[np.abs(alike - at) < _LONGEST_RUN].any()  # A peak may last longer.
        return bool(is_enough and is_linked and linked.mean() > 0.6)

    spacings = np.diff(alike)
    if len(alike) > 2 and 1 < spacings.min() == spacings.max():
        return True
    if season > 1 and comes_every((season,), alike, length):
        return True
    if not panel.clock.dated:
        return False
    times = panel.clock.times(np.zeros(len(alike) + 2, int), np.array([0, *alike, length]))
    days = ((times - times[0]).total_seconds() / 86_400).to_numpy()
    return any(comes_every(x, days[1:-1], days[-1]) for x in (_WEEK, _MONTH, _QUARTER, _YEAR))


def _is_planned(panel: Panel, series: int, at: int, distances: np.ndarray) -> bool:
    """Whether the series is mostly far out when a known covariate is as it is then."""
    for name, column in panel.known.items():
        values = column.values[panel.offsets[series] :][: len(distances)]
        if name == HOLIDAY and values[at] > 0 and distances[at] < 0 <= panel.series(series)[at]:
            return True  # It is shut.
        if column.categories is None:
            peers = [values >= values[at], values <= values[at]]
        else:
            peers = [values == values[at]]
        if any(each.any() and (distances[each] != 0).mean() >= 0.5 for each in peers):
            return True
    return False


def _warn(panel: Panel, outliers: set[tuple[int, int]]) -> None:
    series, positions = np.array(sorted(outliers)).T
    times = panel.clock.format(panel.clock.times(series, positions))
    named = (
        f"{panel.series(index)[at]:.10g} in {panel.ids[index]!r} at {time}"
        for index, at, time in zip(series, positions, times, strict=True)
    )
    count = "1 outlier is" if len(outliers) == 1 else f"{len(outliers):,} outliers are"
    LOG.warning(
        f"{panel.name}: {count} read as missing: {some(named)}. "
        "Correct any error, or give --outliers keep."
    )
