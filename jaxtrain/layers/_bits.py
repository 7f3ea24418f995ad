"""Cheap random bits: each element's index, hashed with one key.

JAX's own generator takes a CPU long to compile for each shape, and long to run for each element.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def hashed_bits(key: jax.Array, shape: Sequence[int]) -> Any:
    """Return uint32 of that shape. Outside a trace NumPy computes them, with the same result."""
    words = jax.random.key_data(key)
    is_traced = isinstance(words, jax.core.Tracer) or any(map(jax.export.is_symbolic_dim, shape))
    xp: Any = jnp if is_traced else np
    words = xp.asarray(words)
    index = xp.arange(math.prod(shape), dtype=np.uint32)
    return _mix(_mix(index + words[-2]) ^ words[-1]).reshape(shape)


def uniform(bound: float) -> Callable[..., jax.Array]:
    """Return a Flax initialiser that draws from (-bound, bound), and compiles nothing.

    Args:
        bound: The largest size of a value.

    Examples:
        >>> positions = nnx.Param(jt.layers.uniform(0.02)(nnx.Rngs(0).params(), (12, 8)))
        >>> positions.shape, bool(abs(positions[...]).max() < 0.02)
        ((12, 8), True)
    """

    def initialise(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
        centred = (hashed_bits(key, shape) >> 8).astype(np.float32) - np.float32(2**23 - 0.5)
        return jax.device_put((centred * np.float32(bound / 2**23)).astype(dtype))

    return initialise


def zeros(key: Any, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """A Flax initialiser that compiles nothing."""
    return jax.device_put(np.zeros(shape, dtype))


def _mix(bits: Any) -> Any:
    """Spread each input bit over the high bits, with the multipliers of MurmurHash3."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
