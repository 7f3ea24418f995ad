"""Noticing which paths this process writes, to tell a task's outputs from its inputs."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

_WATCHERS: list[Callable[[Path], None]] = []


@contextlib.contextmanager
def noticing_writes(paths: Mapping[str, Path], notice: Callable[[str], None]) -> Iterator[None]:
    """Call `notice(name)` when Python code first writes to one of `paths`, or within one."""
    unwritten = {name: _absolute(path) for name, path in paths.items()}

    def watch(written: Path) -> None:
        for name, path in list(unwritten.items()):
            if written.is_relative_to(path):
                unwritten.pop(name, None)  # Another thread may have been first.
                notice(name)

    if unwritten:
        _install_hook()
    _WATCHERS.append(watch)
    try:
        yield
    finally:
        _WATCHERS.remove(watch)


@functools.cache  # Python can't remove a hook, so there is only ever one.
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _WATCHERS:
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        target = arguments[0]
    elif event == "os.rename":
        target = arguments[1]
    else:
        return
    if not isinstance(target, int):  # A descriptor's path was seen when it was opened.
        for watch in list(_WATCHERS):
            watch(_absolute(os.fsdecode(target)))


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  (It also removes `..`.)
