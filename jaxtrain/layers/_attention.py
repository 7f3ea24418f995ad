"""Self-attention over padded sequences."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain._base import InputError
from jaxtrain.layers._dense import dense

_SLOWEST_TURN = 10_000  # In steps a radian, as in RoFormer.


class SelfAttention(nnx.Module):
    """Multi-head self-attention with rotary positions, so that only distances between steps count.

    A call maps (rows, time, features), and optionally each row's length, to the same shape.

    Args:
        features: The size of the input's last axis.
        heads: Each gets `features / heads` of them, which must be even.
        rngs: Draws the first weights.

    Examples:
        >>> attention = jt.layers.SelfAttention(8, heads=2, rngs=nnx.Rngs(0))
        >>> x = np.random.default_rng(0).normal(size=(1, 5, 8))
        >>> padded = attention(x, lengths=jnp.array([3]))
        >>> np.allclose(padded[:, :3], attention(x[:, :3]), atol=1e-2)
        True
    """

    def __init__(self, features: int, heads: int, *, rngs: nnx.Rngs) -> None:
        if heads < 1 or features % (2 * heads):
            raise InputError(
                f"{features} features can't be shared among {heads} heads in pairs. "
                "Make the features a multiple of twice the heads."
            )
        self.heads = heads
        self.project = dense(features, 3 * features, rngs)
        self.merge = dense(features, features, rngs)

    def __call__(self, x: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        """No step attends to those from its row's length on. Their own outputs mean nothing."""
        rows, time, features = x.shape
        real = real_steps(x, lengths)
        split = self.project(jnp.where(real, x, 0)).reshape(rows, time, 3, self.heads, -1)
        queries, keys, values = split.transpose(2, 0, 3, 1, 4)  # (rows, heads, time, size)
        scores = rotated(queries * keys.shape[-1] ** -0.5) @ rotated(keys).mT
        scores = jnp.where(real.mT[:, None], scores.astype(float), -1e30)
        attended = jax.nn.softmax(scores).astype(values.dtype) @ values
        return self.merge(attended.swapaxes(1, 2).reshape(rows, time, features))


def real_steps(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Return shape (rows, time, 1), with False where `x`, (rows, time, features), is padding."""
    if lengths is None:
        return jnp.ones((*x.shape[:2], 1), bool)
    return jnp.arange(x.shape[1])[:, None] < jnp.asarray(lengths)[:, None, None]


def rotated(x: jax.Array, slowest_turn: float = _SLOWEST_TURN, *, first: int = 0) -> jax.Array:
    """Return queries or keys with rotary positions (Su et al., "RoFormer", 2021).

    Feature `i` and feature `i + size / 2` are a pair, turned by an angle that grows with the step.

    Args:
        x: Shape (..., time, size), with an even size.
        slowest_turn: The base of the wavelengths, in steps a radian.
        first: The position of the first step.

    Examples:
        A product of two steps depends only on the distance between them:

        >>> x = jt.layers.rotated(jnp.ones((4, 8)))
        >>> np.allclose(x[0] @ x[1], x[2] @ x[3], atol=1e-2)
        True
    """
    time, pairs = x.shape[-2], x.shape[-1] // 2
    xp: Any = jnp if jax.export.is_symbolic_dim(time) else np
    angles = (first + xp.arange(time))[:, None] / slowest_turn ** (np.arange(pairs) / pairs)
    cos, sin = xp.cos(angles).astype(x.dtype), xp.sin(angles).astype(x.dtype)
    left, right = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([left * cos - right * sin, left * sin + right * cos], axis=-1)
