"""How a combination mixes its members' quantiles, and what weights validation gives them.

Forecasts have shape (members, windows, horizon, levels).
"""

from collections.abc import Sequence

import numpy as np

from jaxtrain.forecast._heads import pinball
from jaxtrain.forecast._metrics import DECILES

BAND = (0.1, 0.9)
_NARROWEST = 0.05  # Of the members' mean band. It limits the say of one that claims certainty.
# The rest are in the logarithm of the loss, where 0.05 is about 5%.
_FAR_WORSE = 0.25  # To be left out, a member trails the best by this, and by what chance may add.
_PULL, _PULL_OF_ONE_WINDOW = 0.025, 2.5  # Times the squared distance from equal weights.
_DOUBT = 0.05  # The lead of a pretrained network that is put down to its having seen the data.


def mixed(forecasts: np.ndarray, levels: Sequence[float], weights: np.ndarray) -> np.ndarray:
    """At each step, a member counts by its weight over the width of its band."""
    low, high = (forecasts[..., list(levels).index(level)] for level in BAND)
    widths, usual = high - low, (high - low).mean(0)
    relative = np.divide(widths, usual, out=np.ones_like(widths), where=usual > 0)
    shares = weights[:, None, None] / (relative + _NARROWEST)
    return np.einsum("mwh,mwhl->whl", shares / shares.sum(0), forecasts)


def weigh(
    forecasts: np.ndarray,
    actuals: np.ndarray,
    units: np.ndarray,
    horizons: float,
    pretrained: np.ndarray,
) -> np.ndarray:
    """Return the weights, which are drawn towards equal as far as the evidence is thin.

    Args:
        forecasts: Of the validation windows, at the deciles.
        actuals: Shape (windows, horizon), NaN where missing.
        units: The size of a usual error in each window's series.
        horizons: How many windows they would fill without overlap.
        pretrained: Whether each member is.
    """
    from scipy.optimize import minimize

    # MASE counts all series alike, while wQL counts the large ones more. This lies between.
    importance = ((1 + np.sqrt(units / units.mean())) / units)[:, None]

    def log_loss(quantiles: np.ndarray) -> float:
        losses = importance * pinball(actuals[..., None] - quantiles, np.array(DECILES))
        return float(np.log(losses[~np.isnan(actuals)].mean() + 1e-12))

    alone = np.nan_to_num([log_loss(each) for each in forecasts], nan=np.inf) + _DOUBT * pretrained
    kept = alone <= alone.min() + _FAR_WORSE + horizons**-0.5
    forecasts, pretrained, equal = (
        forecasts[kept],
        pretrained[kept],
        np.full(kept.sum(), 1 / kept.sum()),
    )

    def cost(weights: np.ndarray) -> float:
        pull = (_PULL + _PULL_OF_ONE_WINDOW / horizons) * ((weights - equal) ** 2).sum()
        doubt = _DOUBT * max((weights - equal)[pretrained].sum(), 0)
        return log_loss(mixed(forecasts, DECILES, weights)) + pull + doubt

    weights = np.zeros(len(kept))
    weights[kept] = equal
    if kept.sum() > 1:
        adds_up = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
        found = minimize(cost, equal, bounds=[(0, 1)] * len(equal), constraints=adds_up, tol=1e-5)
        weights[kept] = np.round(found.x, 2) if found.fun < cost(equal) else equal
    return weights / weights.sum() + 0.0
