"""Which steps are held out, and which windows are trained and validated on."""

import math

import numpy as np

from jaxtrain._base import InputError
from jaxtrain.forecast._model._config import ForecasterConfig
from jaxtrain.forecast._series._panel import Origins, Panel, blocks, spans
from jaxtrain.forecast._windows._groups import GROUP, group_maximum, members_of_groups
from jaxtrain.zoo import ForecastSpec

VALIDATION_WINDOWS, FEWEST_WINDOWS = 2048, 16
_HORIZONS_TO_VALIDATE_ON = 200
_GOLDEN_RATIO = 0.6180339887498949


def training_lengths(
    panel: Panel, horizon: int, validation: int | None, groups: np.ndarray | None = None
) -> np.ndarray:
    """Return how much of each series comes before its validation steps.

    Those are its last horizon, or more of a long series, most of all where there are few. Missing
    values at the very end don't count, and a short series keeps half for training. Aligned series
    with one number in `groups` count as one series.
    """
    lengths, count = panel.observed_lengths(), len(panel)
    if groups is not None:
        lengths, count = group_maximum(lengths, groups), groups.max() + 1
    if lengths.max() < max(horizon + 2, 4):
        longest = int(lengths.argmax())
        raise InputError(
            f"{panel.name}: no series is long enough for a horizon of {horizon}. The longest, "
            f"{panel.ids[longest]!r}, has {lengths[longest]} points, and training needs "
            f"{max(horizon + 2, 4)}. Shorten --horizon, or give longer series."
        )
    to_be_reliable = np.minimum(horizon * _HORIZONS_TO_VALIDATE_ON // count, lengths // 5)
    to_be_varied = np.clip(lengths // 7, horizon, 4 * horizon)
    held_out = validation or np.maximum(to_be_reliable, to_be_varied)
    return lengths - np.minimum(held_out, lengths // 2)


def ends_of(panel: Panel) -> np.ndarray:
    """Return each series' length up to its last value, or up to that of its group."""
    lengths = panel.observed_lengths()
    return group_maximum(lengths, panel.groups[GROUP].values) if GROUP in panel.groups else lengths


def training_places(panel: Panel, spec: ForecastSpec, lengths: np.ndarray) -> np.ndarray:
    """Return the origins of the windows within the first `lengths[i]` points, in `panel.values`."""
    # A forecast from the first few points of a long series is unlike any that will be wanted.
    first = np.maximum(np.minimum(lengths // 4, spec.context // 2), 1)
    places = _usable_places(panel, spec, first, lengths, lengths)
    if not len(places):
        raise InputError(
            f"{panel.name}: no series has two values to train on before its validation "
            "steps. Give longer series, or shorten --horizon or --validation."
        )
    return places


def validation_origins(
    panel: Panel,
    spec: ForecastSpec,
    lengths: np.ndarray,
    most: int,
    *,
    limit: float = math.inf,
    same_cutoffs: bool = False,
) -> Origins:
    """Return about `most` windows that start after the first `lengths[i]` points, series by series.

    Each series has at least one, unless that makes more than `limit`. With `same_cutoffs`, series
    of one length share their origins, as they must to be forecast together.
    """
    ends = ends_of(panel)
    # A series that is held out whole gives up its start as history.
    first = np.where(lengths > 0, lengths, np.minimum(ends // 2, spec.history))
    last = np.maximum(ends - spec.horizon, first)
    if same_cutoffs:
        origins = _evenly_spaced(panel, spec, first, last, most)
        if len(panel) > limit:
            order = np.random.default_rng(0).permutation(len(origins.series))
            origins = origins.take(np.sort(order[: int(limit)]))
    else:
        places = _usable_places(panel, spec, first, np.minimum(last + 1, ends), ends)
        origins = origins_at(panel, _thinned(places, panel, most, limit))
    if not len(origins.series):
        raise InputError(
            f"{panel.name}: the ends of the series have too few values to validate on. "
            "Give longer series, or a longer --context or --validation."
        )
    return origins


def affordable_windows(panel: Panel, config: ForecasterConfig, steps: int) -> int:
    """Return how many windows hold `steps` steps in all, for a network that may be slow."""
    spec = config.spec
    series = 1 + spec.known + spec.past if config.covariates_as_series else 1
    size = series * (np.minimum(panel.observed_lengths(), spec.history).mean() + spec.horizon)
    return int(np.clip(steps / size, FEWEST_WINDOWS, VALIDATION_WINDOWS))


def origins_at(panel: Panel, places: np.ndarray) -> Origins:
    series = np.searchsorted(panel.offsets, places, side="right") - 1
    return Origins(series, places - panel.offsets[series])


def _usable_places(
    panel: Panel, spec: ForecastSpec, first: np.ndarray, stop: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Return the origins in [first, stop) with a value behind them, and a target before `ends`.

    A group's window is listed once, under one of its series.
    """
    usable, has_moved = np.zeros((2, len(panel.values)), bool)
    for series, places in blocks(panel.offsets[:-1], ends):
        values, steps = panel.values[places], np.arange(places.shape[1])
        seen = np.pad(np.cumsum(~np.isnan(values), axis=1), [(0, 0), (1, 0)])
        behind = seen[:, :-1] > seen[:, np.maximum(steps - spec.history, 0)]
        ahead = seen[:, np.minimum(steps + spec.horizon, len(steps))] > seen[:, :-1]
        inside = (first[series, None] <= steps) & (steps < stop[series, None])
        usable[places] = behind & ahead & inside
        varies = np.fmax.accumulate(values, axis=1) > np.fmin.accumulate(values, axis=1)
        has_moved[places[:, 1:]] = varies[:, :-1]
    # A history that never moved is forecast as constant, so it has nothing to teach.
    places = np.flatnonzero(usable & has_moved if (usable & has_moved).any() else usable)
    if GROUP not in panel.groups:
        return places
    series, positions = origins_at(panel, places)
    leaders = members_of_groups(panel, spec.series).max(1)[panel.groups[GROUP].values]
    return np.unique(panel.offsets[leaders[series]] + positions)


def _thinned(places: np.ndarray, panel: Panel, most: int, limit: float) -> np.ndarray:
    if len(places) <= most:
        return places
    edges = np.searchsorted(places, panel.offsets)
    sizes = np.diff(edges)
    counts = np.round(sizes * most / len(places)).astype(int).clip(1, sizes)
    series = np.repeat(np.arange(len(sizes)), counts)
    # Steps of the golden ratio are evenly spread, and never fall in line with a season.
    shares = np.arange(len(series)) * _GOLDEN_RATIO % 1
    chosen = np.unique(edges[series] + (shares * sizes[series]).astype(int))
    if len(chosen) > limit:
        chosen = np.sort(np.random.default_rng(0).choice(chosen, int(limit), replace=False))
    return places[chosen]


def _evenly_spaced(
    panel: Panel, spec: ForecastSpec, first: np.ndarray, last: np.ndarray, most: int
) -> Origins:
    counts = np.minimum(math.ceil(most / len(panel)), last - first + 1)
    strides = np.repeat((last - first) / np.maximum(counts - 1, 1), counts)
    back = np.repeat(counts - 1, counts) - spans(0 * counts, counts)
    positions = np.repeat(last, counts) - np.round(back * strides).astype(int)
    every = Origins(np.repeat(np.arange(len(panel)), counts), positions)
    has_actuals = ~np.isnan(panel.ahead(every, spec.horizon)).all(1)
    return every.take(has_actuals & ~np.isnan(panel.last_values(every)))
