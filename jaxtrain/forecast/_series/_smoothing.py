"""A forecast of a level that wanders, but keeps coming back to its mean."""

from collections.abc import Sequence

import numpy as np

from jaxtrain.forecast._series._panel import Origins, Panel

_STEPS, _FEWEST_VALUES = 160, 16
_RATE = 0.15  # The weight of the newest value in the recent level.
_USUAL_PERSISTENCE, _VARIANCE_OF_PERSISTENCE = 0.5, 0.02
_SEASONAL = 0.3  # A correlation over a season, beyond which a level says too little.
_WIDER = 1.05  # The errors are measured on the steps that gave the mean.
_ROWS_AT_ONCE = 8192


def reverting_level(
    panel: Panel, origins: Origins, season: int, horizon: int, levels: Sequence[float]
) -> np.ndarray:
    """Return (origins, 1, levels), from logarithms. It is NaN unless the history suits it.

    That needs enough values, all of them positive, and no season. The level lies between the mean
    and the recent level, as far as such departures have lasted. Its quantiles are its past errors'.
    """
    found = np.full((len(origins.series), 1, len(levels)), np.nan)
    steps = min(max(_STEPS, 2 * season), int(origins.positions.max()))
    for start in range(0, len(found), _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(found)))
        values = panel.behind(origins.take(rows), steps)
        suits = ~(values <= 0).any(1) & ((values > 0).sum(1) >= _FEWEST_VALUES + horizon)
        if suits.any():
            found[rows[suits], 0] = np.exp(
                _quantiles(np.log(values[suits]), season, horizon, levels)
            )
    return found


def _quantiles(
    values: np.ndarray, season: int, horizon: int, levels: Sequence[float]
) -> np.ndarray:
    from scipy.signal import lfilter

    mean, is_seen = np.nanmean(values, axis=1, keepdims=True), ~np.isnan(values)
    values, lead = np.nan_to_num(values - mean), (horizon + 1) // 2
    sums, weights = lfilter([1], [1, _RATE - 1], [values, is_seen])
    recent = sums / np.maximum(weights, 1e-12)
    before, after = recent[:, :-lead] * is_seen[:, lead:], values[:, lead:]
    prior = (values**2).sum(1) / is_seen.sum(1) / _VARIANCE_OF_PERSISTENCE + 1e-12
    persistence = ((before * after).sum(1) + prior * _USUAL_PERSISTENCE) / (
        (before**2).sum(1) + prior
    )
    persistence = persistence.clip(0, 1)[:, None]
    errors = np.where(is_seen[:, lead:], after - persistence * before, np.nan)
    quantiles = mean + persistence * recent[:, -1:] + _WIDER * _row_quantiles(errors, levels)
    return np.where(_has_season(errors, season)[:, None], np.nan, quantiles)


def _row_quantiles(values: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Like `np.nanquantile`, which loops over the rows."""
    ordered, last = np.sort(values), (~np.isnan(values)).sum(1, keepdims=True) - 1
    shares, places = np.modf(last * np.array(levels))
    low, high = (
        np.take_along_axis(ordered, np.minimum(places.astype(int) + x, last), 1) for x in (0, 1)
    )
    return low + shares * (high - low)


def _has_season(errors: np.ndarray, season: int) -> np.ndarray:
    if not 1 < season < errors.shape[1]:
        return np.zeros(len(errors), bool)
    now, then = errors[:, season:], errors[:, :-season]
    pairs = (~np.isnan(now + then)).sum(1)
    least = np.maximum(_SEASONAL, 3 / np.sqrt(pairs + 16))  # Few pairs correlate by chance.
    now, then = (np.where(np.isnan(now + then), 0, x) for x in (now, then))
    return (now * then).sum(1) > least * np.sqrt((now**2).sum(1) * (then**2).sum(1))
