"""Draw the ratios in the JSON files that the speed benchmarks wrote."""

import argparse
import json
from pathlib import Path

import race
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the image to write")
    flags = parser.parse_args()
    table = race.ratios([x for file in flags.files for x in json.loads(file.read_text())["runs"]])
    figure = Figure(figsize=(8, 0.55 * len(table) + 1), layout="constrained")
    axes = figure.subplots()
    kinds = {"whole": "Whole command, with compiling", "steady": "Once compiled"}
    for shift, (kind, label) in zip((-0.2, 0.2), kinds.items(), strict=True):
        places = [place + shift for place in range(len(table))]
        bars = axes.barh(places, table[kind] - 1, 0.38, left=1, label=label)
        axes.bar_label(bars, [f"{x:.3g}×" * (x == x) for x in table[kind]], padding=3, fontsize=8)
    axes.set_yticks(range(len(table)), [f"{job}, beside {side}" for job, side in table.index])
    axes.set(xscale="log", xlabel="How many times as fast jaxtrain is", xlim=(0.5, 50))
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20], map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(flags.out, dpi=110)


if __name__ == "__main__":
    main()
