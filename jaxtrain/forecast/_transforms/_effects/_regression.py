"""A regression for each series, whose slopes are drawn towards those of the others.

The level and the season move, so target and terms alike are first made into surprises: each value
less what its own past suggests. Slopes have a normal prior, which is fitted to all the series
(empirical Bayes). Proportional effects are those of a generalised linear model with a log link, so
that zeros are no trouble.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain.forecast._transforms._effects._terms import Block, Term

_ITERATIONS, _PRIOR_ITERATIONS = 6, 6
_RATE = 0.1  # The weight of the newest point in the level, and in the season.
_RATES_OF_FORECASTS = (0.01, 0.1, 0.4)
_SURPRISING = 2  # Deviations, beyond which a point counts less (Huber's weights).
_POINTS_OF_THE_PRIOR, _SERIES_OF_THE_PRIOR = 4, 2
_USUAL_VARIETY = 0.3  # Before the data says more, slopes differ by this share of their mean.
_FURTHEST = np.log(10)  # That a factor may go beyond any that training saw.
_SMALLEST_DIVISOR = 0.5
_TINY = 1e-10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression:
    """What all series share. Its prior is JSON data.

    Attributes:
        season: Steps in the cycle that is allowed for, or 1.
        mean: Of the series' slopes. Additive ones are in deviations of the series.
        covariance: Of the series' slopes.
        noise: The usual variance of what the regression leaves.
        largest: The largest effect at any point that it was fitted to.
    """

    terms: tuple[Term, ...]
    proportional: bool
    season: int = 1
    mean: list[float] = dataclasses.field(default_factory=list)
    covariance: list[list[float]] = dataclasses.field(default_factory=list)
    noise: float = 1.0
    largest: float = 0.0


class Split(NamedTuple):
    """A block's values are `baseline * factors + shifts`."""

    baseline: np.ndarray
    factors: np.ndarray
    shifts: np.ndarray


class Evidence(NamedTuple):
    """The normal equations of each series, in units of its noise."""

    xx: np.ndarray  # (series, terms, terms)
    xy: np.ndarray  # (series, terms)
    noise: np.ndarray  # (series,)


class Fit(NamedTuple):
    regression: Regression
    slopes: list[np.ndarray]  # Of each block.
    parameters: np.ndarray  # How many each series has of its own, in effect.
    strengths: np.ndarray  # How much each term explains, in units of the noise.


def fit(regression: Regression, blocks: Sequence[Block]) -> Fit:
    """Fit the prior, and each series' slopes."""
    count = len(regression.terms)
    mean: np.ndarray = np.zeros(count)
    covariance: np.ndarray = np.eye(count)
    slopes = np.zeros((sum(len(block.series) for block in blocks), count))
    edges = np.cumsum([len(block.series) for block in blocks])[:-1]
    regression = dataclasses.replace(regression, noise=0.0)
    for iteration in range(_ITERATIONS):
        pairs = zip(blocks, np.split(slopes, edges), strict=True)
        each = [_evidence(regression, *pair, robust=iteration > 1) for pair in pairs]
        evidence = Evidence(*map(np.concatenate, zip(*each, strict=True)))
        slopes, doubts = _posterior(evidence, mean, covariance)
        for _ in range(_PRIOR_ITERATIONS):
            mean, covariance = _prior(evidence, mean, covariance, slopes, doubts)
            slopes, doubts = _posterior(evidence, mean, covariance)
        regression = dataclasses.replace(regression, noise=float(np.median(evidence.noise)))
    own = np.split(slopes, edges)
    effects = [_effects(block, x)[block.usable] for block, x in zip(blocks, own, strict=True)]
    largest = float(np.concatenate(effects).max(initial=0))
    regression = dataclasses.replace(
        regression, mean=mean.tolist(), covariance=covariance.tolist(), largest=largest
    )
    parameters = np.einsum("sij,sji->s", evidence.xx, doubts)
    return Fit(regression, own, parameters, np.einsum("sii,si->i", evidence.xx, slopes**2))


def slopes_of(regression: Regression, block: Block) -> np.ndarray:
    """Return each series' own, shape (series, terms). One without a history has the mean."""
    mean, covariance = np.array(regression.mean), np.array(regression.covariance)
    slopes = np.tile(mean, (len(block.series), 1))
    for iteration in range(_ITERATIONS):
        evidence = _evidence(regression, block, slopes, robust=iteration > 1)
        slopes, _ = _posterior(evidence, mean, covariance)
    return slopes


