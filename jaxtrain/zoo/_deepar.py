"""DeepAR."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.layers import LSTM, Dropout, dense, stacked_lstms
from jaxtrain.zoo import ForecastNet, ForecastSpec, Window
from jaxtrain.zoo._feedforward import FeedForward

Draw = Callable[[jax.Array, jax.Array], jax.Array]
"""`draw(outputs, step)` maps (rows, paths, spec.outputs) to one value for each, (rows, paths)."""


def lags(season: int) -> np.ndarray:
    """Return the last seven steps, and those around the same step in up to seven cycles."""
    cycles = np.arange(1, 8 if season <= 31 else 3)[:, None] * season + [-1, 0, 1]
    return np.union1d(np.arange(1, 8), cycles.ravel() if season > 1 else 1)


class DeepAR(ForecastNet):
    """Salinas, Flunkert, Gasthaus and Januschowski, "DeepAR: Probabilistic forecasting with
    autoregressive recurrent networks" (2020), with the sizes of GluonTS.

    Its lags reach back seven seasons. On hourly data GluonTS has those, and twelve more up to 721.
    """

    default_head = "student-t"
    covariates = ("known", "calendar", "static")
    train_defaults = FeedForward.train_defaults

    def __init__(
        self,
        spec: ForecastSpec,
        *,
        width: int = 40,
        layers: int = 2,
        dropout: float = 0.1,
        rngs: nnx.Rngs,
    ) -> None:
        self.spec = spec
        inputs = len(lags(spec.season)) + spec.known + spec.calendar + spec.static + 1
        self.lstms = nnx.List(
            [LSTM(width if k else inputs, width, rngs=rngs) for k in range(layers)]
        )
        self.dropout = Dropout(dropout, rngs=rngs)
        self.output = dense(width, spec.outputs, rngs)

    @staticmethod
    def default_context(horizon: int, season: int) -> int:
        return max(horizon, 8)

    @staticmethod
    def lookback(season: int) -> int:
        return int(lags(season)[-1])

    def __call__(self, window: Window, future: jax.Array) -> jax.Array:
        """Describe each step of the context and the horizon, given the true values before it."""
        values = jnp.concatenate([window.target, future], axis=1)
        return self.output(stacked_lstms(self.lstms, self._inputs(window, values), self.dropout))

    def sample(self, window: Window, draw: Draw, paths: int) -> jax.Array:
        """Draw paths, each step from the draws before it. Returns (rows, paths, horizon)."""
        spec, rows = self.spec, window.target.shape[0]
        unknown = jnp.zeros((rows, spec.horizon), window.target.dtype)
        inputs = self._inputs(window, jnp.concatenate([window.target, unknown], axis=1))
        _, states = self._run(inputs[:, : spec.context])
        states = jax.tree.map(lambda x: jnp.repeat(x, paths, axis=1), states)
        # Only lags that end inside the horizon differ between paths. They are the first inputs.
        near = lags(spec.season)[lags(spec.season) < spec.horizon]

        def advance(carry: Any, step: jax.Array) -> tuple[Any, None]:
            drawn, states = carry
            x = jnp.repeat(inputs[:, spec.context + step], paths, axis=0)
            own = jnp.where((step >= near)[:, None], drawn[step - near], 0)
            x += jnp.pad(own.T, ((0, 0), (0, x.shape[1] - len(near))))
            outputs, states = self._run(x[:, None], states)
            values = draw(outputs.reshape(rows, paths, -1), step)
            return (drawn.at[step].set(values.ravel()), states), None

        blank = jnp.zeros((spec.horizon, rows * paths), inputs.dtype)
        (drawn, _), _ = jax.lax.scan(advance, (blank, states), jnp.arange(spec.horizon))
        return drawn.T.reshape(rows, paths, spec.horizon)

    def _inputs(self, window: Window, values: jax.Array) -> jax.Array:
        """Return the inputs of each step of the context and the horizon."""
        first, steps = self.spec.lookback, self.spec.context + self.spec.horizon
        lagged = [values[:, first - lag : first - lag + steps] for lag in lags(self.spec.season)]
        level = jnp.tanh(window.zero[:, None] / 8)
        fixed = jnp.concatenate([window.static, level], axis=-1)[:, None]
        parts = jnp.stack(lagged, -1), window.known[:, first:], window.calendar[:, first:]
        return jnp.concatenate([*parts, jnp.repeat(fixed, steps, axis=1)], axis=-1)

    def _run(self, x: jax.Array, states: Any = None) -> tuple[jax.Array, Any]:
        after = []
        for index, lstm in enumerate(self.lstms):
            x, state = lstm.run(self.dropout(x) if index else x, state=states and states[index])
            after.append(state)
        return self.output(x), after
