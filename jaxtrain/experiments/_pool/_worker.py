"""Claiming tasks from a pool, and running them."""

import contextlib
import dataclasses
import logging
import os
import shutil
import socket
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from jaxtrain._base import InputError, MissingFileError, beside, link_tree, locked, note
from jaxtrain.experiments._experiment import Experiment
from jaxtrain.experiments._made_from import Survey
from jaxtrain.experiments._own_parts import check_parts_here
from jaxtrain.experiments._pool._lease import Lease, LeaseLost
from jaxtrain.experiments._pool._slurm import OutOfTime, is_job_ending, stopping_in_time
from jaxtrain.experiments._pool._states import LOCAL, PHASES, call_of, stored_call, work_from
from jaxtrain.experiments._recorder import Recorder
from jaxtrain.experiments._running import FinalFailure, Work, attempt
from jaxtrain.experiments._specs import find, specs_of
from jaxtrain.experiments._trainer import gist

if TYPE_CHECKING:
    from jaxtrain.experiments._pool._table import Pool, Row

_LOG = logging.getLogger("jaxtrain")
_MOST_UNFIT = 500


class _UnfitError(InputError):
    """This worker can't run a task, although another might."""


@dataclasses.dataclass(frozen=True)
class Worker:
    """Can be sent to another process.

    Attributes:
        lease: Seconds.
        own: By phase, the work to do in place of what the pool has stored.
        is_the_caller: Whether `own` is what the tasks were added with, and not just a change to it.
        name: Starts each of its tokens.
        unfit: The tasks that it can't run, although another worker might, with the reasons.
        survey: Takes the digests of what its tasks are made from.
    """

    pool: "Pool"
    root: Path
    lease: float
    own: Mapping[str, Work]
    phases: Sequence[str] = PHASES
    is_the_caller: bool = False
    progress: bool = False
    name: str = ""
    unfit: dict[str, str] = dataclasses.field(default_factory=dict)
    survey: Survey = dataclasses.field(default_factory=Survey)

    @property
    def local(self) -> list[str]:
        """The phases for which it has a function of its own."""
        return [phase for phase, work in self.own.items() if work.function or self.is_the_caller]

    def run_one(self, id: str | None = None) -> bool:
        """Claim a task and run one phase of it. Returns False if none was claimed."""
        if is_job_ending():
            return False
        token, asked = self.name + uuid.uuid4().hex, time.time()
        who = f"{socket.gethostname()}:{os.getpid()}"
        row = self.pool.claim(
            token, who, self.lease, id=id, phases=self.phases, local=self.local, but=[*self.unfit]
        )
        if row is None:
            return False
        lease = Lease(partial(self.pool.renew, token, self.lease), self.lease, asked)
        try:
            with lease.kept(), stopping_in_time():
                state, failure = self._run(row, lease)
            counters = (
                {"attempts": 0, "phase": state} if state == "part_done" and not failure else {}
            )
            if not self.pool.release(token, state, error=failure, **counters):
                raise LeaseLost
        except LeaseLost:
            _LOG.warning("Task %s was given up, because its lease was lost.", row.id)
        except OutOfTime:
            self.pool.release(token, row.phase, attempts=row.attempts - 1)
            note(f"Task {row.id} goes back to the pool, to be resumed.", self.progress)
        except BaseException as error:
            # The task is not to blame, so this attempt does not count.
            self.pool.release(token, row.phase, attempts=row.attempts - 1)
            if not isinstance(error, _UnfitError) or id or len(self.unfit) >= _MOST_UNFIT:
                raise
            self.unfit[row.id] = str(error)
        else:
            outcome = f"attempt {row.attempts} failed: {gist(failure)}" if failure else state
            note(f"Task {row.id}: {outcome}", self.progress)
        return True

    def run_remotely(self, id: str) -> None:
        """Run a task in an executor's process, and leave no connection open there."""
        try:
            self.run_one(id)
        finally:
            self.pool.database.close()

    def reap(self, dead: str | None = None) -> None:
        """Take back the tasks of dead workers."""
        for row in self.pool.reap(dead):
            with contextlib.suppress(MissingFileError):
                self.recorder(row)._set_status("failed", row.error)

    def warn_of_foreign(self, rows: Sequence["Row"]) -> bool:
        """Warn, and return True, if any of these tasks needs a function that it does not have."""
        due = [row for row in rows if row.state in self.phases and row.state not in self.local]
        if count := sum(call_of(row, row.state) == LOCAL for row in due):
            _LOG.warning(
                "%d tasks were added with a function or keywords that can't be stored, so only a "
                "worker that is given a function can take them.",
                count,
            )
        return bool(count)

    def recorder(self, row: "Row") -> Recorder:
        return Experiment(row.experiment, self.root).recorder(row.id)

    def _run(self, row: "Row", lease: Lease) -> tuple[str, str | None]:
        """Return the task's next state, and the traceback if it failed."""
        try:
            recorder = self.recorder(row)
        except MissingFileError:
            raise _UnfitError(
                f"{self.root / row.experiment / row.id} does not exist. A worker's root must be "
                "the one that its tasks were added under, on a file system that all the machines "
                "share. If the recorder was deleted, add its task again."
            ) from None
        recorder._check_owner = lease.check
        ends = row.phase == "part_done"
        fits = ends or not row.delayed
        work = self.own.get(row.phase, Work())
        if row.phase not in self.local:
            stored = work_from(call_of(row, row.phase))
            work = Work(stored.function, {**stored.keywords, **work.keywords})
        if not self.is_the_caller and call_of(row, row.phase) == stored_call(Work()):
            work = dataclasses.replace(work, replaces_usual=not work.is_usual)
        if fits and work.function is None:
            _check_importable(recorder)
        with _sole_use(recorder), self.survey.running():
            hide = self.pool.database.hide
            error = attempt(recorder, work, self.survey, fits=fits, ends=ends, hide=hide)
        if error is None:
            return "done" if fits else "part_done", None
        is_last = row.attempts >= row.max_attempts or isinstance(error, FinalFailure)
        error = error.replace("\0", " ").encode(errors="replace").decode()  # For the database.
        recorder._set_status("failed" if is_last else "scheduled", error)
        return "failed" if is_last else row.phase, error


def _check_importable(recorder: Recorder) -> None:
    """A worker with the wrong environment would otherwise fail every task of the pool at once."""
    try:
        for role, spec in specs_of(recorder.task):
            find(spec["class"], role)
        check_parts_here(recorder.task)
    except InputError as error:
        raise _UnfitError(f"Task {recorder.id}: {error}") from error


@contextlib.contextmanager
def _sole_use(recorder: Recorder) -> Iterator[None]:
    """Lock the model's folder. If a frozen worker still has it, carry on in a copy."""
    while True:
        folder = recorder.workdir
        with locked(folder.with_name(f".{folder.name}.lock")) as free:
            if free:
                yield
                return
        number = int(folder.name.partition("-")[2] or 1) + 1
        folder.mkdir(exist_ok=True)
        link_tree(folder, copy := beside(folder))
        copy.rename(folder.with_name(f"work-{number}"))
        for file in folder.iterdir():  # The frozen worker finds an empty folder when it wakes.
            shutil.rmtree(file, ignore_errors=True) if file.is_dir() else file.unlink()
