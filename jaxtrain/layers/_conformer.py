"""The blocks of Gulati and others, "Conformer: Convolution-augmented Transformer" (2020)."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain._base import InputError
from jaxtrain.layers._attention import SelfAttention, real_steps
from jaxtrain.layers._back_ends import by_back_end
from jaxtrain.layers._bits import uniform
from jaxtrain.layers._dense import dense
from jaxtrain.layers._dropout import Dropout


class GatedConvolution(nnx.Module):
    """A gated linear unit, a convolution of each feature along time, a norm and a dense layer.

    A call maps (rows, time, features), and optionally each row's length, to the same shape.

    Args:
        features: The size of the input's last axis.
        kernel: How many steps each output sees. It is centred, so this must be odd.
        rngs: Draws the first weights.

    Examples:
        >>> convolution = jt.layers.GatedConvolution(8, kernel=3, rngs=nnx.Rngs(0))
        >>> convolution(jnp.ones((2, 5, 8)), lengths=jnp.array([5, 3])).shape
        (2, 5, 8)
    """

    def __init__(self, features: int, kernel: int, *, rngs: nnx.Rngs) -> None:
        if kernel < 1 or kernel % 2 == 0:
            raise InputError(f"The kernel is centred on its step, so must be odd; got {kernel}.")
        self.gate = dense(features, 2 * features, rngs)
        self.kernel = nnx.Param(uniform(kernel**-0.5)(rngs.params(), (kernel, features)))
        self.norm = nnx.LayerNorm(features, rngs=rngs)
        self.output = dense(features, features, rngs)

    def __call__(self, x: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        """Steps from each row's length on are read as zeros. Their own outputs mean nothing."""
        real = real_steps(x, lengths)
        gated = jnp.where(real, jax.nn.glu(self.gate(jnp.where(real, x, 0))), 0)
        kernel = self.kernel[...].astype(gated.dtype)
        convolved = by_back_end(gated, kernel, cpu=_add_shifts, accelerator=_depthwise)
        return self.output(jax.nn.silu(self.norm(convolved)))


def _depthwise(x: jax.Array, kernel: jax.Array) -> jax.Array:
    layout, groups = ("NWC", "WIO", "NWC"), x.shape[-1]
    return jax.lax.conv_general_dilated(
        x, kernel[:, None], (1,), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


def _add_shifts(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The same. XLA has no quick CPU kernel for a convolution in groups."""
    time, margin = x.shape[1], len(kernel) // 2
    padded = jnp.pad(x, ((0, 0), (margin, margin), (0, 0)))
    first, *rest = (padded[:, k : k + time] * kernel[k] for k in range(len(kernel)))
    return sum(rest, first)


class ConformerBlock(nnx.Module):
    """Self-attention and a gated convolution between two feed-forward layers, each a residual.

    A call maps (rows, time, features), and optionally each row's length, to the same shape. Layer
    norms replace the paper's batch norm, so a row's result never depends on its batch.

    Args:
        features: The size of the input's last axis.
        heads: Of the attention.
        kernel: The steps that the convolution sees, an odd number.
        hidden: The width of the feed-forward layers. By default, four times the features.
        dropout: The rate for what each part adds.
        rngs: Draws the first weights, and dropout's keys.

    Examples:
        >>> block = jt.layers.ConformerBlock(16, rngs=nnx.Rngs(0))
        >>> y = block(np.random.default_rng(0).normal(size=(2, 5, 16)), jnp.array([5, 3]))
        >>> y.shape, bool(y[1, 3:].any())  # Padding gives zeros.
        ((2, 5, 16), False)
    """

    def __init__(
        self,
        features: int,
        *,
        heads: int = 4,
        kernel: int = 9,
        hidden: int | None = None,
        dropout: float = 0.1,
        rngs: nnx.Rngs,
    ) -> None:
        self.first = _feed_forward(features, hidden or 4 * features, rngs)
        self.attention_norm = nnx.LayerNorm(features, rngs=rngs)
        self.attention = SelfAttention(features, heads, rngs=rngs)
        self.convolution_norm = nnx.LayerNorm(features, rngs=rngs)
        self.convolution = GatedConvolution(features, kernel, rngs=rngs)
        self.second = _feed_forward(features, hidden or 4 * features, rngs)
        self.norm = nnx.LayerNorm(features, rngs=rngs)
        self.dropout = Dropout(dropout, rngs=rngs)

    def __call__(self, x: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        """Steps from each row's length on are padding: they reach no other step, and give zeros."""
        real = real_steps(x, lengths)
        x = jnp.where(real, x, 0)
        x += self.dropout(self.first(x)) / 2
        x += self.dropout(self.attention(self.attention_norm(x), lengths))
        x += self.dropout(self.convolution(self.convolution_norm(x), lengths))
        x += self.dropout(self.second(x)) / 2
        return jnp.where(real, self.norm(x), 0)


def _feed_forward(features: int, hidden: int, rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(
        nnx.LayerNorm(features, rngs=rngs),
        dense(features, hidden, rngs),
        jax.nn.silu,
        dense(hidden, features, rngs),
    )
