"""Forecast metrics. Missing actuals are left out of all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain.forecast._series._statistics import ratio

METRICS = ("mase", "smape", "nd", "mae", "mse", "rmse", "wql", "msis", "coverage", "pearson")
DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
SCORED_LEVELS = (0.025, *DECILES, 0.975)


class Measured(NamedTuple):
    overall: dict[str, float]
    per_series: dict[str, np.ndarray]


def measure(
    y: np.ndarray,
    quantiles: np.ndarray,
    levels: Sequence[float],
    units: np.ndarray,
    series: np.ndarray,
    expected: np.ndarray | None = None,
) -> Measured:
    """Score forecasts. A metric that needs a level that is not there is NaN.

    MASE, sMAPE and MSIS are means of each series' mean. The others pool all points.

    Args:
        y: The actuals, shape (windows, horizon).
        quantiles: Shape (windows, horizon, levels).
        levels: They include 0.5.
        units: Each window's MASE unit.
        series: Each window's series, numbered from 0.
        expected: The forecasts' means, to measure `bias` too.
    """
    at = dict(zip(levels, np.moveaxis(quantiles, -1, 0), strict=True))
    low95, low, median, high, high95 = (
        at.get(q, y * np.nan) for q in (0.025, 0.1, 0.5, 0.9, 0.975)
    )
    scored = ~np.isnan(y + median)
    error, size = np.abs(y - median), np.abs(y)
    unit = np.where(units > 0, units, np.nan)[:, None]
    misses = np.maximum(low95 - y, 0) + np.maximum(y - high95, 0)
    residuals = ((q, y - at.get(q, np.nan)) for q in DECILES)
    terms = {
        "mase": error / unit,
        "smape": 200 * np.nan_to_num(ratio(error, size + np.abs(median))),
        "msis": (high95 - low95 + misses * 2 / 0.05) / unit,
        "mae": error,
        "mse": error**2,
        "size": size,
        "pinball": 2 * sum(np.maximum(q * r, (q - 1) * r) for q, r in residuals) / len(DECILES),
        "coverage": np.where(np.isnan(low + high), np.nan, (low <= y) & (y <= high)),
    }

    def by_group(groups: np.ndarray) -> dict[str, np.ndarray]:
        def mean(term: np.ndarray) -> np.ndarray:
            known = scored & ~np.isnan(term)
            totals = np.bincount(groups, np.where(known, term, 0).sum(1))
            return ratio(totals, np.bincount(groups, known.sum(1)))

        means = {name: mean(term) for name, term in terms.items()}
        a, b = (x - mean(x)[groups, None] for x in (y, median))
        # Rounding leaves a constant with a tiny variance, whose correlation would be noise.
        spreads = [np.sqrt(mean(x**2)) for x in (a, b)]
        varies = np.minimum(*spreads) > 1e-14 * means["size"]
        means["pearson"] = ratio(mean(a * b), spreads[0] * spreads[1] * varies)
        means["nd"] = ratio(means["mae"], means["size"])
        means["wql"] = ratio(means["pinball"], means["size"])
        means["rmse"] = np.sqrt(means["mse"])
        bias = {} if expected is None else {"bias": ratio(mean(expected - y), means["size"])}
        return {name: means[name] for name in METRICS} | bias

    per_series = by_group(series)
    overall = {name: float(x[0]) for name, x in by_group(np.zeros_like(series)).items()}
    for name in ("mase", "smape", "msis"):
        defined = per_series[name][~np.isnan(per_series[name])]
        overall[name] = float(defined.mean()) if len(defined) else np.nan
    return Measured(overall, per_series)
