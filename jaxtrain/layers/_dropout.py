"""Dropout with cheap random bits."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain._base import check_number
from jaxtrain.layers._bits import hashed_bits


class Dropout(nnx.Module):
    """Like `nnx.Dropout`, but it draws one key a call and hashes each element's index with it.

    On a CPU, a full random draw for each element can cost more than the layer before it.

    Args:
        rate: The share of elements to drop in training.
        broadcast_dims: Axes along which all elements are kept or dropped together.
        rngs: Its `dropout` stream is forked for the keys.

    Examples:
        >>> dropout = jt.layers.Dropout(0.5, rngs=nnx.Rngs(0))
        >>> np.unique(dropout(jnp.ones((8, 16)))).tolist()  # What is kept is scaled up.
        [0.0, 2.0]
        >>> dropout.eval()
        >>> dropout(jnp.ones(3)).tolist()
        [1.0, 1.0, 1.0]
    """

    def __init__(
        self, rate: float, *, broadcast_dims: tuple[int, ...] = (), rngs: nnx.Rngs
    ) -> None:
        check_number("A dropout rate", rate, 0, 0.999)
        self.rate, self.broadcast_dims = float(rate), broadcast_dims
        self.deterministic = False
        self.rngs = rngs.dropout.fork()

    def __call__(self, x: jax.Array) -> jax.Array:
        """Drop elements of `x`, of any shape, and divide the rest by `1 - rate`."""
        if self.deterministic or not self.rate:
            return x
        shared = {axis % x.ndim for axis in self.broadcast_dims}
        shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
        kept = hashed_bits(self.rngs(), shape) >= np.uint32(self.rate * 2**32)
        return jnp.where(kept, x / (1 - self.rate), 0)
