"""Calling a transform's methods, and refusing results from which wrong forecasts would follow."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtrain._base import LOG, InputError, InputTypeError
from jaxtrain.forecast._series._panel import Origins, Panel


def checked_fit(transform: Any, panel: Panel) -> Any:
    fitted = transform.fit(panel)
    if not hasattr(fitted, "apply"):
        raise InputTypeError(
            f"{type(transform).__name__}.fit must return the fitted transform, such as "
            f"dataclasses.replace(self, ...); got {fitted!r:.60}."
        )
    return fitted


def checked_apply(transform: Any, panel: Panel, origins: Origins | None) -> tuple[Panel, Callable]:
    name = type(transform).__name__
    panel.values.flags.writeable = False  # The actuals that forecasts are scored on are these.
    result = transform.apply(panel, origins)
    if not (isinstance(result, tuple) and isinstance(result[0], Panel) and callable(result[-1])):
        raise InputTypeError(f"{name}.apply must return (panel, undo); got {result!r:.60}.")
    transformed, undo = result
    if transformed is panel:
        return panel, undo
    has_same_points = np.shape(transformed.values) == panel.values.shape
    if not has_same_points or not np.array_equal(transformed.offsets, panel.offsets):
        raise InputError(
            f"{name}.apply must keep the series and their lengths. To drop a point, make it NaN."
        )
    infinite = np.flatnonzero(np.isinf(transformed.values))
    if len(infinite):
        point = panel.points().take(infinite[:1])
        raise InputError(
            f"{panel.name}: {name} turns {panel.values[infinite[0]]:g} in series "
            f"{panel.ids[point.series[0]]!r} at {panel.clock.format(panel.clock.times(*point))[0]} "
            "into infinity. Have it give a finite value, or NaN for a missing one."
        )
    lost = np.flatnonzero(np.isnan(transformed.values) & ~np.isnan(panel.values))
    if len(lost) and not type(transform).__module__.startswith("jaxtrain."):  # Those say why.
        LOG.warning(
            f"{panel.name}: {name} turns values into NaN, such as {panel.values[lost[0]]:g} in "
            f"series {panel.ids[panel.points().series[lost[0]]]!r}. They count as missing."
        )
    return transformed, undo


def checked_undo(transform: Any, undo: Callable, forecasts: np.ndarray) -> np.ndarray:
    name, result = type(transform).__name__, np.asarray(undo(forecasts.copy()), float)
    if result.shape != forecasts.shape:
        raise InputError(
            f"{name}'s undo must keep the shape {forecasts.shape}; got {result.shape}."
        )
    if (np.isfinite(forecasts) & ~np.isfinite(result)).any():
        raise InputError(
            f"{name}'s undo turns a forecast into NaN or infinity. A forecast may lie beyond all "
            "the data, so clip it to the values that have a way back."
        )
    rises = np.sign(np.diff(forecasts)) * np.diff(result)
    if (rises < -1e-9 * np.abs(result[..., 1:])).any():
        raise InputError(
            f"{name}'s undo makes a larger forecast the smaller one, so the quantiles would be "
            "wrong. Use a transform that keeps the order of values."
        )
    return result


def check_keeps_steps_apart(transform: Any, undo: Callable, forecasts: np.ndarray) -> None:
    moved = forecasts.copy()
    moved[:, 0] += 0.01 * (1 + np.abs(moved[:, 0]))
    before, after = (checked_undo(transform, undo, x)[:, 1:] for x in (forecasts, moved))
    if not np.array_equal(before, after, equal_nan=True):
        raise InputError(
            f"{type(transform).__name__}'s undo carries one step into later ones, as a cumulative "
            "sum does. Quantiles don't add up, so they would be wrong. Subtract something that is "
            "known at the origin instead, such as a trend or the value of a season before."
        )
