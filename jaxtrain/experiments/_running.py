"""Running one task."""

import dataclasses
import functools
import signal
import socket
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain._base import git_commit, versions, writing
from jaxtrain.experiments._recorder import Recorder
from jaxtrain.experiments._specs import build, wanted
from jaxtrain.experiments._tasks import Task

TRAIN_STATUS, BEGUN, ENDED = "train_status", "begun", "ended"


def run_task(task: Task, recorder: Recorder, **keywords: Any) -> None:
    """Fit and store the task's model, and generate its records.

    Trainers call this unless they are given another function with these arguments.

    Args:
        task: A checked task, such as `recorder.task`.
        recorder: Gets the model, the metrics and the artifacts.
        **keywords: Go to the model's `fit`.

    Examples:
        >>> pd.DataFrame({"y": np.tile([10, 20, 30, 40], 17)}).to_csv("sales.csv", index=False)
        >>> options = {"horizon": 4, "season": 4, "model": "seasonal-naive"}
        >>> task = {
        ...     "model": {"class": "forecaster", "kwargs": options},
        ...     "dataset": {"class": "series", "kwargs": {"data": "sales.csv"}},
        ...     "record": ["predictions"],
        ... }
        >>> def trial(task, recorder):
        ...     jt.experiments.run_task(task, recorder, epochs=1)
        ...     recorder.set_tags(trial=True)
        >>> (recorder,) = jt.experiments.LocalTrainer(progress=False)(task, trial)
        >>> recorder.artifacts, recorder.tags["trial"]
        (['predictions.parquet'], True)
    """
    model, dataset = build(task["model"], "model"), build(task["dataset"], "dataset")
    reweighter = build(task["reweighter"], "reweighter") if "reweighter" in task else None
    workdir = recorder.workdir
    with writing(workdir):
        workdir.mkdir(exist_ok=True)
    model.fit(dataset, workdir=workdir, reweighter=reweighter, **keywords)
    if hasattr(model, "save") and hasattr(model, "load"):
        recorder._save_model(model)
    if isinstance(metrics := getattr(model, "fit_metrics", None), Mapping):
        recorder.log_metrics(metrics)
    offers: dict[str, Callable[[], Any]] = {
        "recorder": lambda: recorder,
        "model": lambda: model,
        "dataset": lambda: dataset,
        "pred": functools.cache(lambda: model.predict(dataset)),
    }
    for spec in task.get("record", ()):
        generate = build(spec, "record", offers).generate
        metrics = generate(**wanted(generate, offers, rest=("recorder", "model", "dataset")))
        if isinstance(metrics, Mapping):
            recorder.log_metrics(metrics)


@dataclasses.dataclass(frozen=True)
class Work:
    """What a trainer does with a task in one phase. Without a function, it does the usual."""

    function: Callable[..., Any] | None = None
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def attempt(
    recorder: Recorder, work: Work, *, fits: bool, ends: bool, hide: Callable[[str], str] = str
) -> str | None:
    """Do one phase of a task, and set its status. Returns the traceback if it failed.

    Args:
        fits: Whether this is the phase that fits the model, and not one that only records it.
        ends: Whether it is `end_train`'s phase.
        hide: Takes secrets out of a traceback.
    """
    function = work.function or (run_task if fits else None)
    try:
        recorder._set_status("running")
        made_with = {"versions": versions(), "git_commit": git_commit(Path.cwd())}
        recorder.set_tags({TRAIN_STATUS: BEGUN, "hostname": socket.gethostname()} | made_with)
        if simple := {f"keywords.{k}": x for k, x in work.keywords.items() if np.isscalar(x)}:
            recorder.log_params(simple)
        if function is not None:
            function(recorder.task, recorder, **work.keywords)
    except BaseException as error:
        if _asks_to_stop(error):
            recorder._set_status("scheduled")
            raise
        return hide("".join(traceback.format_exception(error)))
    if ends:
        recorder.set_tags({TRAIN_STATUS: ENDED})
    recorder._set_status("finished" if fits else "scheduled")
    return None


def _asks_to_stop(error: BaseException) -> bool:
    """Tell Ctrl-C and SIGTERM from a task that fails, which it may do by `sys.exit`."""
    terminated = isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM
    return terminated or isinstance(error, KeyboardInterrupt)
