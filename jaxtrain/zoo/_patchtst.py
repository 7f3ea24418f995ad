"""PatchTST."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain import InputError
from jaxtrain.layers import BatchNorm, Dropout, dense, uniform
from jaxtrain.zoo import ForecastNet, ForecastSpec, Window


class PatchTST(ForecastNet):
    """Nie, Nguyen, Sinthong and Kalagnanam, "A Time Series is Worth 64 Words" (2023).

    Patches of one series are the tokens of a Transformer encoder with batch norms. The sizes are
    the paper's for small data sets.
    """

    default_head = "mse"
    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 1e-3, "batch_size": 64, "epochs": 20}
    fewest_steps = 20  # With fewer, it has learnt little of one short series when training ends.

    def __init__(
        self,
        spec: ForecastSpec,
        *,
        patch: int = 16,
        stride: int = 8,
        width: int = 16,
        heads: int = 4,
        hidden: int = 128,
        layers: int = 3,
        dropout: float = 0.3,
        rngs: nnx.Rngs,
    ) -> None:
        if width % heads:
            raise InputError(f"width must be a multiple of heads; got {width} and {heads}.")
        self.horizon = spec.horizon
        self.patch = min(patch, spec.context)
        self.stride = min(stride, self.patch)
        self.count = (spec.context - self.patch) // self.stride + 2
        self.embed = dense(self.patch, width, rngs)
        self.positions = nnx.Param(uniform(0.02)(rngs.params(), (self.count, width)))
        self.dropout = Dropout(dropout, rngs=rngs)
        self.encoder = nnx.Sequential(
            *(_Layer(width, heads, hidden, dropout, rngs) for _ in range(layers))
        )
        self.output = dense(self.count * width, spec.horizon * spec.outputs, rngs)

    def __call__(self, window: Window) -> jax.Array:
        padded = jnp.pad(window.target, ((0, 0), (0, self.stride)), mode="edge")
        starts = padded.shape[1] - self.patch - self.stride * np.arange(self.count)[::-1]
        patches = padded[:, starts[:, None] + np.arange(self.patch)]
        tokens = self.encoder(self.dropout(self.embed(patches) + self.positions[...]))
        return self.output(jax.lax.collapse(tokens, 1)).reshape(tokens.shape[0], self.horizon, -1)


class _Layer(nnx.Module):
    def __init__(self, width: int, heads: int, hidden: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.project, self.merge = dense(width, 3 * width, rngs), dense(width, width, rngs)
        self.widen, self.narrow = dense(width, hidden, rngs), dense(hidden, width, rngs)
        self.first_norm = BatchNorm(width, momentum=0.9)
        self.second_norm = BatchNorm(width, momentum=0.9)
        self.dropout = Dropout(dropout, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        split = self.project(x).reshape(*x.shape[:2], 3, self.heads, -1)
        queries, keys, values = split.transpose(2, 0, 3, 1, 4)
        attention = jax.nn.softmax((queries * keys.shape[-1] ** -0.5) @ keys.mT)
        attended = (attention @ values).swapaxes(1, 2).reshape(x.shape)
        x = self.first_norm(x + self.dropout(self.merge(attended)))
        hidden = self.dropout(jax.nn.gelu(self.widen(x)))
        return self.second_norm(x + self.dropout(self.narrow(hidden)))
