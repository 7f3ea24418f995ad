"""A trained forecaster."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from flax import nnx

from jaxtrain._base import (
    InputError,
    PathLike,
    check_limit,
    check_not_inputs,
    check_seed,
    saved,
    some,
)
from jaxtrain._model import Model, assign
from jaxtrain._parallel import DeviceChoice
from jaxtrain._run import Learnt, Run, has_blown_up
from jaxtrain._train import EnsembleModel
from jaxtrain.forecast import _cutoffs, _plots
from jaxtrain.forecast._encoding import learn_encodings
from jaxtrain.forecast._footprint import check_paths_fit
from jaxtrain.forecast._frames import quantile_columns, step_frame
from jaxtrain.forecast._future import Ahead, at_steps, with_future
from jaxtrain.forecast._heads import normal_scores
from jaxtrain.forecast._held_out import affordable_origins, errors_by_kind
from jaxtrain.forecast._input._following import read_following
from jaxtrain.forecast._input._options import DataOptions
from jaxtrain.forecast._input._read import read_panel
from jaxtrain.forecast._input._sources import files_of
from jaxtrain.forecast._learnt import check_unlearnt, learnt_lengths, unlearnt
from jaxtrain.forecast._metrics import DECILES, SCORED_LEVELS
from jaxtrain.forecast._network import Forecasting
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._outliers import without_wild_values
from jaxtrain.forecast._outlook import Outlook, Request, generators, outlook_of, paths_of
from jaxtrain.forecast._panel import Origins, Panel
from jaxtrain.forecast._predictor import MOST_PATHS, PATHS, Cases, Predictor
from jaxtrain.forecast._preparing import for_training, forecast_of
from jaxtrain.forecast._pretrained import PretrainedForecasting
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.forecast._recognising import recognised_lengths
from jaxtrain.forecast._scores import Scores, score_windows
from jaxtrain.forecast._sources import training_lengths
from jaxtrain.forecast._totals import GRID, Errors, after_refit
from jaxtrain.layers import add_lora

_LOG = logging.getLogger("jaxtrain")
_STEPS_TO_MEASURE_ON = 400_000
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
        >>> len(forecaster.backtest(np.tile(sales, 2), windows=3))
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
        self._recipe, self._network = recipe, network
        rngs = (nnx.Rngs((seed + index) % 2**32) for index in range(members))
        models = [_model_of(recipe, network, each, seed) for each in rngs]
        self.model = EnsembleModel(models) if members > 1 else models[0]
        self.model.module.eval()
        self._predictor = Predictor(self.model, recipe, devices)
        self._errors: dict[str, Errors] = {}  # For each kind of series that validation had.
        self._learnt = Learnt()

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
        mean: bool = False,
        total: int | None = None,
        paths: int = PATHS,
        seed: int = 0,
        **columns: Any,
    ) -> pd.DataFrame:
        """Forecast the steps after the end of each series.

        Args:
            data: The histories.
            future: The known covariates of those steps. Without it, they are taken from rows at
                the end of `data` that have no target. If it skips a time, so does the forecast.
            quantiles: Any levels between 0 and 1.
            mean: Add a `mean` column. Unlike quantiles, means add up.
            total: Give one row for the sum of each so many steps, dated by the last of them.
            paths: The sample paths from which an autoregressive network's quantiles come.
            seed: Seeds those paths.
            **columns: How to read `data`, where that differs from training.

        Returns:
            A row for each series and step, with `unique_id`, `ds`, `forecast` (the median), and a
            column such as `q0.1` for each level.
        """
        request = Request.of(quantiles, mean, total, self.horizon)
        _check_draws(paths, seed)
        ahead = self._ahead(data, columns, future=future)
        return _frame(ahead, request, self._outlook(ahead, request, paths, seed))

    def sample(
        self, data: Any, paths: int = PATHS, *, future: Any = None, seed: int = 0, **columns: Any
    ) -> pd.DataFrame:
        """Draw possible futures of each series.

        With the quantile head or a point head, a path's steps go together as the errors did on the
        validation windows. With a distribution's head, only an autoregressive network's do.

        Args:
            data: The histories.
            paths: How many futures to draw.
            future: As for `predict`.
            seed: Seeds the paths.
            **columns: How to read `data`, where that differs from training.

        Returns:
            A row for each series and step, with `unique_id`, `ds`, `path0`, `path1` and so on.
        """
        _check_draws(paths, seed)
        ahead = self._ahead(data, columns, future=future)
        check_paths_fit(paths, len(ahead.steps), self.horizon)
        if self._has_own_paths() and not ahead.skips:
            drawn = self._own_paths(ahead, paths, seed)
        else:
            grid = self._at_steps(ahead, GRID, PATHS, seed)
            drawn = paths_of(ahead, grid, functools.partial(self._errors_of, ahead), paths, seed)
        names = [f"path{path}" for path in range(paths)]
        return step_frame(*ahead, {}).join(pd.DataFrame(drawn[ahead.steps >= 0], columns=names))

    def test(
        self,
        data: Any,
        actuals: Any,
        *,
        future: Any = None,
        total: int | None = None,
        allow_learnt: bool = False,
        **columns: Any,
    ) -> Scores:
        """Forecast from `data`, and score that against `actuals`, beside seasonal naive.

        Args:
            data: The histories.
            actuals: The values of the steps that follow them.
            future: The known covariates of those steps. By default, they come from `actuals`.
            total: Score the sums of each so many steps.
            allow_learnt: Score even steps that the model has learnt from. Otherwise that raises.
            **columns: How to read `data`, where that differs from training.
        """
        request = Request.of(SCORED_LEVELS, True, total, self.horizon)
        ahead = self._ahead(data, columns, future=future, actuals=actuals)
        self._check_unlearnt(ahead.panel, ahead.origins, allow_learnt=allow_learnt)
        found = self._outlook(ahead, request)
        return score_windows(
            ahead.panel,
            ahead.origins,
            found.quantiles,
            SCORED_LEVELS,
            self.season,
            found.mean,
            request.total,
            ahead.steps,
        )

    def backtest(
        self,
        data: Any,
        *,
        windows: int,
        step: int | None = None,
        cutoffs: str | None = None,
        quantiles: Iterable[float] = DECILES,
        mean: bool = False,
        total: int | None = None,
        allow_learnt: bool = False,
        **columns: Any,
    ) -> pd.DataFrame:
        """Like `jt.forecast.backtest`, but with this model as it is.

        Windows whose steps the model has learnt from are left out. If all are, that raises.

        Args:
            data: The whole series.
            windows: The number of cutoffs. The last window ends with the data.
            step: Steps between cutoffs. By default, the horizon.
            cutoffs: `"shared"` or `"own"`, as for `jt.forecast.backtest`.
            quantiles: The levels to return.
            mean: As for `predict`.
            total: As for `predict`.
            allow_learnt: Keep those windows, though their errors flatter the model.
            **columns: How to read `data`, where that differs from training.

        Returns:
            The columns of `predict`, with `cutoff` (the last time seen) and the actual `y`.
        """
        request = Request.of(quantiles, mean, total, self.horizon)
        panel = self._read(data, columns)
        lengths = _cutoffs.rolling_lengths(panel, self.horizon, windows, step, cutoffs)
        origins = _cutoffs.origins_of(panel, lengths)
        _cutoffs.warn_of_absent(panel, origins.series)
        if not allow_learnt:
            origins = unlearnt(panel, origins, self._learnt_lengths(panel, origins))
        return self._rolling(panel, origins, request, allow_learnt=True)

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
        check_not_inputs([file], files_of(data, actuals, future))
        panel, every, _ = self._ahead(data, columns, future=future, actuals=actuals, warn=False)
        chosen = _plots.choose_series(panel, series)
        origins = Origins(chosen, every.positions[chosen])
        if any(recipe.together > 1 for recipe in self._recipes()):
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

    def _ahead(
        self,
        data: Any,
        columns: dict[str, Any],
        *,
        future: Any,
        actuals: Any = None,
        warn: bool = True,
    ) -> Ahead:
        history, options = self._read(data, columns), DataOptions.from_keywords(columns)
        given = {"target": actuals, "known": future}
        following = {
            want: read_following(source, history, options, want=want)
            for want, source in given.items()
            if source is not None and (want == "target" or history.known)
        }
        if future is not None and not history.known:
            with contextlib.suppress(InputError):  # It may still have times that skip a step.
                following["known"] = read_following(future, history, options, want="known")
        ahead = with_future(history, self.horizon, **following)
        if future is not None and not history.known and not ahead.skips:
            _LOG.warning("This model has no known covariates, so the future values are not used.")
        if warn and len(empty := np.flatnonzero(history.observed_lengths() == 0)):
            listing = some(history.ids[index] for index in empty)
            _LOG.warning("%d series have no values, so no forecast: %s.", len(empty), listing)
        return ahead

    def _outlook(
        self, ahead: Ahead, request: Request, paths: int = PATHS, seed: int = 0
    ) -> Outlook:
        for recipe in self._recipes():
            _warn_of_levels_beyond(recipe, request.levels)
        forecast = functools.partial(self._at_steps, ahead, paths=paths, seed=seed)
        return outlook_of(ahead, request, forecast, functools.partial(self._errors_of, ahead), seed)

    def _at_steps(self, ahead: Ahead, levels: Sequence[float], paths: int, seed: int) -> np.ndarray:
        def forecast(panel: Panel, origins: Origins) -> np.ndarray:
            return self._quantiles(panel, origins, levels, paths, seed, warn=panel is ahead.panel)

        return at_steps(ahead, levels, forecast)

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
        network = functools.partial(
            self._predictor.quantiles, levels=levels, paths=paths, seed=seed
        )
        scores = normal_scores(levels)
        recipe = self._recipe_for(panel, origins)
        return forecast_of(panel, origins, recipe, network, lambda _: scores, warn=warn)

    def _quantiles_at(
        self, panel: Panel, origins: Origins, levels: Sequence[float], *, warn: bool = True
    ) -> np.ndarray:
        return self._quantiles(panel.extended(self.horizon), origins, levels, warn=warn)

    def _own_paths(self, ahead: Ahead, paths: int, seed: int) -> np.ndarray:
        """Return shape (windows, horizon, paths), as the head draws them."""

        def network(cases: Cases) -> np.ndarray:
            return self._predictor.samples(cases, paths, seed).swapaxes(1, 2)

        def scores(rows: np.ndarray) -> np.ndarray:
            each = generators(ahead, seed, rows)
            return np.array([rng.standard_normal((self.horizon, paths)) for rng in each])

        return forecast_of(ahead.panel, ahead.origins, self._recipe, network, scores, warn=True)

    def _errors_of(self, ahead: Ahead, kind: str) -> Errors:
        """If the run has not validated on such series, the end of these histories has to serve."""
        if kind in self._errors:
            return self._errors[kind]
        with contextlib.suppress(InputError):  # They are too short, or were all trained on.
            history = _cutoffs.history_before(ahead.panel, ahead.origins)
            trained = learnt_lengths(self._learnt.trained, history)
            lengths = np.maximum(training_lengths(history, self.horizon, None), trained)
            measure = functools.partial(self._measure_errors, history, lengths)
            with self._before_any_refit() as has_refit:
                errors = measure()
            if has_refit:
                errors = after_refit(errors, measure)
            return errors.get(kind, Errors())
        return Errors()

    @contextlib.contextmanager
    def _before_any_refit(self) -> Iterator[bool]:
        """Use the best epoch's parameters meanwhile. Gives whether those are others."""
        refitted = [each for each in self._networks() if each.refit_run is not None]
        with contextlib.ExitStack() as stack:
            for each in refitted:
                stack.callback(assign, each.model, each.model.get_parameters(grad_only=False))
                each.run.restore(each.model)
            yield bool(refitted)

    def _measure_errors(self, panel: Panel, lengths: np.ndarray) -> dict[str, Errors]:
        """Learn from forecasts of what follows the first `lengths[i]` points of each series."""
        costliest = max(self._recipes(), key=lambda recipe: recipe.context)
        origins = affordable_origins(panel, lengths, costliest, _STEPS_TO_MEASURE_ON, None)
        grid = self._quantiles_at(panel, origins, GRID, warn=False)
        return errors_by_kind(grid, without_wild_values(panel, self.season, warn=False), origins)

    def _rolling(
        self, panel: Panel, origins: Origins, request: Request, *, allow_learnt: bool = False
    ) -> pd.DataFrame:
        self._check_unlearnt(panel, origins, allow_learnt=allow_learnt)
        ahead = Ahead.of(panel.extended(self.horizon), origins, self.horizon)
        return _frame(ahead, request, self._outlook(ahead, request), with_actuals=True)

    def _check_unlearnt(
        self, panel: Panel, origins: Origins, *, allow_learnt: bool = False
    ) -> None:
        if not allow_learnt:
            check_unlearnt(panel, origins, self._learnt_lengths(panel, origins))

    def _learnt_lengths(self, panel: Panel, origins: Origins) -> np.ndarray:
        """Return how many points of each series can't be scored, since they have been learnt."""
        if self._is_untouched:
            return np.zeros(len(panel), int)
        lengths = learnt_lengths(self._learnt, panel)
        # An update's own record stands for that of its start, in the series that it has.
        if self._learnt.is_complete or lengths[origins.series].all():
            return lengths
        for each in self._networks():
            found = recognised_lengths(panel, each._recipe, each.run.config, each._prepared)
            if found is not None:
                return np.maximum(lengths, found)
        _LOG.warning(
            "This run has no record of all its training data, so the scores are fair only if it "
            "has not learnt from their steps."
        )
        return lengths

    @property
    def _is_untouched(self) -> bool:
        """Whether it is a pretrained network that is used as it is."""
        return "epochs" not in self.run.config and "members" not in self.run.config["task"]

    def _recipe_for(self, panel: Panel, origins: Origins) -> Recipe:
        """An untouched network took only a few statistics from its data, such as holidays' effects.

        For windows within that data, they are taken again from the history alone.
        """
        recipe = self._recipe
        if not (recipe.is_pretrained and self._is_untouched):
            return recipe
        if (origins.positions >= learnt_lengths(self._learnt, panel)[origins.series]).all():
            return recipe
        history = self._prepared(_cutoffs.history_before(panel, origins))
        schema = recipe.schema | history.schema
        return dataclasses.replace(recipe, schema=schema, encodings=learn_encodings(history))

    def _prepared(self, panel: Panel) -> Panel:
        """Return what this network would have been shown, had it been trained on `panel`."""
        recipe = self._recipe
        options = ForecastOptions(
            model=self._network, horizon=self.horizon, season=self.season, holidays=recipe.holidays
        )
        return for_training(panel, options, warn=False)

    def _networks(self) -> list["Forecaster"]:
        return [self]

    def _recipes(self) -> list[Recipe]:
        return [each._recipe for each in self._networks()]

    def _has_own_paths(self) -> bool:
        return self._recipe.output_head.has_samples


def _frame(
    ahead: Ahead, request: Request, found: Outlook, *, with_actuals: bool = False
) -> pd.DataFrame:
    columns = {"y": found.actuals} if with_actuals else {}
    columns |= quantile_columns(found.quantiles, request.levels, request.shown)
    columns |= {} if found.mean is None else {"mean": found.mean}
    return step_frame(ahead.panel, ahead.origins, found.steps, columns, cutoff=with_actuals)


def _warn_of_levels_beyond(recipe: Recipe, levels: Sequence[float]) -> None:
    if (own := recipe.levels) and not own[0] <= min(levels) <= max(levels) <= own[-1]:
        _LOG.warning(
            f"{recipe.network['model']} knows only quantiles from {own[0]:g} to {own[-1]:g}, so "
            "those stand in for any beyond."
        )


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
