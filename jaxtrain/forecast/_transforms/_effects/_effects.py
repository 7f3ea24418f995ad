"""The effects of prices, promotions and other known covariates, around any network."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxtrain.forecast._series._panel import Covariate, Origins, Panel, rounded_down
from jaxtrain.forecast._transforms._effects._choosing import choose, refitted
from jaxtrain.forecast._transforms._effects._regression import (
    Regression,
    slopes_of,
    split,
)
from jaxtrain.forecast._transforms._effects._terms import blocks_of
from jaxtrain.forecast._transforms._transform import (
    NormalScores,
    Transform,
    Transformed,
    Undo,
    scaling_back,
    unchanged,
)


@dataclasses.dataclass(frozen=True)
class CovariateEffects(Transform):
    """Takes the effects of known covariates out of the series, and puts them into the forecasts.

    Each series has its own slopes, which come from its history and are drawn towards those of the
    series that this was fitted to.

    Attributes:
        horizon: Steps in a forecast. The kind of effect is the one that forecasts them best.
        season: Steps in a cycle, which is kept apart from the effects.
        may_add: Also take effects that add to the target. Otherwise those are left to the network.
        regression: What was learnt, or None if there are no such effects. Fitting again keeps its
            kind and its terms.
        ties_add: Effects multiply only if that fits clearly better, not if it fits as well.

    Examples:
        >>> price = np.random.default_rng(0).choice([1.5, 2.0], 60)
        >>> sales = pd.DataFrame({"y": 800 / price**3, "price": price})
        >>> panel = jt.forecast.read(sales, known="price")
        >>> effects = jt.forecast.CovariateEffects().fit(panel)
        >>> np.unique(effects.apply(panel)[0].values.round()).tolist()
        [100.0]
    """

    horizon: int = 1
    season: int = 1
    may_add: bool = False
    regression: Regression | None = None
    ties_add: bool = False

    def fit(self, panel: Panel) -> Self:
        regression = self.regression or choose(
            panel, self.horizon, self.season, may_add=self.may_add, ties_add=self.ties_add
        )
        return dataclasses.replace(self, regression=regression and refitted(regression, panel))

    def apply(self, panel: Panel, origins: Origins | None = None) -> tuple[Panel, Undo]:
        if self.regression is None:
            return panel, unchanged
        origins = origins or Origins(np.arange(len(panel)), panel.observed_lengths())
        return _adjusted(self.regression, panel, origins, rounded_down(origins.positions))

    def apply_to_windows(self, panel: Panel, origins: Origins, normal: NormalScores) -> Transformed:
        """Windows of a series that lie close together have the same slopes, and share a copy."""
        if self.regression is None:
            return Transformed(panel, origins, unchanged)
        keys = np.stack([origins.series, rounded_down(origins.positions)])
        (series, seen), copies = np.unique(keys, axis=1, return_inverse=True)
        origins = origins._replace(series=copies)
        adjusted, undo = _adjusted(self.regression, panel.take(series), origins, seen)
        return Transformed(adjusted, origins, undo)


def _adjusted(
    regression: Regression, panel: Panel, origins: Origins, seen: np.ndarray
) -> tuple[Panel, Undo]:
    """Measure the slopes on the first `seen[i]` points of each series, and apply them to all."""
    values, factors, shifts = wholes = np.empty((3, len(panel.values)))
    for block in blocks_of(panel, regression.terms, seen):
        parts, inside = split(regression, block, slopes_of(regression, block)), block.places >= 0
        wholes[:, block.places[inside]] = np.array(parts)[:, inside]
    undo = scaling_back(panel, origins, factors, shifts)
    known = {term.name: _as_seen(panel, term.name, seen) for term in regression.terms}
    return dataclasses.replace(panel, values=values, known=panel.known | known), undo


def _as_seen(panel: Panel, name: str, seen: np.ndarray) -> Covariate:
    """Keep a covariate to the range that each series has had, since networks extrapolate badly."""
    column = panel.known[name]
    if column.categories is not None:
        return column
    own, origins = panel.with_values(column.values), Origins(np.arange(len(panel)), seen)
    lowest = own.before(origins, lambda x: np.fmin.accumulate(x, axis=1))
    highest = own.before(origins, lambda x: np.fmax.accumulate(x, axis=1))
    limits = np.nan_to_num(lowest, nan=-np.inf), np.nan_to_num(highest, nan=np.inf)
    return Covariate(column.values.clip(*(np.repeat(x, panel.lengths) for x in limits)))


def unchosen(transforms: Sequence[Any]) -> list[Any]:
    """Return the transforms, with any `CovariateEffects` ready to choose its terms afresh."""
    return [
        dataclasses.replace(each, regression=None) if isinstance(each, CovariateEffects) else each
        for each in transforms
    ]
