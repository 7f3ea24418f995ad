"""What does the default forecaster cost on one series of 144 months, cold and when run again?

Such a run is mostly compiling. Times are CPU-seconds, with no compilation cache on disk.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from peers.usage import gigabytes

MONTHS, HORIZON = 144, 12


def series(seed: int) -> pd.DataFrame:
    steps, noise = np.arange(MONTHS), np.random.default_rng(seed).normal(size=MONTHS)
    values = 100 + steps + 10 * np.sin(np.pi * steps / 6) + noise
    return pd.DataFrame({"ds": pd.date_range("2010-01-01", periods=MONTHS, freq="MS"), "y": values})


def command(folder: Path) -> float:
    series(0).to_csv(folder / "series.csv", index=False)
    words = f"-m jaxtrain forecast train series.csv --horizon {HORIZON} --out run --overwrite"
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *words.split()], cwd=folder, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def in_this_process(count: int) -> None:
    """Train and predict, each time on another series and with another seed."""
    start = time.process_time()
    import jax

    import jaxtrain as jt

    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda x, *_, **__: events.append(x))
    for number in range(1, count + 1):
        data = series(number)
        jt.forecast.train(data, horizon=HORIZON, seed=number, progress=False).predict(data)
        seconds, start = time.process_time() - start, time.process_time()
        compiled = sum(x.endswith("backend_compile_duration") for x in events)
        if number <= 2 or number % 5 == 0:
            memory = gigabytes("VmRSS")
            print(f"Run {number}: {seconds:.1f} s, {compiled} programs compiled, {memory:.2f} GB")
        events.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", type=int, default=3, help="how often to run the command")
    parser.add_argument("--trainings", type=int, default=50, help="how many in one process")
    flags = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(flags.commands):
            print(f"jaxtrain forecast train: {command(Path(folder)):.1f} s", flush=True)
    in_this_process(flags.trainings)


if __name__ == "__main__":
    main()
