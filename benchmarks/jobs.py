"""Processes that run side by side, take turns to be timed, and never outlast a deadline.

Deadlines are times of `time.monotonic`. `peers/turns.py` has the processes' side.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from peers.turns import MARK


class Failed(Exception):
    """A job ended with an error. The message is the end of its output."""


class OutOfTime(Exception):
    """A job could not start, or did not end, before its deadline."""


class Job:
    """A process, with any that it starts. Its output goes to a file in `folder`."""

    def __init__(
        self, command: Sequence[object], folder: Path, environment: Mapping[str, str]
    ) -> None:
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self._process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                process_group=0,
            )
        self._is_killed = False

    def found(self) -> dict[str, Any]:
        """Return all that it has told so far."""
        *whole_lines, _ = self._output().split("\n")
        told = [json.loads(x.removeprefix(MARK)) for x in whole_lines if x.startswith(MARK)]
        return {name: value for each in told for name, value in each.items()}

    def wait_until_ready(self, deadline: float) -> None:
        self._wait(lambda: "ready" in self.found(), deadline)

    def finish(self, deadline: float, status: int = 0) -> dict[str, Any]:
        """Give it its turn, wait for it to end with this status, and return what it found."""
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        self._wait(lambda: False, deadline, status)
        return self.found()

    def kill(self) -> None:
        if not self._is_killed:  # Its number may later be another's.
            self._is_killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # A driver may hold on to it.
                self._process.wait(2)

    def _wait(self, is_enough: Callable[[], bool], deadline: float, status: int = 0) -> None:
        while self._process.poll() is None:
            if is_enough():
                return
            if time.monotonic() > deadline:
                self.kill()
                raise OutOfTime
            time.sleep(0.05)
        self.kill()  # For whatever it left behind.
        if self._process.returncode != status:
            lines = [x for x in self._output().splitlines() if x and not x.startswith(MARK)]
            raise Failed("\n".join([f"exit status {self._process.returncode}", *lines[-25:]]))

    def _output(self) -> str:
        return self._log.read_text(errors="replace")


class Jobs:
    """Starts jobs, from any thread, and kills those that are left when its context ends."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._jobs: list[Job] = []
        self._is_over = False

    def __enter__(self) -> "Jobs":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_over = True
        for job in self._jobs:
            job.kill()

    def start(
        self, command: Sequence[object], environment: Mapping[str, str], deadline: float
    ) -> Job:
        with self._lock:
            if self._is_over or time.monotonic() > deadline:
                raise OutOfTime
            self._jobs.append(Job(command, self._folder, environment))
            return self._jobs[-1]
