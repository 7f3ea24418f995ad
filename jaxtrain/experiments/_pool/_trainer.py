"""Training tasks through a pool that many workers can share."""

import json
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from jaxtrain._base import (
    InputError,
    InputTypeError,
    PathLike,
    check_count,
    check_limit,
    check_number,
    note,
    some,
)
from jaxtrain.experiments._experiment import DEFAULT_EXPERIMENT, DEFAULT_ROOT
from jaxtrain.experiments._made_from import CALL, Digests, Survey, code_in
from jaxtrain.experiments._pool._dispatch import Watch, see_through
from jaxtrain.experiments._pool._slurm import is_job_ending, take_share_of_gpus
from jaxtrain.experiments._pool._states import LOCAL, PHASES, UNFINISHED, stored_call
from jaxtrain.experiments._pool._versions import Versions, check_made_from, is_stale
from jaxtrain.experiments._pool._worker import Worker
from jaxtrain.experiments._processes import Processes
from jaxtrain.experiments._recorder import Recorder, check_name, create_recorder
from jaxtrain.experiments._running import ENDED, TRAIN_STATUS, Work
from jaxtrain.experiments._task_files import as_tasks
from jaxtrain.experiments._tasks import Task, check_priority
from jaxtrain.experiments._trainer import Function, Trainer

LEASE, ATTEMPTS = 60.0, 3

_MOST_WORKERS = 1024
_RESTART_WORKERS = (
    "Either it was edited meanwhile, or a worker has another version of it. Restart any workers, "
    "and run this again."
)


