"""The Box-Cox transform, which is also the example to copy from."""

import dataclasses
from typing import Self

import numpy as np

from jaxtrain._base import InputError
from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._transforms._transform import Transform, Undo


@dataclasses.dataclass(frozen=True)
class BoxCox(Transform):
    """Forecasts `((1 + y) ** power - 1) / power`, which evens out changes that grow with the level.

    Attributes:
        power: 0 takes the logarithm, and 1 changes nothing. By default it is learnt.

    Examples:
        >>> growing = np.exp(3 + np.cumsum(np.random.default_rng(0).normal(0.02, 0.1, 300)))
        >>> jt.forecast.BoxCox().fit(jt.forecast.read(growing))
        BoxCox(power=0.0)
    """

    power: float | None = None

    def fit(self, panel: Panel) -> Self:
        """Choose the power under which the changes from step to step are likeliest to be normal."""
        from scipy.special import boxcox1p

        if self.power is not None:
            return self
        _check_not_negative(panel)
        powers, likelihoods = np.linspace(1, 0, 21), np.zeros(21)
        for index in range(0, len(panel), len(panel) // 200 + 1):
            values = panel.series(index)
            values = values[~np.isnan(values)]
            if len(values) > 2 and np.ptp(values) > 0:
                variances = (np.diff(boxcox1p(values, powers[:, None])) ** 2).mean(1)
                likelihoods += (powers - 1) * np.log1p(values[1:]).sum()
                likelihoods -= (len(values) - 1) / 2 * np.log(variances)
        return dataclasses.replace(self, power=round(float(powers[likelihoods.argmax()]), 2))

    def apply(self, panel: Panel, origins: Origins | None = None) -> tuple[Panel, Undo]:
        from scipy.special import boxcox1p, inv_boxcox1p

        def undo(forecasts: np.ndarray) -> np.ndarray:
            return inv_boxcox1p(np.maximum(forecasts, 0), self.power)

        _check_not_negative(panel)
        return panel.with_values(boxcox1p(panel.values, self.power)), undo


def _check_not_negative(panel: Panel) -> None:
    if (panel.values < 0).any():
        name = panel.ids[panel.points().series[np.argmax(panel.values < 0)]]
        raise InputError(f"{panel.name}: series {name!r} has negative values. Leave out BoxCox.")
