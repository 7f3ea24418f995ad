"""How much memory does `jaxtrain forecast train` need for a long CSV file of many series?"""

import argparse
import tempfile
from pathlib import Path

import harness
import numpy as np


def write_series(file: Path, count: int, length: int) -> None:
    """Write hourly random walks with a daily cycle, a row a point."""
    rng, hours = np.random.default_rng(0), np.arange(length)
    times = (np.datetime64("2024-01-01T00:00") + hours.astype("m8[h]")).astype(str).tolist()
    with file.open("w") as out:
        out.write("unique_id,ds,y\n")
        for series in range(count):
            values = 100 + rng.normal(size=length).cumsum() + 9 * np.sin(2 * np.pi * hours / 24)
            rows = zip(times, values.tolist(), strict=True)
            out.writelines(f"s{series},{time},{value:.3f}\n" for time, value in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=10_000)
    parser.add_argument("--length", type=int, default=1_000)
    flags, more = parser.parse_known_args()  # Any others go to `forecast train`.
    with tempfile.TemporaryDirectory() as folder:
        write_series(Path(folder, "series.csv"), flags.series, flags.length)
        command = ["forecast", "train", "series.csv", "--horizon", "48", "--out", "run", *more]
        harness.peak_memory(command, folder)


if __name__ == "__main__":
    main()
