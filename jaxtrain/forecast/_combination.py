"""A forecaster that is the weighted mean of several."""

from collections.abc import Sequence

import numpy as np
from flax import nnx

from jaxtrain._base import warning_once
from jaxtrain._model import Model
from jaxtrain._run import Learnt, Run
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._panel import Origins, Panel
from jaxtrain.forecast._predictor import PATHS
from jaxtrain.forecast._weights import BAND, mixed


class Combination(Forecaster):
    """What `train` returns for a model such as `"blend+chronos-2"`. It averages quantiles.

    Attributes:
        members: Each network's own `Forecaster`.
        weights: They add up to 1. At each step, a member counts by its weight over the width of its
            80% band.

    Examples:
        >>> sales = np.tile([10.0, 20.0, 30.0, 40.0], 16)
        >>> options = dict(season=4, epochs=1, refit=False, progress=False)
        >>> both = jt.forecast.train(sales, horizon=4, model="seasonal-naive+dlinear", **options)
        >>> both.weights
        [1.0, 0.0]
    """

    def __init__(self, members: Sequence[Forecaster], weights: Sequence[float], run: Run) -> None:
        self.members, self.weights, self.run = list(members), list(weights), run
        self.model = Model("forecaster", nnx.List([each.model.module for each in members]))
        self._recipe = members[0]._recipe  # For what they share, such as how the data is read.
        self._errors, self._learnt = {}, Learnt()

    @property
    def context(self) -> int:
        """The most steps of history that any member is conditioned on."""
        return max(each.context for each in self.members)

    def __repr__(self) -> str:
        pairs = zip(self.weights, self.members, strict=True)
        terms = " + ".join(f"{weight:.2f} {x._recipe.network['model']}" for weight, x in pairs)
        return f"Combination({terms}, horizon {self.horizon}, season {self.season})"

    def _quantiles(
        self,
        panel: Panel,
        origins: Origins,
        levels: Sequence[float],
        paths: int = PATHS,
        seed: int = 0,
        *,
        warn: bool = True,
    ) -> np.ndarray:
        needed, weights = sorted({*levels, *BAND}), np.array(self.weights)
        with warning_once():
            forecasts = [
                self.members[index]._quantiles(panel, origins, needed, paths, seed, warn=warn)
                for index in np.flatnonzero(weights)
            ]
        total = mixed(np.array(forecasts), needed, weights[weights > 0])
        total = total[..., np.searchsorted(needed, levels)]
        if any(each._recipe.non_negative for each in self.members):
            lowest = panel.before(origins, lambda values: np.fmin.accumulate(values, axis=1))
            total[lowest >= 0] = np.maximum(total[lowest >= 0], 0)
        return total

    def _networks(self) -> list[Forecaster]:
        return self.members

    def _has_own_paths(self) -> bool:
        return False
