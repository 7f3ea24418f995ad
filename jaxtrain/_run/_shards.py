"""Arrays that are split over devices, which a checkpoint never brings together in one place."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

_WORDS_AT_ONCE = 2**16  # They stay in a CPU's cache.
_UNDER_A_BYTE = ("int2", "int4", "uint2", "uint4", "float4")


def splits(sharding: Sharding | None) -> bool:
    """Say whether arrays with this sharding are saved and read shard by shard.

    Others go through the host. Among several processes, so do those that are one process's own.
    """
    if sharding is None or sharding.is_fully_replicated:
        return False
    return jax.process_count() == 1 or not sharding.is_fully_addressable


def goes_by_shards(array: Any) -> bool:
    return isinstance(array, jax.Array) and splits(array.sharding)


def copy_of(array: Any) -> Any:
    """Return a copy that outlives the donation of `array`: on the host, unless it is split."""
    if not goes_by_shards(array):
        return np.array(array)
    with _on_its_mesh(array):
        return jnp.copy(array)


def checksum_of(array: Any) -> int:
    """Return a sum over an array's bits and their places, which is the same however it is split.

    The devices add up a split array, so then all processes must call this.
    """
    if goes_by_shards(array):
        with _on_its_mesh(array):
            return int(_checksum_on_devices(array))
    words, total = _as_words(np.ascontiguousarray(array).reshape(-1)), 0
    for start in range(0, len(words), _WORDS_AT_ONCE):
        some = words[start : start + _WORDS_AT_ONCE]
        places = np.arange(len(some), dtype=np.uint32) + np.uint32(start % 2**32)
        total += int(_mixed_sum(some, places))
    return total % 2**32


@jax.jit
def _checksum_on_devices(array: jax.Array) -> jax.Array:
    words = _as_words(array)
    # Flattening the array would move its shards.
    places = sum(
        jax.lax.broadcasted_iota(np.uint32, words.shape, axis)
        * np.uint32(math.prod(words.shape[axis + 1 :]) % 2**32)
        for axis in range(words.ndim)
    )
    return _mixed_sum(words, places)


def _as_words(array: Any) -> Any:
    if array.dtype.name.startswith(_UNDER_A_BYTE):  # NumPy pads these, and XLA does not.
        array = array.astype(np.float32)
    return array.view(f"uint{8 * min(array.dtype.itemsize, 4)}")


def _mixed_sum(words: Any, places: Any) -> Any:
    """Each operation can be undone, so a change of any one word changes the sum."""
    mixed = (words.astype(np.uint32) ^ (places * np.uint32(0x9E3779B1))) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0xC2B2AE35)
    return (mixed ^ (mixed >> 16)).sum(dtype=np.uint32)


def _on_its_mesh(array: jax.Array) -> contextlib.AbstractContextManager:
    """JAX refuses to compute on an array while the user has set another mesh."""
    mesh = getattr(array.sharding, "mesh", None)
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)
