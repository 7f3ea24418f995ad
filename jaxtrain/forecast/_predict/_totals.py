"""From a forecast's quantiles to its mean, to sample paths, and to the quantiles of its sums.

Quantiles don't add up, because the errors of neighbouring steps go together to some degree. Paths
are drawn through a Gaussian copula, whose correlations are learnt on validation windows. Forecasts
here have shape (windows, horizon, `GRID`). An intermittent series sells nothing, or at least its
smallest sale so far, which `smallest` has for each window. It is 0 for other series.
"""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

import numpy as np

from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._series._statistics import are_intermittent

_SCORES = np.linspace(-3, 3, 25)
GRID = tuple(map(statistics.NormalDist().cdf, _SCORES))
_MASSES = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()
_PATHS_FOR_A_TOTAL = 2000
_WINDOWS_AT_ONCE = 256
_SCORES_AT_ONCE = 1 << 16


def shock_responses(horizon: int) -> np.ndarray:
    """How a shock lives on in later errors: not at all, fading, for good, or as a new slope."""
    lags = np.arange(horizon)
    return np.array([0.0**lags, 0.5**lags, 0.9**lags, 1.0**lags, lags + 1.0])


@dataclasses.dataclass(frozen=True)
class ErrorModel:
    """What validation showed of the errors for one kind of series. It is JSON data.

    Attributes:
        shares: Of an error's variance, for each of `shock_responses` and for a shift of all steps.
        factor: Brings the forecast's mean to that of the actuals, for intermittent series.
        stretches: Widen the intervals of sums of 1, 2, 4... steps. An intermittent series' sum
            that may be 0 is left as its paths give it, since a stretch would make it unsellable.
    """

    shares: Sequence[float] = (0.5, 0.1, 0.1, 0.2, 0, 0.1)
    factor: float = 1
    stretches: Sequence[float] = (1,)

    def mean(self, forecasts: np.ndarray) -> np.ndarray:
        median = forecasts[..., len(GRID) // 2]
        return self.factor * (median + (forecasts - median[..., None]) @ _MASSES)

    def scores(self, rng: np.random.Generator, paths: int, horizon: int) -> np.ndarray:
        """Draw (paths, horizon) from a standard normal distribution, with these correlations."""
        responses, weights = shock_responses(horizon), np.sqrt(self.shares)
        transfer = np.fft.rfft(responses, 2 * horizon)
        sizes = np.sqrt(np.cumsum(responses**2, axis=1))
        scores, at_once = np.empty((paths, horizon)), _SCORES_AT_ONCE // horizon + 1
        for part in np.split(scores, range(at_once, paths, at_once)):
            shocks = rng.standard_normal((len(part), len(responses), horizon))
            each = np.fft.irfft(np.fft.rfft(shocks, 2 * horizon) * transfer)[..., :horizon]
            part[:] = weights[:-1] @ (each / sizes)
        scores += weights[-1] * rng.standard_normal((paths, 1))
        return scores

    def paths(
        self, forecast: np.ndarray, rng: np.random.Generator, paths: int, smallest: float = 0
    ) -> np.ndarray:
        """Draw (paths, horizon) for one window."""
        steps, forecast = np.arange(len(forecast)), self.factor * forecast
        scores = self.scores(rng, paths, len(forecast))
        left, share = _on_grid(scores)
        low, high = forecast[steps, left], forecast[steps, left + 1]
        drawn = low + share * (high - low)
        if not smallest:
            return drawn
        least, threshold = _sales(forecast, np.array(smallest))
        return np.maximum(drawn, least) * (scores > threshold)

    def totals(
        self,
        forecasts: np.ndarray,
        total: int,
        levels: Sequence[float],
        seed: int,
        smallest: np.ndarray | float = 0,
    ) -> np.ndarray:
        """Return the quantiles of each sum of `total` steps, shape (windows, sums, levels)."""
        count, rng = forecasts.shape[1] // total, np.random.default_rng(seed)
        half = self.scores(rng, _PATHS_FOR_A_TOTAL // 2, count * total)
        scores, smallest = np.concatenate([half, -half]), np.broadcast_to(smallest, len(forecasts))
        found = np.empty((len(forecasts), count, 2 + len(levels)))
        for index, start in itertools.product(range(count), range(0, len(found), _WINDOWS_AT_ONCE)):
            steps = slice(index * total, (index + 1) * total)
            rows = slice(start, start + _WINDOWS_AT_ONCE)
            sums = _sums(self.factor * forecasts[rows, steps], scores[:, steps], smallest[rows])
            found[rows, index] = np.quantile(sums, [0, 0.5, *levels], axis=1).T
        stretch = np.interp(np.log2(total), range(len(self.stretches)), self.stretches)
        lowest, median, quantiles = np.split(found, [1, 2], axis=-1)
        stretched = median + stretch * (quantiles - median)
        stretched = np.where(
            found[..., 1:].min(-1, keepdims=True) >= 0, np.maximum(stretched, 0), stretched
        )
        smallest = smallest[:, None, None]
        # A quantile between two paths may still fall short of any sale.
        sellable = np.where(quantiles < smallest / 2, 0, np.maximum(quantiles, smallest))
        return np.where((smallest > 0) & (lowest <= 0), sellable, stretched)


def _sums(forecasts: np.ndarray, scores: np.ndarray, smallest: np.ndarray) -> np.ndarray:
    """Return the sums along the paths of `scores` (paths, steps), shape (windows, paths).

    All windows share those, so a step's draws are a product with each grid point's part in them.
    """
    sums, paths = np.zeros((len(forecasts), len(scores))), np.arange(len(scores))
    for forecast, own in zip(forecasts.swapaxes(0, 1), scores.T.copy(), strict=True):
        (left, share), parts = _on_grid(own), np.zeros((len(GRID), len(own)))
        parts[left, paths], parts[left + 1, paths] = 1 - share, share
        drawn = forecast @ parts
        if smallest.any():
            least, threshold = _sales(forecast, smallest)
            np.maximum(drawn, least[:, None], out=drawn)
            drawn *= own > threshold[:, None]
        sums += drawn
    return sums


def _sales(forecasts: np.ndarray, smallest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each step's least sale, and the normal score above which there is a sale at all.

    What a forecast has below the smallest sale becomes a chance of that sale, so its mean stays.
    A step that is sure to sell, or whose smallest sale is not known, gets no bounds.
    """
    from scipy.special import ndtri

    may_not_sell = (smallest > 0) & (forecasts[..., 0] < smallest / 2)
    shares = np.minimum(forecasts / np.where(may_not_sell, smallest, 1)[..., None], 1)
    threshold = -ndtri(np.clip(shares @ _MASSES, 0, 1))
    return np.where(may_not_sell, smallest, -np.inf), np.where(may_not_sell, threshold, -np.inf)


def _on_grid(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the grid point below each score, and the share of the way to the next."""
    places = np.interp(scores, _SCORES, np.arange(len(GRID)))
    left = np.minimum(places.astype(int), len(GRID) - 2)
    return left, places - left


def smallest_sales(panel: Panel, origins: Origins, kinds: np.ndarray) -> np.ndarray:
    """Return the smallest sale of each intermittent history that has one, and else 0."""
    least = panel.before(origins, lambda x: np.fmin.accumulate(np.where(x > 0, x, np.nan), axis=1))
    return np.where(kinds == "intermittent", np.nan_to_num(least), 0)


def kinds_of(panel: Panel, origins: Origins) -> np.ndarray:
    """Call each window "intermittent" or "other", by its history."""
    return np.where(panel.before(origins, are_intermittent) == 1, "intermittent", "other")
