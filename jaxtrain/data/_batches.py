"""Checking that a pytree is a batch, and summing it up for the run's configuration."""

import zlib
from typing import Any

import jax
import numpy as np

from jaxtrain._base import InputError, InputTypeError, some


def as_batch(tree: Any, what: str) -> Any:
    """Return `tree` with NumPy leaves that JAX can hold, all with the same number of rows."""

    def convert(path: tuple, leaf: Any) -> np.ndarray:
        array = leaf if isinstance(leaf, np.ndarray) else np.asarray(leaf)
        _check_leaf(array, f"{what}{jax.tree_util.keystr(path)}")
        return array

    batch = jax.tree.map_with_path(convert, tree, is_leaf=_is_list_of_numbers)
    rows = {jax.tree_util.keystr(p): len(x) for p, x in jax.tree.leaves_with_path(batch)}
    if len(set(rows.values())) > 1:
        listing = some((f"{name} has {count}" for name, count in rows.items()), 10)
        raise InputError(f"All arrays in {what} must have the same number of rows: {listing}.")
    if not any(rows.values()):
        raise InputError(f"{what} has no rows.")
    return batch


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
        crc = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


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
    if array.ndim == 0:
        raise InputError(f"{name} is a scalar. Every array needs the rows on its first axis.")
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and narrow != array.dtype and array.size:
        limits = np.iinfo(narrow)
        if array.min() < limits.min or array.max() > limits.max:
            raise InputError(
                f"{name} has integers that do not fit {narrow}, so JAX would wrap them round. "
                "Subtract an offset, or turn on jax_enable_x64."
            )
