"""A process's own memory. Both sides of a benchmark use this, so it needs no package."""

import math
from pathlib import Path


def gigabytes(field: str = "VmHWM") -> float:
    """Return the peak so far or, for `VmRSS`, the present size. NaN except on Linux.

    `getrusage` would count whatever the parent held when it started this process.
    """
    if not (status := Path("/proc/self/status")).exists():
        return math.nan
    return int(status.read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e9
