"""Measuring, on validation windows, how a predictor's errors go together from step to step."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxtrain._base import without_warnings
from jaxtrain.forecast._model._config import ForecasterConfig
from jaxtrain.forecast._predict._predictors import Predictor
from jaxtrain.forecast._predict._totals import (
    GRID,
    ErrorModel,
    kinds_of,
    shock_responses,
    smallest_sales,
)
from jaxtrain.forecast._series._cutoffs import count_horizons
from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._windows._choosing import affordable_windows, validation_origins

_STEPS_TO_MEASURE_ON = 400_000
_MOST_STEPS_TO_COMPARE = 64
_HORIZONS_TO_TRUST = 3
_SALES_TO_TRUST = 30
_SHIFTS, _STEPS_TO_CHOOSE_A_SHIFT_ON = (0, 0.1, 0.3, 0.6, 1), 20_000


def origins_to_measure_at(
    panel: Panel, lengths: np.ndarray, config: ForecasterConfig, most: int | None = None
) -> Origins:
    """Return `most` windows after the first `lengths[i]` points, or as many as are affordable."""
    most = most or affordable_windows(panel, config, _STEPS_TO_MEASURE_ON)
    return validation_origins(panel, config.spec, lengths, most, limit=most, same_cutoffs=True)


def measure_errors(
    predictor: Predictor, raw: Panel, clean: Panel, origins: Origins
) -> dict[str, ErrorModel]:
    """Forecast from `raw`, and learn from what followed in `clean`."""
    with without_warnings():
        return errors_by_kind(predictor.quantiles(raw, origins, GRID), clean, origins)


def errors_by_kind(grid: np.ndarray, panel: Panel, origins: Origins) -> dict[str, ErrorModel]:
    """Learn from forecasts with quantiles at `GRID`, for each kind of series that they have."""
    kinds, actuals = kinds_of(panel, origins), panel.ahead(origins, grid.shape[1])
    usable, smallest = np.isfinite(grid).all((1, 2)), smallest_sales(panel, origins, kinds)
    found = {}
    for kind in np.unique(kinds[usable]).tolist():
        rows = usable & (kinds == kind)
        horizons = count_horizons(origins.take(rows), grid.shape[1])
        found[kind] = learn_errors(grid[rows], actuals[rows], horizons, kind, smallest[rows])
    return found


def learn_errors(
    forecasts: np.ndarray,
    y: np.ndarray,
    horizons: float,
    kind: str,
    smallest: np.ndarray | None = None,
) -> ErrorModel:
    """Learn from actuals of shape (windows, horizon). Without overlap, they fill `horizons`."""
    trust, errors = horizons / (horizons + _HORIZONS_TO_TRUST), ErrorModel()
    shares = _shares(_scores_of(forecasts, y))
    if shares is not None:
        errors = ErrorModel((trust * shares + (1 - trust) * np.array(errors.shares)).tolist())
    expected = errors.mean(forecasts)[~np.isnan(y)].sum()
    if kind == "intermittent" and expected > 0:
        sales = horizons * (y > 0).sum(1).mean()
        ratio = np.clip(np.nansum(y) / expected, 0.5, 2) ** (sales / (sales + _SALES_TO_TRUST))
        errors = dataclasses.replace(errors, factor=float(ratio))
    smallest = np.zeros(len(y)) if smallest is None else smallest
    if smallest.any():
        errors = _with_shift(errors, trust * _best_shift(errors, forecasts, y, smallest))
    totals = np.minimum(2 ** np.arange(1, (y.shape[1] - 1).bit_length() + 1), y.shape[1])
    stretches = [_stretch(errors, forecasts, y, total, smallest) ** trust for total in totals]
    return dataclasses.replace(errors, stretches=[1.0, *map(float, stretches)])


def after_refit(
    errors: dict[str, ErrorModel], measure: Callable[[], dict[str, ErrorModel]]
) -> dict[str, ErrorModel]:
    """Return `errors` with the factor of the means measured again, since a refit moves them.

    The rest stays. The refit has seen the validation steps, and errs too little there.
    """
    later = measure() if "intermittent" in errors else {}
    if "intermittent" not in later:
        return errors
    factor = later["intermittent"].factor
    return errors | {"intermittent": dataclasses.replace(errors["intermittent"], factor=factor)}


def _scores_of(forecasts: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the normal score at which each actual lies. Among equal quantiles it is drawn."""
    from scipy.special import ndtri

    edges = np.array([0.0005, *GRID, 0.9995])
    below, up_to = ((x(forecasts, y[..., None])).sum(-1) for x in (np.less, np.less_equal))
    levels = np.random.default_rng(0).uniform(edges[below], edges[up_to + 1])
    return np.where(np.isnan(y) | (np.ptp(forecasts, axis=-1) == 0), np.nan, ndtri(levels))


