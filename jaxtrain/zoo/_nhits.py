"""N-HiTS."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain import InputError
from jaxtrain.zoo import MLP, ForecastNet, ForecastSpec, Window
from jaxtrain.zoo._nbeats import doubly_residual, expand


class NHiTS(ForecastNet):
    """Challu et al., "Neural Hierarchical Interpolation for Time Series Forecasting" (2023).

    Block `i` sees the history max-pooled by `pools[i]`, and gives one value in `strides[i]` steps.
    Covariates join each block's input, pooled alike.
    """

    default_head = "mae"
    covariates = ("known", "past", "static")
    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 1e-3}

    def __init__(
        self,
        spec: ForecastSpec,
        *,
        pools: Sequence[int] = (4, 2, 1),
        strides: Sequence[int] = (8, 3, 1),
        width: int = 512,
        rngs: nnx.Rngs,
    ) -> None:
        if len(pools) != len(strides):
            raise InputError(f"pools and strides must be equally long; got {pools} and {strides}.")
        self.blocks = nnx.List(
            [_Block(spec, *rates, width, rngs) for rates in zip(pools, strides, strict=True)]
        )

    def __call__(self, window: Window) -> jax.Array:
        return doubly_residual([partial(block, window) for block in self.blocks], window)


class _Block(nnx.Module):
    def __init__(
        self, spec: ForecastSpec, pool: int, stride: int, width: int, rngs: nnx.Rngs
    ) -> None:
        self.spec, self.pool = spec, pool
        seen = -(-spec.context // pool) * (1 + spec.past) + spec.static
        seen += -(-(spec.context + spec.horizon) // pool) * spec.known
        self.back, ahead = -(-spec.context // stride), -(-spec.horizon // stride)
        self.body = MLP([seen, width, width, self.back + ahead * spec.outputs], rngs=rngs)

    def __call__(self, window: Window, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        parts = x[..., None], window.past, window.known
        pooled = [jax.lax.collapse(self._pooled(part), 1) for part in parts]
        knots = self.body(jnp.concatenate([*pooled, window.static], axis=-1))
        backcast, forecast = jnp.split(knots, [self.back], axis=-1)
        forecast = _stretch(forecast.reshape(x.shape[0], self.spec.outputs, -1), self.spec.horizon)
        return _stretch(backcast, self.spec.context), forecast.swapaxes(1, 2)

    def _pooled(self, x: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, 0), (-x.shape[1] % self.pool, 0), (0, 0)), constant_values=-jnp.inf)
        return x.reshape(x.shape[0], x.shape[1] // self.pool, self.pool, x.shape[2]).max(axis=2)


def _stretch(knots: jax.Array, steps: int) -> jax.Array:
    """Interpolate the last axis linearly to `steps` values."""
    count = knots.shape[-1]
    if count == steps:
        return knots
    distances = np.abs(np.linspace(0, count - 1, steps) - np.arange(count)[:, None])
    return expand(knots, np.maximum(1 - distances, 0))
