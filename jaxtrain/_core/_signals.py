"""Holding back SIGINT and SIGTERM until the run can stop cleanly."""

import signal
import sys
import threading
from typing import Any, Self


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
