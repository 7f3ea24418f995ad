"""Forecasting an item that has no history, from the items that are like it.

Each of its *peers* is forecast with its own history and the new item's plan. The new item's
distribution is the mixture of theirs, widened since a few peers say little about one more.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxtrain._base import without_warnings
from jaxtrain.forecast._predict._forecast import Forecast, Request
from jaxtrain.forecast._predict._predictors import generators
from jaxtrain.forecast._series._panel import Covariate, Origins, Panel, offsets_of, spans
from jaxtrain.forecast._series._targets import Targets, summed
from jaxtrain.forecast._series._usual import usual_values
from jaxtrain.zoo import normal_scores

_MOST_PEERS, _FEWEST_NEIGHBOURS = 20, 3
_RECENT_STEPS = 52
_USUAL_SPREAD, _LARGEST_SPREAD = 0.5, 1.0  # Of the logarithms of like items' sales.
_REGULAR = 0.1  # A number that a peer has had on this share of as many steps is a list price.
# Equally likely values stand for each peer's forecast, and for the doubt about the item's level.
_LEVELS = [(index + 0.5) / 51 for index in range(51)]
_DOUBTS = normal_scores([(index + 0.5) / 15 for index in range(15)])
_VALUES_AT_ONCE = 25_000  # For each peer and step.


class _Peers(NamedTuple):
    item: int
    series: np.ndarray
    spread: float  # The standard deviation that is added to the logarithm of the item's level.


def forecast_with_new_items(
    forecast: Callable[[Targets, Request], Forecast],
    targets: Targets,
    request: Request,
    *,
    together: bool,
) -> Forecast:
    """Return what `forecast` does, which is asked only about series that have a history.

    Args:
        forecast: Gives the forecasts of any such windows.
        targets: One window for each series.
        request: What to return.
        together: The series have fixed places in their groups, so peers keep their own plans.
    """
    is_new = targets.are_new()
    if not is_new.any():
        return forecast(targets, request)
    old = forecast(targets.take(np.flatnonzero(~is_new)), request)
    quantiles = _with_room(old.quantiles, is_new)
    mean = None if old.mean is None else _with_room(old.mean, is_new)
    fine = dataclasses.replace(request, shown=_LEVELS)
    for items, windows in _batches(targets, len(_LEVELS), together=together):
        with without_warnings():
            found = forecast(windows, fine)
        for peers, rows in items:
            values = found.quantiles[rows]
            mixture = values.swapaxes(0, 1)[..., None] * np.exp(peers.spread * _DOUBTS)
            own = np.quantile(mixture.reshape(len(mixture), -1), request.levels, axis=1).T
            quantiles[peers.item] = _rounded_like(values, own)
            if mean is not None and found.mean is not None:
                mean[peers.item] = found.mean[rows].mean(0) * np.exp(peers.spread**2 / 2)
    steps = targets.steps[:, request.total - 1 :: request.total]
    return Forecast(steps, summed(targets.actuals(), request.total), quantiles, mean)


def paths_with_new_items(
    draw: Callable[[Targets], np.ndarray], targets: Targets, seed: int, *, together: bool
) -> np.ndarray:
    """Do the same for paths, shape (windows, horizon, paths). Each of them follows one peer."""
    is_new = targets.are_new()
    if not is_new.any():
        return draw(targets)
    drawn = _with_room(draw(targets.take(np.flatnonzero(~is_new))), is_new)
    paths = drawn.shape[2]
    for items, windows in _batches(targets, paths, together=together):
        with without_warnings():
            found = draw(windows)
        for peers, rows in items:
            (rng,) = generators(targets.panel, targets.origins.take([peers.item]), seed)
            values = found[rows][
                rng.permutation(paths) % len(peers.series), :, rng.permutation(paths)
            ]
            scaled = values.T * np.exp(peers.spread * rng.standard_normal(paths))
            drawn[peers.item] = _rounded_like(values, scaled)
    return drawn


def _with_room(old: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    values = np.empty((len(is_new), *old.shape[1:]))
    values[~is_new] = old
    return values


def _rounded_like(given: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Keep the whole numbers of a count head, which a point forecast's only happen to be."""
    return values if (given % 1).any() or not np.ptp(given, axis=-1).any() else values.round()


def _batches(
    targets: Targets, width: int, *, together: bool
) -> Iterator[tuple[list[tuple[_Peers, slice]], Targets]]:
    """Yield some new items, each with the rows that its peers have among the yielded windows."""
    every, at_once = _find_peers(targets), _VALUES_AT_ONCE // width + 1
    old = np.flatnonzero(~targets.are_new())
    for start in range(0, len(every), at_once):
        some = every[start : start + at_once]
        counts = np.array([len(peers.series) for peers in some])
        items = np.repeat([peers.item for peers in some], counts)
        series = np.concatenate([peers.series for peers in some])
        origins = Origins(np.arange(len(series)), targets.origins.positions[series])
        if together:
            panel, origins = (
                targets.panel.take(old),
                origins._replace(series=old.searchsorted(series)),
            )
        else:
            panel = _under_plans(targets, series, items)
        ends = offsets_of(counts)
        rows = map(slice, ends[:-1], ends[1:])
        yield list(zip(some, rows, strict=True)), Targets(panel, origins, targets.steps[items])


