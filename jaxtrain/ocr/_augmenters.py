"""Augmenting lines on many cores, to keep an accelerator fed.

Threads gain little, since Pillow takes the interpreter's lock back for each strip of a line. The
standard library's process pools run a user's script again in each process. These processes run only
`_augment.py`, get none of the terminal's signals, and end when their input does.
"""

import contextlib
import pickle
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxtrain._base import LOG
from jaxtrain.ocr import _augment

Job = tuple[np.ndarray, int, np.random.Generator]
"""The arguments of `augment`."""


class Augmenters:
    """So many processes, which start at the first need. With none, this process does the work."""

    def __init__(self, count: int = 0) -> None:
        self._count = count
        self._processes: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._processes:
            with contextlib.suppress(OSError), self._processes.pop() as process:
                process.kill()

    def __call__(self, jobs: Sequence[Job]) -> list[np.ndarray]:
        """The results don't depend on the number of processes."""
        if self._count and jobs:
            try:
                return self._share_out(jobs)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                LOG.warning("A process that augments lines failed (%r), so this one does.", error)
                self._count = 0
        return [_augment.augment(*job) for job in jobs]

    def _share_out(self, jobs: Sequence[Job]) -> list[np.ndarray]:
        count, pipe = min(self._count, len(jobs)), subprocess.PIPE
        while len(self._processes) < count:
            command = [sys.executable, "-P", _augment.__file__]
            started = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
            self._processes.append(started)
        for index, process in enumerate(self._processes[:count]):
            pickle.dump(jobs[index::count], process.stdin)
            process.stdin.flush()
        shares = [pickle.load(process.stdout) for process in self._processes[:count]]
        return [shares[index % count][index // count] for index in range(len(jobs))]
