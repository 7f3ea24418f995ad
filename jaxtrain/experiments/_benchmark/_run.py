"""Running a benchmark through the pool."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import (
    InputError,
    PathLike,
    check_choice,
    check_limit,
    local_path,
    some,
)
from jaxtrain.experiments._benchmark import _gift_eval
from jaxtrain.experiments._benchmark._boards import GIFT_EVAL
from jaxtrain.experiments._benchmark._entrants import Entrant, enter
from jaxtrain.experiments._benchmark._outputs import Outputs
from jaxtrain.experiments._benchmark._published import published_files, read_published
from jaxtrain.experiments._benchmark._report import FILES, Report, gift_eval_files, has_test_tables
from jaxtrain.experiments._benchmark._tasks import BenchmarkTask, find_tasks
from jaxtrain.experiments._pool._trainer import PoolTrainer
from jaxtrain.experiments._recorder import Recorder
from jaxtrain.experiments._trainer import gist

_RECORDERS = "recorders"
_MOST_SEEDS = 1000
_LEASE = 30.0  # How long a benchmark that was killed waits for the task that it was in.
_SCORES = {
    "forecasting": ["mase", "wql", "coverage"],
    "long-horizon": ["mse", "mae"],
    "recognition": ["cer", "wer"],
}
_NAIVE = ["naive_mase", "naive_wql"]


def benchmark(
    tasks: Any, models: Any, seeds: int = 1, workdir: PathLike | None = None, **settings: Any
) -> pd.DataFrame:
    """Train each model on each task, and score it as the task's leaderboard does.

    Args:
        tasks: A task's folder, a folder of them, or a list of those.
        models: One model or a list. Each is a network's name or class, text such as
            `"nbeats width=128 epochs=10"`, or a dict such as `{"model": Net, "epochs": 10}`.
            A dict may have parts of your own, such as `head`, `transforms` and `optimizer`.
        seeds: How many runs of each, with seeds from 0.
        workdir: Keeps the runs, so that a later call does only what is missing. It also gets the
            tables, with the published results, and a plot.
        **settings: `validation`, `term`, `horizons` and `published`, as on the command line, and
            those of `PoolTrainer`, such as `workers`, `url` and `progress`.

    Returns:
        A row for each task, model and seed, with `mase`, `wql` and `coverage`, `mse` and `mae`,
        or `cer` and `wer`. `run` is its run folder. A run that failed has no scores, and says why
        in `error`. For a multivariate network, `variates` is the size of its largest group.

    Examples:
        >>> sales = np.tile([10.0, 20.0, 30.0, 40.0], 16) + np.arange(64)
        >>> task = jt.experiments.make_task(sales, "tasks/sales", horizon=4, season=4)
        >>> results = jt.experiments.benchmark(task, ["seasonal-naive"], progress=False)
        >>> results[["task", "model", "seed", "mase"]]
            task           model  seed  mase
        0  sales  seasonal-naive     0   1.0
    """
    return run_benchmark(tasks, models, seeds, workdir, **settings).results


def run_benchmark(
    tasks: Any,
    models: Any,
    seeds: int,
    workdir: PathLike | None,
    *,
    validation: bool = False,
    term: str | None = None,
    horizons: Any = (),
    published: Any = (),
    **settings: Any,
) -> Report:
    check_limit("seeds", seeds, _MOST_SEEDS)
    folders = [local_path(path) for path in _as_list(tasks)]
    found = _of_horizons(_of_term(find_tasks(folders), term), horizons)
    files = [*map(local_path, _as_list(published)), *published_files(found, folders)]
    # Published results are for the test windows.
    others = read_published([] if validation else files, found)
    jobs = _jobs(found, _entrants(_as_list(models), found), seeds, validation)
    if workdir is None:
        with tempfile.TemporaryDirectory() as scratch:
            results = _run(jobs, found, Path(scratch), settings)
        return Report(found, results.assign(run=None), others, validation)

    root = local_path(workdir)
    on_the_board = {task.name for task in found if task.board == GIFT_EVAL and not validation}
    labels = dict.fromkeys(label for task, label, _ in jobs if task in on_the_board)
    board_files = gift_eval_files(root, labels)
    tables = [folder / name for folder in table_folders(root, validation) for name in FILES]
    outputs = Outputs(root)
    outputs.claim([*tables, *board_files.values()], inputs=files)

    report = Report(found, _run(jobs, found, root, settings), others, validation)
    contents: dict[Path, bytes | None] = {
        folder / name: content
        for name, content in report.tables().items()
        for folder in table_folders(root, validation)
    }
    outputs.write(contents | {file: report.for_gift_eval(x) for x, file in board_files.items()})
    return report


def table_folders(root: Path, validation: bool) -> list[Path]:
    """Return where the tables go. Validation scores never take the place of test scores."""
    if not validation:
        return [root]
    return [root / "validation"] if has_test_tables(root) else [root / "validation", root]


def _run(
    jobs: dict[tuple[str, str, int], dict[str, Any]],
    tasks: list[BenchmarkTask],
    root: Path,
    settings: dict[str, Any],
) -> pd.DataFrame:
    settings = {"lease": _LEASE, **settings}
    pool = PoolTrainer(_RECORDERS, root, **settings)
    pool._how_to_retry = "The same benchmark tries them again."
    try:
        recorders = pool._train_as_one(list(jobs.values()))
    finally:
        pool._pool.database.close()
    return _frame(dict(zip(jobs, recorders, strict=True)), {task.kind for task in tasks})


def _as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | int | os.PathLike | Mapping | type) else list(given)


def _of_term(tasks: list[BenchmarkTask], term: str | None) -> list[BenchmarkTask]:
    if term is not None:
        check_choice("term", term, _gift_eval.TERMS)
        tasks = [task for task in tasks if (task.board_name or "").endswith(f"/{term}")]
    if not tasks:
        raise InputError("There are no tasks. Give a folder of some, or another --term.")
    return tasks


def _of_horizons(tasks: list[BenchmarkTask], horizons: Any) -> list[BenchmarkTask]:
    wanted = _as_list(horizons)
    own = {task.name: getattr(task, "horizon", None) for task in tasks}
    for horizon in wanted:
        if horizon not in own.values():
            listing = some(sorted({each for each in own.values() if each})) or "none"
            raise InputError(f"No task has the horizon {horizon!r}. They have {listing}.")
    return [task for task in tasks if not wanted or own[task.name] in wanted]


def _entrants(models: list[Any], tasks: list[BenchmarkTask]) -> dict[str, list[Entrant]]:
    entered: dict[str, list[Entrant]] = {}
    for model in models:
        label, entrants = enter(model, {task.model_kind for task in tasks})
        if entered.setdefault(label, entrants) != entrants:
            raise InputError(f"Two models are called {label!r}. Give one another name=.")
    kinds = {entrant.kind for entrants in entered.values() for entrant in entrants}
    if left := [task for task in tasks if task.model_kind not in kinds]:
        raise InputError(
            f"{left[0].folder} is a {left[0].kind} task, and no model is for that. "
            "Add one, such as `default`, or leave the task out."
        )
    return entered


def _jobs(
    tasks: list[BenchmarkTask], entered: dict[str, list[Entrant]], seeds: int, validation: bool
) -> dict[tuple[str, str, int], dict[str, Any]]:
    """Return the pool's task for each task, model and seed."""
    jobs = {}
    for task in tasks:
        data = dataclasses.asdict(task)
        data |= {"kind": task.kind, "validation": validation}
        kind = task.model_kind
        own = {label: x for label, each in entered.items() for x in each if x.kind == kind}
        for label, entrant in own.items():
            for seed in range(seeds):
                model = dataclasses.asdict(entrant)
                model |= {"seed": 0 if entrant.is_baseline else seed}
                jobs[task.name, label, seed] = {
                    "name": f"{task.name}, {label}, seed {seed}",
                    "model": {"class": "benchmark-entrant", "kwargs": model},
                    "dataset": {"class": "benchmark-task", "kwargs": data},
                }
    return jobs


def _frame(recorders: dict[tuple[str, str, int], Recorder], kinds: set[str]) -> pd.DataFrame:
    figures = [name for kind in sorted(kinds) for name in _SCORES[kind]] + ["seconds", "parameters"]
    if "forecasting" in kinds:
        figures = list(dict.fromkeys([*figures, *_NAIVE, *_gift_eval.COLUMNS.values()]))
    if any("variates" in recorder.metrics for recorder in recorders.values()):
        figures.append("variates")
    rows = []
    for (task, model, seed), recorder in recorders.items():
        is_done = recorder.status == "finished"
        metrics = recorder.metrics if is_done else {}
        row = {"task": task, "model": model, "seed": seed}
        row |= {name: np.nan if metrics.get(name) is None else metrics[name] for name in figures}
        error = None if is_done else gist(recorder.error or "It did not finish.")
        rows.append(row | {"error": error, "run": str(recorder.workdir)})
    return pd.DataFrame(rows)