def _find_peers(targets: Targets) -> list[_Peers]:
    """Peers still sell, have the item's categories, end when it starts, and are near in numbers."""
    panel, origins, _ = targets
    is_new, sizes = targets.are_new(), panel.before(origins, _recent_sizes)
    order = np.lexsort((np.array(panel.ids), sizes))
    old = order[~is_new[order]]
    old = _best(old, ~(sizes[old] > 0))
    ticks = panel.clock.ticks(*origins) * panel.clock.dated
    columns = panel.static.values()
    categories = [column for column in columns if column.categories is not None]
    numbers = [_ranks(column) for column in columns if column.categories is None]

    def peers_of(item: int) -> tuple[np.ndarray, float]:
        unlike = (x.values[old] != x.values[item] for x in categories if x.values[item] >= 0)
        like = _best(old, sum(unlike, np.zeros(len(old))))
        like = _best(like, ticks[like] != ticks[item])
        apart = (np.nan_to_num(abs(x[like] - x[item]), nan=1) for x in numbers if x[item] >= 0)
        nearest = max(math.isqrt(len(like)), _FEWEST_NEIGHBOURS)
        like = _best(like, sum(apart, np.zeros(len(like))), nearest)
        count = min(len(like), _MOST_PEERS)
        return like[(2 * np.arange(count) + 1) * len(like) // (2 * count)], _spread(sizes[like])

    found, known = [], {}
    for item in np.flatnonzero(is_new).tolist():
        kind = np.array([ticks[item], *(column.values[item] for column in columns)]).tobytes()
        if kind not in known:
            known[kind] = peers_of(item)
        found.append(_Peers(item, *known[kind]))
    return found


def _best(series: np.ndarray, distances: np.ndarray, count: int = 1) -> np.ndarray:
    """Return the `count` nearest series, with any that are as near as those."""
    return series[distances <= np.sort(distances)[:count][-1]]


def _ranks(column: Covariate) -> np.ndarray:
    """Return the share of series with a lower number, or NaN, so that units don't matter."""
    lower = np.sort(column.values).searchsorted(column.values) / len(column.values)
    return np.where(column.is_missing, np.nan, lower)


def _recent_sizes(values: np.ndarray) -> np.ndarray:
    totals, counts = (np.cumsum(x, axis=1) for x in (np.nan_to_num(abs(values)), ~np.isnan(values)))
    for sums in (totals, counts):
        sums[:, _RECENT_STEPS:] -= sums[:, :-_RECENT_STEPS].copy()
    return totals / np.maximum(counts, 1)


def _spread(sizes: np.ndarray) -> float:
    """One more draw from where `n` came from varies by `2 / n` of the variance more than they."""
    logs = np.log(sizes[sizes > 0])
    if not len(logs):
        return _USUAL_SPREAD
    variance = logs.var() + _USUAL_SPREAD**2 / len(logs)
    return min(math.sqrt(2 * variance / len(logs)), _LARGEST_SPREAD)


def _under_plans(targets: Targets, series: np.ndarray, items: np.ndarray) -> Panel:
    """Return the history of each of `series`, and then the steps ahead of each of `items`."""
    panel, cuts = targets.panel, targets.origins.positions
    ahead = np.where(targets.have_plans()[items], items, series)
    starts = np.stack([panel.offsets[series], panel.offsets[ahead] + cuts[ahead]], axis=1)
    lengths = np.stack([cuts[series], panel.lengths[ahead] - cuts[ahead]], axis=1)
    joined = panel.rearranged(series, spans(starts.ravel(), lengths.ravel()), lengths.sum(1))
    own, positions = joined.points()
    is_history = positions < cuts[series][own]
    known = dict(joined.known)
    theirs, its = (usual_values(panel, targets.origins.take(x)) for x in (series, ahead))
    for name, column in known.items():
        if column.categories is None:
            # A dearer item is no peer after a price rise, so prices count relative to list prices.
            peer, item = theirs[name].values, its[name].values
            is_regular = np.bincount(own, is_history & (column.values == peer[own]), len(series))
            has_price = (is_regular >= _REGULAR * cuts[series].clip(max=_RECENT_STEPS)) & (
                peer * item > 0
            )
            ratios = np.divide(peer, item, out=np.ones(len(peer)), where=has_price)
            known[name] = Covariate(column.values * np.where(is_history, 1, ratios[own]))
    return dataclasses.replace(joined, known=known)
