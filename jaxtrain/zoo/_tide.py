"""TiDE."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers import Dropout, dense
from jaxtrain.zoo import MLP, ForecastNet, ForecastSpec, Window


class TiDE(ForecastNet):
    """Das et al., "Long-term Forecasting with TiDE: Time-series Dense Encoder" (2023).

    Each step's covariates are projected to `projection` features. A dense encoder and decoder give
    `decoded` features for each future step, which a temporal decoder joins with that step's
    covariates. A linear map of the history is added.
    """

    default_head = "mse"
    covariates = ("known", "calendar", "past", "static")
    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 1e-3}

    def __init__(
        self,
        spec: ForecastSpec,
        *,
        width: int = 256,
        layers: int = 1,
        projection: int = 4,
        decoded: int = 8,
        temporal_width: int = 32,
        dropout: float = 0.2,
        rngs: nnx.Rngs,
    ) -> None:
        def block(inputs: int, hidden: int, outputs: int, norm: bool = False) -> _Residual:
            return _Residual(inputs, hidden, outputs, dropout, norm, rngs)

        self.horizon = spec.horizon
        known = spec.known + spec.calendar
        self.known = block(known, temporal_width, projection) if known else None
        self.past = block(spec.past, temporal_width, projection) if spec.past else None
        ahead, behind = projection * bool(known), projection * bool(spec.past)
        seen = spec.context * (1 + ahead + behind) + spec.horizon * ahead + spec.static
        self.stack = nnx.Sequential(
            block(seen, width, width, norm=True),
            *(block(width, width, width, norm=True) for _ in range(2 * layers - 2)),
            block(width, width, spec.horizon * decoded, norm=True),
        )
        self.temporal = block(decoded + ahead, temporal_width, spec.outputs)
        self.skip = dense(spec.context, spec.horizon, rngs, precision="highest")

    def __call__(self, window: Window) -> jax.Array:
        known = jnp.concatenate([window.known, window.calendar], axis=-1)
        known = self.known(known) if self.known else known
        past = self.past(window.past) if self.past else window.past
        parts = window.target, known, past, window.static
        seen = jnp.concatenate([jax.lax.collapse(part, 1) for part in parts], axis=-1)
        decoded = self.stack(seen).reshape(seen.shape[0], self.horizon, -1)
        outputs = self.temporal(jnp.concatenate([decoded, known[:, -self.horizon :]], axis=-1))
        return outputs.at[..., 0].add(self.skip(window.target))


class _Residual(nnx.Module):
    def __init__(
        self, inputs: int, hidden: int, outputs: int, dropout: float, norm: bool, rngs: nnx.Rngs
    ) -> None:
        self.body = MLP([inputs, hidden, outputs], rngs=rngs)
        self.dropout = Dropout(dropout, rngs=rngs)
        self.skip = dense(inputs, outputs, rngs)
        self.norm = nnx.LayerNorm(outputs, rngs=rngs) if norm else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.dropout(self.body(x)) + self.skip(x)
        return self.norm(y) if self.norm else y