def split(regression: Regression, block: Block, slopes: np.ndarray) -> Split:
    """Return each series' baseline, and the effects that turn it into its values."""
    effects = _effects(block, slopes)
    if not regression.proportional:
        shifts = effects * _deviations(block)
        return Split(block.y - shifts, np.ones(effects.shape), shifts)
    factors = np.exp(effects.clip(-20, regression.largest + _FURTHEST))
    # A step that sold much less than usual says little about the usual, so the past fills in.
    divisors = np.maximum(factors, _SMALLEST_DIVISOR)
    filled = block.y + (divisors - factors) * _recent_levels(block, factors)
    return Split(filled / divisors, factors, np.zeros(effects.shape))


def _effects(block: Block, slopes: np.ndarray) -> np.ndarray:
    return (block.x @ slopes[..., None])[..., 0]


def _deviations(block: Block) -> np.ndarray:
    """Return the unit of each series' additive effects, shape (series, 1)."""
    return np.sqrt(_mean((block.y - _mean(block.y, block.usable)) ** 2, block.usable))


def _recent_levels(block: Block, factors: np.ndarray) -> np.ndarray:
    """Return what the steps before each point would have sold without their effects."""
    y, has_value = np.maximum(block.y, 0), ~np.isnan(block.y)
    sold, lifts = (
        _faded(np.where(has_value, x, 0), _RATE) + _mean(x, block.usable) / 10 for x in (y, factors)
    )
    return sold / np.maximum(lifts, _TINY)


