"""Peak memory of pretraining on Parquet and Arrow files of two sizes.

    python benchmarks/streaming.py FOLDER [--millions 4 40]

Each file has random walks of 2,000 steps. Each run is a process of its own, which reads one file
and trains `dlinear` on it for 200 steps.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

LENGTH, SERIES_AT_ONCE = 2000, 500
KINDS = ("long.parquet", "lists.parquet", "lists.arrow")


def piece(kind: str, first: int) -> pa.Table:
    walks = np.random.default_rng(first).normal(size=(SERIES_AT_ONCE, LENGTH)).cumsum(1)
    ids = first + np.arange(SERIES_AT_ONCE)
    if kind.startswith("lists"):
        return pa.table({"item_id": ids, "target": list(walks.astype(np.float32))})
    hours = np.datetime64("2020-01-01T00:00:00") + 3600 * np.arange(LENGTH)
    columns = {"unique_id": ids.repeat(LENGTH), "ds": np.tile(hours, len(ids)), "y": walks.ravel()}
    return pa.table(columns)


def write(path: Path, millions: int) -> None:
    new = pa.ipc.new_stream if path.suffix == ".arrow" else pq.ParquetWriter
    with new(path, piece(path.name, 0).schema) as writer:
        for first in range(0, millions * 10**6 // LENGTH, SERIES_AT_ONCE):
            writer.write_table(piece(path.name, first))


def measure(path: Path) -> tuple[float, float]:
    """Return the peak of resident memory in MB, and the CPU-seconds before the first step."""
    import jaxtrain as jt

    pretrain, started, times = jt.forecast.pretrain, time.process_time(), []
    pretrain(
        path,
        model="dlinear",
        horizon=16,
        context=128,
        steps=200,
        workdir=path.with_name("run"),
        overwrite=True,
        progress=False,
        on_step=lambda _: times.append(time.process_time()),
    )
    # Unlike `getrusage`, this leaves out what the parent process had.
    status = dict(x.split(":", 1) for x in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6, times[0] - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--millions", type=int, nargs="+", default=[4, 40], help="Of points.")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for kind in KINDS:
        for millions in arguments.millions:
            path = arguments.folder / kind
            write(path, millions)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak, seconds = pool.submit(measure, path).result()
            print(
                f"{kind:14} {millions:4} million points  {peak:6.0f} MB  {seconds:5.1f} s",
                flush=True,
            )
            path.unlink()


if __name__ == "__main__":
    main()
