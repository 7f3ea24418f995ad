"""Forecasts as pandas frames."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, check_number
from jaxtrain.forecast._series._panel import Origins, Panel


def check_levels(quantiles: float | Iterable[float]) -> list[float]:
    """Return the levels that a user asked for, in order."""
    levels = list(quantiles) if isinstance(quantiles, Iterable) else [quantiles]
    for level in levels:
        check_number("A quantile", level, 0, 1, strict=True)
    return sorted({round(float(level), 12) for level in levels})


def column_of(level: float) -> str:
    return f"q{level:.12g}"


def levels_in(frame: pd.DataFrame) -> dict[float, str]:
    """Return the column of each level in a frame of forecasts. `forecast` is the median."""
    named = frame.columns.astype(str).str.extract(r"^q(0?\.\d+)$", expand=False).dropna()
    return dict(sorted(({float(x): f"q{x}" for x in named} | {0.5: "forecast"}).items()))


def step_frame(
    panel: Panel,
    origins: Origins,
    steps: np.ndarray,
    columns: Mapping[str, np.ndarray],
    *,
    cutoff: bool = False,
) -> pd.DataFrame:
    """Lay out arrays of the shape of `steps`, (origins, rows), without any row whose step is -1."""
    kept: Any = slice(None) if steps.min(initial=0) >= 0 else steps.ravel() >= 0
    series = np.repeat(origins.series, steps.shape[1])[kept]
    keys = {
        "unique_id": panel.unique_ids.take(series),
        "ds": panel.clock.times(series, (origins.positions[:, None] + steps).ravel()[kept]),
    }
    if cutoff:
        cutoffs = panel.clock.times(origins.series, origins.positions - 1)
        keys["cutoff"] = cutoffs.repeat(steps.shape[1])[kept]
    return pd.DataFrame(keys | {name: x.ravel()[kept] for name, x in columns.items()}, copy=False)


def quantile_columns(
    values: np.ndarray, levels: Sequence[float], shown: Sequence[float]
) -> dict[str, np.ndarray]:
    """Name the median and the `shown` levels of an array whose last axis is `levels`."""
    at = dict(zip(levels, np.moveaxis(values, -1, 0), strict=True))
    return {"forecast": at[0.5]} | {column_of(level): at[level] for level in shown}


def long_frame(panel: Panel) -> pd.DataFrame:
    """Lay out a panel with a row a point: `unique_id`, `ds`, `y` and its covariates."""
    series, positions = panel.points()
    columns = {
        "unique_id": panel.unique_ids.take(series),
        "ds": panel.clock.times(series, positions),
        "y": panel.values,
    }
    static = {name: column.take(series) for name, column in panel.static.items()}
    for name, column in (panel.known | panel.past | static).items():
        if name in columns:
            raise InputError(f"{panel.name}: a covariate can't be called {name!r} here. Rename it.")
        if column.categories is None:
            columns[name] = column.values
        else:
            columns[name] = np.array([*column.categories, None], object)[column.values]
    return pd.DataFrame(columns)
