"""The points at which a run may stop or save. Several processes must choose the same ones."""

import time
from collections.abc import Callable

from jaxtrain._base import Signals
from jaxtrain._parallel import gather, host_count

_SECONDS_APART = 1.0


class Meetings:
    """One process meets itself after every call. Several meet about once a second."""

    def __init__(self, signals: Signals) -> None:
        self._signals, self.agreed_to_stop = signals, False
        self._calls, self._calls_apart, self._last = 0, 1, time.monotonic()

    def bring_forward(self) -> None:
        self._calls_apart = min(self._calls_apart, self._calls + 1)

    def hold_if_due(self, before: Callable[[], object]) -> bool:
        """Count a call, and say whether a meeting followed. Raises if a signal has come."""
        self._calls += 1
        if host_count() > 1:
            if self._calls < self._calls_apart:
                return False
            before()
        self.hold()
        return True

    def hold(self) -> None:
        """Pass a signal that any process has had on to all, and settle when to meet next."""
        pace = self._calls / max(time.monotonic() - self._last, 1e-6)
        numbers, paces = zip(*gather((self._signals.received, pace)), strict=True)
        self._calls_apart = int(min(min(paces) * _SECONDS_APART, 2 * self._calls)) or 1
        self._calls, self._last = 0, time.monotonic()
        if any(numbers):
            self._signals.received, self.agreed_to_stop = max(filter(None, numbers)), True
            self._signals.check()
