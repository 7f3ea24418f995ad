"""Claiming tasks from a pool, and running them."""

import contextlib
import dataclasses
import json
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

from jaxtrain._core._errors import MissingFileError
from jaxtrain._core._files import beside, link_tree, locked
from jaxtrain._core._notes import note
from jaxtrain.experiments._experiment import Experiment
from jaxtrain.experiments._pool._lease import Lease, LeaseLost
from jaxtrain.experiments._pool._states import PHASES, work_from
from jaxtrain.experiments._recorder import Recorder, create_recorder
from jaxtrain.experiments._running import Work, attempt
from jaxtrain.experiments._trainer import gist

if TYPE_CHECKING:
    from jaxtrain.experiments._pool._table import Pool, Row

_LOG = logging.getLogger("jaxtrain")


@dataclasses.dataclass(frozen=True)
class Worker:
    """Can be sent to another process.

    Attributes:
        lease: Seconds.
        own: By phase, the work to do in place of what the pool has stored.
        name: Starts each of its tokens.
    """

    pool: "Pool"
    root: Path
    lease: float
    own: Mapping[str, Work]
    phases: Sequence[str] = PHASES
    progress: bool = False
    name: str = ""

    def run_one(self, id: str | None = None) -> bool:
        """Claim a task and run one phase of it. Returns False if there was none to claim."""
        token, asked = self.name + uuid.uuid4().hex, time.time()
        who = f"{socket.gethostname()}:{os.getpid()}"
        row = self.pool.claim(token, who, self.lease, id=id, phases=self.phases, local=[*self.own])
        if row is None:
            return False
        lease = Lease(partial(self.pool.renew, token, self.lease), self.lease, asked)
        try:
            with lease.kept():
                state, error = self._run(row, lease)
            counters = {"attempts": 0, "phase": state} if state == "part_done" and not error else {}
            if not self.pool.release(token, state, error=error, **counters):
                raise LeaseLost
        except LeaseLost:
            _LOG.warning("Task %s was given up, because its lease was lost.", row.id)
        except BaseException:
            # The task is not to blame, so this attempt does not count.
            self.pool.release(token, row.phase, attempts=row.attempts - 1)
            raise
        else:
            outcome = f"attempt {row.attempts} failed: {gist(error)}" if error else state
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

    def recorder(self, row: "Row") -> Recorder:
        return Experiment(row.experiment, self.root).recorder(row.id)

    def _run(self, row: "Row", lease: Lease) -> tuple[str, str | None]:
        """Return the task's next state, and the traceback if it failed."""
        folder = Experiment(row.experiment, self.root).path
        if not folder.is_dir():
            raise MissingFileError(
                f"{folder} does not exist. A worker's root must be the folder that the tasks were "
                "added under, on a file system that all the machines share."
            )
        recorder = create_recorder(folder / row.id, json.loads(row.task))
        recorder._check_owner = lease.check
        ends = row.phase == "part_done"
        fits = ends or not row.delayed
        work = self.own.get(row.phase) or work_from(row.end_call if ends else row.train_call)
        with _sole_use(recorder):
            error = attempt(recorder, work, fits=fits, ends=ends, hide=self.pool.database.hide)
        if error is None:
            return "done" if fits else "part_done", None
        error = error.replace("\0", " ").encode(errors="replace").decode()  # For the database.
        is_last = row.attempts >= row.max_attempts
        recorder._set_status("failed" if is_last else "scheduled", error)
        return "failed" if is_last else row.phase, error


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
