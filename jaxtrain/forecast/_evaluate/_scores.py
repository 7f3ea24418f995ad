"""Scoring forecasts, beside seasonal naive."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, check_count, without_warnings
from jaxtrain.forecast._evaluate._metrics import METRICS, SCORED_LEVELS, measure
from jaxtrain.forecast._io._forecasts import check_forecasts, read_forecasts
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._io._read import read_panel
from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._series._statistics import mase_units, seasonal_naive
from jaxtrain.forecast._series._targets import Targets, summed
from jaxtrain.forecast._transforms._cleaning import OutliersUnlessKept

_MIDDLE = SCORED_LEVELS.index(0.5)


class Scores(dict[str, Any]):
    """A dict of the overall metrics, which prints as a table. `score` and `test` make one.

    The metrics are `mase`, `smape`, `nd`, `mae`, `mse`, `rmse`, `wql`, `msis`, `coverage`,
    `pearson` and `bias`. Besides them it has `seasonal_naive` (the same metrics for that baseline),
    `season`, `series`, `points` and `mase_undefined` (series left out of MASE and MSIS).

    Attributes:
        per_series: One row a series, with the baseline's columns prefixed by `seasonal_naive_`.

    Examples:
        >>> data = {"a": np.arange(6.0), "b": 2 * np.arange(6.0)}
        >>> forecasts = pd.DataFrame({"unique_id": ["a", "b"], "ds": 6, "forecast": [5.0, 9.0]})
        >>> scores = jt.forecast.score(forecasts, data)
        >>> scores["mae"], scores["seasonal_naive"]["mae"]
        (0.5, 1.5)
        >>> scores.per_series[["unique_id", "points", "mae", "seasonal_naive_mae"]]
          unique_id  points  mae  seasonal_naive_mae
        0         a       1  0.0                 1.0
        1         b       1  1.0                 2.0
    """

    def __init__(self, overall: Mapping[str, Any], per_series: pd.DataFrame) -> None:
        super().__init__(overall)
        self.per_series = per_series

    def __repr__(self) -> str:
        lines = [f"{'':10}{'model':>12}{'seasonal naive':>16}"]
        lines += [
            f"{name:10}{self[name]:12.5g}{self['seasonal_naive'][name]:16.5g}"
            for name in (*METRICS, "bias")
        ]
        lines.append(
            f"{self['points']} points of {self['series']} series, season {self['season']}."
        )
        if self["mase_undefined"]:
            lines.append(
                f"MASE and MSIS leave out {self['mase_undefined']} series whose history does not "
                "change from season to season."
            )
        return "\n".join(lines)


def score(
    forecasts: pd.DataFrame,
    data: Any,
    *,
    season: int | None = None,
    total: int | None = None,
    **columns: Any,
) -> Scores:
    """Score a frame like those of `predict` and `backtest`, whatever made it.

    Args:
        forecasts: `unique_id`, `ds` and `forecast`, and optionally `cutoff`, `mean`, `q0.1` and so
            on. MSIS needs `q0.025` and `q0.975`.
        data: The whole series, with the history and the actuals.
        season: For MASE and the baseline. By default, from the frequency.
        total: Each row is the sum of so many steps, and is dated by the last. If more steps have
            passed since the `cutoff` or the row before, those without a value were skipped.
        **columns: How to read `data`, as for `train`.

    Returns:
        The metrics, overall and for each series, beside those of seasonal naive.

    Examples:
        >>> days = pd.date_range("2024-03-01", periods=6)
        >>> data = pd.DataFrame({"unique_id": "shop", "ds": days, "y": [0, 2, 4, 6, 8, 10]})
        >>> forecasts = pd.DataFrame({"unique_id": "shop", "ds": days[4:], "forecast": [7, 11]})
        >>> scores = jt.forecast.score(forecasts, data, season=1)
        >>> scores["mae"], scores["mase"]  # The history moves by 2 a day.
        (1.0, 0.5)
    """
    check_forecasts(forecasts)
    if season is not None:
        check_count("season", season)
    total = 1 if total is None else total
    check_count("total", total)
    panel = read_panel(data, DataOptions.from_keywords(columns))
    return score_frame(forecasts, panel, season or panel.clock.season, total)


def score_frame(forecasts: pd.DataFrame, panel: Panel, season: int, total: int) -> Scores:
    origins, quantiles, levels, mean, steps = read_forecasts(forecasts, panel, total)
    return score_windows(panel, origins, quantiles, levels, season, mean, total, steps)


def score_windows(
    panel: Panel,
    origins: Origins,
    quantiles: np.ndarray,
    levels: Sequence[float],
    season: int,
    mean: np.ndarray | None = None,
    total: int = 1,
    steps: np.ndarray | None = None,
) -> Scores:
    """Score forecasts, shape (origins, rows, levels), against the values of `panel`.

    Each row is the sum of `total` of the `steps`, which by default count up from 0. Without a
    `mean`, the bias is the median's.
    """
    horizon, median = total * quantiles.shape[1], quantiles[..., list(levels).index(0.5)]
    targets = Targets.of(panel, origins, horizon)
    if steps is not None:
        targets = targets._replace(steps=steps)
    y = summed(targets.actuals(), total)
    y[np.isnan(median)] = np.nan
    if np.isnan(y).all():
        raise InputError(f"{panel.name} has no actual value for any step that was forecast.")
    with without_warnings():
        histories = OutliersUnlessKept(season).replaced(panel, origins)[:2]
    units = total * mase_units(*histories, season)
    indices, series = np.unique(origins.series, return_inverse=True)
    model = measure(y, quantiles, levels, units, series, median if mean is None else mean)
    baseline = seasonal_naive(*histories, season, int(targets.steps.max()) + 1, SCORED_LEVELS)
    if targets.skips:
        baseline = np.take_along_axis(baseline, targets.steps[..., None], axis=1)
    baseline = _summed_as_independent(baseline, total)
    naive = measure(y, baseline, SCORED_LEVELS, units, series, baseline[..., _MIDDLE])
    points = np.bincount(series, (~np.isnan(y)).sum(1)).astype(int)
    table = pd.DataFrame(
        {"unique_id": panel.unique_ids.take(indices), "points": points}
        | model.per_series
        | {f"seasonal_naive_{name}": column for name, column in naive.per_series.items()}
    )[points > 0].reset_index(drop=True)
    counts = {
        "season": season,
        "series": len(table),
        "points": int(points.sum()),
        "mase_undefined": int(table["mase"].isna().sum()),
    }
    return Scores(model.overall | {"seasonal_naive": naive.overall} | counts, table)


def _summed_as_independent(quantiles: np.ndarray, total: int) -> np.ndarray:
    """Add up normal bands whose errors have nothing to do with each other."""
    if total == 1:
        return quantiles
    median, side = quantiles[..., _MIDDLE, None], np.sign(np.array(SCORED_LEVELS) - 0.5)
    return summed(median, total) + side * np.sqrt(summed((quantiles - median) ** 2, total))
