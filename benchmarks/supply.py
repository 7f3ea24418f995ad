"""How many augmented lines a second can the host make, on one core and on more? Linux only.

An accelerator trains no faster than this. Lines are 48 by 800 pixels, in batches of 32.
"""

import argparse
import os
import time

import numpy as np

from jaxtrain.data import epoch_rng
from jaxtrain.ocr._augmenters import Augmenters
from jaxtrain.ocr._batches import training_batches

BATCH, LATE_EPOCH = 32, 10  # By then, the most lines are augmented.


def lines_a_second(count: int, augmenters: Augmenters) -> float:
    images = np.random.default_rng(0).integers(256, size=(count, 48, 800, 1), dtype=np.uint8)
    labels = [np.ones(50, int)] * count
    source = training_batches(list(images), labels, BATCH, augmenters=augmenters)
    start = time.perf_counter()
    for batch in source.batches(epoch_rng(0, LATE_EPOCH)):
        batch.take(np.arange(batch.rows))
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one batch, as a check")
    count = BATCH if parser.parse_args().quick else 64 * BATCH
    cores = sorted(os.sched_getaffinity(0))
    for used in (2**power for power in range(len(cores).bit_length())):
        os.sched_setaffinity(0, cores[:used])
        with Augmenters(used) as augmenters:
            lines_a_second(BATCH, augmenters)  # To start them.
            low, median, high = sorted(lines_a_second(count, augmenters) for _ in range(3))
        print(f"{used:3} cores: {median:,.0f} lines a second ({low:,.0f} to {high:,.0f})")


if __name__ == "__main__":
    main()
