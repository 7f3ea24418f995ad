"""How large a series' changes are, and the seasonal naive forecast, which measures them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain.forecast._series._panel import Origins, Panel, blocks, filled_forward
from jaxtrain.zoo import normal_scores

# A series that repeats almost exactly has a tiny MASE unit, and would drown out the others.
_SMALLEST_UNIT = 0.03
_RETURNS = 0.1  # Of what is sold.
# Shares of the steps. A shop that shuts one day a week is regularly 0.
_OFTEN_ZERO, _REGULARLY_ZERO, _RARE = 0.3, 0.1, 0.025


def is_like_demand(panel: Panel) -> bool:
    """Whether most series have at most a few negative amounts, as returns are."""
    series, values = panel.points().series, np.nan_to_num(panel.values)
    below, above = (np.bincount(series, np.maximum(x, 0), len(panel)) for x in (-values, values))
    return bool(np.mean(below <= _RETURNS * above) >= 0.5)


def are_intermittent(values: np.ndarray) -> np.ndarray:
    """Whether (series, steps) is often 0 up to each step, and negative only for a rare return."""
    return _are_sales(values, _OFTEN_ZERO)


def are_sales_with_zeros(values: np.ndarray) -> np.ndarray:
    """The same, but zeros need only be regular."""
    return _are_sales(values, _REGULARLY_ZERO)


def _are_sales(values: np.ndarray, share_of_zeros: float) -> np.ndarray:
    counts, zeros, sales, returns = (
        np.cumsum(x, axis=1) for x in (~np.isnan(values), values == 0, values > 0, values < 0)
    )
    are_rare = (returns <= _RETURNS * sales) & (returns <= _RARE * counts)
    return (zeros >= share_of_zeros * np.maximum(counts, 1)) & are_rare


def movement(values: np.ndarray) -> np.ndarray:
    """Return the mean absolute change up to each step of `values`, shape (series, steps)."""
    changes = np.abs(np.diff(filled_forward(values), prepend=np.nan))
    sums = np.cumsum(np.where(np.isnan(changes), 0, changes), axis=1)
    return sums / np.maximum(np.cumsum(~np.isnan(values), axis=1) - 1, 1)


def seasonal_errors(values: np.ndarray, season: int, power: int = 1) -> np.ndarray:
    """Return the mean absolute change over a season, up to each step: MASE's unit.

    Where no two values are a season apart, the change over one step serves. NaN if that fails too.
    `values` and the result have shape (series, steps).
    """
    result = np.full(values.shape, np.nan)
    for lag in dict.fromkeys((season, 1)):
        changes = np.abs(values[:, lag:] - values[:, :-lag]) ** power
        known = ~np.isnan(changes)
        means = ratio(np.cumsum(np.where(known, changes, 0), axis=1), np.cumsum(known, axis=1))
        result[:, lag:] = np.where(np.isnan(result[:, lag:]), means, result[:, lag:])
    return result


def mase_units(panel: Panel, origins: Origins, season: int, power: int = 1) -> np.ndarray:
    return panel.before(origins, lambda values: seasonal_errors(values, season, power))


def seasonal_naive(
    panel: Panel,
    origins: Origins,
    season: int,
    horizon: int,
    levels: Sequence[float],
) -> np.ndarray:
    """Return (origins, horizon, levels): the last cycle, in its textbook normal band.

    A missing value comes from an earlier cycle, or else is the last value seen.
    """

    def from_earlier_cycles(values: np.ndarray) -> np.ndarray:
        rows, length = values.shape
        if season >= length:
            return values
        cycles = np.pad(values, [(0, 0), (0, -length % season)]).reshape(rows, -1, season)
        return filled_forward(cycles).reshape(rows, -1)[:, :length]

    steps = np.arange(horizon)
    sources = origins.positions[:, None] + steps % season - season
    places = panel.offsets[origins.series, None] + sources
    point = panel.running(from_earlier_cycles).take(places, mode="clip")
    point = np.where((sources < 0) | np.isnan(point), panel.last_values(origins)[:, None], point)
    variance = np.nan_to_num(mase_units(panel, origins, season, power=2))
    spread = np.sqrt(variance[:, None] * (1 + steps // season))
    return point[..., None] + spread[..., None] * normal_scores(levels)


class Scales(NamedTuple):
    """One value for each series. Training sees `(y - reference) / unit`."""

    reference: np.ndarray
    unit: np.ndarray  # Near that of MASE, so it is also the unit of the loss.
    std: np.ndarray


def scales_of(panel: Panel, lengths: np.ndarray, season: int) -> Scales:
    """Return the scales of the first `lengths[i]` points of each series."""
    last, error, std = np.zeros((3, len(panel)))
    for series, places in blocks(panel.offsets[:-1], lengths):
        values = panel.values[places]
        error[series] = seasonal_errors(values, season)[:, -1]
        is_seen = ~np.isnan(values)
        seen, counts = values[is_seen], is_seen.sum(1)
        for rows, own in blocks(np.cumsum(counts) - counts, counts):
            block = seen[own]
            last[series[rows]] = block[:, -1]
            std[series[rows]] = np.where(np.ptp(block, axis=1) > 0, block.std(1), 0)
    level = np.where(last != 0, np.abs(last), 1)  # The only size that a constant series has.
    unit = np.where(error > 0, np.maximum(error, _SMALLEST_UNIT * std), std)
    return Scales(last, np.where(std > 0, unit, level), np.where(std > 0, std, level))


def loss_units(panel: Panel, origins: Origins, season: int) -> np.ndarray:
    """Return, for each window, a unit like that in which training measures its series' loss."""
    units = scales_of(panel, panel.observed_lengths(), season).unit[origins.series]
    has_size = np.bincount(panel.points().series, np.abs(panel.values) > 0)[origins.series] > 0
    if has_size.any():  # Zeros alone have an arbitrary unit.
        units[~has_size] = units[has_size].mean()
    return units


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Divide, with NaN where `bottom` is 0."""
    return top / np.where(bottom != 0, bottom, np.nan)
