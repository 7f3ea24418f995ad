"""Joining a history with the steps to forecast: their known covariates, and any actuals."""

import dataclasses

import numpy as np

from jaxtrain._base import InputError
from jaxtrain.forecast._panel import Origins, Panel


def with_future(
    history: Panel, horizon: int, target: Panel | None = None, known: Panel | None = None
) -> tuple[Panel, Origins]:
    """Return a panel that reaches a horizon past each series' origin, and those origins.

    Args:
        history: If nothing else gives its known covariates, its last rows without a target do.
        horizon: Steps to forecast.
        target: The actuals that follow the history, perhaps with known covariates.
        known: The known covariates that follow it.
    """
    origins = Origins(np.arange(len(history)), history.lengths)
    panel = history.extended(horizon, target)
    source = known or target
    if known is not None:
        panel = dataclasses.replace(panel, known=history.extended(horizon, known).known)
    elif history.known and target is None:
        origins = origins._replace(positions=history.observed_lengths())
        if (origins.positions == history.lengths).all():
            raise InputError(
                f"This model needs the known covariates {', '.join(history.known)} for the "
                f"{horizon} steps after the end of {history.name}. Give them with --future FILE "
                "(future=frame), or as further rows with an empty target."
            )
    # A step that is not scored, or a series that can't be forecast, needs nothing.
    needed = ~np.isnan(panel.ahead(origins, horizon)) if target else np.array(True)
    needed = needed & (history.observed_lengths() > 0)[:, None]
    _check_known(panel, origins, horizon, needed, (source or history).name)
    return panel, origins


def _check_known(
    panel: Panel, origins: Origins, horizon: int, needed: np.ndarray, name: str
) -> None:
    places = (panel.offsets[:-1] + origins.positions)[:, None] + np.arange(horizon)
    for label, column in panel.known.items():
        values = column.values[places]
        missing = needed & (np.isnan(values) if column.categories is None else values < 0)
        if missing.any():
            series, step = np.argwhere(missing)[:1].T
            time = panel.clock.format(panel.clock.times(series, origins.positions[series] + step))
            raise InputError(
                f"{name}: series {panel.ids[series[0]]!r} has no value of the known covariate "
                f"{label!r} for {time[0]} ({missing.sum()} such values are missing). Give each "
                f"series all {horizon} steps ahead, in --future FILE (future=frame)."
            )
