"""Seeing some tasks through: running them here or on an executor, and waiting for them."""

import collections
import dataclasses
import logging
import time
import uuid
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

from jaxtrain._base import WaitingError, note
from jaxtrain.experiments._pool._slurm import is_job_ending
from jaxtrain.experiments._pool._states import STATES, UNFINISHED
from jaxtrain.experiments._pool._worker import Worker
from jaxtrain.experiments._processes import ProcessDiedError, Processes

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_REMINDERS = 1, 60
_MOST_SENDINGS_WITHOUT_PROGRESS = 10
_LOG = logging.getLogger("jaxtrain")


class Watch:
    """Paces a wait, shows its progress, and ends it at the time-out."""

    def __init__(self, timeout: float | None, progress: bool) -> None:
        self._timeout, self._progress = timeout, progress
        self._started, self._changed = time.monotonic(), time.monotonic()
        self._line, self._shown = "", ("", -float("inf"))

    def see(self, counts: Any, *, last: bool = False) -> None:
        line = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]) or "none"
        now, (shown, at) = time.monotonic(), self._shown
        if line != self._line:
            self._line, self._changed = line, now
        wait = (
            _SECONDS_BETWEEN_REMINDERS if line == shown else 0 if last else _SECONDS_BETWEEN_LINES
        )
        if now - at >= wait:
            note(f"Tasks: {line}.", self._progress)
            self._shown = line, now
        if not last and self._timeout is not None and now - self._started > self._timeout:
            advice = (
                "" if counts["running"] else " No worker has one: start `jaxtrain tasks worker`."
            )
            raise WaitingError(
                f"Timed out after {self._timeout:g} s, with tasks {line}. They stay in the pool, "
                f"and the same call waits for them again.{advice}"
            )

    def pause(self) -> None:
        time.sleep(min(0.02 + (time.monotonic() - self._changed) / 10, 1))


class Sender:
    """Keeps one future out for each task that can be claimed."""

    def __init__(self, executor: Any, worker: Worker) -> None:
        self._executor, self._worker = executor, worker
        self._out: dict[str, tuple[Any, str]] = {}
        self._losses: collections.Counter[str] = collections.Counter()

    def send(self, ids: Sequence[str]) -> None:
        for id in ids:
            if id not in self._out:
                # A new name each time also keeps Dask from taking this for a call that it has made.
                worker = dataclasses.replace(self._worker, name=uuid.uuid4().hex)
                try:
                    future = self._executor.submit(partial(worker.run_remotely, id))
                except BrokenProcessPool:
                    _LOG.warning("A task broke the process pool. The rest get a process each.")
                    self._executor = Processes([None] * getattr(self._executor, "_max_workers", 1))
                    return
                self._out[id] = future, worker.name

    def collect(self) -> None:
        """Raise what went wrong outside a task, and take back the task of a process that died."""
        for id, (future, name) in list(self._out.items()):
            if future.done():
                del self._out[id]
                try:
                    future.result()
                except Exception as error:
                    is_death = isinstance(error, ProcessDiedError | BrokenProcessPool)
                    if not is_death and type(error).__name__ != "KilledWorker":  # Dask's.
                        raise
                    if not self._worker.pool.rows([id], ["running"]):
                        self._losses[id] += 1
                    if self._losses[id] >= _MOST_SENDINGS_WITHOUT_PROGRESS:
                        error.add_note("Does your script have `if __name__ == '__main__':`?")
                        raise
                    self._worker.reap(dead=name)

    @property
    def is_waiting_for_own_processes(self) -> bool:
        return isinstance(self._executor, Processes) and bool(self._out)

    def close(self, *, finished: bool) -> None:
        if not finished:
            for future, _ in self._out.values():
                future.cancel()
        if isinstance(self._executor, Processes):
            self._executor.shutdown(cancel_futures=True) if finished else self._executor.stop()


def see_through(
    worker: Worker, ids: Sequence[str], watch: Watch, *, executor: Any = None, run: bool = True
) -> None:
    """Return when each of these tasks has failed, or is past the worker's phases."""
    sender, finished = None if executor is None else Sender(executor, worker), False
    warned = not run
    try:
        while True:
            worker.reap()
            rows = worker.pool.rows(ids)
            counts = collections.Counter(row.state for row in rows)
            left = [x for x in rows if x.state in UNFINISHED and x.phase in worker.phases]
            watch.see(counts, last=not left)
            if finished := not left:
                return
            warned = warned or worker.warn_of_foreign(left)
            due = [row for row in left if row.state != "running"]
            if run and is_job_ending():
                _leave_for_another_job(sender, len(left))
            elif sender is not None:
                sender.collect()
                sender.send([row.id for row in due])
            elif run and _run_here(worker, due, counts, watch):
                continue
            watch.pause()
    finally:
        if sender is not None:
            sender.close(finished=finished)


def _leave_for_another_job(sender: Sender | None, count: int) -> None:
    """Raise, once this job's other processes have saved their tasks and handed them back."""
    if sender is not None:
        sender.collect()
        if sender.is_waiting_for_own_processes:
            return
    raise WaitingError(
        f"This Slurm job is about to end, with {count} tasks unfinished. They stay in the pool, "
        "and the same call in a new job resumes them."
    )


def _run_here(worker: Worker, due: Sequence[Any], counts: Any, watch: Watch) -> bool:
    """Run the tasks that no other worker takes first. Returns whether there were any."""
    ran = False
    for row in due:
        if ran:
            watch.see(counts)
        ran |= worker.run_one(row.id)
        counts[row.state] -= 1
        counts.update(now.state for now in worker.pool.rows([row.id]))
    return ran
