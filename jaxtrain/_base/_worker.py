"""What a process of a pool runs. It is here so that the process need not import JAX."""

import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

_function: Callable[..., Any]


def start_worker(pickled: bytes, parent: int) -> None:
    """Take the function to run. The parent decides what a signal means, and is not outlived."""
    global _function
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    _function = pickle.loads(pickled)


def work_on(jobs: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Return the function's result for each tuple of arguments."""
    return [_function(*job) for job in jobs]


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)