class PoolTrainer(Trainer):
    """Stores each distinct task once, runs it until it is done or has failed, and survives workers.

    A finished task runs again, in a new recorder, if its data, code or weights have changed.

    Args:
        experiment: The folder under `root` that gets the recorders.
        root: The folder of all experiments, which all workers share.
        url: The database. By default, an SQLite file under `root`.
        delay: `train` only records the tasks, and `end_train` or a worker fits them.
        skip_run: Fit nothing here, but wait for workers to do it.
        executor: Fit through this `concurrent.futures` executor, or Dask client.
        workers: Or fit in this many local processes at a time. A list of accelerators' indices
            gives one process to each.
        pool: The pool's name. By default, the experiment's.
        lease: Seconds after which a silent worker counts as dead.
        attempts: How often a task may raise, or kill its worker, before it has failed.
        timeout: Seconds that a call may wait. A task that runs in this process is not cut short.
        train_func: The default of `train` and `worker`.
        end_train_func: The default of `end_train` and `worker`.
        progress: Show the tasks' states on standard error.

    Examples:
        >>> pd.DataFrame({"y": range(40)}).to_csv("sales.csv", index=False)
        >>> task = {
        ...     "model": {"class": "forecaster", "kwargs": {"horizon": 4}},
        ...     "dataset": {"class": "series", "kwargs": {"data": "sales.csv"}},
        ... }
        >>> pool = jt.experiments.PoolTrainer("sales", progress=False)
        >>> recorders = pool.add(jt.experiments.seeds(task, [0, 1, 1]))
        >>> pool.status()["waiting"]  # Equal tasks are stored once.
        2
        >>> pool.worker(lambda task, recorder: recorder.log_metrics(mase=0.8))
        2
        >>> pool.status()["done"], pool.retry()
        (2, 0)
    """

    def __init__(
        self,
        experiment: str = DEFAULT_EXPERIMENT,
        root: PathLike = DEFAULT_ROOT,
        url: Any = None,
        delay: bool = False,
        skip_run: bool = False,
        executor: Any = None,
        *,
        workers: int | Sequence[int] | None = None,
        pool: str | None = None,
        lease: float = LEASE,
        attempts: int = ATTEMPTS,
        timeout: float | None = None,
        train_func: Function = None,
        end_train_func: Function = None,
        progress: bool = True,
    ) -> None:
        from jaxtrain.experiments._pool._database import Database
        from jaxtrain.experiments._pool._table import Pool

        super().__init__(experiment, root, delay, train_func, end_train_func, progress)
        check_name("A pool", name := experiment if pool is None else pool)
        check_number("lease", lease, 0, strict=True)
        check_count("attempts", attempts)
        check_number("timeout", timeout or 0, 0)
        if executor is not None and not hasattr(executor, "submit"):
            raise InputTypeError(f"executor must have a submit method; got {executor!r:.60}.")
        if sum(map(bool, (skip_run, executor is not None, workers is not None))) > 1:
            raise InputError("Give only one of skip_run, executor and workers.")
        if workers is not None:
            count = len(workers) if isinstance(workers, Sequence) else workers
            check_limit("workers", count, _MOST_WORKERS)
        self._slots = [None] * workers if isinstance(workers, int) else workers
        self._pool = Pool(Database(self.experiment.root, url), name)
        self._skip_run, self._executor = skip_run, executor
        self._lease, self._attempts, self._timeout = lease, attempts, timeout

    def add(self, tasks: Any, *, priority: int = 0) -> list[Recorder]:
        """Put tasks in the pool for workers to find, and return their recorders at once.

        Args:
            tasks: One task, a list, or the path of a task file.
            priority: That of the tasks that have none of their own. The highest go first.
        """
        return self._add(
            as_tasks(tasks), Work(self._train_func), Work(self._end_train_func), priority
        )[0]

    def worker(
        self,
        train_func: Function = None,
        end_train_func: Function = None,
        *,
        wait: bool = False,
        **keywords: Any,
    ) -> int:
        """Run any tasks of the pool, in either phase, and return how many attempts that took.

        In a Slurm job it takes its share of the node's GPUs, if JAX has not started yet, and hands
        its task back and returns a minute before the time limit.

        Args:
            train_func: Replaces the one that the tasks were added with.
            end_train_func: Likewise.
            wait: Stay until every task is done or has failed, rather than until none is free.
            **keywords: Replace those that the tasks were added with.
        """
        take_share_of_gpus()
        functions = train_func or self._train_func, end_train_func or self._end_train_func
        own = {
            phase: Work(function, keywords)
            for phase, function in zip(PHASES, functions, strict=True)
            if function or keywords
        }
        worker = self._worker(own, progress=self._progress)
        watch, count, reaped, warned = Watch(self._timeout, self._progress), 0, -math.inf, False
        while True:
            if time.monotonic() - reaped > 1:
                worker.reap()
                reaped = time.monotonic()
            if worker.run_one():
                count += 1
                continue
            worker.reap()
            if worker.run_one():
                count += 1
                continue
            if is_job_ending():
                note("This Slurm job is about to end, so its worker stops.", self._progress)
                return count
            if worker.unfit:
                reason = next(iter(worker.unfit.values()))
                raise InputError(f"{len(worker.unfit)} tasks were left for other workers. {reason}")
            counts = self._pool.counts()
            if not warned and any(counts[phase] for phase in PHASES):
                warned = worker.warn_of_foreign(self._pool.rows(states=PHASES))
            if not wait or not any(counts[state] for state in UNFINISHED):
                return count
            watch.see(counts)
            watch.pause()

    def status(self) -> dict[str, int]:
        """Count the tasks that are `waiting`, `running`, `part_done`, `done` and `failed`."""
        self._worker({}).reap()
        return self._pool.counts()

    def retry(self) -> int:
        """Give each failed task its attempts again, and return how many those are."""
        return self._retry(None)

    def _retry(self, ids: Sequence[str] | None) -> int:
        worker = self._worker({})
        worker.reap()
        failed = self._pool.rows(ids, ["failed"])
        for row in failed:
            if (self.experiment.root / row.experiment / row.id).is_dir():
                worker.recorder(row)._set_status("scheduled")
        return self._pool.retry([row.id for row in failed])

    def _add(
        self,
        tasks: list[Task],
        work: Work,
        end: Work,
        priority: int,
        made_from: list[Digests] | None = None,
    ) -> tuple[list[Recorder], int]:
        """Also returns how many tasks are new. `made_from` is theirs, if that is known already."""
        check_priority(priority)
        experiment, pool = self.experiment, self._pool
        ids = self._ids(tasks, work, end, made_from)
        done = pool.rows(ids, ["done"])
        recorders = [
            create_recorder(experiment.path / i, x) for i, x in zip(ids, tasks, strict=True)
        ]
        how = {
            "delayed": self._delay,
            "train_call": stored_call(work),
            "max_attempts": self._attempts,
        }
        how["end_call"] = stored_call(end)
        rows = {
            id: {"id": id, "experiment": experiment.name, "task": json.dumps(task), **how}
            | {"priority": task.get("priority", priority)}
            for id, task in zip(ids, tasks, strict=True)
        }
        new = pool.add(list(rows.values()))
        if new < len(rows):
            for level in {row["priority"] for row in rows.values()}:
                same = [id for id, row in rows.items() if row["priority"] == level]
                pool.change(same, ["waiting"], **how, **({"priority": level} if level else {}))
        # A task whose recorder was deleted has no result, so it runs again.
        gone = [row.id for row in done if experiment.recorder(row.id).status == "scheduled"]
        pool.change(gone, ["done"], state="waiting", phase="waiting", attempts=0, **how)
        return recorders, new

    def _ids(
        self, tasks: list[Task], work: Work, end: Work, made_from: list[Digests] | None
    ) -> list[str]:
        """Return each task's recorder id. A failed one is retried if its sources have changed."""
        versions = Versions(self.experiment, self._pool)
        ids = [versions.id_of(task) for task in tasks]
        known = {id: task for id, task in zip(ids, tasks, strict=True) if versions.has(id)}
        if made_from is None:  # The data of a new task need not be read here.
            now = dict(zip(known, self._digests([*known.values()], work, end), strict=True))
        else:
            now = dict(zip(ids, made_from, strict=True))
        call = stored_call(end if self._delay else work)
        chosen = {id: versions.choose(id, now[id], call) for id in known}
        failed = {row.id for row in self._pool.rows([*chosen.values()], ["failed"])}
        mended = [
            name
            for id, name in chosen.items()
            if name in failed and is_stale(self.experiment.recorder(name), now[id])
        ]
        if mended:
            self._retry(mended)
        return [chosen.get(id, id) for id in ids]

    def _digests(
        self, tasks: list[Task], work: Work, end: Work, survey: Survey | None = None
    ) -> list[Digests]:
        """Return what each task would be made from, if it were fitted here and now."""
        fitting = end if self._delay else work
        found = (survey or Survey()).of(tasks, fitting.load(), fitting.keywords)
        if self._delay and end.is_usual:  # `end_train` may yet be given a function.
            return [{name: x for name, x in each.items() if name != CALL} for each in found]
        return found

    def _begin(self, tasks: list[Task], work: Work, end: Work) -> list[Recorder]:
        if self._delay:  # Recording is quick, so it is always done here.
            recorders, _ = self._add(tasks, work, end, 0)
            self._see_through(recorders, {"waiting": work}, ["waiting"], Survey(), here=True)
            return recorders
        survey = Survey()
        made_from = self._digests(tasks, work, end, survey)
        recorders, _ = self._add(tasks, work, end, 0, made_from)
        self._see_through(recorders, {"waiting": work}, PHASES, survey)
        check_made_from(recorders, [code_in(each) for each in made_from], _RESTART_WORKERS)
        return recorders

    def _train_as_one(self, tasks: list[Task]) -> list[Recorder]:
        """Do `train` for results that are to be compared, so all need the same data and weights.

        Those that have failed are tried again.
        """
        tasks, work, survey = as_tasks(tasks), Work(), Survey()
        made_from = self._digests(tasks, work, work, survey)
        recorders, _ = self._add(tasks, work, work, 0, made_from)
        self._retry([recorder.id for recorder in recorders])
        self._see_through(recorders, {"waiting": work}, PHASES, survey)
        self._report_failures(recorders)
        check_made_from(recorders, made_from, _RESTART_WORKERS)
        return recorders

    def end_train(
        self, recorders: Any, end_train_func: Function = None, **keywords: Any
    ) -> list[Recorder]:
        """Tag as ended the recorders that are not yet. With `delay`, first see them fitted.

        Args:
            recorders: What `train` returned, or one of them. They are returned as a list.
            end_train_func: Is called like `train_func`, with `delay` in place of `run_task`.
            **keywords: Go to that function.
        """
        recorders = super().end_train(recorders, end_train_func, **keywords)
        if self._delay and (end_train_func or keywords):  # A worker may have been quicker.
            function = end_train_func or self._end_train_func
            call = {CALL: Survey().of_call(function, keywords)[CALL]}
            advice = "Give them to trainer(tasks, ...), which fits such a task in a new recorder."
            check_made_from(recorders, [call] * len(recorders), advice)
        return recorders

    def _fit_delayed(self, recorders: list[Recorder], work: Work) -> None:
        ids = [recorder.id for recorder in recorders]
        if strangers := set(ids) - {row.id for row in self._pool.rows(ids)}:
            raise InputError(
                f"The pool {self._pool.name!r} has no recorders {some(sorted(strangers))}. "
                "End them with the trainer that began them."
            )
        if not work.is_usual:
            self._pool.change(ids, PHASES, end_call=stored_call(work))
        survey = Survey()
        made_from = survey.of([recorder.task for recorder in recorders], None, {})
        self._see_through(recorders, {"part_done": work}, PHASES, survey)
        check_made_from(recorders, [code_in(each) for each in made_from], _RESTART_WORKERS)
        for recorder in recorders:
            if recorder.status == "finished":
                recorder.set_tags({TRAIN_STATUS: ENDED})

    def _see_through(
        self,
        recorders: list[Recorder],
        own: dict[str, Work],
        phases: Any,
        survey: Survey,
        *,
        here: bool = False,
    ) -> None:
        if self._skip_run and not here and LOCAL in map(stored_call, own.values()):
            logging.getLogger("jaxtrain").warning(
                "Other processes can't import this function, or read its keywords. Only a worker "
                "that is given a function of its own will take these tasks."
            )
        executor = None if here else Processes(self._slots) if self._slots else self._executor
        ids = list({recorder.id: None for recorder in recorders})
        usual = zip(PHASES, (self._train_func, self._end_train_func), strict=True)
        asked = {phase: work for phase, work in own.items() if not work.is_usual}
        own = {phase: Work(function) for phase, function in usual if function} | asked
        worker = self._worker(own, phases=phases, is_the_caller=True, survey=survey)
        watch = Watch(self._timeout, self._progress)
        see_through(worker, ids, watch, executor=executor, run=here or not self._skip_run)
        for row in self._pool.rows(ids, ["failed"]):  # Whoever failed it may not have lived to say.
            worker.recorder(row)._set_status("failed", row.error)

    def _worker(self, own: dict[str, Work], **settings: Any) -> Worker:
        return Worker(self._pool, self.experiment.root, self._lease, own, **settings)
