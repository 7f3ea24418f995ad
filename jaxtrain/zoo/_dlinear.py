"""DLinear."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers import dense
from jaxtrain.zoo import ForecastNet, ForecastSpec, Window


class DLinear(ForecastNet):
    """Zeng, Chen, Zhang and Xu, "Are Transformers Effective for Time Series Forecasting?" (2023).

    A moving average of width `kernel` splits the history into a trend and a remainder, and one
    linear layer forecasts each.
    """

    default_head = "mse"

    def __init__(self, spec: ForecastSpec, *, kernel: int = 25, rngs: nnx.Rngs) -> None:
        self.horizon, self.kernel = spec.horizon, kernel
        sizes = spec.context, spec.horizon * spec.outputs
        self.trend = dense(*sizes, rngs, gain=0, precision="highest")
        self.remainder = dense(*sizes, rngs, gain=0, precision="highest")

    def __call__(self, window: Window) -> jax.Array:
        counts = jnp.maximum(self._sums(window.observed), 1)
        trend = window.observed * self._sums(window.target) / counts
        forecast = self.trend(trend) + self.remainder(window.target - trend)
        return forecast.reshape(forecast.shape[0], self.horizon, -1)

    def _sums(self, x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, ((0, 0), (self.kernel // 2, (self.kernel - 1) // 2)), mode="edge")
        return sum((padded[:, k : k + x.shape[1]] for k in range(self.kernel)), jnp.zeros_like(x))
