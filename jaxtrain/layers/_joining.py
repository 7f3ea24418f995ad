"""Concatenation that leaves its inputs quick to compute."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def join(parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """Like `jnp.concatenate`, which has a CPU compute the parts one number at a time."""
    if jax.default_backend() != "cpu":
        return jnp.concatenate(parts, axis)
    whole, start = jnp.zeros_like(jnp.concatenate(parts, axis)), 0
    for part in parts:
        whole = jax.lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), start, axis)
        start += part.shape[axis]
    return whole
