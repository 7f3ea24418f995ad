"""Keeping compiled programs from one command to the next."""

import contextlib
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from jaxtrain._base import cache_folder, usable_cores

_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_DAYS_TO_KEEP = 30


def keep_programs() -> None:
    """Turn JAX's persistent cache on, unless the environment has. Call before JAX is imported."""
    if _VARIABLE in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):  # There may be no home to write to.
        root = cache_folder() / "xla"
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ[_VARIABLE] = str(root / _threads())
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
        _mend_quietly(root)
        _remove(root, older_than=_DAYS_TO_KEEP * 86_400)


def follow_threads() -> None:
    """A program is compiled for a number of threads, which JAX leaves out of its key."""
    if folder := _own_folder():
        os.environ[_VARIABLE] = str(folder.with_name(_threads()))
        sys.modules["jax"].config.update(_VARIABLE.lower(), os.environ[_VARIABLE])


def keep_no_programs() -> None:
    """Undo `keep_programs`. Hosts that don't all find the same programs can wait for ever."""
    if _own_folder():
        del os.environ[_VARIABLE]
        sys.modules["jax"].config.update(_VARIABLE.lower(), None)


def _own_folder() -> Path | None:
    """Return the cache's folder, unless the user chose it."""
    folder = Path(os.environ.get(_VARIABLE, ""))
    with contextlib.suppress(RuntimeError):  # There may be no home.
        if folder.parent == cache_folder() / "xla":
            return folder
    return None


def _threads() -> str:
    given = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or ""
    return f"threads-{given if given.isdigit() else usable_cores()}"


def _mend_quietly(root: Path) -> None:
    """JAX warns of an entry that a kill cut short, and neither names nor replaces it."""
    show = warnings.showwarning

    def handle(message: Any, *more: Any, **keywords: Any) -> None:
        if str(message).startswith("Error reading persistent compilation cache"):
            _remove(root, older_than=-1)
        elif not str(message).startswith("Error writing persistent compilation cache"):
            show(message, *more, **keywords)

    warnings.showwarning = handle


def _remove(root: Path, older_than: float) -> None:
    for entry in root.glob("threads-*/*-cache"):
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > older_than:
                entry.unlink()
