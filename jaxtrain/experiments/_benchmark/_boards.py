"""How each leaderboard scores a forecast, and the seasonal naive that it compares with."""

import numpy as np
import pandas as pd

from jaxtrain.forecast import DECILES, SCORED_LEVELS, Origins, Panel, mase_units
from jaxtrain.zoo import normal_scores

GIFT_EVAL, FEV_BENCH, CHRONOS = "gift-eval", "fev-bench", "chronos-zeroshot"
BOARDS = {GIFT_EVAL: "GIFT-Eval", FEV_BENCH: "fev-bench", CHRONOS: "Chronos zero-shot"}
_FEV_NAIVE_SEES = 1000


def seasonal_naive(
    board: str | None, panel: Panel, origins: Origins, horizon: int, season: int
) -> np.ndarray:
    """Return the board's baseline, shape (windows, horizon, `SCORED_LEVELS`).

    A gap takes the value before it, and a window without any history gets 0. The band is normal,
    except on Chronos's board, which has none.
    """
    steps, scores = np.arange(horizon), normal_scores(SCORED_LEVELS)
    quantiles = np.zeros((len(origins.series), horizon, len(scores)))
    for row, (series, position) in enumerate(zip(*origins, strict=True)):
        history = panel.series(series)[:position]
        if np.isnan(history).all():
            continue
        if np.isnan(history).any():
            history = pd.Series(history).ffill().bfill().to_numpy()
        if board == FEV_BENCH:
            history = history[-max(_FEV_NAIVE_SEES, season + 1) :]
        lag = season if season < len(history) else 1
        changes = history[lag:] - history[:-lag]
        variance = np.mean(changes**2) if len(changes) and board != CHRONOS else 0
        spread = np.sqrt(variance * (1 + steps // lag))
        quantiles[row] = history[steps % lag - lag, None] + spread[:, None] * scores
    return quantiles


def score(
    board: str | None, panel: Panel, origins: Origins, season: int, quantiles: np.ndarray
) -> dict[str, float]:
    """Score forecasts of shape (windows, horizon, `SCORED_LEVELS`). Gaps count nowhere.

    fev-bench takes MASE and wQL for each window and target column, and then their means. The other
    boards pool all points.
    """
    y = panel.ahead(origins, quantiles.shape[1])
    at = dict(zip(SCORED_LEVELS, np.moveaxis(quantiles, -1, 0), strict=True))
    units = mase_units(panel, origins, season)[:, None]
    error, size = np.abs(y - at[0.5]), np.abs(y)
    losses = ((y - at[level]) * (level - (y < at[level])) for level in DECILES)
    pinball = sum(losses, np.zeros(y.shape))
    loss, scaled = 2 * pinball / len(DECILES), _ratio(error, units)
    misses = np.maximum(at[0.025] - y, 0) + np.maximum(y - at[0.975], 0)
    is_inside = (at[0.1] <= y) & (y <= at[0.9])

    groups = _fev_groups(panel, origins) if board == FEV_BENCH else [slice(None)]
    floor = 1 if board == FEV_BENCH else 0
    wql = [_ratio(_mean(loss[rows]), max(_mean(size[rows]), floor)) for rows in groups]
    rmse = np.sqrt(_mean(error**2))
    return {
        "mase": _mean([_mean(scaled[rows]) for rows in groups]),
        "wql": _mean(wql),
        "coverage": _mean(is_inside[~np.isnan(y)]),
        "mse": rmse**2,
        "mae": _mean(error),
        "mape": _mean(_ratio(error, size)),
        "smape": _mean(_ratio(2 * error, size + np.abs(at[0.5]))),
        "msis": _mean(_ratio(at[0.975] - at[0.025] + misses * 2 / 0.05, units)),
        "rmse": rmse,
        "nrmse": float(_ratio(rmse, _mean(size))),
        "nd": float(_ratio(_mean(error), _mean(size))),
    }


def _fev_groups(panel: Panel, origins: Origins) -> list[np.ndarray]:
    """With several target columns, ids are `item/column`."""
    has_columns = all("/" in name for name in panel.ids)
    columns = np.array([name.rpartition("/")[2] if has_columns else "" for name in panel.ids])
    steps_left = panel.lengths[origins.series] - origins.positions
    return list(
        pd.Series(steps_left).groupby([steps_left, columns[origins.series]]).indices.values()
    )


def _ratio(top: np.ndarray | float, bottom: np.ndarray | float) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)


def _mean(values: object) -> float:
    """Leave out what is undefined."""
    array = np.asarray(values, float)
    defined = array[~np.isnan(array)]
    return float(defined.mean()) if defined.size else np.nan
