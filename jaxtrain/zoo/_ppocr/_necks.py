"""What mixes the frames of a line before PP-OCRv6's output layer.

A neck maps (rows, 1, frames, channels) to (rows, frames, features). It is given two masks of shape
(rows, 1, frames, 1): the frames that are `real`, and those of them that are `read`.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers import Dropout, dense
from jaxtrain.zoo._ppocr._layers import Depthwise, Pointwise

_HEADS, _DROPOUT = 8, 0.1


class LocalNeck(nnx.Module):
    """A convolution over five frames, and a linear bottleneck."""

    def __init__(self, inputs: int, features: int, rngs: nnx.Rngs) -> None:
        self.local = Depthwise(inputs, jax.nn.hard_swish, rngs, size=(1, 5))
        self.mix = Pointwise(inputs, inputs, jax.nn.hard_swish, rngs)
        self.bottleneck = dense(inputs, features, rngs)

    def __call__(self, x: jax.Array, real: jax.Array, read: jax.Array) -> jax.Array:
        return self.bottleneck(self.mix(self.local(x, real), real)[:, 0])


class AttentionNeck(nnx.Module):
    """LightSVTR: a convolution over seven frames and two transformer blocks, with a shortcut."""

    def __init__(self, inputs: int, features: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.shortcut = Pointwise(inputs, features, jax.nn.silu, rngs)
        self.reduce = Pointwise(inputs, features, jax.nn.silu, rngs)
        self.local = Depthwise(features, jax.nn.silu, rngs, size=(1, 7))
        self.blocks = nnx.List([TransformerBlock(features, hidden, rngs) for _ in range(2)])
        self.norm = nnx.LayerNorm(features, epsilon=1e-6, rngs=rngs)

    def __call__(self, x: jax.Array, real: jax.Array, read: jax.Array) -> jax.Array:
        y = jnp.where(read, self.reduce(x, real), 0)
        y = (y + self.local(y, read))[:, 0]
        for block in self.blocks:
            y = block(y, read)
        return self.norm(y) + self.shortcut(x, real)[:, 0]


class TransformerBlock(nnx.Module):
    """Maps (rows, frames, features) to the same shape. It knows nothing of positions."""

    def __init__(self, features: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(features, epsilon=1e-5, rngs=rngs)
        self.project = dense(features, 3 * features, rngs)
        self.merge = dense(features, features, rngs)
        self.hidden_norm = nnx.LayerNorm(features, epsilon=1e-5, rngs=rngs)
        self.expand = dense(features, hidden, rngs)
        self.contract = dense(hidden, features, rngs)
        self.dropout = Dropout(_DROPOUT, rngs=rngs)

    def __call__(self, x: jax.Array, read: jax.Array) -> jax.Array:
        x += self.dropout(self._attend(self.attention_norm(x), read))
        hidden = self.dropout(jax.nn.silu(self.expand(self.hidden_norm(x))))
        return x + self.dropout(self.contract(hidden))

    def _attend(self, x: jax.Array, read: jax.Array) -> jax.Array:
        size = x.shape[-1] // _HEADS
        split = self.project(x).reshape(*x.shape[:2], 3, _HEADS, size)
        queries, keys, values = split.transpose(2, 0, 3, 1, 4)  # (rows, heads, frames, size)
        scores = jnp.where(read.mT, (queries * size**-0.5 @ keys.mT).astype(float), -1e30)
        attended = self.dropout(jax.nn.softmax(scores).astype(values.dtype)) @ values
        return self.merge(attended.swapaxes(1, 2).reshape(x.shape))
