"""Prediction intervals from the errors that a model made on its validation windows."""

import dataclasses
from typing import Any

import numpy as np

from jaxtrain.zoo import LEVELS, Head, between_levels, normal_scores

_RESIDUALS_PER_STEP = 200
# Validation moves a learnt interval half way once it has this many horizons of values.
_HORIZONS_TO_TRUST = 3
_LEAST_STRETCH, _MOST_STRETCH = 0.8, 4


@dataclasses.dataclass(frozen=True)
class Calibration:
    """JSON data. One of its first two fields is set.

    Attributes:
        offsets: For a point head: each step's residual quantiles at `LEVELS`, in the head's scale.
        stretch: For any other: the factor on each quantile's or path's distance from the median.
        naive_share: How much of the forecast comes from seasonal naive.
    """

    offsets: list[list[float]] | None = None
    stretch: float | None = None
    naive_share: float = 0

    def quantiles(self, head: Head, parameters: np.ndarray, levels: Any) -> np.ndarray:
        if self.offsets is not None:
            offsets = between_levels(np.array(self.offsets), levels)
            return parameters[..., :1] + parameters[..., 1:] * offsets
        own = head.quantiles(parameters, np.append(levels, 0.5))
        return self.stretched(own[..., :-1], own[..., -1:])

    def stretched(self, values: np.ndarray, median: np.ndarray) -> np.ndarray:
        """Move quantiles, or draws, away from their median. They keep their order."""
        return median + self.stretch * (values - median)


def from_quantiles(quantiles: np.ndarray, y: np.ndarray, horizons: float) -> Calibration:
    """Return the stretch that leaves a tenth of `y` beyond an end of the 80% interval, on average.

    Args:
        quantiles: At 0.1, 0.5 and 0.9, shape (windows, horizon, 3).
        y: Shape (windows, horizon), NaN where missing.
        horizons: The number of windows that the values would fill without overlap.
    """
    median = quantiles[..., 1:2]
    ends = quantiles[..., ::2] - median
    # An end that lies at the median, as with small counts, is one that no stretch can move.
    distances = (y[..., None] - median) / np.where(ends != 0, ends, np.nan)
    distances = distances[~np.isnan(distances)]
    if not len(distances):
        return Calibration(stretch=1.0)
    stretch = np.clip(np.quantile(distances, 0.9, method="higher"), _LEAST_STRETCH, _MOST_STRETCH)
    return Calibration(stretch=float(stretch ** (horizons / (horizons + _HORIZONS_TO_TRUST))))


def from_residuals(parameters: np.ndarray, y: np.ndarray) -> Calibration:
    """Return the offsets for a point head's values and scales, shape (windows, horizon, 2)."""
    return Calibration(offsets=_offsets((y - parameters[..., 0]) / parameters[..., 1]).tolist())


def naive_share(own: np.ndarray, naive: np.ndarray, y: np.ndarray, horizons: float) -> float:
    """Return 0, unless giving seasonal naive a half or all is better by two standard errors.

    Quantiles have shape (windows, horizon, `LEVELS`). The rest is as for `from_quantiles`.
    """
    scored = ~np.isnan(y + naive[..., 0])
    if horizons < _HORIZONS_TO_TRUST or not scored.any():
        return 0

    def losses(share: float) -> np.ndarray:
        errors = y[..., None] - (1 - share) * own - share * naive
        return np.where(scored, (errors * (LEVELS - (errors < 0) * 1.0)).mean(-1), 0).mean(1)

    alone = losses(0)
    gains = {share: alone - losses(share) for share in (0.5, 1.0)}
    clear = {
        x: gain.mean() for x, gain in gains.items() if gain.mean() > 2 * gain.std() / horizons**0.5
    }
    return max(clear, key=clear.__getitem__, default=0)


def _offsets(residuals: np.ndarray) -> np.ndarray:
    """Return (horizon, levels). A step with few residuals borrows those of its neighbours."""
    steps, known = np.arange(residuals.shape[1]), ~np.isnan(residuals)
    if not known.any():
        return np.tile(normal_scores(LEVELS), (len(steps), 1))
    offsets = []
    for step in steps:
        nearest = np.argsort(np.abs(steps - step), kind="stable")
        enough = np.searchsorted(np.cumsum(known.sum(0)[nearest]), _RESIDUALS_PER_STEP) + 1
        offsets.append(np.nanquantile(residuals[:, nearest[:enough]], LEVELS))
    # The point forecast stays the median, so each quantile keeps to its own side of it.
    side = np.sign(np.array(LEVELS) - 0.5)
    return side * np.maximum(side * np.array(offsets), 0)
