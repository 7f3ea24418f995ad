"""Forecasts of rare sales from their own frequency, where there are too few to train on."""

import dataclasses
from typing import Self

import numpy as np

from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._transforms._transform import NormalScores, Transform, Transformed, unchanged

_SALES_TO_LEARN_FROM = 5000  # From so many of the slow sellers' on, the network alone forecasts.
_STEPS, _HALF_LIFE_IN_SALES = 365, 24
_LARGEST_CORRELATION = 0.3
_ROWS_AT_ONCE = 4096
# Means are sums over a grid of normal scores. Averaging over its spacing keeps a rare sale's mass.
_BLUR = np.linspace(-0.1, 0.1, 5)


@dataclasses.dataclass(frozen=True)
class SlowSellers(Transform):
    """Draws the forecast of a series that is mostly 0 towards the distribution of its history.

    A network that has seen few such sales leaves their upper quantiles, and so their means, far too
    low. As in Croston's method, the history fades with the sales and not with the steps.

    Attributes:
        season: A series whose sales follow it, each other or a known covariate is left as it is.
        share: The history's weight.
    """

    season: int
    share: float = 0

    def fit(self, panel: Panel) -> Self:
        series = panel.points().series
        sales = np.bincount(series, panel.values > 0, len(panel))
        zeros = np.bincount(series, panel.values == 0, len(panel))
        seen = float(sales[zeros > sales].sum())
        return dataclasses.replace(self, share=max(1 - seen / _SALES_TO_LEARN_FROM, 0))

    def apply_to_windows(self, panel: Panel, origins: Origins, normal: NormalScores) -> Transformed:
        if not self.share or not (panel.values == 0).any():
            return Transformed(panel, origins, unchanged)
        candidates = np.flatnonzero(panel.before(origins, _are_mostly_zero) == 1)

        def undo(forecasts: np.ndarray) -> np.ndarray:
            for start in range(0, len(candidates), _ROWS_AT_ONCE):
                rows = candidates[start : start + _ROWS_AT_ONCE]
                rows = rows[self._sell_at_random(panel, origins.take(rows))]
                if len(rows):
                    history = panel.behind(origins.take(rows), _STEPS)
                    own = _quantiles(history, normal(rows))
                    forecasts[rows] += self.share * (own - forecasts[rows])
            return forecasts

        return Transformed(panel, origins, undo)

    def _sell_at_random(self, panel: Panel, origins: Origins) -> np.ndarray:
        sold = np.sign(panel.behind(origins, _STEPS))
        pairs = [(sold[:, lag:], sold[:, :-lag]) for lag in {1, self.season} if lag < _STEPS]
        for column in panel.known.values():
            values = np.where(column.is_missing, np.nan, column.values)
            pairs.append((sold, panel.with_values(values).behind(origins, _STEPS)))
        has_a_pattern = np.any([_are_related(*pair) for pair in pairs], axis=0)
        return ~has_a_pattern & ~np.isnan(sold).all(1)


def _are_mostly_zero(values: np.ndarray) -> np.ndarray:
    zeros, sales, returns = (np.cumsum(x, axis=1) for x in (values == 0, values > 0, values < 0))
    return (zeros > sales) & (sales > 4 * returns)


def _are_related(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether each row's correlation is large, and over three times its standard error."""
    both = ~np.isnan(first + second)
    count = np.maximum(both.sum(1, keepdims=True), 1)
    a, b = (np.where(both, x, 0) for x in (first, second))
    a, b = ((x - x.sum(1, keepdims=True) / count) * both for x in (a, b))
    least = np.maximum(_LARGEST_CORRELATION**2, 9 / count[:, 0])
    return (a * b).sum(1) ** 2 > least * (a**2).sum(1) * (b**2).sum(1)


def _quantiles(history: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each row's weighted quantiles at these normal scores, shape (rows, steps, scores)."""
    from scipy.special import ndtr

    sold, is_seen, ages = history > 0, ~np.isnan(history), np.arange(_STEPS)[::-1]
    span = _STEPS - 1 - sold[:, ::-1].argmax(1) - is_seen.argmax(1)
    wait = np.where(sold.sum(1) > 1, span / np.maximum(sold.sum(1) - 1, 1), _STEPS)
    weights = is_seen * 0.5 ** (ages / (_HALF_LIFE_IN_SALES * wait[:, None]))
    order = np.argsort(history, axis=1)
    values = np.nan_to_num(np.take_along_axis(history, order, axis=1))
    below = np.take_along_axis(weights, order, axis=1).cumsum(1)
    # One search serves all rows, once each has a range of its own.
    rows = np.arange(len(history))
    edges = (below / below[:, -1:] + 2 * rows[:, None]).ravel()
    levels = (ndtr(scores.clip(-6, 6) + shift) + 2 * rows[:, None, None] for shift in _BLUR)
    return np.mean([values.ravel()[edges.searchsorted(x)] for x in levels], axis=0)
