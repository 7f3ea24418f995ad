"""What the pool runs for one task, model and seed of a benchmark."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxtrain import ocr
from jaxtrain._base import DivergedError, InputError, write_whole
from jaxtrain._model import Model
from jaxtrain.experiments._benchmark import _boards
from jaxtrain.experiments._benchmark._entrants import Entrant
from jaxtrain.experiments._benchmark._tasks import (
    LISTS,
    BenchmarkTask,
    ForecastTask,
    RecognitionTask,
)
from jaxtrain.experiments._builtin._fitted import start_to_check
from jaxtrain.experiments._builtin._sources import sources_of_model
from jaxtrain.experiments._running import RefusalError, refusing
from jaxtrain.forecast import (
    COVARIATE_ROLES,
    SCORED_LEVELS,
    Origins,
    Panel,
    check_options,
    check_unlearnt,
    learnt_before,
    train_on,
)
from jaxtrain.zoo import VGSL, find_network, networks_in, trait

_QUIETLY = {"progress": False, "resume": True}


class TaskData:
    """The dataset `benchmark-task`.

    Args:
        kind: "forecasting" or "recognition".
        validation: Leave the test data out, and score what comes before it.
        **fields: Those of the task.
    """

    def __init__(self, kind: str, validation: bool, **fields: Any) -> None:
        made = ForecastTask if kind == ForecastTask.kind else RecognitionTask
        fields["folder"] = Path(fields["folder"])
        self.task: BenchmarkTask = made(**fields)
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
        else:
            self.fit_metrics = self._recognize(task, dataset.validation, options, workdir)
        self.fit_metrics["seconds"] = earlier + time.perf_counter() - started

    def _recognize(
        self, task: RecognitionTask, validation: bool, options: dict[str, Any], workdir: Path
    ) -> dict[str, float]:
        train, valid, test = (task.folder / name for name in LISTS)
        scored = valid if validation else test
        start = start_to_check(options, ocr.load)
        if start is not None:
            with refusing():
                learnt = start.test(scored)["learnt_left_out"]
            if learnt:
                raise RefusalError(
                    f"This model has learnt {learnt} of the lines that {task.name} scores, so it "
                    "can't be compared with others. Load another model, or give it "
                    "allow_learnt=true."
                )
        recognizer = ocr.train(train, valid=valid, workdir=workdir, **options)
        # Copies of the task's own training lines are left out for every model alike.
        reading = self.entrant.reading | {"allow_learnt": options.get("allow_learnt", False)}
        report = recognizer.test(scored, **reading)
        parameters = _count_parameters(recognizer.model)
        return {"cer": report["cer"], "wer": report["wer"], "parameters": parameters}

    def _forecast(
        self, task: ForecastTask, panel: Panel, options: dict[str, Any], workdir: Path
    ) -> dict[str, float]:
        training, origins = task.before_test(panel), task.origins(panel)
        naive = _boards.seasonal_naive(task.board, panel, origins, task.horizon, task.season)
        baseline = _boards.score(task.board, panel, origins, task.season, naive)
        scores, parameters = baseline, 0
        if not self.entrant.is_baseline:
            networks = [find_network(model) for model in networks_in(options["model"])]
            usable = {role for each in networks for role in trait(each, "covariates")}
            unused: Any = {role: {} for role in COVARIATE_ROLES if role not in usable}
            training = dataclasses.replace(training, **unused)
            # Boards give daily series a season of 1, which is no reason to ignore the week.
            finds_its_own = any(trait(each, "finds_season") for each in networks)
            if task.season > 1 and not (finds_its_own and panel.clock.season > 1):
                options = {"season": task.season} | options
            chosen = check_options(options | {"horizon": task.horizon}, workdir)
            # A window without any history gets the board's forecast, which is 0.
            has_history = ~np.isnan(panel.last_values(origins))
            windows = Origins(origins.series[has_history], origins.positions[has_history])
            with refusing():
                check_unlearnt(panel, windows, learnt_before(chosen, panel, windows))
            forecaster = train_on(training, chosen, workdir)
            if not chosen.allow_learnt:
                with refusing():
                    forecaster.check_unlearnt(panel, windows)
            quantiles = np.zeros_like(naive)
            quantiles[has_history] = forecaster.predictor.quantiles(panel, windows, SCORED_LEVELS)
            if not np.isfinite(quantiles).all():  # They would drop out of the means.
                raise DivergedError(f"Some forecasts for {task.name} are not finite.")
            scores = _boards.score(task.board, panel, origins, task.season, quantiles)
            parameters = _count_parameters(forecaster.model)
        naive_scores = {f"naive_{name}": baseline[name] for name in ("mase", "wql")}
        return {**scores, **naive_scores, "parameters": parameters}

    def predict(self, dataset: TaskData) -> None:
        raise InputError("A benchmark keeps scores. To predict, load the run in its recorder.")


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
