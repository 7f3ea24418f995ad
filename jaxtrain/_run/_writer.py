"""Keeping a run on disk while it trains: what a snapshot holds, when to save it, and the logs."""

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Callable, Collection
from typing import Any

import jax

from jaxtrain._base import is_leader
from jaxtrain._migrations import FORMAT, migrate_snapshot
from jaxtrain._model import Arrays, Model, constant_names, digest_of, left_out, under
from jaxtrain._parallel import Devices
from jaxtrain._run import _series, _storage
from jaxtrain._run._checkpoints import Checkpoints
from jaxtrain._run._folder import RunFolder, history_line
from jaxtrain._run._history import Progress, Record
from jaxtrain._run._orbax import Stored
from jaxtrain._run._reading import Shardings
from jaxtrain._run._shards import copy_of, goes_by_shards
from jaxtrain._run._storage import Uploads, changing
from jaxtrain._run._team import ALONE, Team
from jaxtrain._run._tensorboard import Board

# A save costs as much as ten epochs of a small model, so quick epochs share one.
SECONDS_BETWEEN_SAVES = 3.0
SECONDS_BETWEEN_SAVES_WITHIN_AN_EPOCH = 120.0
_GROUPS = ("latest", "best", "trainer")
LEFT_OUT = "left_out"  # In a checkpoint's notes.


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A run at one moment. One commit saves it all, the best epoch included.

    Its arrays are on the host or on the devices. The next step may donate those of `trainer`.
    """

    progress: Progress
    latest: Arrays  # The model's variables.
    best: Arrays  # The same at the stopper's best epoch, or empty.
    trainer: Arrays  # The optimiser's state and the rest of the step's.
    notes: dict[str, Any]  # What else a resume restores or checks, as JSON data.
    constant: Collection[str] = ()  # The frozen parameters' names, in any of the three.

    @property
    def left_out(self) -> dict[str, str]:
        """The checksums of the frozen parameters that the run does not store."""
        return self.notes.get(LEFT_OUT, {})

    def stored(self) -> Stored:
        trainer = {x: y if x in self.constant else copy_of(y) for x, y in self.trainer.items()}
        groups = {"latest": self.latest, "best": self.best, "trainer": trainer}
        notes = self.notes | {"format": FORMAT, "ledger": self.progress.as_data()}
        return _stored(groups, notes, self.constant)

    @classmethod
    def of(cls, stored: Stored) -> "Snapshot | None":
        if stored.notes is None:
            return None
        arrays, notes = migrate_snapshot(stored.arrays, stored.notes)
        latest, best, trainer = (under(group, arrays) for group in _GROUPS)
        return cls(Progress.from_data(notes["ledger"]), latest, best, trainer, notes)


def latest_snapshot(checkpoints: Checkpoints, devices: Devices, team: Team) -> Snapshot | None:
    """Give every process the snapshot to resume, with its arrays split as `devices` split them."""

    def place(stored: Stored) -> Shardings:
        shardings: dict[str, Any] = dict.fromkeys(stored.arrays)
        for name, array in stored.arrays.items():
            # If 64 bits are now off, JAX would round such an array, which would look like damage.
            if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
                shardings[name] = devices.sharding_of(name, array.shape)
        return shardings

    return Snapshot.of(checkpoints._read(place, team, best=False))


def _stored(groups: dict[str, Arrays], notes: dict[str, Any], constant: Collection[str]) -> Stored:
    arrays, once, checksums = {}, {}, notes.get(LEFT_OUT, {})
    for group, own in groups.items():
        for name, array in sorted(own.items()):
            if name not in checksums or digest_of(array) != checksums[name]:
                arrays[f"{group}/{name}"] = array
                if name in constant:
                    once[f"{group}/{name}"] = name
    # Of two values under one name, the last is stored once, and that is to be the latest.
    return Stored(arrays, notes, dict(reversed(once.items())))


class _KeptEpochs(Checkpoints):
    _SERIES = "epochs"


class RunWriter:
    """Writes one run's folder, which must be claimed.

    Each process of `team` has one, and they save together. Only process 0's writes anything else.
    """

    def __init__(
        self,
        folder: RunFolder,
        checkpoints: Checkpoints,
        info: dict[str, Any],
        progress: Progress,
        team: Team = ALONE,
    ) -> None:
        self._folder, self._checkpoints, self._team = folder, checkpoints, team
        self._info, self._progress = info, progress
        self._uploads = Uploads()
        self._saved = self._mark()
        self._opened, self._saved_at = time.monotonic(), -math.inf
        self._kept_epochs = _KeptEpochs(folder.checkpoints, keep=None)
        self._number = team.once(self._start)

    def _start(self) -> int:
        """Make the folder ready, open the logs, and return the number of the last snapshot."""
        folder, info, progress = self._folder, self._info, self._progress
        if not progress.step and not progress.history:
            folder.make_room(info["kind"])
        folder.start(self._described(info["status"]))
        # A killed run may have logged and kept epochs that its last snapshot does not have.
        self._history = folder.start_history(progress.history)
        with changing(folder.checkpoints):
            # A resume tells by this folder that no checkpoint was lost, where there is none yet.
            folder.snapshots.mkdir(parents=True, exist_ok=True)
            for epoch in _series.numbers_in(folder.kept_epochs):
                if epoch > progress.epoch:
                    _series.remove(folder.kept_epochs / str(epoch))
            number = max(_series.numbers_in(folder.snapshots), default=0)
        self._board = Board(folder.tensorboard, info["config"], progress.step)
        return number

    def log(self, record: Record, examples_per_second: float, media: dict[str, Any]) -> None:
        """Add an evaluation to the history's file, and with its text and images to TensorBoard."""
        if not is_leader():
            return
        self._history.add(history_line(record))
        self._board.log(record, examples_per_second)
        for name, item in media.items():
            self._board.show(name, item, record["step"])

    def log_layers(self, statistics: dict[str, Any], step: int) -> None:
        if is_leader():
            self._board.add(statistics, step)

    def keep_epoch(self, epoch: int, model: Model, variables: Arrays) -> None:
        notes = {LEFT_OUT: checksums} if (checksums := left_out(model, variables)) else {}
        stored = _stored({"latest": variables}, notes, set(constant_names(model)))
        self._start_saving(self._kept_epochs, epoch, stored)

    def save_if_due(self, snapshot: Callable[[], Snapshot]) -> None:
        """Start a save if it is time for one. Raises if an earlier one failed."""
        if all(self._team.gather(self._is_due())):
            self._save(snapshot())

    def close(self, status: str, snapshot: Snapshot | None) -> None:
        """Save what is unsaved, wait for the disk, and record how the run ended."""
        try:
            with contextlib.ExitStack() as stack:
                logs = (self._history, self._board) if is_leader() else ()
                for each in (*logs, self._kept_epochs, self._checkpoints):
                    stack.callback(each.close)
                stack.callback(self._uploads.wait)
                if snapshot is not None:
                    self._save(snapshot)
        except BaseException:
            with contextlib.suppress(OSError):
                self._write_info("failed")
            raise
        self._write_info(status)

    def _is_due(self) -> bool:
        if self._uploads.is_busy() or self._checkpoints._is_busy() or self._kept_epochs._is_busy():
            return False
        now = time.monotonic()
        records_saved, *_ = self._saved
        if len(self._progress.history) > records_saved:
            return now - self._saved_at >= SECONDS_BETWEEN_SAVES
        return now - max(self._saved_at, self._opened) >= SECONDS_BETWEEN_SAVES_WITHIN_AN_EPOCH

    def _save(self, snapshot: Snapshot) -> None:
        if self._mark() != self._saved:
            self._number += 1
            self._start_saving(self._checkpoints, self._number, snapshot.stored())
            self._saved, self._saved_at = self._mark(), time.monotonic()

    def _start_saving(self, series: Checkpoints, number: int, stored: Stored) -> None:
        # Orbax's writers share their state within a process, and no snapshot may come before an
        # epoch that it follows.
        self._uploads.wait()
        self._checkpoints._wait()
        self._kept_epochs._wait()
        # A save computes on split arrays, and that must keep its place in the order of the steps.
        if not _storage.is_bucket(self._folder.path) or any(
            map(goes_by_shards, stored.arrays.values())
        ):
            series.save(number, stored)
            return
        # Orbax waits for requests before it goes into the background, so that needs a thread too.
        as_it_is_now = stored._replace(notes=copy.deepcopy(stored.notes))

        def upload() -> None:
            series.save(number, as_it_is_now)
            series._wait()

        self._uploads.start(upload)

    def _mark(self) -> tuple[int, ...]:
        progress = self._progress
        return len(progress.history), progress.step, progress.epoch, progress.stopped_early

    def _write_info(self, status: str) -> None:
        if is_leader():
            self._folder.write_info(self._described(status))

    def _described(self, status: str) -> dict[str, Any]:
        best = self._progress.best
        outcome = {"stopped_early": self._progress.stopped_early, "best_epoch": None}
        if best is not None:
            outcome["best_epoch"] = best["epoch"]
        return self._info | {"status": status} | outcome
