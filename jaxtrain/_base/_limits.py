"""Refusing at once what could not be done. docs/limits.md lists the limits."""

import contextlib
import sys
from pathlib import Path

from jaxtrain._base._errors import InputError, check_count

# What a container may use, under version 2 and version 1 of Linux's control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_NOT_WORTH_CHECKING = 50_000_000


def check_limit(name: str, value: int, most: int, *, minimum: int = 1) -> None:
    """Raise unless the option `name` is a whole number from `minimum` to `most`."""
    check_count(name, value, minimum)
    if value > most:
        flag = f"--{name.replace('_', '-')}"
        raise InputError(f"{name} can be at most {most:,}; got {value:,}. Give a smaller {flag}.")


def check_memory(needed: float, what: str, mend: str) -> None:
    """Raise if `needed` bytes can't be had. Give a low estimate, so as to refuse nothing else."""
    if needed > _NOT_WORTH_CHECKING and needed > (free := memory_at_hand()):
        raise InputError(
            f"{what} would take over {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB "
            f"are free. {mend}"
        )


def memory_at_hand() -> int:
    """Return how many more bytes this process could use."""
    import psutil

    own = psutil.Process().memory_info()
    free = [psutil.virtual_memory().available + psutil.swap_memory().free]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # There is no such limit.
            free.append(int(Path(file).read_text()) - own.rss)
    if sys.platform == "linux":
        import resource

        limits = (resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        used = (own.vms, own.data)
        free += [most - taken for most, taken in zip(limits, used, strict=True) if most >= 0]
    return max(min(free), 0)
