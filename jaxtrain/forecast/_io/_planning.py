"""Reading all that says which steps to forecast: a plan, which may have new items, and actuals."""

import dataclasses
from typing import Any

import numpy as np

from jaxtrain._base import LOG, InputError, some
from jaxtrain.forecast._io._following import read_following, read_plan
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._series._panel import Panel, spans
from jaxtrain.forecast._series._targets import Targets, with_future


def read_targets(
    history: Panel, options: DataOptions, horizon: int, future: Any, actuals: Any, *, together: bool
) -> Targets:
    """Return a window for each series of the history, and then for each that only the plan has."""
    if not history.observed_lengths().any():
        raise InputError(f"{history.name} has no values to forecast from. Check --target.")
    has_plan_rows = bool(history.known) and future is None and actuals is None
    history = _with_empty_series_at_the_end(history, has_plan_rows=has_plan_rows)
    target = known = None
    unused = "This model has no known covariates, so the future values are not used."
    if future is not None:
        try:
            history, known = read_plan(future, history, options)
        except InputError as error:
            if history.known:
                raise
            unused += f" {error}"
    if actuals is not None:
        target = read_following(actuals, history, options, want="target")
    targets = with_future(history, horizon, target, known, together=together)
    new = np.flatnonzero(targets.are_new())
    has_an_effect = known is not None and (history.known or targets.skips or len(new))
    if future is not None and not has_an_effect:
        LOG.warning(unused)
    _warn_of_new_items(history, new)
    return targets


def _with_empty_series_at_the_end(history: Panel, *, has_plan_rows: bool) -> Panel:
    """Start each series without a value at the first step ahead of the latest of the others."""
    observed, every = history.observed_lengths(), np.arange(len(history))
    if observed.all():
        return history
    ends = observed if has_plan_rows else history.lengths
    now = history.clock.ticks(every, ends)[observed > 0].max()
    skipped = np.where(observed > 0, 0, history.clock.locate(every, np.full(len(every), now)))
    lengths = np.maximum(history.lengths - skipped, 0) * ((observed > 0) | has_plan_rows)
    positions = spans(skipped, lengths)
    points = np.where(positions >= 0, np.repeat(history.offsets[:-1], lengths) + positions, -1)
    moved = history.rearranged(every, points, lengths)
    return dataclasses.replace(moved, clock=history.clock.advanced(skipped))


def _warn_of_new_items(history: Panel, new: np.ndarray) -> None:
    is_described = np.zeros(len(new), bool)
    for column in history.static.values():
        is_described |= ~column.take(new).is_missing
    peers = {
        f"the series like them in {some(history.static)}": new[is_described],
        "all the others, since no --static column describes them": new[~is_described],
    }
    for how, series in peers.items():
        if len(series):
            listing = some(history.ids[index] for index in series)
            LOG.warning(
                f"{len(series)} series have no history: {listing}. They are forecast from {how}."
            )
