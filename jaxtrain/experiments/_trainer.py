"""What the two trainers share."""

import abc
import logging
import re
from collections.abc import Callable
from typing import Any

from jaxtrain._base import InputTypeError, PathLike, some
from jaxtrain.experiments._experiment import Experiment
from jaxtrain.experiments._made_from import Survey
from jaxtrain.experiments._recorder import Recorder
from jaxtrain.experiments._running import ENDED, TRAIN_STATUS, Work, attempt
from jaxtrain.experiments._task_files import as_tasks
from jaxtrain.experiments._tasks import Task

Function = Callable[..., Any] | None


class Trainer(abc.ABC):
    """Trains tasks in two phases. With `delay`, the first only records and the second fits."""

    _how_to_retry = "A failed task runs again only after `jaxtrain tasks retry`."

    def __init__(
        self,
        experiment: str,
        root: PathLike,
        delay: bool,
        train_func: Function,
        end_train_func: Function,
        progress: bool,
    ) -> None:
        self.experiment = Experiment(experiment, root)
        self._delay, self._progress = delay, progress
        self._train_func, self._end_train_func = train_func, end_train_func

    def train(self, tasks: Any, train_func: Function = None, **keywords: Any) -> list[Recorder]:
        """Begin one task, a list or a file of them, and return their recorders in that order.

        A task that fails is reported and marked `failed`, and the others go on.

        Args:
            tasks: One task, a list, or the path of a task file.
            train_func: Is called as `train_func(task, recorder, **keywords)`, in place of
                `run_task`, or with `delay` in place of nothing.
            **keywords: Go to that function, and from `run_task` to the model's `fit`.
        """
        work = Work(train_func or self._train_func, keywords)
        if self._delay and keywords and work.function is None:
            raise InputTypeError(
                f"With delay, train fits nothing. Give {some(keywords)} to end_train."
            )
        recorders = self._begin(as_tasks(tasks), work, Work(self._end_train_func))
        self._report_failures(recorders)
        return recorders

    def end_train(
        self, recorders: Any, end_train_func: Function = None, **keywords: Any
    ) -> list[Recorder]:
        """Tag as ended the recorders that are not yet. With `delay`, fit them first.

        Args:
            recorders: What `train` returned, or one of them. They are returned as a list.
            end_train_func: Is called like `train_func`, with `delay` in place of `run_task`.
            **keywords: Go to that function.
        """
        recorders = [recorders] if isinstance(recorders, Recorder) else list(recorders)
        if odd := [x for x in recorders if not isinstance(x, Recorder)]:
            raise InputTypeError(f"end_train takes what train returned; got {odd[0]!r:.60}.")
        work = Work(end_train_func or self._end_train_func, keywords)
        due = [x for x in dict.fromkeys(recorders) if x.tags.get(TRAIN_STATUS) != ENDED]
        if self._delay:
            self._fit_delayed(due, work)
        else:
            due = [recorder for recorder in due if recorder.status == "finished"]
            for recorder in due:
                if work.function is None:
                    recorder.set_tags({TRAIN_STATUS: ENDED})
                elif error := attempt(recorder, work, Survey(), fits=True, ends=True):
                    recorder._set_status("finished", error)  # Its model is as good as before.
        self._report_failures(due)
        return recorders

    def __call__(self, tasks: Any, train_func: Function = None, **keywords: Any) -> list[Recorder]:
        """Do `train` and then `end_train`. `keywords` go to the phase that fits."""
        end = Work(
            keywords.pop("end_train_func", self._end_train_func), keywords if self._delay else {}
        )
        function = train_func or self._train_func
        first = Work(function, keywords if function or not self._delay else {})
        # A pool's workers may fit a task once it is recorded, so they need `end` from the start.
        recorders = self._begin(as_tasks(tasks), first, end)
        self._report_failures(recorders)
        sound = [recorder for recorder in recorders if recorder.status != "failed"]
        self.end_train(sound, end.load(), **end.keywords)
        return recorders

    def is_delay(self) -> bool:
        """Say whether models are fitted by `end_train` rather than by `train`."""
        return self._delay

    def has_worker(self) -> bool:
        """Say whether other processes can help, by calling `worker`."""
        return hasattr(self, "worker")

    def __repr__(self) -> str:
        delayed = ", delayed" * self._delay
        return f"{type(self).__name__}({self.experiment.name}, in {self.experiment.root}{delayed})"

    @abc.abstractmethod
    def _begin(self, tasks: list[Task], work: Work, end: Work) -> list[Recorder]: ...

    @abc.abstractmethod
    def _fit_delayed(self, recorders: list[Recorder], work: Work) -> None: ...

    def _report_failures(self, recorders: list[Recorder]) -> None:
        distinct = dict.fromkeys(recorders)
        if failed := [recorder for recorder in distinct if recorder.error]:
            logging.getLogger("jaxtrain").warning(
                "%d of %d tasks failed. Each one's traceback is its recorder's `error`.%s\n  %s",
                len(failed),
                len(distinct),
                f" {self._how_to_retry}" * self.has_worker(),
                some((f"{x.name} ({x.path}): {gist(x.error or '')}" for x in failed), 10, "\n  "),
            )


def gist(traceback: str) -> str:
    """Return the part of a traceback that follows its last frame, without JAX's footnote."""
    lines = re.sub(r"-+\nFor simplicity, JAX .*", "", traceback).strip().splitlines()
    last = max((i for i, line in enumerate(lines) if line.startswith('  File "')), default=-1)
    return " ".join(line for line in lines[last + 1 :] if not line.startswith("    "))[:500]
