"""N-BEATS: Oreshkin, Carpov, Chapados and Bengio, "Neural basis expansion analysis for
interpretable time series forecasting" (2020)."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.zoo import MLP, ForecastNet, ForecastSpec, Window

Basis = Callable[[int], np.ndarray]
"""Gives the functions of a basis over that many steps, shape (functions, steps)."""


class Block(nnx.Module):
    """Four dense layers give the coefficients of a backcast and a forecast.

    Without a `basis`, the coefficients are the values themselves.
    """

    def __init__(self, spec: ForecastSpec, width: int, basis: Basis | None, rngs: nnx.Rngs) -> None:
        self.spec, self.basis = spec, basis
        self.back, ahead = (len(basis(n)) if basis else n for n in (spec.context, spec.horizon))
        self.body = MLP([spec.context, *[width] * 4, self.back + ahead * spec.outputs], rngs=rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        backcast, forecast = jnp.split(self.body(x), [self.back], axis=-1)
        forecast = forecast.reshape(x.shape[0], self.spec.outputs, -1)
        if self.basis:
            backcast = expand(backcast, self.basis(self.spec.context))
            forecast = expand(forecast, self.basis(self.spec.horizon))
        return backcast, forecast.swapaxes(1, 2)


class NBeats(ForecastNet):
    """The generic N-BEATS (Oreshkin et al., 2020). The paper has 30 blocks of width 512."""

    default_head = "mae"
    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 1e-3}

    def __init__(
        self, spec: ForecastSpec, *, blocks: int = 4, width: int = 256, rngs: nnx.Rngs
    ) -> None:
        self.blocks = nnx.List([Block(spec, width, None, rngs) for _ in range(blocks)])

    def __call__(self, window: Window) -> jax.Array:
        return doubly_residual(self.blocks, window)


class InterpretableNBeats(ForecastNet):
    """N-BEATS with a polynomial trend stack and a Fourier stack (Oreshkin et al., 2020).

    The blocks of a stack share their weights. The paper's widths are 256 and 2048.
    """

    default_head = "mae"
    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 1e-3}

    def __init__(
        self,
        spec: ForecastSpec,
        *,
        blocks: int = 3,
        degree: int = 2,
        trend_width: int = 128,
        season_width: int = 256,
        rngs: nnx.Rngs,
    ) -> None:
        self.blocks = blocks
        self.trend = Block(spec, trend_width, lambda steps: _powers(steps, degree), rngs)
        self.seasonality = Block(spec, season_width, _harmonics, rngs)

    def __call__(self, window: Window) -> jax.Array:
        return sum(self.components(window), jnp.zeros((), window.target.dtype))

    def components(self, window: Window) -> tuple[jax.Array, jax.Array]:
        """Return the trend and the seasonal part of the forecast."""
        parts = forecasts([self.trend] * self.blocks + [self.seasonality] * self.blocks, window)
        return parts[: self.blocks].sum(0), parts[self.blocks :].sum(0)


def expand(coefficients: jax.Array, basis: np.ndarray) -> jax.Array:
    """Map (..., functions) to (..., steps). A rounded basis would put kinks into smooth curves."""
    return jnp.matmul(coefficients, basis.astype(coefficients.dtype), precision="highest")


def forecasts(blocks: Iterable[Callable], window: Window) -> jax.Array:
    """Give each block what the earlier ones left unexplained, and stack their forecasts."""
    residual, parts = window.target, []
    for block in blocks:
        backcast, forecast = block(residual)
        residual = (residual - backcast) * window.observed
        parts.append(forecast)
    return jnp.stack(parts)


def doubly_residual(blocks: Iterable[Callable], window: Window) -> jax.Array:
    return forecasts(blocks, window).sum(0)


def _powers(steps: int, degree: int) -> np.ndarray:
    return (np.arange(steps) / steps) ** np.arange(degree + 1)[:, None]


def _harmonics(steps: int) -> np.ndarray:
    angles = 2 * np.pi * np.arange(steps // 2 + 1)[:, None] * np.arange(steps) / steps
    # Scaled so that a stack's first outputs are no larger for a long window than for a short one.
    return np.concatenate([np.cos(angles), np.sin(angles[1:])]) / np.sqrt(len(angles))
