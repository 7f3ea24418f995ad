"""What the pool runs for one task, model and seed of a benchmark."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxtrain import ocr
from jaxtrain._base import DivergedError, InputError, MissingFileError, write_whole
from jaxtrain._model import Model
from jaxtrain.experiments._benchmark import _boards
from jaxtrain.experiments._benchmark._entrants import Entrant
from jaxtrain.experiments._benchmark._long_horizon import LongHorizonTask
from jaxtrain.experiments._benchmark._tasks import (
    LISTS,
    BenchmarkTask,
    ForecastTask,
    RecognitionTask,
)
from jaxtrain.experiments._benchmark._variates import count_variates, with_variates
from jaxtrain.experiments._builtin._sources import sources_of_model
from jaxtrain.experiments._own_parts import restore_parts
from jaxtrain.experiments._running import RefusalError, refusing
from jaxtrain.forecast import (
    COVARIATE_ROLES,
    SCORED_LEVELS,
    Forecaster,
    Origins,
    Panel,
    check_options,
    check_unlearnt,
    learnt_before,
    train_on,
)
from jaxtrain.zoo import VGSL, find_network, networks_in, trait

_QUIETLY = {"progress": False, "resume": True}
_TASKS = {task.kind: task for task in (ForecastTask, LongHorizonTask, RecognitionTask)}


class TaskData:
    """The dataset `benchmark-task`.

    Args:
        kind: "forecasting", "long-horizon" or "recognition".
        validation: Leave the test data out, and score what comes before it.
        **fields: Those of the task.
    """

    def __init__(self, kind: str, validation: bool, **fields: Any) -> None:
        fields["folder"] = Path(fields["folder"])
        self.task: BenchmarkTask = _TASKS[kind](**fields)
        self.validation = validation

    @staticmethod
    def made_from(**arguments: Any) -> dict[str, Any]:
        return {"data": TaskData(**arguments).task.files()}


class Scored:
    """The model `benchmark-entrant`. Fitting it also scores it.

    Args:
        seed: Seeds the training.
        **entrant: The fields of an `Entrant`.
    """

    def __init__(self, seed: int, **entrant: Any) -> None:
        self.seed, self.entrant = seed, Entrant(**entrant)
        self.fit_metrics: dict[str, float] = {}

    @staticmethod
    def made_from(**arguments: Any) -> dict[str, Any]:
        entrant = Scored(**arguments).entrant
        options = entrant.training_options() | entrant.reading
        return sources_of_model(options.get("model", VGSL), options)

    def fit(self, dataset: TaskData, *, workdir: Path, reweighter: None = None) -> None:
        task = dataset.task
        options: dict[str, Any] = _QUIETLY | self.entrant.training_options() | {"seed": self.seed}
        earlier, started = _earlier_seconds(workdir), time.perf_counter()
        if isinstance(task, ForecastTask):
            panel = task.before_test(task.read()) if dataset.validation else task.read()
            self.fit_metrics = self._forecast(task, panel, options, workdir)
        elif isinstance(task, LongHorizonTask):
            self.fit_metrics = self._forecast_split(task, dataset.validation, options, workdir)
        else:
            self.fit_metrics = self._recognize(task, dataset.validation, options, workdir)
        self.fit_metrics["seconds"] = earlier + time.perf_counter() - started

    def _recognize(
        self, task: RecognitionTask, validation: bool, options: dict[str, Any], workdir: Path
    ) -> dict[str, float]:
        train, valid, test = (task.folder / name for name in LISTS)
        scored = valid if validation else test
        options = restore_parts(options)
        if not options.get("allow_learnt"):
            _check_nothing_is_learnt(task, scored, options)
        recognizer = ocr.train(train, valid=valid, workdir=workdir, **options)
        # Copies of the task's own training lines are left out for every model alike.
        reading = self.entrant.reading | {"allow_learnt": options.get("allow_learnt", False)}
        report = recognizer.test(scored, **reading)
        parameters = _count_parameters(recognizer.model)
        return {"cer": report["cer"], "wer": report["wer"], "parameters": parameters}

    def _forecast(
        self, task: ForecastTask, panel: Panel, options: dict[str, Any], workdir: Path
    ) -> dict[str, float]:
        origins = task.origins(panel)
        naive = _boards.seasonal_naive(task.board, panel, origins, task.horizon, task.season)
        baseline = _boards.score(task.board, panel, origins, task.season, naive)
        naive_scores = {f"naive_{name}": baseline[name] for name in ("mase", "wql")}
        if self.entrant.is_baseline:
            return {**baseline, **naive_scores, "parameters": 0}
        # A window without any history gets the board's forecast, which is 0.
        has_history = ~np.isnan(panel.last_values(origins))
        windows = origins.take(has_history)
        trained = _train(task, panel, windows, options, workdir)
        trained.check_unlearnt(windows)
        quantiles = np.zeros_like(naive)
        quantiles[has_history] = trained.quantiles(windows, SCORED_LEVELS)
        if not np.isfinite(quantiles).all():  # They would drop out of the means.
            raise DivergedError(f"Some forecasts for {task.name} are not finite.")
        scores = _boards.score(task.board, panel, origins, task.season, quantiles)
        return {**scores, **naive_scores, **trained.sizes}

    def _forecast_split(
        self, task: LongHorizonTask, validation: bool, options: dict[str, Any], workdir: Path
    ) -> dict[str, float]:
        panel = task.before_test(task.read()) if validation else task.read()
        origins = task.origins(panel, validation=validation)
        if self.entrant.is_baseline:
            return {**task.score(panel, origins, task.seasonal_naive(panel)), "parameters": 0}
        for name in ("validation", "valid", "refit"):
            if options.get(name):
                raise RefusalError(
                    f"{task.name} has its own validation part, which is never trained on. "
                    f"Leave out {name}."
                )
        trained = _train(task, panel, origins, options | task.training_options(), workdir)
        if not validation:  # The validation part has chosen the epoch, as the protocol says.
            trained.check_unlearnt(origins)
        scores = task.score(panel, origins, lambda chunk: trained.quantiles(chunk, [0.5])[..., 0])
        return scores | trained.sizes

    def predict(self, dataset: TaskData) -> None:
        raise InputError("A benchmark keeps scores. To predict, load the run in its recorder.")


@dataclasses.dataclass(frozen=True)
class _Trained:
    """A forecaster, the whole panel as it needs that, and what the results say of its size."""

    forecaster: Forecaster
    panel: Panel
    sizes: dict[str, float]
    allow_learnt: bool

    def check_unlearnt(self, windows: Origins) -> None:
        if not self.allow_learnt:
            with refusing():
                self.forecaster.check_unlearnt(self.panel, windows)

    def quantiles(self, windows: Origins, levels: Sequence[float]) -> np.ndarray:
        return self.forecaster.predictor.quantiles(self.panel, windows, levels)


def _train(
    task: ForecastTask | LongHorizonTask,
    panel: Panel,
    windows: Origins,
    options: dict[str, Any],
    workdir: Path,
) -> _Trained:
    """Train on what comes before the test. `windows` are those that will be scored."""
    networks = [find_network(model) for model in networks_in(options["model"])]
    is_multivariate = any(trait(each, "multivariate") for each in networks)
    panel, together = with_variates(task, panel)
    if is_multivariate and together and not options.get("load"):  # That run has its own groups.
        options = {"together": together} | options
    # Boards give daily series a season of 1, which is no reason to ignore the week.
    finds_its_own = any(trait(each, "finds_season") for each in networks)
    if task.season > 1 and not (finds_its_own and panel.clock.season > 1):
        options = {"season": task.season} | options
    chosen = check_options(restore_parts(options) | {"horizon": task.horizon}, workdir)
    sizes: dict[str, float] = {}
    with refusing():
        if is_multivariate:
            sizes["variates"] = count_variates(task, panel, chosen.together)
        check_unlearnt(panel, windows, learnt_before(chosen, panel, windows))
    forecaster = train_on(_readable_by(networks, task.before_test(panel)), chosen, workdir)
    sizes["parameters"] = _count_parameters(forecaster.model)
    return _Trained(forecaster, panel, sizes, chosen.allow_learnt)


def _check_nothing_is_learnt(task: RecognitionTask, scored: Path, options: dict[str, Any]) -> None:
    try:
        learnt = ocr.count_learnt(scored, ocr.OcrOptions.from_keywords(options))
    except MissingFileError:  # A run that has begun does not need the model that it started from.
        return
    if learnt:
        raise RefusalError(
            f"This model has learnt {learnt} of the lines that {task.name} scores, so it can't be "
            "compared with others. Load another model, or give it allow_learnt=true."
        )


def _readable_by(networks: list[type], panel: Panel) -> Panel:
    """Drop the covariates that no network reads. A static one may still name groups."""
    usable = {role for each in networks for role in trait(each, "covariates")}
    unused: Any = {role: {} for role in COVARIATE_ROLES if role not in usable}
    if "static" in unused:
        unused["groups"] = panel.static | panel.groups
    return dataclasses.replace(panel, **unused)


def _earlier_seconds(workdir: Path) -> float:
    """Return how long earlier attempts took to write what is in `workdir`, and start this one's."""
    clock = workdir.with_name("seconds.txt")  # Its time stamp is the last attempt's start.
    written = [file.stat().st_mtime for file in workdir.rglob("*") if file.is_file()]
    seconds = 0.0
    if written and clock.exists():
        seconds = float(clock.read_text()) + max(max(written) - clock.stat().st_mtime, 0)
    write_whole(clock, str(seconds).encode())
    return seconds


def _count_parameters(model: Model) -> int:
    return sum(x.size for x in jax.tree.leaves(nnx.state(model.module, nnx.Param)))
