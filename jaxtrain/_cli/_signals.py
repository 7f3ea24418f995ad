"""SIGTERM and Ctrl-C end a command at any moment.

They raise, so that the stack unwinds and what can be saved is. But Python drops an exception that
is raised in a callback of its garbage collector, as JAX has one, and an import may swallow it too.
There the process ends at once, which is as safe as any kill.
"""

import os
import signal
import sys
import traceback
from types import FrameType
from typing import Any, NoReturn


def end_on_signals() -> None:
    # A shell starts background jobs with SIGINT ignored, but `kill -INT` should still stop a run.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _handle)
    report = sys.unraisablehook

    def end_if_dropped(dropped: Any) -> None:
        if isinstance(dropped.exc_value, KeyboardInterrupt):
            os._exit(128 + signal.SIGINT)
        if isinstance(dropped.exc_value, SystemExit):
            os._exit(128 + signal.SIGTERM)
        report(dropped)

    sys.unraisablehook = end_if_dropped


def _handle(number: int, frame: FrameType | None) -> NoReturn:
    callers = traceback.walk_stack(frame) if frame else ()
    if any("importlib._bootstrap" in caller.f_code.co_filename for caller, _ in callers):
        os._exit(128 + number)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
