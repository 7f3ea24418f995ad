"""Running one task."""

import contextlib
import dataclasses
import functools
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain._base import InputError, git_commit, versions, writing
from jaxtrain.experiments._made_from import (
    ADDED_CALL,
    CHANGED,
    INPUT,
    OUTPUT,
    USUAL,
    Digests,
    Survey,
    changes,
    digests_of_inputs,
)
from jaxtrain.experiments._recorder import Recorder
from jaxtrain.experiments._specs import build, imported, wanted
from jaxtrain.experiments._tasks import Task
from jaxtrain.experiments._writes import inputs_in, noticing_writes

TRAIN_STATUS, BEGUN, ENDED = "train_status", "begun", "ended"
_OF_FORECASTS = ("predictions", "forecast-metrics")


class RefusalError(InputError):
    """A task can't give a fair result, however often it is tried."""


class FinalFailure(str):
    """The traceback of a `RefusalError`."""


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Make a check's error end the task, without further attempts."""
    try:
        yield
    except InputError as error:
        raise RefusalError(str(error)) from None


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
    predicts = any(spec["class"] in _OF_FORECASTS for spec in task.get("record", ()))
    if predicts and task["model"]["class"] == "forecaster":
        model.check_testable(dataset, **keywords)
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
    """What a trainer does with a task in one phase. Without a function, it does the usual.

    Attributes:
        function: It may be an import path, so that a failure to import it counts as the task's.
        replaces_usual: Whether it is a worker's own, for a task that was added without any.
    """

    function: Callable[..., Any] | str | None = None
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    replaces_usual: bool = False

    @property
    def is_usual(self) -> bool:
        return self.function is None and not self.keywords

    def load(self) -> Callable[..., Any] | None:
        return imported(self.function) if isinstance(self.function, str) else self.function


def attempt(
    recorder: Recorder,
    work: Work,
    survey: Survey,
    *,
    fits: bool,
    ends: bool,
    hide: Callable[[str], str] = str,
) -> str | None:
    """Do one phase of a task, and set its status. Returns the traceback if it failed.

    Args:
        survey: Takes the digests of what the task is made from.
        fits: Whether this is the phase that fits the model, and not one that only records it.
        ends: Whether it is `end_train`'s phase.
        hide: Takes secrets out of a traceback.
    """
    only_follows_up = ends and recorder.status == "finished"
    try:
        recorder._set_status("running")
        made_with = {"versions": versions(), "git_commit": git_commit(Path.cwd())}
        recorder.set_tags({TRAIN_STATUS: BEGUN, "hostname": socket.gethostname()} | made_with)
        if simple := {f"keywords.{k}": x for k, x in work.keywords.items() if np.isscalar(x)}:
            recorder.log_params(simple)
        function = work.load() or (run_task if fits else None)
        with contextlib.ExitStack() as stack:
            if fits and not only_follows_up:
                stack.enter_context(_noting_sources(recorder, work, survey, is_delayed=ends))
            if function is not None:
                function(recorder.task, recorder, **work.keywords)
        if ends:
            recorder.set_tags({TRAIN_STATUS: ENDED})
        recorder._set_status("finished" if fits else "scheduled")
    except BaseException as error:
        if _asks_to_stop(error):
            recorder._set_status("finished" if only_follows_up else "scheduled")
            raise
        text = hide("".join(traceback.format_exception(error)))
        return FinalFailure(text) if isinstance(error, RefusalError) else text
    return None


@contextlib.contextmanager
def _noting_sources(
    recorder: Recorder, work: Work, survey: Survey, *, is_delayed: bool
) -> Iterator[None]:
    """Record what the block's result is made from. If that has changed, it starts afresh."""
    task, earlier = recorder.task, recorder.made_from
    (before,) = survey.of([task], work.load(), work.keywords)
    # Records only read the model, so an edit of one is no reason to fit it again.
    if earlier and any(not name.startswith("record ") for name in changes(earlier, before)):
        results = ["model", "made_from.json"]
        if not is_delayed:  # Or they may be those of the first phase.
            results += ["metrics.json", "artifacts"]
        workdir = recorder.workdir
        recorder._set_aside([workdir.name, *results])
        workdir.mkdir()
    noted = before | {name: OUTPUT for name in earlier if earlier[name] == OUTPUT}
    # An attempt that resumes may not read them again.
    noted |= digests_of_inputs(x.removeprefix(INPUT) for x in earlier if x.startswith(INPUT))
    if work.replaces_usual:
        noted[ADDED_CALL] = USUAL
    recorder._write("made_from", noted)

    written = set()

    def notice(name: str, is_log: bool) -> None:
        written.add(name)
        # A dataset that writes to its data, as to download it, still reads that.
        if is_log or not name.startswith("dataset "):
            noted[name] = OUTPUT
            recorder._write("made_from", noted)

    named = survey.paths(task, work.load(), work.keywords)
    paths = {name: x for name, x in named.items() if not recorder.path.is_relative_to(x.absolute())}
    try:
        with noticing_writes(paths, notice):
            yield
    except Exception:
        recorder._write("made_from", _inputs(paths, noted) | noted)
        raise
    (after,) = survey.of([task], work.load(), work.keywords)
    for name in changes(noted, after):
        noted[name] = after[name] if name in written else CHANGED
    recorder._write("made_from", _inputs(paths, noted) | noted)


def _inputs(paths: Mapping[str, Path], noted: Digests) -> Digests:
    """Return the digests of what was read in the folders that don't count whole."""
    partly = {path for name, path in paths.items() if noted.get(name, OUTPUT) == OUTPUT}
    return digests_of_inputs(x for path in filter(os.path.isdir, partly) for x in inputs_in(path))


def _asks_to_stop(error: BaseException) -> bool:
    """Tell Ctrl-C and SIGTERM from a task that fails, which it may do by `sys.exit`."""
    terminated = isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM
    return terminated or isinstance(error, KeyboardInterrupt)
