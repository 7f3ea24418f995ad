"""Concatenation that leaves its inputs quick to compute."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp

from jaxtrain.layers._back_ends import by_back_end


def join(parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """Like `jnp.concatenate`, which has a CPU compute the parts one number at a time.

    Args:
        parts: Arrays that differ in shape only along `axis`.
        axis: The axis along which they are laid end to end.

    Examples:
        >>> jt.layers.join([jnp.zeros((1, 2)), jnp.ones((1, 1))], axis=1).tolist()
        [[0.0, 0.0, 1.0]]
    """
    in_place, plain = partial(_write_in_place, axis=axis), partial(jnp.concatenate, axis=axis)
    return by_back_end(list(parts), cpu=in_place, accelerator=plain)


def _write_in_place(parts: Sequence[jax.Array], axis: int) -> jax.Array:
    whole, start = jnp.zeros_like(jnp.concatenate(parts, axis)), 0
    for part in parts:
        whole = jax.lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), start, axis)
        start += part.shape[axis]
    return whole
