"""Noticing which files this process opens, to tell a task's outputs from its inputs."""

import collections
import contextlib
import functools
import glob
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

# Libraries open these in native code, where Python can't see it.
_READ_UNSEEN = {".safetensors", ".pt", ".pth", ".onnx", ".h5", ".hdf5", ".parquet", ".arrow"}
_WATCHERS: list[Callable[[Path, int], None]] = []
# These outlast a task, since the next may get from a cache what this one has read.
_READ: set[Path] = set()
_WRITTEN: set[Path] = set()


@contextlib.contextmanager
def noticing_writes(
    paths: Mapping[str, Path], notice: Callable[[str, bool], None]
) -> Iterator[None]:
    """Call `notice(name, is_log)` when Python code first writes to one of `paths`, or within one.

    A log is a file of `paths` that is appended to.
    """
    names = collections.defaultdict(list)
    for name, path in paths.items():
        names[_absolute(path)].append(name)

    own_outputs = set()

    def watch(file: Path, flags: int) -> None:
        for path in names.keys() & {file, *file.parents}:
            if not flags & (os.O_WRONLY | os.O_RDWR):
                _READ.add(file)
                if file not in own_outputs:  # An earlier task's output is this one's input.
                    _WRITTEN.discard(file)
                continue
            own_outputs.add(file)
            _WRITTEN.add(file)
            unnoticed, names[path] = names[path], []
            for name in unnoticed:
                notice(name, path == file and bool(flags & os.O_APPEND))

    if names:
        _install_hook()
    _WATCHERS.append(watch)
    try:
        yield
    finally:
        _WATCHERS.remove(watch)


def inputs_in(folder: Path) -> list[Path]:
    """Return the files of a watched folder that tasks have read, or may have, and not written.

    Files of one kind are given as a pattern, so that a new one counts, unless outputs match it.
    """
    of_outputs = {(file.parent, file.suffix) for file in _WRITTEN}
    top = _absolute(folder)
    near = (*top.glob("*"), *top.glob("*/*"))
    places = {x for x in near if x.suffix in _READ_UNSEEN}
    places |= {x for x in _READ if x.is_relative_to(top) and x.suffix not in (".py", ".pyc")}
    inputs = set()
    for place in places - _WRITTEN:
        file = folder / place.relative_to(top)
        if file.suffix and (place.parent, file.suffix) not in of_outputs:
            inputs.add(Path(glob.escape(str(file.parent)), f"*{file.suffix}"))
        elif file.is_file():
            inputs.add(file)
    return sorted(inputs)


@functools.cache  # Python can't remove a hook, so there is only ever one.
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _WATCHERS:
        return
    if event == "open":
        target, flags = arguments[0], arguments[2]
    elif event == "os.rename":
        target, flags = arguments[1], os.O_WRONLY
    else:
        return
    if not isinstance(target, int):  # A descriptor's path was seen when it was opened.
        for watch in list(_WATCHERS):
            watch(_absolute(os.fsdecode(target)), flags)


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  (It also removes `..`.)
