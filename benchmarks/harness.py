"""What the benchmark scripts share: their flags, their peers' environments and their output."""

import argparse
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
import venv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

HERE = Path(__file__).resolve().parent


def parser(
    description: str | None, parts: Sequence[str], *, data: bool = True, peer: bool = True
) -> argparse.ArgumentParser:
    """Return the flags that every benchmark has."""
    flags = argparse.ArgumentParser(description=description)
    if data:
        usual = os.environ.get("JAXTRAIN_DATA")
        flags.add_argument(
            "--data", type=Path, default=usual, required=not usual, help="the data folder"
        )
    flags.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    flags.add_argument("--json", type=Path, help="also write the results to this file")
    if peer:
        flags.add_argument("--no-peer", action="store_true", help="leave out the other library")
        flags.add_argument(
            "--peers", type=Path, default=HERE / ".peers", help="the folder for peers' environments"
        )
    return flags


def peer_environment(folder: Path, *requirements: str) -> Path:
    """Return the `bin` folder of a peer's own environment, which is installed on first use."""
    done = folder / "installed"
    if not done.exists():
        venv.create(folder, with_pip=True)
        install = [folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements]
        subprocess.run(install, check=True, stdout=sys.stderr)
        done.touch()
    return folder / "bin"


def peak_memory(arguments: Sequence[str], folder: str) -> None:
    """Run a jaxtrain command in `folder`, and print the most memory that it held."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "jaxtrain", *arguments], cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The command failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Peak memory {peak / 1e9:.2f} GB, in {time.perf_counter() - start:.0f} s.")


def covered(spans: Sequence[tuple[float, float]]) -> float:
    """Return the time that lies within any of these spans, which may overlap."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def machine() -> dict[str, Any]:
    import jax

    from jaxtrain._core._devices import usable_cores

    cores = usable_cores()
    versions = {name: importlib.metadata.version(name) for name in ("jaxtrain", "jax", "flax")}
    device = jax.devices()[0].device_kind
    return {"device": device, "cores": cores, "python": platform.python_version(), **versions}


def report(
    rows: list[dict[str, Any]], keys: list[str], file: Path | None, *, saved: Any = None
) -> None:
    """Print the means of the rows that share their `keys`, and write them, or `saved`, as JSON."""
    groups = pd.DataFrame(rows).drop(columns="seed", errors="ignore").groupby(keys, sort=False)
    table = groups.mean().assign(runs=groups.size())
    print(table.to_string(float_format="{:.4g}".format, na_rep=""))
    print(", ".join(f"{name} {value}" for name, value in machine().items()))
    if file is not None:
        file.write_text(json.dumps({"machine": machine(), "runs": saved or rows}, indent=1))
