"""Does a run that is killed at random moments end exactly like one that is not?

Each job is run once undisturbed. It is then run again and again with `--resume`, and sent SIGKILL
at a random moment of each start, until it finishes and is compared.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import harness
import numpy as np

import jaxtrain as jt
from jaxtrain._run._folder import RunFolder
from jaxtrain._run._run import read_snapshot
from jaxtrain.data._batches import checksum


def forecasting(folder: Path) -> list[str]:
    """With a refit, a calibration, a moving average and an anchor."""
    rng, steps = np.random.default_rng(0), np.arange(1500)[:, None]
    waves = np.sin(steps / rng.uniform(2, 9, 12)) + rng.normal(0, 0.2, (len(steps), 12))
    np.savetxt(folder / "waves.csv", waves, delimiter=",")
    line = "forecast train waves.csv --horizon 12 --model nbeats --gradient scott --strata series"
    sizes = (
        "--epochs 24 --patience 24 --batch-size 32 --model-option width=48 --model-option blocks=2"
    )
    return f"{line} {sizes}".split()


def recognition(folder: Path) -> list[str]:
    """With augmentation and dropout."""
    rng = random.Random(0)
    text = ["".join(rng.choices("etaoinshr  ", k=14)).strip() or "a" for _ in range(160)]
    jt.ocr.synth(text, folder / "lines")
    spec = "[1,32,0,1 Cr3,3,8 Do0.1,2 Mp2,2 S1(1x0)1,3 Lbx24 Do0.1]"
    return ["ocr", "train", "lines", "--spec", spec, "--epochs", "24", "--batch-size", "4"]


JOBS = {"forecast": forecasting, "ocr": recognition}


def run(words: list[str], folder: Path, out: str, seconds: float | None = None) -> bool:
    """Start or resume a run, and say whether it finished before it was to be killed."""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", "jaxtrain", *words, "--out", out, "--resume"]
    try:
        done = subprocess.run(
            command, cwd=folder, env=os.environ | cache, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:  # It has been sent SIGKILL.
        return False
    if done.returncode:
        sys.exit(f"A run failed:\n{done.stderr.decode()}")
    return True


def fingerprint(path: Path) -> list[Any]:
    """Every array, the counters and the history file, and the same of any refit."""
    snapshot = read_snapshot(RunFolder(path))
    assert snapshot is not None
    arrays = checksum([snapshot.latest, snapshot.best, snapshot.trainer])
    files = [x.read_bytes() for x in (path / "history.jsonl", *path.glob("calibration.json"))]
    refit = [fingerprint(x) for x in path.glob("refit")]
    return [arrays, json.dumps(snapshot.progress.as_data()), files, refit]


def progress(path: Path) -> list[Any]:
    return [(x, x.stat().st_mtime_ns) for x in sorted(path.glob("**/history.jsonl"))]


def measure(job: str, flags: argparse.Namespace) -> dict[str, Any]:
    rng = random.Random(flags.seed)
    counts = dict.fromkeys(["kills", "while training", "runs", "identical"], 0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = JOBS[job](folder)
        run(words, folder, "cold")
        started = time.perf_counter()
        run(words, folder, "whole")
        seconds, expected = time.perf_counter() - started, fingerprint(folder / "whole")
        while counts["kills"] < flags.kills:
            counts["runs"] += 1
            out = folder / f"run-{counts['runs']}"
            while True:
                moment, before = rng.uniform(0.15, 0.8) * seconds, progress(out)
                if run(words, folder, out.name, moment if counts["kills"] < flags.kills else None):
                    break
                counts["kills"] += 1
                counts["while training"] += progress(out) != before
            counts["identical"] += fingerprint(out) == expected
            print(job, counts, file=sys.stderr, flush=True)
    return {"job": job, **counts}


def main() -> None:
    parser = harness.parser(__doc__, list(JOBS), data=False, peer=False)
    parser.add_argument("--kills", type=int, default=25, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    rows = [measure(job, flags) for job in flags.only]
    harness.report(
        [{"resumed runs": row.pop("runs")} | row for row in map(dict, rows)], ["job"], flags.json
    )
    sys.exit(any(row["identical"] < row["runs"] for row in rows))


if __name__ == "__main__":
    main()
