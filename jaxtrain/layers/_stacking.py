"""Finding the leading axes along which `nnx.vmap` or `nnx.scan` has stacked a network's layers.

Flax keeps no record of them. But most layers say how many axes their weight has, and whatever is
stacked together starts with the same axes.
"""

import itertools
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxtrain._model import LinenModule, stored
from jaxtrain.layers._conformer import GatedConvolution
from jaxtrain.layers._norms import BatchNorm, GroupNorm
from jaxtrain.layers._recurrent import GRU, LSTM

Path = tuple[Any, ...]
_NORMS = (nnx.LayerNorm, nnx.RMSNorm, nnx.BatchNorm, nnx.GroupNorm, BatchNorm, GroupNorm)


def stacked_axes_of(root: nnx.Module) -> dict[int, int]:
    """Return how many leading axes of each module's variables count layers, by the module's id."""
    modules: dict[Path, nnx.Module] = dict(nnx.iter_modules(root))
    stated_below: dict[Path, list[int]] = {path: [] for path in modules}
    for path, module in modules.items():
        count = _stated_axes(module)
        if count is not None:
            for holder in (path, *_around(path, modules)):
                stated_below[holder].append(count)

    counts: dict[Path, int] = {}
    for path in sorted(modules, key=len):
        outer = _around(path, modules)
        shapes = [jnp.shape(x.get_value()) for x in stored(modules[path]).values()]
        if stated_below[path]:
            most = min(stated_below[path])
        elif not outer or any(isinstance(modules[x], LinenModule) for x in outer):
            most = 0  # The whole network is not scanned over, and Linen slices what it is given.
        else:
            most = max([2, *map(len, shapes)]) - 2  # Its largest weight is at least a matrix.
        own = min(most, _shared_axes(shapes))
        counts[path] = max([own, *(counts[x] for x in outer)])
    return {id(modules[path]): count for path, count in counts.items()}


def _around(path: Path, modules: dict[Path, nnx.Module]) -> list[Path]:
    return [path[:length] for length in range(len(path)) if path[:length] in modules]


def _stated_axes(layer: Any) -> int | None:
    """Return how many more axes a known layer's weight has than it has in a single layer."""
    if isinstance(layer, nnx.Linear | GatedConvolution):
        name, own = "kernel", 2
    elif isinstance(layer, nnx.LinearGeneral):
        name, own = "kernel", len((*layer.batch_axis, *layer.in_features, *layer.out_features))
    elif isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        name, own = "kernel", len(layer.kernel_size) + 2
    elif isinstance(layer, nnx.Einsum):
        name, own = "kernel", len(layer.kernel_shape)
    elif isinstance(layer, nnx.Embed):
        name, own = "embedding", 2
    elif isinstance(layer, LSTM | GRU):
        name, own = "input_kernel", 3
    elif isinstance(layer, _NORMS):
        name, own = "scale", 1
    else:
        return None
    weight = vars(layer).get(name)
    if not isinstance(weight, nnx.Variable) or weight.get_value() is None:
        return None
    return max(jnp.ndim(weight.get_value()) - own, 0)


def _shared_axes(shapes: list[tuple[int, ...]]) -> int:
    """Count the leading axes in which all these shapes agree."""
    shared = itertools.takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes, strict=False))
    return len(list(shared))
