"""Keeping a claim on a task alive, and stopping the task if the claim is lost."""

import contextlib
import ctypes
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxtrain._base import Abandoned, StorageError

# It is ignored by default, so one that comes late does no harm.
_SIGNAL: Any = getattr(signal, "SIGURG", None)


class LeaseLost(Abandoned):
    """The task may be another worker's by now, so nothing more must be written."""


class Lease:
    """A claim that lasts `seconds`. `renew()` extends it, and says whether it was still held."""

    def __init__(self, renew: Callable[[], bool], seconds: float, since: float) -> None:
        self._renew, self._seconds, self._renewed = renew, seconds, since
        self._lost, self._active, self._lock = False, False, threading.Lock()

    def check(self) -> None:
        """Raise unless the lease is sure to last a while longer. Call this before each write."""
        if self._lost or (self._age() > self._seconds / 2 and not self._extend()):
            raise LeaseLost

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Renew the lease from a thread, which also runs while JAX compiles.

        If the lease is lost, `LeaseLost` is raised wherever the calling thread then is.
        """
        over, caller = threading.Event(), threading.current_thread()
        by_signal = _SIGNAL is not None and caller is threading.main_thread()
        if by_signal:
            previous = signal.signal(_SIGNAL, self._interrupt)

        def keep() -> None:
            while not over.wait(self._seconds / 4):
                if not self._extend():
                    with self._lock:
                        if self._active:
                            _raise_in(caller, by_signal)

        self._active = True
        threading.Thread(target=keep, name="jaxtrain-lease", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._active = False
            over.set()
            if by_signal:
                signal.signal(_SIGNAL, previous or signal.SIG_DFL)

    def _age(self) -> float:
        return time.time() - self._renewed  # Unlike the monotonic clock, this counts a suspension.

    def _extend(self) -> bool:
        asked = time.time()
        try:
            if self._renew():
                self._renewed = asked
            else:
                self._lost = True
        except StorageError:
            self._lost |= self._age() > self._seconds
        return not self._lost

    def _interrupt(self, *_: Any) -> None:
        if self._lost and self._active:
            raise LeaseLost


def _raise_in(thread: Any, by_signal: bool) -> None:
    if by_signal:  # Which also ends a sleep, or a wait for a child process.
        signal.pthread_kill(thread.ident, _SIGNAL)
    else:
        raise_in_thread(thread, LeaseLost)


def raise_in_thread(thread: Any, kind: type[BaseException]) -> None:
    """The exception comes as soon as that thread runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(kind))
