"""Batches from arrays in memory."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxtrain._base import check_count
from jaxtrain._model import signature
from jaxtrain.data._batches import as_batch, check_rounding, checksum, count_rows
from jaxtrain.data._sources import Lazy, Population, Resident, Rng, Stream, in_batches

_MOST_RESIDENT_BYTES = 2 * 2**30
_MOST_FEATURES_PER_ARRAY = 64


def arrays(
    data: Any, batch_size: int = 32, *, shuffle: bool = True, resident: bool | None = None
) -> Resident | Stream:
    """Make batches from a pytree of arrays that share their first axis.

    An epoch uses every row once, so its last batch may be short.

    Args:
        data: Usually a dict of arrays, each of shape (rows, ...).
        batch_size: Rows in a step, over all devices.
        shuffle: Use a new order in each training epoch. Evaluation never shuffles.
        resident: Keep the data on the device, and run many steps in each call. By default that
            is done for up to 2 GiB. The batches are the same either way, but only with False
            may a callback edit the arrays.

    Examples:
        >>> jt.data.arrays({"x": np.zeros((100, 3)), "y": np.zeros(100)}, batch_size=32)
        <4 batches an epoch, gathered on the device>
    """
    check_count("batch_size", batch_size)
    data = as_batch(data, "data")
    check_rounding(data, "data")
    rows = count_rows(data)
    steps = -(-rows // batch_size)
    if resident is None:
        resident = sum(x.nbytes for x in jax.tree.leaves(data)) <= _MOST_RESIDENT_BYTES

    def order(rng: Rng) -> np.ndarray:
        indices = np.arange(rows, dtype=np.int32)
        return rng.permutation(indices) if shuffle and rng is not None else indices

    def describe() -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path(data)
        return {
            "batch_size": batch_size,
            "shuffle": shuffle,
            "arrays": ", ".join(f"{jax.tree_util.keystr(p)} {signature(x)}" for p, x in leaves),
            "checksum": checksum(data),
        }

    def batches(rng: Rng) -> Iterator[Any]:
        for indices in np.split(order(rng), range(batch_size, rows, batch_size)):
            yield Lazy(len(indices), partial(_take_within, data, indices), indices)

    if resident:
        return Resident(
            data=data,
            gather=take_rows,
            plan=lambda rng: in_batches(order(rng), batch_size),
            steps=steps,
            describe=describe,
            population=lambda: _population(data),
        )
    return Stream(
        batches=batches, example=lambda: next(batches(None)), steps=steps, describe=describe
    )


def take_rows(data: Any, indices: Any) -> Any:
    return jax.tree.map(lambda x: x[indices], data)


def _take_within(data: Any, indices: np.ndarray, places: np.ndarray) -> Any:
    return take_rows(data, indices[places])


def _population(data: Any) -> Population:
    indices = np.arange(count_rows(data), dtype=np.int32)
    named = data if isinstance(data, Mapping) else {}
    columns = {str(key): x for key, x in named.items() if getattr(x, "ndim", 0) == 1}

    def features(rows: np.ndarray) -> np.ndarray:
        parts = [np.real(x[rows]).reshape(len(rows), -1) for x in jax.tree.leaves(data) if x.size]
        return np.hstack([x[:, :: -(-x.shape[1] // _MOST_FEATURES_PER_ARRAY)] for x in parts])

    return Population(
        indices=indices,
        fields={name: x.view for name, x in ({"time": indices} | columns).items()},
        features=features,
        own=lambda labels: labels(data) if callable(labels) else labels,
        hint="Your own labels, one a row, or a function of the arrays will also do.",
    )
