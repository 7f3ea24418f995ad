"""How much memory does `jaxtrain ocr train` need for a large set of lines?"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import harness

import jaxtrain as jt

TEXT = "the quick brown fox jumps over the lazy dog"
DRAWN = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=100_000)
    flags, more = parser.parse_known_args()  # Any others go to `ocr train`.
    with tempfile.TemporaryDirectory() as folder:
        # Drawing is slow, and a copy costs training as much as a new line would.
        drawn = jt.ocr.synth([TEXT], Path(folder, "drawn"), count=DRAWN)
        Path(folder, "lines").mkdir()
        for number in range(flags.lines):
            for suffix in (".png", ".gt.txt"):
                source = drawn[number % DRAWN].with_suffix(suffix)
                shutil.copyfile(source, Path(folder, "lines", f"{number}{suffix}"))
        os.environ["XDG_CACHE_HOME"] = folder
        harness.peak_memory(
            ["ocr", "train", "lines", "--out", "run", "--epochs", "1", *more], folder
        )


if __name__ == "__main__":
    main()
