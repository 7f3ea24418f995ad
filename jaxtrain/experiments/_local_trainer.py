"""Training tasks one after another, on this machine."""

import functools
import uuid

from jaxtrain._base import PathLike, note
from jaxtrain.experiments._experiment import DEFAULT_EXPERIMENT, DEFAULT_ROOT
from jaxtrain.experiments._made_from import Survey
from jaxtrain.experiments._processes import ProcessDiedError, call_in_process
from jaxtrain.experiments._recorder import Recorder, create_recorder
from jaxtrain.experiments._running import Work, attempt
from jaxtrain.experiments._tasks import Task
from jaxtrain.experiments._trainer import Function, Trainer


class LocalTrainer(Trainer):
    """Runs each task once, in a new recorder.

    Args:
        experiment: The folder under `root` that gets the recorders.
        root: The folder of all experiments.
        delay: `train` only records the tasks, and `end_train` fits them.
        spawn: Fit each task in a new process, which frees its memory when it ends.
        train_func: The default of `train`.
        end_train_func: The default of `end_train`.
        progress: Name each task on standard error.

    Examples:
        >>> pd.DataFrame({"y": np.tile([10, 20, 30, 40], 17)}).to_csv("sales.csv", index=False)
        >>> options = {"horizon": 4, "season": 4, "model": "seasonal-naive", "epochs": 1}
        >>> task = {
        ...     "model": {"class": "forecaster", "kwargs": options},
        ...     "dataset": {"class": "series", "kwargs": {"data": "sales.csv"}},
        ...     "record": ["forecast-metrics"],
        ... }
        >>> trainer = jt.experiments.LocalTrainer("sales", delay=True, progress=False)
        >>> (recorder,) = trainer.train(task)
        >>> recorder.status
        'scheduled'
        >>> (recorder,) = trainer.end_train(recorder)
        >>> recorder.status, round(recorder.metrics["mae"], 1)
        ('finished', 0.0)
    """

    def __init__(
        self,
        experiment: str = DEFAULT_EXPERIMENT,
        root: PathLike = DEFAULT_ROOT,
        delay: bool = False,
        *,
        spawn: bool = False,
        train_func: Function = None,
        end_train_func: Function = None,
        progress: bool = True,
    ) -> None:
        super().__init__(experiment, root, delay, train_func, end_train_func, progress)
        self._spawn = spawn

    def _begin(self, tasks: list[Task], work: Work, end: Work) -> list[Recorder]:
        folder = self.experiment.path
        recorders = [create_recorder(folder / uuid.uuid4().hex[:16], task) for task in tasks]
        self._run(recorders, work, fits=not self._delay, ends=False)
        return recorders

    def _fit_delayed(self, recorders: list[Recorder], work: Work) -> None:
        self._run(recorders, work, fits=True, ends=True)

    def _run(self, recorders: list[Recorder], work: Work, *, fits: bool, ends: bool) -> None:
        survey = Survey()
        for number, recorder in enumerate(recorders, start=1):
            note(f"Task {number} of {len(recorders)}: {recorder.name}", self._progress and fits)
            run = functools.partial(attempt, recorder, work, survey, fits=fits, ends=ends)
            try:
                with survey.running():
                    error = call_in_process(run) if self._spawn and fits else run()
            except ProcessDiedError as death:
                error = str(death)
            if error is not None:
                recorder._set_status("failed", error)
