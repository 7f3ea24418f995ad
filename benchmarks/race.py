"""Timing jaxtrain and its peer in turn, each in a new process with an empty cache."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import harness
import pandas as pd
from huggingface_hub.constants import HF_HOME

Rows = Iterator[dict[str, Any]]
"""Each has a `job`, a `side` and figures. `rate` is in the job's own unit, once compiled."""

OURS = "jaxtrain"
JAXTRAIN = (sys.executable, harness.HERE / "probe.py")
# jaxtrain's command line sets glibc up like this. It speeds PyTorch up too, so every side gets it.
_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": "1073741824",
}
_LIMIT = """
import time, jax, numpy as np
x, square = jax.device_put(np.ones((2048, 2048), "float32")), jax.jit(lambda x: x @ x)
ends = [(square(x).block_until_ready(), time.time())[1] for _ in range(12)]
print(2 * 2048**3 / np.diff(ends).min())
"""


def parser(description: str | None, parts: Sequence[str], **has: bool) -> argparse.ArgumentParser:
    flags = harness.parser(description, parts, **has)
    flags.add_argument("--runs", type=int, default=3, help="how often to run each side")
    flags.add_argument(
        "--quick", action="store_true", help="one tiny run, without peers or data, as a check"
    )
    return flags


def measure(*command: object, folder: Path | None = None) -> dict[str, Any]:
    """Run a command, and return its time, with the `probe.json` that it wrote.

    It runs in a new folder, which also holds its caches. Give one to use them again. Downloads are
    kept where they always are.
    """
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        folder = folder or Path(scratch)
        environment = os.environ | _ALLOCATOR | {"XDG_CACHE_HOME": str(folder), "HF_HOME": HF_HOME}
        environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
        for setting in ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"):
            environment.pop(setting, None)
        start, words = time.time(), list(map(str, command))
        before = os.times()
        done = subprocess.run(words, cwd=folder, env=environment, stdout=log, stderr=log)
        seconds, after = time.time() - start, os.times()
        if done.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(words)} failed:\n{log.read()[-3000:]}")
        seen = json.loads((folder / "probe.json").read_text())
    used = after.children_user + after.children_system
    used -= before.children_user + before.children_system
    return {"started": start, "total s": seconds, "CPU s": used} | seen


def row(job: str, side: str, seen: Mapping[str, Any], per_epoch: float = 0) -> dict[str, Any]:
    """Keep the figures. With `per_epoch`, the rate is that of all epochs after the first."""
    kept = {
        x: seen[x] for x in ("total s", "compile s", "rate", "peak GB", "versions") if x in seen
    }
    if per_epoch:
        first, *later = seen["epoch_ends"]
        kept["rate"] = per_epoch * len(later) / (later[-1] - first)
    if per_epoch and seen.get("cpu_at_ends"):  # For a busy machine. It leaves out worker processes.
        first, *later = seen["cpu_at_ends"]
        kept["a CPU s"] = per_epoch * len(later) / (later[-1] - first)
    return {"job": job, "side": side} | kept


def run(flags: argparse.Namespace, parts: Mapping[str, Callable[..., Rows]]) -> None:
    """Run the parts and report. A row's `flop`, for one unit, becomes a share of the limit."""
    flags.no_peer = flags.quick or getattr(flags, "no_peer", False)
    limit = float(subprocess.check_output([sys.executable, "-c", _LIMIT]))
    rows = []
    for name in flags.only:
        for _ in range(1 if flags.quick else flags.runs):
            for found in parts[name](flags):
                if "flop" in found:
                    found["% of limit"] = 100 * found.pop("flop") * found["rate"] / limit
                rows.append(found)
                print(found, file=sys.stderr, flush=True)
    machine = harness.machine() | {"matrix GFLOP/s": round(limit / 1e9)}
    machine |= {name: x for found in rows for name, x in found.pop("versions", {}).items()}
    groups = pd.DataFrame(rows).groupby(["job", "side"], sort=False)
    print(groups.agg(_median_and_range).to_string())
    if len(table := ratios(rows)):
        print(table.to_string(float_format="{:.3g}".format, na_rep=""))
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    if flags.json is not None:
        flags.json.write_text(json.dumps({"machine": machine, "runs": rows}, indent=1))


def ratios(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Return how many times as fast jaxtrain's median is as each peer's."""
    medians = pd.DataFrame(rows).groupby(["job", "side"], sort=False).median()
    medians = medians.reindex(columns=["total s", "rate"])
    sides = medians.index.get_level_values("side")
    ours = medians[sides == OURS].droplevel("side")
    relative = medians[~sides.str.startswith(OURS)].div(ours, level="job")
    return pd.DataFrame({"whole": relative["total s"], "steady": 1 / relative["rate"]}).dropna(
        how="all"
    )


def _median_and_range(values: pd.Series) -> str:
    if values.isna().all():
        return ""
    return f"{values.median():.4g} ({values.min():.4g}-{values.max():.4g})"
