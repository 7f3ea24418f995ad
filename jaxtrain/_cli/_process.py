"""Speed settings that suit a whole process, and so are the command line's and not the library's."""

import ctypes
import functools
import gc
import importlib.metadata
import importlib.util
import os
import platform
import threading
import time

from jaxtrain._cli._programs import keep_programs

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_GROWTH = 2**26  # Of the heap, in bytes, after which its holes are returned.


def tune_process() -> None:
    """Call this before JAX is imported. Whatever the environment has set is left alone."""
    # Importing and tracing make millions of objects that live on, and the collector finds nothing.
    gc.set_threshold(50_000, 20, 20)
    keep_programs()
    if not has_accelerator():
        _compile_quickly()
        if platform.libc_ver()[0] == "glibc":
            _reuse_memory()


def has_accelerator() -> bool:
    """Say whether JAX could find one, without starting it."""
    return any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))


@functools.cache  # So that there is one thread.
def _reuse_memory() -> None:
    """XLA asks for its working memory at each call, and glibc would map and clear it each time."""
    libc = ctypes.CDLL(None)
    if not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_ARENA_MAX, 1)
    threading.Thread(target=_return_holes, args=[libc], daemon=True).start()


def _return_holes(libc: ctypes.CDLL) -> None:
    """Give the heap's free pages back whenever it has grown.

    A small array that lands where a step's working memory was leaves a hole too small for the next
    step. The heap then grows by as much again, and the hole would stay resident.
    """
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    highest = libc.sbrk(0)
    while True:
        time.sleep(0.05)
        if (end := libc.sbrk(0)) > highest + _GROWTH:
            highest = end
            libc.malloc_trim(0)


def _compile_quickly() -> None:
    """XLA's older CPU code generator takes half the time, and far less memory."""
    flags = os.environ.get("XLA_FLAGS", "")
    # Later releases have no such flag, and would abort.
    if importlib.metadata.version("jaxlib").startswith("0.10.") and "fusion_emitters" not in flags:
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {flags}"
