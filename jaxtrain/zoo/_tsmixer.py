"""TSMixer."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers import Dropout, dense
from jaxtrain.zoo import ForecastNet, ForecastSpec, Window


class TSMixer(ForecastNet):
    """Chen et al., "TSMixer: An All-MLP Architecture for Time Series Forecasting" (2023).

    Each block mixes the steps of each series, and then the series at each step. One linear layer
    then forecasts each series. This is the paper's basic model, with layer norms.
    """

    multivariate = True
    default_head = "mse"
    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 3e-3, "batch_size": 32, "epochs": 15}
    fewest_steps = 50

    def __init__(
        self,
        spec: ForecastSpec,
        *,
        blocks: int = 2,
        hidden: int = 32,
        dropout: float = 0.1,
        rngs: nnx.Rngs,
    ) -> None:
        self.horizon = spec.horizon
        self.blocks = nnx.List([_Block(spec, hidden, dropout, rngs) for _ in range(blocks)])
        self.output = dense(spec.history, spec.horizon * spec.outputs, rngs, precision="highest")

    def __call__(self, window: Window) -> jax.Array:
        x, present = window.target, window.observed.any(-1, keepdims=True)
        for block in self.blocks:
            x = block(x, present)
        return self.output(x).reshape(*x.shape[:2], self.horizon, -1)


class _Block(nnx.Module):
    def __init__(self, spec: ForecastSpec, hidden: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.time_norm, self.series_norm = _Norm(spec), _Norm(spec)
        self.time = dense(spec.history, spec.history, rngs)
        self.widen, self.narrow = dense(spec.series, hidden, rngs), dense(hidden, spec.series, rngs)
        self.dropout = Dropout(dropout, rngs=rngs)

    def __call__(self, x: jax.Array, present: jax.Array) -> jax.Array:
        x += self.dropout(jax.nn.relu(self.time(self.time_norm(x, present))))
        hidden = self.dropout(jax.nn.relu(self.widen(self.series_norm(x, present).mT)))
        return x + self.dropout(self.narrow(hidden)).mT


class _Norm(nnx.Module):
    """Normalises (rows, series, history) over the series that are present. The others become 0."""

    def __init__(self, spec: ForecastSpec) -> None:
        self.scale = nnx.Param(jnp.ones((spec.series, spec.history)))
        self.bias = nnx.Param(jnp.zeros((spec.series, spec.history)))

    def __call__(self, x: jax.Array, present: jax.Array) -> jax.Array:
        # A row that only fills a batch has no series at all, and must not give NaN.
        counted = present | ~present.any(1, keepdims=True)
        y = jax.nn.standardize(x, axis=(1, 2), where=counted)
        return jnp.where(present, y * self.scale[...] + self.bias[...], 0)
