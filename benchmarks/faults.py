"""Does a run that is killed at random moments end exactly like one that is not?

Each job is run once undisturbed. It is then run again and again with `--resume`, and sent SIGKILL
at a random moment of each start, until it finishes and is compared.

With `--shard`, the state is split over two processes on 127.0.0.1, with two CPU devices each. One
of them is killed, and the other up to a second later.
"""

import argparse
import json
import os
import random
import socket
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
# Between processes on a CPU, a sharded step spends most of its time on messages.
SHORTER = {"forecast": "--epochs 8 --steps-per-epoch 4", "ocr": "--epochs 6 --batch-size 32"}


def run(words: list[str], folder: Path, out: str, seconds: float | None = None) -> bool:
    """Start or resume a run, and say whether it finished before it was to be killed."""
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", "jaxtrain", *words, "--out", out, "--resume"]
    commands = [command]
    if "--shard" in words:
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        command += ["--coordinator", free_address(), "--num-processes", "2"]
        commands = [[*command, "--process-id", me] for me in random.sample("01", 2)]
    with (folder / "log").open("w") as log:
        options: dict[str, Any] = {"cwd": folder, "env": environment, "stdout": log, "stderr": log}
        first, *others = (subprocess.Popen(each, **options) for each in commands)
    try:
        statuses = [first.wait(seconds), *(process.wait() for process in others)]
    except subprocess.TimeoutExpired:
        return False
    finally:
        first.kill()
        for process in others:
            time.sleep(random.random())
            process.kill()
        for process in (first, *others):
            process.wait()
    if any(statuses):
        sys.exit(f"A run failed:\n{(folder / 'log').read_text()}")
    return True


def free_address() -> str:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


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
        if flags.shard:
            words += ["--shard", *SHORTER[job].split()]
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
    parser.add_argument("--shard", action="store_true", help="split the state over two processes")
    flags = parser.parse_args()
    rows = [measure(job, flags) for job in flags.only]
    harness.report(
        [{"resumed runs": row.pop("runs")} | row for row in map(dict, rows)], ["job"], flags.json
    )
    sys.exit(any(row["identical"] < row["runs"] for row in rows))


if __name__ == "__main__":
    main()
