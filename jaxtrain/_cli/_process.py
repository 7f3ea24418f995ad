"""Speed settings that suit a whole process, and so are the command line's and not the library's."""

import ctypes
import gc
import importlib.metadata
import importlib.util
import os
import platform

from jaxtrain._cli._programs import keep_programs

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def tune_process() -> None:
    """Call this before JAX is imported. Whatever the environment has set is left alone."""
    # Importing and tracing make millions of objects that live on, and the collector finds nothing.
    gc.set_threshold(50_000, 20, 20)
    keep_programs()
    if not has_accelerator():
        _reuse_memory()
        _compile_quickly()


def has_accelerator() -> bool:
    """Say whether JAX could find one, without starting it."""
    return any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))


def _reuse_memory() -> None:
    """XLA asks for its working memory at each call, and glibc would map and clear it each time."""
    chosen = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not chosen:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, 2**30)
        mallopt(_ARENA_MAX, 1)


def _compile_quickly() -> None:
    """XLA's older CPU code generator takes half the time, and far less memory."""
    flags = os.environ.get("XLA_FLAGS", "")
    # Later releases have no such flag, and would abort.
    if importlib.metadata.version("jaxlib").startswith("0.10.") and "fusion_emitters" not in flags:
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {flags}"
