"""The feed-forward baseline."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers import dense, uniform
from jaxtrain.zoo._forecasting import ForecastNet, ForecastSpec, Window


class FeedForward(ForecastNet):
    """SimpleFeedForward of GluonTS (Alexandrov et al., 2020).

    The last hidden layer has its own units for each step of the horizon.
    """

    default_head = "student-t"
    # The budget of GluonTS's estimators.
    train_defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 32,
        "steps_per_epoch": 50,
        "epochs": 100,
        "patience": 30,
        "validation_windows": 400,  # More would take nearly as long as such a short epoch.
    }

    def __init__(
        self, spec: ForecastSpec, *, hidden: Sequence[int] = (20, 20), rngs: nnx.Rngs
    ) -> None:
        sizes = [spec.context, *hidden[:-1]]
        self.body = nnx.List([dense(*pair, rngs) for pair in itertools.pairwise(sizes)])
        # Its rows are the last hidden layer's units, each with its weights for every step.
        init, shape = uniform(sizes[-1] ** -0.5), (hidden[-1], sizes[-1] * spec.horizon)
        self.step_kernel = nnx.Param(init(rngs.params(), shape))
        self.step_bias = nnx.Param(jnp.zeros((hidden[-1], spec.horizon)))
        self.output = dense(hidden[-1], spec.outputs, rngs)

    @staticmethod
    def default_context(horizon: int, season: int) -> int:
        return max(10 * horizon, 2 * season)

    def __call__(self, window: Window) -> jax.Array:
        x = window.target
        for layer in self.body:
            x = jax.nn.relu(layer(x))
        # The last two layers have no activation between them, so they can be applied as one.
        mix = self.output.kernel[...].T
        kernel = (mix @ self.step_kernel[...]).reshape(len(mix), x.shape[1], -1).swapaxes(0, 1)
        assert self.output.bias is not None
        bias = mix @ self.step_bias[...] + self.output.bias[...][:, None]
        return (jnp.tensordot(x, kernel, 1) + bias).swapaxes(1, 2)
