"""Weights that follow from a tensor's name and shape, so that no large file need be stored."""

import math
import zlib

import numpy as np


def seeded_tensor(name, shape):
    """Return values that keep each layer's output near the size of its input."""
    if name.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    # A bit generator's own output is the same in every release of NumPy.
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(math.prod(shape))
    values = np.float32((bits >> np.uint64(40)) / 2**23 - 1).reshape(shape)
    if len(shape) > 1:
        return values * np.float32(math.sqrt(3 / math.prod(shape[1:])))
    if name.endswith("running_var"):
        return (4 if ".rep_dw.bn." in name else 1) * (1 + values / 2)
    if name.endswith("weight"):
        return 1 + values / 2
    return values / 4
