"""Speed settings that suit a whole process, and so are the command line's and not the library's."""

import contextlib
import ctypes
import gc
import importlib.metadata
import os
import platform
import time
import warnings

from jaxtrain._core._files import cache_folder

_DAYS_IN_CACHE = 30
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def tune_process() -> None:
    """Call this before JAX is imported. Whatever the environment has set is left alone."""
    # Importing and tracing make millions of objects that live on, and the collector finds nothing.
    gc.set_threshold(50_000, 20, 20)
    _reuse_memory()
    _keep_compiled_programs()
    _compile_quickly()


def _reuse_memory() -> None:
    """XLA asks for its working memory at each call, and glibc would map and clear it each time."""
    chosen = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not chosen:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, 2**30)
        mallopt(_ARENA_MAX, 1)


def _keep_compiled_programs() -> None:
    # An entry that a kill cut short is just compiled again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):  # There may be no home to write to.
        folder = cache_folder() / "xla"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
        for entry in folder.glob("*-cache"):
            if time.time() - entry.stat().st_mtime > _DAYS_IN_CACHE * 86_400:
                entry.unlink()


def _compile_quickly() -> None:
    """XLA's older CPU code generator is as good, in half the time and with far less memory."""
    flags = os.environ.get("XLA_FLAGS", "")
    # Later releases have no such flag, and would abort.
    if importlib.metadata.version("jaxlib").startswith("0.10.") and "fusion_emitters" not in flags:
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {flags}"
