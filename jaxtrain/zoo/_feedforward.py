"""The feed-forward baseline."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
from flax import nnx

from jaxtrain.zoo._forecasting import ForecastNet, ForecastSpec, Window
from jaxtrain.zoo._mlp import MLP, dense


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
    }

    def __init__(
        self, spec: ForecastSpec, *, hidden: Sequence[int] = (20, 20), rngs: nnx.Rngs
    ) -> None:
        self.horizon = spec.horizon
        self.body = MLP([spec.context, *hidden[:-1], spec.horizon * hidden[-1]], rngs=rngs)
        self.output = dense(hidden[-1], spec.outputs, rngs)

    @staticmethod
    def default_context(horizon: int, season: int) -> int:
        return max(10 * horizon, 2 * season)

    def __call__(self, window: Window) -> jax.Array:
        return self.output(self.body(window.target).reshape(len(window.target), self.horizon, -1))
