"""Prediction intervals from the errors that a model made on its validation windows."""

import dataclasses
from typing import Any

import numpy as np

from jaxtrain.zoo import LEVELS, Head, between_levels, normal_scores

_RESIDUALS_PER_STEP = 200
# Validation moves a learnt interval half way once it has this many horizons of values.
_HORIZONS_TO_TRUST = 3


@dataclasses.dataclass(frozen=True)
class Calibration:
    """JSON data. One of its first two fields is set.

    Attributes:
        offsets: For a point head: each step's residual quantiles at `LEVELS`, in the head's scale.
        stretch: For any other: the factor on each quantile's distance from the median.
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
        median = own[..., -1:]
        return median + self.stretch * (own[..., :-1] - median)


def calibrate(head: Head, parameters: np.ndarray, y: np.ndarray, horizons: float) -> Calibration:
    """Fit the intervals to `y`, shape (windows, horizon), NaN where missing.

    `horizons` is the number of windows that the values would fill without overlap.
    """
    if head.calibration == "residuals":
        return Calibration(offsets=_offsets((y - parameters[..., 0]) / parameters[..., 1]).tolist())
    low, median, high = np.moveaxis(head.quantiles(parameters, np.array([0.1, 0.5, 0.9])), -1, 0)
    with np.errstate(all="ignore"):
        distances = (y - median) / np.where(y > median, high - median, low - median)
    distances = distances[~np.isnan(distances)]
    if not len(distances):
        return Calibration(stretch=1.0)
    stretch = np.clip(np.quantile(distances, 0.8, method="higher"), 0.8, 4)
    return Calibration(stretch=float(stretch ** (horizons / (horizons + _HORIZONS_TO_TRUST))))


def naive_share(own: np.ndarray, naive: np.ndarray, y: np.ndarray, horizons: float) -> float:
    """Return 0, unless giving seasonal naive a half or all is better by two standard errors.

    Quantiles have shape (windows, horizon, `LEVELS`). `y` and `horizons` are as for `calibrate`.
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