def _posterior(
    evidence: Evidence, mean: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the covariance of each series' slopes."""
    precision = np.linalg.inv(covariance)
    doubts = np.linalg.inv(evidence.xx + precision)
    return (doubts @ (evidence.xy + precision @ mean)[..., None])[..., 0], doubts


def _prior(
    evidence: Evidence,
    mean: np.ndarray,
    covariance: np.ndarray,
    slopes: np.ndarray,
    doubts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Take one step towards the likeliest prior. A mean that may be chance is drawn to 0."""
    identity = np.eye(len(mean))
    shares = np.linalg.inv(evidence.xx @ covariance + identity)
    xx, xy = (shares @ evidence.xx).sum(0), (shares @ evidence.xy[..., None]).sum(0)[:, 0]
    free = np.linalg.inv(xx + identity)
    sizes = (free @ xy) ** 2 + _TINY
    new = np.linalg.solve(xx + np.diag(1 / sizes), xy)
    # A series in which a term never varied would only repeat the prior, and slow its change.
    varied = np.einsum("sii->si", evidence.xx) > _TINY
    counts = varied.sum(0)
    apart = varied * (slopes - (varied * slopes).sum(0) / np.maximum(counts, 1))
    usual = np.diag(_USUAL_VARIETY**2 * (new**2 + np.diag(free)) + _TINY)
    doubt = np.einsum("si,sij,sj->ij", varied, doubts, varied)
    sizes = np.sqrt(counts + _SERIES_OF_THE_PRIOR)
    return new, (apart.T @ apart + doubt + _SERIES_OF_THE_PRIOR * usual) / np.outer(sizes, sizes)


def _evidence(
    regression: Regression, block: Block, slopes: np.ndarray, *, robust: bool
) -> Evidence:
    z, precisions = _linearised(regression, block, slopes)
    values, weights = _surprises(np.dstack([z, block.x]), precisions, _RATE, regression.season)
    z, x = values[..., 0], values[..., 1:]
    errors = z - (x @ slopes[..., None])[..., 0]

    def noise(weights: np.ndarray) -> np.ndarray:
        total = (weights * errors**2).sum(1) + _POINTS_OF_THE_PRIOR * regression.noise
        return total / ((weights > 0).sum(1) + _POINTS_OF_THE_PRIOR) + _TINY

    if robust:
        limits = _SURPRISING * np.sqrt(noise(weights))[:, None]
        weights = weights * limits / np.maximum(np.abs(errors) * weights, limits)
    variances = noise(weights)
    weights = weights * _share_of_new_points(errors, x, weights)[:, None] / variances[:, None]
    weighted = (x * weights[..., None]).mT
    return Evidence(weighted @ x, (weighted @ z[..., None])[..., 0], variances)


def _share_of_new_points(errors: np.ndarray, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return how many independent points one is worth, where errors and terms both persist."""

    def persistence(values: np.ndarray) -> np.ndarray:
        values = values * np.sqrt(weights)[..., None]
        pairs, squares = (values[:, 1:] * values[:, :-1]).sum((1, 2)), (values**2).sum((1, 2))
        return (pairs / (squares + _TINY)).clip(0, 0.95)

    both = persistence(errors[..., None]) * persistence(x)
    return (1 - both) / (1 + both)


def _linearised(
    regression: Regression, block: Block, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the target on the scale of the effects, and each point's precision.

    That is the logarithm of a series without zeros. For one with zeros, it is taken around the
    expected value, and a point at which little is expected says little.
    """
    if not regression.proportional:
        return np.where(block.usable, block.y, 0) / (_deviations(block) + _TINY), block.usable * 1.0
    y, small = np.where(block.usable, np.maximum(block.y, 0), 1), _small_amounts(block)
    factors = np.exp(_effects(block, slopes).clip(-20, 20))
    expected = factors * _recent_levels(block, factors)
    usable = block.usable & (expected > 0)
    y, expected = np.where(usable, y, 1), np.where(usable, expected, 1)
    precisions = expected / (expected + small)
    z = np.log(expected) + np.log((y + small) / (expected + small)) / precisions
    return z, usable * precisions


def _small_amounts(block: Block) -> np.ndarray:
    """Return, for a series with zeros, the amount below which chance outweighs proportion."""
    gaps = np.diff(np.sort(np.where(block.usable, block.y, np.nan)), append=np.nan)
    unit = np.nan_to_num(np.fmin.reduce(np.where(gaps > 0, gaps, np.nan), axis=1, keepdims=True))
    small = np.maximum(4 * unit, _mean(block.y, block.usable) / 10)
    return small * (block.usable & (block.y <= 0)).any(1, keepdims=True)


def _surprises(
    values: np.ndarray, precisions: np.ndarray, rate: float, season: int, lead: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Take the level, and then the season, out of (series, steps, columns). Returns weights too."""
    weights, smoothers = precisions[..., None], [(rate, 1, lead)]
    if season > 1:
        smoothers.append((min(rate, _RATE), season, 1))
    for smoother in smoothers:
        before = _faded(weights, *smoother)
        values = values - _faded(weights * values, *smoother) / np.maximum(before, _TINY)
        weights = weights * before / np.maximum(before + weights, _TINY)
    return values, weights[..., 0]


def _faded(values: np.ndarray, rate: float, lag: int = 1, lead: int = 1) -> np.ndarray:
    """Return, along axis 1, the sum of the values `lead` lags before and earlier, which fade."""
    from scipy.signal import lfilter

    rows, steps, *rest = values.shape
    padded = np.pad(values, [(0, 0), (0, -steps % lag), *[(0, 0)] * len(rest)])
    sums = lfilter([0] * lead + [1], [1, rate - 1], padded.reshape(rows, -1, lag, *rest), axis=1)
    return sums.reshape(padded.shape)[:, :steps]


def deviances(regression: Regression, block: Block, slopes: np.ndarray, lead: int) -> np.ndarray:
    """Smooth each series' baseline, as a network would, and forecast each point `lead` steps ahead.

    Returns shape (smoothers, series, steps). Poisson's deviance favours neither kind of effect. A
    series with negative values has squared errors instead. Neither has a unit.
    """
    baseline, factors, shifts = split(regression, block, slopes)
    baseline, precisions = np.where(block.usable, baseline, 0), block.usable * 1.0
    surprises = [
        _surprises(baseline[..., None], precisions, rate, season, lead)[0][..., 0]
        for rate in _RATES_OF_FORECASTS
        for season in {1, regression.season}
    ]
    forecasts = (baseline - np.array(surprises)) * factors + shifts
    size = _mean(np.abs(block.y), block.usable)
    size = np.where(size > 0, size, 1)
    shift = _small_amounts(block) / 4 + size / 100
    y, mean = ((np.maximum(x, 0) + shift) / size for x in (block.y, forecasts))
    has_negatives = (block.usable & (block.y < 0)).any(1, keepdims=True)
    squares = ((block.y - forecasts) / size) ** 2
    return np.where(has_negatives, squares, 2 * (y * np.log(y / mean) - y + mean))


def _mean(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    counts = where.sum(1, keepdims=True)
    return np.where(where, values, 0).sum(1, keepdims=True) / np.maximum(counts, 1)
