"""Checking that a pytree is a batch, and summing it up for the run's configuration."""

import zlib
from typing import Any

import jax
import numpy as np

from jaxtrain._base import LOG, InputError, InputTypeError, some
from jaxtrain._parallel import whole_array

_VALUES_TO_SAMPLE = 2**20


def as_batch(tree: Any, what: str) -> Any:
    """Return `tree` with NumPy leaves that JAX can hold, all with the same number of rows."""

    def convert(path: tuple, leaf: Any) -> np.ndarray:
        array = leaf if isinstance(leaf, np.ndarray) else np.asarray(leaf)
        _check_leaf(array, f"{what}{jax.tree_util.keystr(path)}")
        return array

    batch = jax.tree.map_with_path(convert, tree, is_leaf=_is_list_of_numbers)
    check_rows(batch, what)
    return batch


def can_go_as_it_is(batch: Any) -> bool:
    """A quick look, for each step, at whether JAX would take a batch's values unchanged."""
    for leaf in jax.tree.leaves(batch):
        if isinstance(leaf, np.ndarray):
            if leaf.dtype.kind not in "fcb" and not (leaf.dtype.kind in "iu" and _fits(leaf)):
                return False
        elif not isinstance(leaf, jax.Array):
            return False
    return True


def check_rows(batch: Any, what: str) -> None:
    """Raise unless all arrays, which may be traced, have the same rows on their first axis."""
    rows = {}
    for path, leaf in jax.tree.leaves_with_path(batch):
        name = jax.tree_util.keystr(path)
        if leaf.ndim == 0:
            raise InputError(
                f"{what}{name} is a scalar. Every array needs the rows on its first axis."
            )
        rows[name] = len(leaf)
    if len(set(rows.values())) > 1:
        listing = some((f"{name} has {count}" for name, count in rows.items()), 10)
        raise InputError(f"All arrays in {what} must have the same number of rows: {listing}.")
    if not any(rows.values()):
        raise InputError(f"{what} has no rows.")


def check_rounding(batch: Any, what: str) -> None:
    """JAX holds float64 as float32, which ruins values with a large offset, such as times."""
    for path, leaf in jax.tree.leaves_with_path(batch):
        if leaf.dtype.kind != "f" or jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype:
            continue
        step = 1 + leaf.size // _VALUES_TO_SAMPLE
        sample = leaf[:: min(step, max(len(leaf) // 2, 1))]
        with np.errstate(all="ignore"):
            error, spread = abs(sample.astype(np.float32) - sample).max(0), sample.std(0)
            varies = spread > 1e-12 * abs(sample).max(0)
            blurred = varies & (error > 1e-3 * spread)
            ruined = varies & (error > 0.1 * spread) & (error > 1e-3)
            miscounted = (error >= 1) & (sample % 1 == 0).all(0) & (abs(sample) < 2**53).all(0)
        problem = (
            f"{what}{jax.tree_util.keystr(path)} is float64, and loses detail as the float32 that "
            "a device holds. Subtract an offset or scale it, or turn on jax_enable_x64."
        )
        if (ruined | np.isinf(error)).any():
            raise InputError(f"{problem} If that detail does not matter, cast it to float32.")
        if (blurred | miscounted).any():
            LOG.warning("%s", problem)


def as_weights(given: Any, rows: int, what: str) -> np.ndarray:
    """Check the weights that a user gave to `rows` samples."""
    try:
        weights = np.asarray(given, float)
    except (TypeError, ValueError) as error:
        raise InputTypeError(f"The weights of the {what} must be numbers ({error}).") from None
    if weights.shape != (rows,):
        raise InputError(f"Give one weight for each of the {rows} {what}; got {weights.shape}.")
    if len(wrong := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise InputError(
            f"Row {wrong[0]} of the {what} has weight {weights[wrong[0]]}. "
            "A weight must be finite, and at least 0."
        )
    if not weights.any():
        raise InputError(f"All the {what} have weight 0, so there is nothing to learn.")
    return weights


def count_rows(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def checksum(tree: Any) -> str:
    """Return a short digest of the values in a pytree of arrays."""
    crc = 0
    for leaf in jax.tree.leaves(tree):
        array = np.ascontiguousarray(whole_array(leaf))
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def padded_sizes(sizes: np.ndarray, penalty: float) -> np.ndarray:
    """Choose the sizes to pad to, in order, if each new one costs as much as `penalty` padding."""
    candidates, counts = np.unique(sizes, return_counts=True)
    below = np.concatenate([[0], np.cumsum(counts)])
    # cheapest[j] is the cost and the choice that covers the first j candidates.
    cheapest: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]
    for end, size in enumerate(candidates, start=1):
        cheapest.append(
            min(
                (cost + penalty + size * (below[end] - below[start]), (*chosen, size))
                for start, (cost, chosen) in enumerate(cheapest)
            )
        )
    return np.array(cheapest[-1][1])


def _is_list_of_numbers(node: Any) -> bool:
    first = node
    while isinstance(first, list) and first:
        first = first[0]
    return isinstance(node, list) and np.isscalar(first)


def _check_leaf(array: np.ndarray, name: str) -> None:
    if array.dtype.kind in "OSUMm":
        raise InputTypeError(
            f"{name} holds {array.dtype} values, but a device takes only numbers. "
            "Encode it, or leave it out."
        )
    if array.dtype.kind in "iu" and not _fits(array):
        raise InputError(
            f"{name} has integers that do not fit {jax.dtypes.canonicalize_dtype(array.dtype)}, "
            "so JAX would wrap them round. Subtract an offset, or turn on jax_enable_x64."
        )


def _fits(integers: np.ndarray) -> bool:
    if integers.itemsize < 8:
        return True
    return bool((integers.astype(jax.dtypes.canonicalize_dtype(integers.dtype)) == integers).all())
