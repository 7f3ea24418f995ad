"""Keeping forecasts to the values that a series can take."""

import dataclasses
from typing import Self

import numpy as np

from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._series._statistics import are_sales_with_zeros
from jaxtrain.forecast._transforms._transform import NormalScores, Transform, Transformed


@dataclasses.dataclass(frozen=True)
class Support(Transform):
    """Leaves the series as they are, and rounds or clips the forecasts.

    Attributes:
        non_negative: A history without a negative value gets no negative forecast. Fitting turns
            this off if the data has one.
        exact_zeros: If such a history has zeros, a forecast that is nearer to 0 than to any other
            of its values is 0. So it is for sales with regular zeros and rare returns.
        counts: Forecasts are whole numbers.
    """

    non_negative: bool = True
    exact_zeros: bool = False
    counts: bool = False

    def fit(self, panel: Panel) -> Self:
        non_negative = self.non_negative and not (panel.values < 0).any()
        return dataclasses.replace(self, non_negative=non_negative)

    def apply_to_windows(self, panel: Panel, origins: Origins, normal: NormalScores) -> Transformed:
        lowest = np.full(len(origins.series), -np.inf)
        if self.non_negative:
            lowest = panel.before(origins, lambda values: np.fmin.accumulate(values, axis=1))
        if self.exact_zeros and (panel.values < 0).any() and (panel.values == 0).any():
            lowest[panel.before(origins, are_sales_with_zeros) == 1] = 0  # A till has returns.
        floor = np.where(lowest >= 0, 0, -np.inf)[:, None, None]
        nearly_zero = np.zeros(len(lowest))
        if self.exact_zeros and (lowest == 0).any():
            nearly_zero = (lowest == 0) * np.nan_to_num(panel.before(origins, _least_positive)) / 2

        def undo(forecasts: np.ndarray) -> np.ndarray:
            if self.counts:
                np.round(forecasts, out=forecasts)
            np.maximum(forecasts, floor, out=forecasts)
            if nearly_zero.any():
                forecasts[np.abs(forecasts) < nearly_zero[:, None, None]] = 0
            forecasts += 0.0  # No negative zeros.
            return forecasts

        return Transformed(panel, origins, undo)


def _least_positive(values: np.ndarray) -> np.ndarray:
    return np.fmin.accumulate(np.where(values > 0, values, np.nan), axis=1)
