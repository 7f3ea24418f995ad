"""From a forecast's quantiles to its mean, to sample paths, and to the quantiles of its sums.

Quantiles don't add up, because the errors of neighbouring steps go together to some degree. Paths
are drawn through a Gaussian copula, whose correlations are learnt on validation windows. Forecasts
here have shape (windows, horizon, `GRID`).
"""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from jaxtrain.forecast._panel import Origins, Panel

_SCORES = np.linspace(-3, 3, 25)
GRID = tuple(map(statistics.NormalDist().cdf, _SCORES))
_MASSES = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()
_INTERMITTENT = 0.3  # The share of zeros from which a series is.
_PATHS_FOR_A_TOTAL = 2000
_MOST_STEPS_TO_COMPARE = 64
_WINDOWS_AT_ONCE, _STEPS_AT_ONCE = 1024, 64
_SCORES_AT_ONCE = 1 << 16
_HORIZONS_TO_TRUST = 3
_SALES_TO_TRUST = 30


def _responses(horizon: int) -> np.ndarray:
    """How a shock lives on in later errors: not at all, fading, for good, or as a new slope."""
    lags = np.arange(horizon)
    return np.array([0.0**lags, 0.5**lags, 0.9**lags, 1.0**lags, lags + 1.0])


@dataclasses.dataclass(frozen=True)
class Errors:
    """What validation showed of the errors for one kind of series. It is JSON data.

    Attributes:
        shares: Of an error's variance, for each of `_responses` and then for a shift of all steps.
        factor: Brings the forecast's mean to that of the actuals, for intermittent series.
        stretches: Widen the bands of sums of 1, 2, 4... steps.
    """

    shares: Sequence[float] = (0.5, 0.1, 0.1, 0.2, 0, 0.1)
    factor: float = 1
    stretches: Sequence[float] = (1,)

    def mean(self, forecasts: np.ndarray) -> np.ndarray:
        median = forecasts[..., len(GRID) // 2]
        return self.factor * (median + (forecasts - median[..., None]) @ _MASSES)

    def scores(self, rng: np.random.Generator, paths: int, horizon: int) -> np.ndarray:
        """Draw (paths, horizon) from a standard normal distribution, with these correlations."""
        responses, weights = _responses(horizon), np.sqrt(self.shares)
        transfer = np.fft.rfft(responses, 2 * horizon)
        sizes = np.sqrt(np.cumsum(responses**2, axis=1))
        scores, at_once = np.empty((paths, horizon)), _SCORES_AT_ONCE // horizon + 1
        for part in np.split(scores, range(at_once, paths, at_once)):
            shocks = rng.standard_normal((len(part), len(responses), horizon))
            each = np.fft.irfft(np.fft.rfft(shocks, 2 * horizon) * transfer)[..., :horizon]
            part[:] = weights[:-1] @ (each / sizes)
        scores += weights[-1] * rng.standard_normal((paths, 1))
        return scores

    def paths(self, forecast: np.ndarray, rng: np.random.Generator, paths: int) -> np.ndarray:
        """Draw (paths, horizon) for one window."""
        steps = np.arange(len(forecast))
        left, share = _on_grid(self.scores(rng, paths, len(forecast)))
        low, high = forecast[steps, left], forecast[steps, left + 1]
        return self.factor * (low + share * (high - low))

    def totals(
        self, forecasts: np.ndarray, total: int, levels: Sequence[float], seed: int
    ) -> np.ndarray:
        """Return the quantiles of each sum of `total` steps, shape (windows, sums, levels)."""
        count, rng = forecasts.shape[1] // total, np.random.default_rng(seed)
        half = self.scores(rng, _PATHS_FOR_A_TOTAL // 2, count * total)
        found = np.empty((len(forecasts), count, 1 + len(levels)))
        for index, start in itertools.product(range(count), range(0, len(found), _WINDOWS_AT_ONCE)):
            steps = slice(index * total, (index + 1) * total)
            rows = slice(start, start + _WINDOWS_AT_ONCE)
            sums = self.factor * _sums(forecasts[rows, steps], half[:, steps])
            found[rows, index] = np.quantile(sums, [0.5, *levels], axis=1).T
        stretch = np.interp(np.log2(total), range(len(self.stretches)), self.stretches)
        median, quantiles = found[..., :1], found[..., 1:]
        stretched = median + stretch * (quantiles - median)
        return np.where(found.min(-1, keepdims=True) >= 0, np.maximum(stretched, 0), stretched)


def _sums(forecasts: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the sums along the paths of `scores` (paths, steps), and along their mirror images.

    All windows share those, so a sum is a product with each grid point's part in it.
    """
    sums, points = np.zeros((len(forecasts), 2 * len(scores))), np.arange(len(GRID))
    for start in range(0, scores.shape[1], _STEPS_AT_ONCE):
        steps = slice(start, start + _STEPS_AT_ONCE)
        places = np.interp(np.concatenate([scores[:, steps], -scores[:, steps]]), _SCORES, points)
        parts = np.maximum(1 - np.abs(places[..., None] - points), 0)
        sums += np.tensordot(forecasts[:, steps], parts, axes=([1, 2], [1, 2]))
    return sums


def _on_grid(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the grid point below each score, and the share of the way to the next."""
    places = np.interp(scores, _SCORES, np.arange(len(GRID)))
    left = np.minimum(places.astype(int), len(GRID) - 2)
    return left, places - left


def kinds_of(panel: Panel, origins: Origins) -> np.ndarray:
    """Call each window "intermittent" or "other", by its history."""

    def share_of_zeros(values: np.ndarray) -> np.ndarray:
        zeros = np.cumsum(values == 0, axis=1) / np.maximum(np.cumsum(~np.isnan(values), axis=1), 1)
        return zeros * (np.cumsum(values < 0, axis=1) == 0)

    return np.where(panel.before(origins, share_of_zeros) >= _INTERMITTENT, "intermittent", "other")


def learn_errors(forecasts: np.ndarray, y: np.ndarray, horizons: float, kind: str) -> Errors:
    """Learn from actuals of shape (windows, horizon). Without overlap, they fill `horizons`."""
    trust, errors = horizons / (horizons + _HORIZONS_TO_TRUST), Errors()
    if (shares := _shares(_scores_of(forecasts, y))) is not None:
        errors = Errors((trust * shares + (1 - trust) * np.array(errors.shares)).tolist())
    expected = errors.mean(forecasts)[~np.isnan(y)].sum()
    if kind == "intermittent" and expected > 0:
        sales = horizons * (y > 0).sum(1).mean()
        ratio = np.clip(np.nansum(y) / expected, 0.5, 2) ** (sales / (sales + _SALES_TO_TRUST))
        errors = dataclasses.replace(errors, factor=float(ratio))
    totals = np.minimum(2 ** np.arange(1, (y.shape[1] - 1).bit_length() + 1), y.shape[1])
    stretches = [_stretch(errors, forecasts, y, total) ** trust for total in totals]
    return dataclasses.replace(errors, stretches=[1.0, *map(float, stretches)])


def after_refit(
    errors: dict[str, Errors], measure: Callable[[], dict[str, Errors]]
) -> dict[str, Errors]:
    """A refit moves the means, so their factor is measured again.

    It has seen the validation steps, and errs too little there for the rest to be.
    """
    if "intermittent" not in errors or "intermittent" not in (later := measure()):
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
    loadings = [np.where(lags >= 0, response[lags], 0) for response in _responses(horizon)]
    kinds = [_correlations(x @ x.T) for x in loadings] + [np.ones_like(pairs)]
    found = _correlations(values.T @ values / np.maximum(pairs, 1))
    shares, _ = nnls(np.array(kinds)[:, pairs > 0].T, found[pairs > 0])
    return shares / shares.sum() if shares.any() else None


def _correlations(products: np.ndarray) -> np.ndarray:
    sizes = np.sqrt(np.maximum(np.diag(products), 1e-12))
    return products / np.outer(sizes, sizes)


def _stretch(errors: Errors, forecasts: np.ndarray, y: np.ndarray, total: int) -> float:
    """Return the factor with which the 80% band of the first sum would have covered 80%."""
    band = errors.totals(forecasts[:, :total], total, (0.1, 0.5, 0.9), seed=0)[:, 0]
    (low, median, high), actual = band.T, y[:, :total].sum(1)
    with np.errstate(all="ignore"):
        distances = (actual - median) / np.where(actual > median, high - median, low - median)
    distances = np.where(actual == median, 0, np.abs(distances))[~np.isnan(actual) & (low < high)]
    return np.clip(np.quantile(distances, 0.8, method="higher"), 0.8, 3) if len(distances) else 1
