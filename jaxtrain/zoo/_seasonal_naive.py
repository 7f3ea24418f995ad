"""The seasonal naive baseline."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.zoo import ForecastNet, ForecastSpec, Scaled, Window


class SeasonalNaive(ForecastNet):
    """Repeats the last cycle (Hyndman and Athanasopoulos, "Forecasting: Principles and Practice").

    A missing value comes from an earlier cycle, or else is the last one seen. Only the widths of
    the bands are learnt.
    """

    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 2e-2, "epochs": 5, "refit": False}
    exact_target = True

    def __init__(self, spec: ForecastSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.widths = nnx.Param(jnp.zeros((spec.horizon, spec.outputs)))

    @staticmethod
    def default_context(horizon: int, season: int) -> int:
        return max(8 * season, 32)

    def __call__(self, window: Window) -> Scaled:
        x, observed, spec = window.target, window.observed, self.spec
        season = min(spec.season, spec.context + spec.horizon)  # A longer one repeats nothing.
        places = jnp.where(observed > 0, jnp.arange(spec.context), -1)
        cycles = jnp.pad(places, ((0, 0), (-spec.context % season, 0)), constant_values=-1)
        latest = cycles.reshape(x.shape[0], -1, season).max(axis=1)
        latest = jnp.where(latest < 0, places.max(axis=1, keepdims=True), latest)
        steps = np.arange(spec.horizon)
        loc = jnp.take_along_axis(x, latest[:, steps % season], axis=1)

        pairs = observed[:, season:] * observed[:, :-season]
        changes = pairs * (x[:, season:] - x[:, :-season]) ** 2
        variance = (changes.sum(1) + 0.01) / (pairs.sum(1) + 0.01)
        scale = jnp.sqrt(variance[:, None] * (1 + steps // season))
        outputs = self.widths[...].at[:, 0].set(0)
        return Scaled(jnp.broadcast_to(outputs, (x.shape[0], *outputs.shape)), loc, scale)
