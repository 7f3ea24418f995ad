"""What do ten times the series, or ten times the lines, cost in time and memory?

Rates are in steps a second for series, and in lines a second. `load s` is the time before the
first step is sent. `growth GB` is what the last three quarters of the epochs add to the memory.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import race
import synthetic

# With so little to compute, whatever the host does for each line shows.
TINY = "[1,48,0,1 Mp4,8 S1(1x0)1,3]"


def figures(job: str, size: int, seen: dict[str, Any], per_epoch: int) -> dict[str, Any]:
    memory = seen["memory"]
    return race.row(job, f"{race.OURS}, {size:,}", seen, per_epoch) | {
        "load s": seen["loop_starts"][0] - seen["started"],
        "growth GB": memory[-1] - memory[len(memory) // 4],
    }


def series(flags: argparse.Namespace) -> race.Rows:
    counts, epochs = ([4], 2) if flags.quick else ([flags.series, 10 * flags.series], 40)
    settings = f"--model feedforward --horizon 48 --epochs {epochs} --steps-per-epoch 500"
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            data = synthetic.write_series(Path(folder, "series.csv"), count, 1000)
            command = ("forecast", "train", data, "--out", "run", "--quit", "fixed")
            seen = race.measure(*race.JAXTRAIN, *command, *settings.split())
        yield figures("series", count, seen, 500)


def short_series(flags: argparse.Namespace) -> race.Rows:
    """The network is small and trains briefly, so that reading and scaling show."""
    for count in [40] if flags.quick else [flags.short_series, 10 * flags.short_series]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            data = synthetic.write_short_series(folder / "sales.csv", count)
            settings = ("--horizon", 7, "--model", "dlinear", "--epochs", 3)
            commands = {
                "train": (data, "--out", "run", *settings),
                "predict": ("run", data, "--out", "forecast.csv"),
            }
            for job, arguments in commands.items():
                seen = race.measure(*race.JAXTRAIN, "forecast", job, *arguments, folder=folder)
                row = race.row(f"short series, {job}", f"{race.OURS}, {count:,}", seen)
                yield row | {"CPU s": seen["CPU s"]}


def lines(flags: argparse.Namespace) -> race.Rows:
    """Each size sees as many lines in all, and validates on a hundredth of an epoch's."""
    sizes = {8: 2} if flags.quick else {flags.lines: 30, 10 * flags.lines: 3}
    for count, epochs in sizes.items():
        with tempfile.TemporaryDirectory() as folder:
            held_out = count // 100 + 1
            synthetic.write_lines(Path(folder), count + held_out)
            settings = f"--epochs {epochs} --quit fixed --batch-size 32 --no-augment --out run"
            command = ("ocr", "train", Path(folder, "lines"), "--spec", TINY, *settings.split())
            share = count / (count + held_out)
            seen = race.measure(*race.JAXTRAIN, *command, "--partition", share)
        yield figures("lines", count, seen, count)


def main() -> None:
    parts = {"series": series, "short-series": short_series, "lines": lines}
    parser = race.parser(__doc__, list(parts), data=False, peer=False)
    parser.add_argument("--series", type=int, default=1000, help="of 1,000 points, at first")
    parser.add_argument("--short-series", type=int, default=100_000, help="of 30 points, at first")
    parser.add_argument("--lines", type=int, default=1500, help="at first")
    race.run(parser.parse_args(), parts)


if __name__ == "__main__":
    main()
