"""Which values are outliers, such as typing errors and codes for "missing".

A value is far out if a wide gap parts it from the rest of its series. A flood rises and falls
through the values between, so it leaves no gap. A far value is an outlier unless it recurs, a known
covariate or a holiday announces it, or it is part of a new level.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtrain.forecast._series._frequency import DAY
from jaxtrain.forecast._series._panel import Covariate, Origins, Panel, blocks, rounded_down
from jaxtrain.forecast._transforms._holidays import COLUMN

# None of these factors is round, so that no tie of whole numbers is broken by a change of units.
_FAR = 8.001  # Times the distance from the median of the next value.
_SMALL_GAP = 2.501  # The same, in a steady series.
_ABSURD = 50.001  # The same, for a value that is no promotion, such as a hundredfold error.
_PLAUSIBLE = 5.001  # No value between 0 and this many medians is far out.
_STEADY = 0.371  # Of the median. Seven values in eight of a steady series lie nearer to it.
_DOZEN, _FEW_SALES = 12, 100
_SHORTEST_LEVEL = 4
# In days, to the same date or weekday. Easter and the lunar feasts move further.
_WEEK, _MONTH, _QUARTER = (7,), (28, 29, 30, 31, 35), (89, 90, 91, 92)
_YEAR = (364, 365, 366, 371, 350, 357, 378, 385, 354, 355, 383, 384)


class Found(NamedTuple):
    """The outliers that one window sees."""

    window: int
    positions: np.ndarray
    may_be_a_new_level: bool  # Whether the very last value is one of them, and yet could be true.


def find_outliers(panel: Panel, origins: Origins, season: int) -> Iterator[Found]:
    """Yield the windows that have outliers, each judged by its own history alone."""
    places = np.flatnonzero(~np.isnan(panel.values))
    starts = panel.offsets[origins.series]
    firsts = places.searchsorted(starts)
    lengths = np.minimum(origins.positions, panel.lengths[origins.series])
    ends = places.searchsorted(starts + lengths)
    values = panel.values[places]
    medians, usual = _statistics(values, firsts, ends - firsts)
    lowest = panel.before(origins, lambda x: np.fmin.accumulate(x, axis=1))
    highest = panel.before(origins, lambda x: np.fmax.accumulate(x, axis=1))
    extremes = np.array([lowest, highest])
    is_beyond = (np.abs(extremes - medians) > _FAR * usual) & ~_is_plausible(extremes, medians)
    may_spike = (lowest > 0) & (highest > _FAR * medians) & (ends - firsts >= 8)
    for window in np.flatnonzero(is_beyond.any(0) | may_spike).tolist():
        own = slice(firsts[window], ends[window])
        positions = places[own] - starts[window]
        history = _History(panel, origins.series[window], positions, values[own], medians[window])
        outliers, may_be_a_new_level = _judge(history, usual[window], season)
        if len(outliers):
            yield Found(window, positions[outliers], may_be_a_new_level)


class _History(NamedTuple):
    """The values of one series before an origin, without the missing ones."""

    panel: Panel
    series: int
    positions: np.ndarray
    values: np.ndarray
    median: float

    def known(self, column: Covariate) -> np.ndarray:
        return column.values[self.panel.offsets[self.series] + self.positions]


def _statistics(values: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each history's median, and the distance from it within which most values lie.

    Up to the last sixteenth of a history is left out. Windows then share these statistics, and
    however many a series has, they cost time in proportion to its length.
    """
    counts = rounded_down(counts)
    keys = firsts * (counts.max(initial=0) + 1) + counts
    _, distinct, shared = np.unique(keys, return_index=True, return_inverse=True)
    found = np.full((2, len(distinct)), np.nan)
    for rows, places in blocks(firsts[distinct], counts[distinct]):
        own, count = np.sort(values[places]), places.shape[1]
        medians = own[:, (count - 1) // 2]
        usual = np.sort(np.abs(own - medians[:, None]))[:, count - 1 - count // 8]
        # A slow item's zeros say nothing of how large a sale can be.
        sales = np.count_nonzero(own, axis=1)
        is_slow = (sales < count / 5) | (sales < min(0.7 * count, _FEW_SALES))
        sizes = np.sort(np.abs(own[is_slow]))
        usual[is_slow] = _DOZEN * sizes[np.arange(len(sizes)), -1 - sales[is_slow] // 2]
        usual[sales == 0] = np.inf
        found[:, rows] = medians, usual
    return found[:, shared]


def _is_plausible(values: np.ndarray, median: np.ndarray | float) -> np.ndarray:
    return (values * np.sign(median) >= 0) & (np.abs(values) <= _PLAUSIBLE * np.abs(median))


def _judge(history: _History, usual: float, season: int) -> tuple[np.ndarray, bool]:
    """Return the outliers' indices, and whether the last value is one that could be a new level."""
    values, median = history.values, history.median
    distances = np.abs(values - median)
    gap = _SMALL_GAP if usual < _STEADY * abs(median) else _FAR
    is_ordinary = (distances <= _FAR * usual) | _is_plausible(values, median)
    is_far = _gaps_below(distances, is_ordinary, gap) > 0
    far = np.flatnonzero(is_far | _is_a_spike(values, median))
    if not len(far):
        return far, False

    is_absurd = _gaps_below(distances.clip(max(abs(median), usual)), is_ordinary, _ABSURD)[far] > 0
    # Each side of the median, and each wide gap, sets a kind of far values apart.
    kinds = 2 * _gaps_below(distances, is_ordinary, _FAR)[far] + (values[far] > median)
    _, equal, repeats = np.unique(values[far], return_inverse=True, return_counts=True)
    is_true = np.empty(len(far), bool)
    for kind in kinds == np.unique(kinds)[:, None]:
        own = far[kind]
        is_absurd[kind] |= values[own].min() == values[own].max() < 0 < median  # A negative code.
        is_explained = _is_explained(history, own, season, absurd=is_absurd[kind].any())
        # A code is explained here and there by chance, so equal values share one verdict.
        is_explained = 2 * np.bincount(equal[kind], is_explained, len(repeats)) > repeats
        is_true[kind] = distances[own] <= gap * (distances[own] * is_explained[equal[kind]]).max()

    may_be_true = ~is_absurd & (repeats[equal] < 3)
    if COLUMN in history.panel.known and (history.panel.clock.seconds or np.inf) <= 7 * 86_400:
        is_true |= may_be_true & (history.known(history.panel.known[COLUMN])[far] > 0)
    return far[~is_true], bool(far[-1] == len(values) - 1 and may_be_true[-1] and not is_true[-1])


def _gaps_below(sizes: np.ndarray, is_ordinary: np.ndarray, gap: float) -> np.ndarray:
    """Return how often the sizes leap by that factor between the ordinary ones and each."""
    largest = sizes[is_ordinary].max()
    ladder = np.append(largest, np.sort(sizes[sizes > largest]))
    return ladder[1:][ladder[1:] > gap * ladder[:-1]].searchsorted(sizes, side="right")


def _is_a_spike(values: np.ndarray, median: float) -> np.ndarray:
    """Return the highest values, if a gap parts their ratios to their neighbours from the rest.

    In a series that grows or has deep troughs, an error at a low level fills the gap below another.
    """
    from scipy.ndimage import median_filter

    if values.min() <= 0:
        return np.zeros(len(values), bool)
    ratios = values / median_filter(values, 5, mode="mirror")
    is_smooth = _gaps_below(ratios - 1, ratios <= _PLAUSIBLE, _FAR) == 0
    return values > values[is_smooth].max(initial=_FAR * median)


def _is_explained(history: _History, far: np.ndarray, season: int, *, absurd: bool) -> np.ndarray:
    """Return whether each far value of one kind is a new level, recurs, or was announced."""
    starts = np.flatnonzero(np.diff(far, prepend=-2) > 1)
    lengths = np.diff(starts, append=len(far))
    values = history.values[far]
    # A meter that is out of order repeats one value.
    varies = np.minimum.reduceat(values, starts) < np.maximum.reduceat(values, starts)
    is_level = (lengths >= _SHORTEST_LEVEL) & varies & (not absurd)
    if far[-1] == len(history.values) - 1:
        is_level[-1] = lengths[-1] > 1 and (varies[-1] or not absurd)
    recurs = _recurs(history, far[starts], season, absurd=absurd)
    is_explained = np.repeat(is_level | recurs, lengths)
    if not absurd:
        for column in history.panel.known.values():
            is_explained |= _is_announced(history, far, column)
    return is_explained


def _recurs(history: _History, starts: np.ndarray, season: int, *, absurd: bool) -> np.ndarray:
    """Return whether each peak has another one period away, as most of them have."""
    peaks, length = history.positions[starts], history.positions[-1] + 1
    recurs, are_equal = np.zeros(len(peaks), bool), np.ptp(history.values[starts]) == 0
    if len(peaks) < 2:
        return recurs
    # Each has the peaks' times, the lags between such times, and its length in steps.
    periods: list[tuple[np.ndarray, np.ndarray, float]] = [(peaks, np.array([season]), season)]
    if len(peaks) > 2:
        periods.append((peaks, np.median(np.diff(peaks), keepdims=True), 0))
    clock = history.panel.clock
    if clock.seconds is not None:
        times = pd.DatetimeIndex(clock.times(np.full(len(peaks), history.series), peaks))
        ticks = times.tz_localize(None).as_unit("us").asi8
        is_an_equal_pair = are_equal and len(peaks) == 2  # A code, unless it is a yearly fee.
        for days in [_YEAR[:3]] if is_an_equal_pair else [_WEEK, _MONTH, _QUARTER, _YEAR]:
            periods.append((ticks, DAY * np.array(days), days[0] * 86_400 / clock.seconds))
    for when, lags, steps in periods:
        others = when[:, None] + np.append(-lags, lags)
        is_linked = (when.take(when.searchsorted(others), mode="clip") == others).any(1)
        chance = 1 - (1 - len(peaks) / length) ** (2 * len(lags))
        may_be_luck = chance ** (is_linked.sum() / 2) > 0.01
        if may_be_luck and are_equal and not np.isin(np.diff(when), lags).all():
            continue  # A fixed payment keeps to its dates, so this is a code.
        # Two errors may be a period apart by chance, so a long history must show three.
        fewest = 2 if length < 4 * steps and not absurd else 3
        if is_linked.sum() >= fewest and is_linked.mean() > (1 + chance) / 2:
            recurs |= is_linked
    return recurs


def _is_announced(history: _History, far: np.ndarray, column: Covariate) -> np.ndarray:
    """Return whether the series mostly moves that way when the covariate is as extreme as then."""
    covariate, deviations = history.known(column), history.values - history.median
    has_moved = deviations / np.median(deviations[far]) > 1 / _FAR

    def count_peers(among: np.ndarray) -> np.ndarray:
        among = np.sort(among[~np.isnan(among)])
        less, at_most = (among.searchsorted(covariate[far], side) for side in ("left", "right"))
        if column.categories is not None:
            return np.array([at_most - less])
        return np.array([at_most, len(among) - less])

    moved, peers = count_peers(covariate[has_moved]), count_peers(covariate)
    return ((moved > 0) & (2 * moved >= peers)).any(0)
