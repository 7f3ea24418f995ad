"""Keeping a run on disk while it trains: when to save, and what to log."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from jaxtrain._base import writing
from jaxtrain._model import Arrays
from jaxtrain._run._checkpoints import CheckpointWriter, Snapshot
from jaxtrain._run._ledger import Ledger, Record
from jaxtrain._run._run_folder import RunFolder, history_line
from jaxtrain._run._tensorboard import Board

# A save costs as much as ten epochs of a small model, so quick epochs share one.
SECONDS_BETWEEN_SAVES = 3.0
SECONDS_BETWEEN_SAVES_WITHIN_AN_EPOCH = 120.0


class Journal:
    """Writes one run's folder. The folder must be claimed."""

    def __init__(
        self, folder: RunFolder, info: dict[str, Any], ledger: Ledger, status: str
    ) -> None:
        self._folder, self._info, self._ledger = folder, info, ledger
        self._saved = self._mark()
        self._opened = time.monotonic()
        self._saved_at = -math.inf
        if not ledger.step:
            folder.clear()
        self._write_info(status)
        # A killed run may have logged epochs that its last checkpoint does not have.
        self._history = folder.start_history(ledger.history)
        with writing(folder.checkpoints):
            self._checkpoints = CheckpointWriter(folder.checkpoints, ledger)
        self._board = Board(folder.tensorboard, info["config"], ledger.step)

    def log(self, record: Record, examples_per_second: float) -> None:
        self._history.add(history_line(record))
        self._board.log(record, examples_per_second)

    def show(self, exhibits: dict[str, Any], step: int) -> None:
        for name, exhibit in exhibits.items():
            self._board.show(name, exhibit, step)

    def keep_epoch(self, epoch: int, variables: Arrays) -> None:
        self._checkpoints.keep_epoch(epoch, variables)

    def save_if_due(self, snapshot: Callable[[], Snapshot]) -> None:
        """Start a save if it is time for one. Raises if an earlier one failed."""
        if self._checkpoints.busy():
            return
        now = time.monotonic()
        if len(self._ledger.history) > self._saved[0]:
            due = now - self._saved_at >= SECONDS_BETWEEN_SAVES
        else:
            due = now - max(self._saved_at, self._opened) >= SECONDS_BETWEEN_SAVES_WITHIN_AN_EPOCH
        if due:
            self._save(snapshot())

    def close(self, status: str, snapshot: Snapshot | None) -> None:
        """Save what is unsaved, wait for the disk, and record how the run ended."""
        try:
            with contextlib.ExitStack() as stack:
                for each in (self._history, self._board, self._checkpoints):
                    stack.callback(each.close)
                if snapshot is not None:
                    self._save(snapshot)
        except BaseException:
            with contextlib.suppress(OSError):
                self._write_info("failed")
            raise
        self._write_info(status)

    def _save(self, snapshot: Snapshot) -> None:
        if self._mark() != self._saved:
            self._checkpoints.save(snapshot)
            self._saved, self._saved_at = self._mark(), time.monotonic()

    def _mark(self) -> tuple[int, int, int]:
        return len(self._ledger.history), self._ledger.step, self._ledger.epoch

    def _write_info(self, status: str) -> None:
        best = self._ledger.best
        outcome = {
            "stopped_early": self._ledger.stopped_early,
            "best_epoch": best and best["epoch"],
        }
        self._folder.write_info(self._info | {"status": status} | outcome)
