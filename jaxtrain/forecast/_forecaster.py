"""A trained forecaster."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from flax import nnx

from jaxtrain._base import (
    InputError,
    PathLike,
    check_limit,
    check_not_an_input,
    check_seed,
    saved,
    some,
)
from jaxtrain._model import Model
from jaxtrain._parallel import DeviceChoice
from jaxtrain._run import Run, has_blown_up
from jaxtrain._train import EnsembleModel
from jaxtrain.forecast import _cutoffs, _plots
from jaxtrain.forecast._footprint import check_paths_fit
from jaxtrain.forecast._frames import check_levels, quantile_columns, step_frame
from jaxtrain.forecast._future import with_future
from jaxtrain.forecast._input._following import read_following
from jaxtrain.forecast._input._options import DataOptions
from jaxtrain.forecast._input._read import read_panel
from jaxtrain.forecast._input._sources import files_of
from jaxtrain.forecast._metrics import DECILES, SCORED_LEVELS
from jaxtrain.forecast._network import Forecasting
from jaxtrain.forecast._panel import Origins, Panel
from jaxtrain.forecast._predictor import MOST_PATHS, PATHS, Cases, Predictor
from jaxtrain.forecast._pretrained import PretrainedForecasting
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.forecast._scores import Scores, score_windows
from jaxtrain.layers import add_lora

_LOG = logging.getLogger("jaxtrain")
_FAR_WORSE = 100  # A member whose score is so many times the best one's has diverged too.


class Forecaster:
    """Forecasts any series like those it was trained on. `train` and `load` make one.

    Each method's `data` is anything that `train` takes, and is read with the columns that training
    used. Keywords such as `id`, `time` and `target` override those.

    Attributes:
        model: The network with its embeddings, as a `jt.Model`. An ensemble's `module` is a list.
        run: The training run, with its history and best epoch.
        refit_run: The final fit on all the data, if there was one.

    Examples:
        >>> sales = np.tile([10.0, 20.0, 30.0, 40.0], 16)
        >>> forecaster = jt.forecast.train(
        ...     sales, horizon=4, season=4, model="seasonal-naive", epochs=1, progress=False
        ... )
        >>> forecast = forecaster.predict(sales, quantiles=[0.1, 0.9])
        >>> list(forecast.columns)
        ['unique_id', 'ds', 'forecast', 'q0.1', 'q0.9']
        >>> forecast["forecast"].round().tolist()
        [10.0, 20.0, 30.0, 40.0]
        >>> round(forecaster.test(sales, np.array([12.0, 22.0, 32.0, 42.0]))["mae"], 1)
        2.0
        >>> len(forecaster.backtest(sales, windows=3))
        12
        >>> figure = forecaster.plot(sales, file="forecast.png")
    """

    run: Run
    refit_run: Run | None = None

    def __init__(
        self,
        recipe: Recipe,
        network: type,
        seed: int = 0,
        devices: DeviceChoice = None,
        members: int = 1,
    ) -> None:
        self._recipe = recipe
        rngs = (nnx.Rngs((seed + index) % 2**32) for index in range(members))
        models = [_model_of(recipe, network, each, seed) for each in rngs]
        self.model = EnsembleModel(models) if members > 1 else models[0]
        self.model.module.eval()
        self._predictor = Predictor(self.model, recipe, devices)

    @property
    def horizon(self) -> int:
        """Steps in a forecast."""
        return self._recipe.horizon

    @property
    def context(self) -> int:
        """Steps of history that a forecast is conditioned on."""
        return self._recipe.context

    @property
    def season(self) -> int:
        """Steps in a cycle, or 1."""
        return self._recipe.season

    def __repr__(self) -> str:
        count = f"{len(self._predictor.models)} of " * isinstance(self.model, EnsembleModel)
        return (
            f"Forecaster({count}{self._recipe.network['model']}, {self._recipe.head} head, "
            f"horizon {self.horizon}, context {self.context}, season {self.season})"
        )

    def predict(
        self,
        data: Any,
        *,
        future: Any = None,
        quantiles: Iterable[float] = DECILES,
        paths: int = PATHS,
        seed: int = 0,
        **columns: Any,
    ) -> pd.DataFrame:
        """Forecast the steps after the end of each series.

        Args:
            data: The histories.
            future: The known covariates of those steps. Without it, they are taken from rows at
                the end of `data` that have no target.
            quantiles: Any levels between 0 and 1.
            paths: The sample paths from which an autoregressive network's quantiles come.
            seed: Seeds those paths.
            **columns: How to read `data`, where that differs from training.

        Returns:
            A row for each series and step, with `unique_id`, `ds`, `forecast` (the median), and a
            column such as `q0.1` for each level.
        """
        shown = check_levels(quantiles)
        levels = sorted({*shown, 0.5})
        _check_draws(paths, seed)
        panel, origins = self._windows(data, columns, future=future)
        values = self._quantiles(panel, origins, levels, paths, seed)
        return step_frame(panel, origins, quantile_columns(values, levels, shown))

    def sample(
        self, data: Any, paths: int = PATHS, *, future: Any = None, seed: int = 0, **columns: Any
    ) -> pd.DataFrame:
        """Draw possible futures of each series.

        Only an autoregressive network makes the steps of a path depend on each other.

        Args:
            data: The histories.
            paths: How many futures to draw.
            future: As for `predict`.
            seed: Seeds the paths.
            **columns: How to read `data`, where that differs from training.

        Returns:
            A row for each series and step, with `unique_id`, `ds`, `path0`, `path1` and so on.

        Raises:
            ValueError: The head describes no distribution to draw from.
        """
        if reason := self._why_no_paths():
            raise InputError(reason)
        _check_draws(paths, seed)
        cases = Cases(*self._windows(data, columns, future=future), self._recipe)
        check_paths_fit(paths, len(cases), self.horizon)
        drawn = self._predictor.samples(cases, paths, seed)
        keys = step_frame(cases.panel, cases.origins, {"path0": drawn[:, 0]}).drop(columns="path0")
        names = [f"path{path}" for path in range(paths)]
        return keys.join(pd.DataFrame(drawn.swapaxes(1, 2).reshape(-1, paths), columns=names))

    def test(self, data: Any, actuals: Any, *, future: Any = None, **columns: Any) -> Scores:
        """Forecast from `data`, and score that against `actuals`, beside seasonal naive.

        Args:
            data: The histories.
            actuals: The values of the steps that follow them.
            future: The known covariates of those steps. By default, they come from `actuals`.
            **columns: How to read `data`, where that differs from training.
        """
        panel, origins = self._windows(data, columns, future=future, actuals=actuals)
        values = self._quantiles(panel, origins, SCORED_LEVELS)
        return score_windows(panel, origins, values, SCORED_LEVELS, self.season)

    def backtest(
        self,
        data: Any,
        *,
        windows: int,
        step: int | None = None,
        cutoffs: str | None = None,
        quantiles: Iterable[float] = DECILES,
        **columns: Any,
    ) -> pd.DataFrame:
        """Like `jt.forecast.backtest`, but with this model as it is.

        The result is a fair test only if the model was trained on nothing after the first cutoff.

        Args:
            data: The whole series.
            windows: The number of cutoffs. The last window ends with the data.
            step: Steps between cutoffs. By default, the horizon.
            cutoffs: `"shared"` or `"own"`, as for `jt.forecast.backtest`.
            quantiles: The levels to return.
            **columns: How to read `data`, where that differs from training.

        Returns:
            The columns of `predict`, with `cutoff` (the last time seen) and the actual `y`.
        """
        panel = self._read(data, columns)
        lengths = _cutoffs.rolling_lengths(panel, self.horizon, windows, step, cutoffs)
        origins = _cutoffs.origins_of(panel, lengths)
        _cutoffs.warn_of_absent(panel, origins.series)
        return self._rolling(panel, origins, check_levels(quantiles))

    def plot(
        self,
        data: Any,
        actuals: Any = None,
        *,
        future: Any = None,
        series: str | Sequence[str] | None = None,
        file: PathLike | None = None,
        paths: int = PATHS,
        seed: int = 0,
        **columns: Any,
    ) -> Any:
        """Draw history, median, bands and actuals, and return the Matplotlib figure.

        Args:
            data: The histories.
            actuals: The values of the steps that follow them.
            future: As for `predict`.
            series: The names of the series to draw. By default, six of them.
            file: Also save the figure here.
            paths: As for `predict`.
            seed: Seeds those paths.
            **columns: How to read `data`, where that differs from training.
        """
        _check_draws(paths, seed)
        check_not_an_input(file, files_of(data, actuals, future))
        panel, every = self._windows(data, columns, future=future, actuals=actuals, warn=False)
        chosen = _plots.choose_series(panel, series)
        origins = Origins(chosen, every.positions[chosen])
        if self._relates_series():
            values = self._quantiles(panel, every, _plots.LEVELS, paths, seed, warn=False)[chosen]
        else:
            values = self._quantiles(panel, origins, _plots.LEVELS, paths, seed, warn=False)
        history = max(4 * self.horizon, 2 * self.season, 24)
        return saved(_plots.draw(panel, origins, values, history), file)

    def _set_runs(self, run: Run, refit: Run | None = None) -> None:
        """Also leave out an ensemble's members that diverged, or that never had a finite score."""
        self.run, self.refit_run = run, refit
        lowest = min(
            (abs(x.best_value) for x in run.members if x.best_value is not None), default=0
        )
        sound = [
            index
            for index, member in enumerate(run.members)
            if member.best_value is not None
            and member.best_value <= _FAR_WORSE * (1 + lowest)
            and member.status != "failed"
            and (refit is None or _ended_well(refit.members[index]))
        ]
        self._predictor.trusted = sound or self._predictor.trusted

    def _read(self, data: Any, columns: dict[str, Any]) -> Panel:
        options = DataOptions.from_keywords(columns)
        counts = self._recipe.head == "negative-binomial"
        return read_panel(data, options, remembered=self._recipe.schema, counts=counts)

    def _windows(
        self,
        data: Any,
        columns: dict[str, Any],
        *,
        future: Any,
        actuals: Any = None,
        warn: bool = True,
    ) -> tuple[Panel, Origins]:
        history, options = self._read(data, columns), DataOptions.from_keywords(columns)
        given = {"target": actuals, "known": future}
        following = {
            want: read_following(source, history, options, want=want)
            for want, source in given.items()
            if source is not None and (want == "target" or history.known)
        }
        if future is not None and not history.known:
            _LOG.warning("This model has no known covariates, so the future values are not used.")
        panel, origins = with_future(history, self.horizon, **following)
        if warn and len(empty := np.flatnonzero(history.observed_lengths() == 0)):
            listing = some(panel.ids[index] for index in empty)
            _LOG.warning("%d series have no values, so no forecast: %s.", len(empty), listing)
        return panel, origins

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
        """Return shape (windows, horizon, levels). The panel reaches a horizon past each origin."""
        if self._predictor.models[0].module.is_autoregressive:
            check_paths_fit(paths, 1, self.horizon)
        own = self._recipe.levels
        if warn and own and not own[0] <= min(levels) <= max(levels) <= own[-1]:
            _LOG.warning(
                f"{self._recipe.network['model']} knows only quantiles from {own[0]:g} to "
                f"{own[-1]:g}, so those stand in for any beyond."
            )
        cases = Cases(panel, origins, self._recipe, warn)
        return self._predictor.quantiles(cases, levels, paths, seed)

    def _quantiles_at(self, panel: Panel, origins: Origins, levels: Sequence[float]) -> np.ndarray:
        return self._quantiles(panel.extended(self.horizon), origins, levels)

    def _relates_series(self) -> bool:
        return self._recipe.together > 1

    def _why_no_paths(self) -> str | None:
        if self._recipe.output_head.has_samples:
            return None
        return (
            f"The {self._recipe.head} head has no sample paths. Train with model='deepar', or "
            "with the normal, student-t or negative-binomial head."
        )

    def _rolling(self, panel: Panel, origins: Origins, shown: list[float]) -> pd.DataFrame:
        levels = sorted({*shown, 0.5})
        values = quantile_columns(self._quantiles_at(panel, origins, levels), levels, shown)
        actuals = {"y": panel.ahead(origins, self.horizon)}
        return step_frame(panel, origins, actuals | values, cutoff=True)


def _model_of(recipe: Recipe, network: Any, rngs: nnx.Rngs, seed: int) -> Model:
    if not recipe.is_pretrained:
        return Model("forecaster", Forecasting(recipe, network, rngs))
    model = Model("forecaster", PretrainedForecasting(recipe, network, rngs))
    if recipe.lora_rank:
        model.freeze(store=False)
        add_lora(model, *network.lora_layers, rank=recipe.lora_rank, seed=seed)
    return model


def _ended_well(run: Run) -> bool:
    is_finite = bool(np.isfinite(run.history[-1]["loss"]))
    return run.status != "failed" and is_finite and not has_blown_up(run.history)


def _check_draws(paths: int, seed: int) -> None:
    check_limit("paths", paths, MOST_PATHS)
    check_seed(seed)
