"""Scoring and calibrating a model on its validation windows."""

import dataclasses
import functools

import numpy as np

from jaxtrain._model import Model
from jaxtrain.forecast._calibration import Calibration, calibrate, naive_share
from jaxtrain.forecast._heads import LEVELS
from jaxtrain.forecast._metrics import SCORED_LEVELS, mase_units, measure
from jaxtrain.forecast._panel import Origins, Panel
from jaxtrain.forecast._predictor import Cases, Predictor
from jaxtrain.forecast._recipe import Recipe

_ABSURD = 10


class HeldOut:
    """The validation windows as prediction sees them. Nothing is computed until it is needed."""

    def __init__(
        self, predictor: Predictor, recipe: Recipe, panel: Panel, origins: Origins
    ) -> None:
        self._predictor, self._recipe = predictor, recipe
        self._panel, self._origins = panel, origins

    @functools.cached_property
    def _cases(self) -> Cases:
        return Cases(self._panel, self._origins, self._recipe)

    @functools.cached_property
    def _actuals(self) -> np.ndarray:
        return self._panel.ahead(self._origins, self._recipe.horizon)

    @functools.cached_property
    def _units(self) -> np.ndarray:
        return mase_units(self._panel, self._origins, self._recipe.season)

    def metrics(self, model: Model) -> dict[str, float]:
        """Score a model, or a member, as it is now."""
        calibration = self.calibration(model) if self._recipe.output_head.is_point else None
        values = self._predictor.quantiles_of(model, calibration, self._cases, SCORED_LEVELS)
        values = self._cases.in_data_units(values)
        series = self._origins.series
        scores = measure(self._actuals, values, SCORED_LEVELS, self._units, series).overall
        return scores | {"coverage_error": abs(scores["coverage"] - 0.8)}

    def is_absurd(self, model: Model) -> bool:
        """Whether most of a model's forecasts are far beyond both the history and what followed."""
        actuals = np.nan_to_num(self._cases.in_window_units(self._actuals))
        with np.errstate(all="ignore"):
            medians = self._predictor.quantiles_of(model, None, self._cases, [0.5])[..., 0]
            excess = np.maximum(np.abs(medians) - _ABSURD * np.abs(actuals).max(1)[:, None], 0)
            return self._cases.share_beyond(excess, _ABSURD)[0] > 0.5

    def calibration(self, model: Model, *, may_fall_back: bool = False) -> Calibration:
        series, positions = self._origins
        gaps = np.where(np.diff(series) == 0, np.diff(positions) / self._recipe.horizon, 1)
        horizons = 1 + np.minimum(gaps, 1).sum()
        parameters = self._predictor.parameters(self._cases, model)
        y = self._cases.in_window_units(self._actuals)
        bands = calibrate(self._recipe.output_head, parameters, y, horizons)
        if not may_fall_back:
            return bands
        own, naive = bands.quantiles(parameters, LEVELS), self._cases.seasonal_naive(LEVELS)
        return dataclasses.replace(bands, naive_share=naive_share(own, naive, y, horizons))
