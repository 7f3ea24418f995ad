"""Scoring and calibrating a model on its validation windows."""

import dataclasses
import functools

import numpy as np

from jaxtrain._base import InputError
from jaxtrain._model import Model
from jaxtrain.forecast._calibration import Calibration, calibrate, naive_share
from jaxtrain.forecast._heads import LEVELS, pinball
from jaxtrain.forecast._metrics import SCORED_LEVELS, mase_units, measure
from jaxtrain.forecast._panel import Origins, Panel, spans
from jaxtrain.forecast._predictor import Cases, Predictor
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.forecast._sources import VALIDATION_WINDOWS, sizes_of
from jaxtrain.forecast._totals import Errors, kinds_of, learn_errors

_ABSURD = 10
_FEWEST_WINDOWS = 16
_MOST_STEPS = 1 << 19  # Whose quantiles are held at once, however long the horizon.


def affordable_origins(
    panel: Panel, lengths: np.ndarray, recipe: Recipe, steps: int, most: int | None
) -> Origins:
    """Spread windows over the steps after `lengths`: `most`, or as many as hold `steps` in all."""
    ends, spec = panel.observed_lengths(), recipe.spec
    if most is None:
        series = 1 + spec.known + spec.past if recipe.is_pretrained else 1
        size = series * (np.minimum(ends, spec.history).mean() + spec.horizon)
        most = int(np.clip(steps / size, _FEWEST_WINDOWS, VALIDATION_WINDOWS))
    last = np.maximum(ends - spec.horizon, lengths)
    counts = np.minimum(-(-most // len(panel)), last - lengths + 1)
    strides = np.repeat((last - lengths) / np.maximum(counts - 1, 1), counts)
    back = np.repeat(counts - 1, counts) - spans(0 * counts, counts)
    positions = np.repeat(last, counts) - np.round(back * strides).astype(int)
    every = Origins(np.repeat(np.arange(len(panel)), counts), positions)
    has_actuals = ~np.isnan(panel.ahead(every, spec.horizon)).all(1)
    usable = np.flatnonzero(has_actuals & ~np.isnan(panel.last_values(every)))
    if not len(usable):
        raise InputError(
            f"{panel.name}: the ends of the series have too few values to validate on. "
            "Give longer series, or a longer --validation."
        )
    if len(panel) > most:
        usable = np.sort(np.random.default_rng(0).permutation(usable)[:most])
    return Origins(every.series[usable], every.positions[usable])


def count_horizons(origins: Origins, horizon: int) -> float:
    """Return how many windows these would fill without overlap. They come series by series."""
    gaps = np.where(np.diff(origins.series) == 0, np.diff(origins.positions) / horizon, 1)
    return 1 + np.minimum(gaps, 1).sum()


def errors_by_kind(grid: np.ndarray, panel: Panel, origins: Origins) -> dict[str, Errors]:
    """Learn from forecasts with quantiles at `GRID`, for each kind of series that they have."""
    kinds, actuals = kinds_of(panel, origins), panel.ahead(origins, grid.shape[1])
    usable = np.isfinite(grid).all((1, 2))
    found = {}
    for kind in np.unique(kinds[usable]).tolist():
        rows = usable & (kinds == kind)
        horizons = count_horizons(Origins(*(x[rows] for x in origins)), grid.shape[1])
        found[kind] = learn_errors(grid[rows], actuals[rows], horizons, kind)
    return found


def loss_units(panel: Panel, origins: Origins, season: int) -> np.ndarray:
    """Return, for each window, a unit like that in which training measures its series' loss."""
    return sizes_of(panel, panel.observed_lengths(), season)[1][origins.series]


class HeldOut:
    """The validation windows as prediction sees them. Nothing is computed until it is needed."""

    def __init__(
        self, predictor: Predictor, recipe: Recipe, panel: Panel, origins: Origins
    ) -> None:
        self._predictor, self._recipe = predictor, recipe
        most = max(_MOST_STEPS // recipe.horizon, _FEWEST_WINDOWS)
        if len(origins.series) > most:
            kept = np.sort(np.random.default_rng(0).permutation(len(origins.series))[:most])
            origins = Origins(origins.series[kept], origins.positions[kept])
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
        if self._recipe.is_pretrained:  # Its windows are too long for the step's own evaluation.
            scores = {"loss": self._loss(values)} | scores
        return scores | {"coverage_error": abs(scores["coverage"] - 0.8)}

    def _loss(self, quantiles: np.ndarray) -> float:
        panel, origins, season = self._panel, self._origins, self._recipe.season
        losses = pinball(self._actuals[..., None] - quantiles, np.array(SCORED_LEVELS))
        scaled = losses / loss_units(panel, origins, season)[:, None]
        return float(scaled[~np.isnan(self._actuals)].mean())

    def is_absurd(self, model: Model) -> bool:
        """Whether most of a model's forecasts are far beyond both the history and what followed."""
        actuals = np.nan_to_num(self._cases.in_window_units(self._actuals))
        with np.errstate(all="ignore"):
            medians = self._predictor.quantiles_of(model, None, self._cases, [0.5])[..., 0]
            excess = np.maximum(np.abs(medians) - _ABSURD * np.abs(actuals).max(1)[:, None], 0)
            return self._cases.share_beyond(excess, _ABSURD)[0] > 0.5

    def calibration(self, model: Model, *, may_fall_back: bool = False) -> Calibration:
        horizons = count_horizons(self._origins, self._recipe.horizon)
        parameters = self._predictor.parameters(self._cases, model)
        y = self._cases.in_window_units(self._actuals)
        bands = calibrate(self._recipe.output_head, parameters, y, horizons)
        if not may_fall_back:
            return bands
        own, naive = bands.quantiles(parameters, LEVELS), self._cases.seasonal_naive(LEVELS)
        return dataclasses.replace(bands, naive_share=naive_share(own, naive, y, horizons))
