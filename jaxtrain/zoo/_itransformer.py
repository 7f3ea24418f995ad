"""iTransformer."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain import InputError
from jaxtrain.layers import Dropout, dense, uniform
from jaxtrain.zoo import ForecastNet, ForecastSpec, Window

_PAIR_RATE = 100  # The biases learn this much faster, or the rest would overfit before they count.


class ITransformer(ForecastNet):
    """Liu et al., "iTransformer: Inverted Transformers Are Effective for Time Series Forecasting".

    Each series' whole history is one token of a Transformer encoder, and so is each calendar
    feature's. Unlike in the paper (2024), a series' token also holds its covariates and a vector
    for its slot, and attention has a bias for each pair of slots. The paper's network can't tell
    its series apart, and so can't learn which one leads which.
    """

    multivariate = True
    default_head = "mse"
    covariates = ("known", "calendar", "past", "static")
    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 5e-4, "batch_size": 32, "epochs": 12}
    fewest_steps = 50

    def __init__(
        self,
        spec: ForecastSpec,
        *,
        width: int = 128,
        heads: int = 8,
        hidden: int = 128,
        layers: int = 2,
        dropout: float = 0.1,
        rngs: nnx.Rngs,
    ) -> None:
        if width % heads:
            raise InputError(f"width must be a multiple of heads; got {width} and {heads}.")
        self.horizon = spec.horizon
        others = spec.history * (1 + spec.past + spec.known) + spec.horizon * spec.known
        self.embed = dense(spec.history, width, rngs)
        self.embed_others = dense(others + spec.static, width, rngs)
        self.slots = nnx.Param(uniform(0.5)(rngs.params(), (spec.series, width)))
        count = spec.series + spec.calendar
        self.pairs = nnx.Param(jnp.zeros((heads, count, count)))
        self.dropout = Dropout(dropout, rngs=rngs)
        self.layers = nnx.List([_Layer(width, heads, hidden, dropout, rngs) for _ in range(layers)])
        self.output = dense(width, spec.horizon * spec.outputs, rngs)

    def __call__(self, window: Window) -> jax.Array:
        rows, series, history = window.target.shape
        present = window.observed.any(-1)  # (rows, series)
        others = 1 - window.observed, window.past, window.known, window.static
        flat = jnp.concatenate([jax.lax.collapse(x, 2) for x in others], axis=-1)
        own = self.embed(window.target) + self.embed_others(flat) + self.slots[...]

        # The series that are present all have the same calendar, whose features are at least -1.
        calendar = window.calendar.max(1, where=present[..., None, None], initial=-1)[:, :history]
        tokens = self.dropout(jnp.concatenate([own, self.embed(calendar.mT)], axis=1))
        is_real = jnp.pad(present, ((0, 0), (0, calendar.shape[-1])), constant_values=True)
        bias = jnp.where(is_real[:, None, None], _PAIR_RATE * self.pairs[...], -1e30)
        for layer in self.layers:
            tokens = layer(tokens, bias)
        return self.output(tokens[:, :series]).reshape(rows, series, self.horizon, -1)


class _Layer(nnx.Module):
    def __init__(self, width: int, heads: int, hidden: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.project, self.merge = dense(width, 3 * width, rngs), dense(width, width, rngs)
        self.widen, self.narrow = dense(width, hidden, rngs), dense(hidden, width, rngs)
        self.first_norm = nnx.LayerNorm(width, rngs=rngs)
        self.second_norm = nnx.LayerNorm(width, rngs=rngs)
        self.dropout = Dropout(dropout, rngs=rngs)

    def __call__(self, x: jax.Array, bias: jax.Array) -> jax.Array:
        split = self.project(x).reshape(*x.shape[:2], 3, self.heads, -1)
        queries, keys, values = split.transpose(2, 0, 3, 1, 4)  # (rows, heads, tokens, size)
        attention = jax.nn.softmax((queries * keys.shape[-1] ** -0.5) @ keys.mT + bias)
        attended = (attention @ values).swapaxes(1, 2)
        x = self.first_norm(x + self.dropout(self.merge(attended.reshape(x.shape))))
        hidden = self.dropout(jax.nn.gelu(self.widen(x)))
        return self.second_norm(x + self.dropout(self.narrow(hidden)))
