"""This process: what it prints, its cores, its library versions and the signals that it gets."""

import contextlib
import functools
import logging
import os
import platform
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from jaxtrain._version import __version__

LOG = logging.getLogger("jaxtrain")
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def is_leader() -> bool:
    """Say whether this process prints, logs and writes. It does not start JAX to find out."""
    jax = sys.modules.get("jax")
    return jax is None or not jax.distributed.is_initialized() or jax.process_index() == 0


def note(line: str, enabled: bool = True) -> None:
    """Write a line on standard error."""
    if enabled and is_leader():
        print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def warning_once() -> Iterator[None]:
    """Inside, a warning that has been given is not given again."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return len(said) > before

    LOG.addFilter(is_new)
    try:
        yield
    finally:
        LOG.removeFilter(is_new)


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Inside, this thread gives no warnings, as when it repeats work that has given them."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread

    LOG.addFilter(is_shown)
    try:
        yield
    finally:
        LOG.removeFilter(is_shown)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def versions() -> dict[str, str]:
    from importlib import metadata

    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return {"jaxtrain": __version__, "python": platform.python_version(), **libraries}


@functools.cache
def git_commit(folder: Path) -> str | None:
    """Return the commit that is checked out in `folder`, if it is in a repository."""
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None


class Abandoned(KeyboardInterrupt):
    """A second Ctrl-C. It can land anywhere, so the state is not to be saved."""


def exit_on_sigterm() -> None:
    """Let SIGTERM unwind the stack, as Ctrl-C does. Only for a process that is jaxtrain's own."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


class Signals:
    """Within this context, a signal takes effect at the next `check`, or at its end."""

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self.received: int | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        handler = self._previous.get(self.received or 0)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self.received, None)
        if kind is None or issubclass(kind, Exception):  # Or a caller's `except` would lose it.
            self.check()

    def check(self) -> None:
        """Raise KeyboardInterrupt or SystemExit if a signal has come."""
        if self.received is not None:
            is_interrupt = self.received == signal.SIGINT
            raise KeyboardInterrupt if is_interrupt else SystemExit(128 + self.received)

    def _hold(self, number: int, _: object) -> None:
        if number == self.received == signal.SIGINT:
            raise Abandoned
        self.received = number
