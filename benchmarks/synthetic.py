"""Made-up series and lines, for the benchmarks that need a size rather than real data."""

import shutil
from pathlib import Path

import numpy as np

_TEXT = "the quick brown fox jumps over the lazy dog"
_MOST_DRAWN = 200


def write_series(file: Path, count: int, length: int) -> Path:
    """Write hourly random walks with a daily cycle, a row a point."""
    rng, hours = np.random.default_rng(0), np.arange(length)
    times = (np.datetime64("2024-01-01T00:00") + hours.astype("m8[h]")).astype(str).tolist()
    with file.open("w") as out:
        out.write("unique_id,ds,y\n")
        for series in range(count):
            values = 100 + rng.normal(size=length).cumsum() + 9 * np.sin(2 * np.pi * hours / 24)
            rows = zip(times, values.tolist(), strict=True)
            out.writelines(f"s{series},{time},{value:.3f}\n" for time, value in rows)
    return file


def write_short_series(file: Path, count: int) -> Path:
    """Write a month of daily sales for each of many items, a row a point."""
    import pyarrow as pa
    import pyarrow.csv

    rng, days = np.random.default_rng(0), np.arange("2024-01-01", "2024-01-31", dtype="M8[D]")
    week = 1 + 0.2 * np.sin(2 * np.pi * np.arange(len(days)) / 7)
    values = rng.uniform(20, 200, (count, 1)) * week + rng.normal(0, 3, (count, len(days)))
    ids = pa.array([f"item{n}" for n in range(count)]).take(np.arange(count).repeat(len(days)))
    table = pa.table({"unique_id": ids, "ds": np.tile(days, count), "y": values.round(2).ravel()})
    pyarrow.csv.write_csv(table, file)
    return file


def write_lines(folder: Path, count: int) -> list[Path]:
    """Write line images beside their transcriptions, and return the images."""
    import jaxtrain as jt

    # Drawing is slow, and a copy costs training as much as a new line would.
    drawn = jt.ocr.synth([_TEXT], folder / "drawn", count=min(count, _MOST_DRAWN))
    (folder / "lines").mkdir()
    for number in range(count):
        for suffix in (".png", ".gt.txt"):
            source = drawn[number % len(drawn)].with_suffix(suffix)
            shutil.copyfile(source, folder / "lines" / f"{number}{suffix}")
    return [folder / "lines" / f"{number}.png" for number in range(count)]