def _shares(scores: np.ndarray) -> np.ndarray | None:
    """Find the mix of responses whose correlations are nearest to those of the scores."""
    from scipy.optimize import nnls

    horizon = scores.shape[1]
    steps = np.unique(np.linspace(0, horizon - 1, _MOST_STEPS_TO_COMPARE).astype(int))
    known, values = 1.0 * ~np.isnan(scores[:, steps]), np.nan_to_num(scores[:, steps])
    pairs = known.T @ known
    if not pairs.any():
        return None
    lags = steps[:, None] - np.arange(horizon)
    loadings = [np.where(lags >= 0, response[lags], 0) for response in shock_responses(horizon)]
    kinds = [_correlations(x @ x.T) for x in loadings] + [np.ones_like(pairs)]
    found = _correlations(values.T @ values / np.maximum(pairs, 1))
    shares, _ = nnls(np.array(kinds)[:, pairs > 0].T, found[pairs > 0])
    return shares / shares.sum() if shares.any() else None


def _correlations(products: np.ndarray) -> np.ndarray:
    sizes = np.sqrt(np.maximum(np.diag(products), 1e-12))
    return products / np.outer(sizes, sizes)


def _with_shift(errors: ErrorModel, shift: float) -> ErrorModel:
    """Give a further share of the variance to a shift of all steps."""
    shares = (1 - shift) * np.array(errors.shares)
    shares[-1] += shift
    return dataclasses.replace(errors, shares=shares.tolist())


def _best_shift(
    errors: ErrorModel, forecasts: np.ndarray, y: np.ndarray, smallest: np.ndarray
) -> float:
    """Return the shift whose totals have the least quantile loss.

    Zeros hide how far errors go together, so the correlations come out too low.
    """
    rows = np.flatnonzero(~np.isnan(y).any(1) & (smallest > 0))
    if not len(rows) or y.shape[1] == 1:
        return 0
    rows = np.random.default_rng(0).permutation(rows)[
        : _STEPS_TO_CHOOSE_A_SHIFT_ON // y.shape[1] + 1
    ]
    forecasts, actual, levels = forecasts[rows], y[rows].sum(1, keepdims=True), (0.1, 0.5, 0.9)
    sizes = errors.mean(forecasts).sum(1, keepdims=True).clip(0) + smallest[rows, None]

    def loss(shift: float) -> float:
        found = _with_shift(errors, shift).totals(forecasts, y.shape[1], levels, 0, smallest[rows])
        misses = (actual - found[:, 0]) / sizes
        return (misses * (levels - (misses < 0) * 1.0)).sum()

    return min(_SHIFTS, key=loss)


def _stretch(
    errors: ErrorModel, forecasts: np.ndarray, y: np.ndarray, total: int, smallest: np.ndarray
) -> float:
    """Return the factor with which the 80% interval of the first sum would have covered 80%."""
    found = errors.totals(forecasts[:, :total], total, (0, 0.1, 0.5, 0.9), 0, smallest)[:, 0]
    is_stretched = (smallest == 0) | (found[:, 0] > 0)
    (_, low, median, high), actual = found[is_stretched].T, y[is_stretched, :total].sum(1)
    with np.errstate(all="ignore"):
        distances = (actual - median) / np.where(actual > median, high - median, low - median)
    distances = np.where(actual == median, 0, np.abs(distances))[~np.isnan(actual) & (low < high)]
    return np.clip(np.quantile(distances, 0.8, method="higher"), 0.8, 3) if len(distances) else 1
