"""Output heads: from a network's numbers to a loss, quantiles and draws."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

# The levels that the quantile head learns. Others lie between them on a normal scale.
LEVELS = (0.025, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.975)
_MIDDLE = LEVELS.index(0.5)
_SMALLEST_SCALE = 1e-3


class Output(NamedTuple):
    """A network's description of some steps, in the units of its batch."""

    outputs: Any  # (..., head.outputs)
    loc: Any  # (...)
    scale: Any  # (...)
    zero: Any  # Where the data's 0 lies. This and the rest broadcast to (...).
    unit: Any  # The size of 1 in the data's own units.


def normal_scores(levels: Sequence[float]) -> np.ndarray:
    return np.array([statistics.NormalDist().inv_cdf(level) for level in levels])


def between_levels(values: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Map quantiles at `LEVELS`, on the last axis, to other levels. They stay in order."""
    known, wanted = normal_scores(LEVELS), normal_scores(levels)
    left = np.clip(np.searchsorted(known, wanted, side="right") - 1, 0, len(known) - 2)
    share = (wanted - known[left]) / (known[left + 1] - known[left])
    return values[..., left] + share * (values[..., left + 1] - values[..., left])


def pinball(errors: Any, levels: np.ndarray) -> Any:
    """Return the quantile loss of `y - quantiles`, whose last axis is `levels`."""
    return 2 * (errors * (levels - (errors < 0))).mean(-1)


class Head:
    """A head's parameters have shape (..., parameters), and are computed on the device."""

    outputs = 1
    has_samples = False
    is_point = False

    def parameters(self, output: Output) -> jax.Array:
        raise NotImplementedError

    def loss(self, output: Output, y: jax.Array, std: jax.Array) -> jax.Array:
        """Return the loss of each step. `std` is that of the series' training values."""
        raise NotImplementedError

    def quantiles(self, parameters: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        """Return shape (..., levels), on the host."""
        raise NotImplementedError

    def draw(self, parameters: jax.Array, key: jax.Array) -> jax.Array:
        raise NotImplementedError


class Quantiles(Head):
    """A median and positive steps outwards from it. Outputs of 0 give a normal distribution."""

    outputs = len(LEVELS)

    def parameters(self, output: Output) -> jax.Array:
        gaps = _positive(output.outputs[..., 1:]) * np.diff(normal_scores(LEVELS))
        gap, level = np.indices((len(LEVELS) - 1, len(LEVELS)))
        outwards = ((gap < level) * 1.0 - (gap < _MIDDLE)).astype(np.float32)
        standard = output.outputs[..., :1] + jnp.matmul(gaps, outwards, precision="highest")
        return output.loc[..., None] + output.scale[..., None] * standard

    def loss(self, output: Output, y: jax.Array, std: jax.Array) -> jax.Array:
        errors, levels = y[..., None] - self.parameters(output), np.array(LEVELS, np.float32)
        return pinball(errors, levels)

    def quantiles(self, parameters: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        return between_levels(np.sort(parameters, axis=-1), levels)  # Rounding must not cross them.


@dataclasses.dataclass(frozen=True)
class OwnQuantiles(Head):
    """Those of a pretrained network. Other levels lie on lines between them, and never beyond."""

    levels: tuple[float, ...]

    def parameters(self, output: Output) -> jax.Array:
        return output.loc[..., None] + output.scale[..., None] * output.outputs

    def loss(self, output: Output, y: jax.Array, std: jax.Array) -> jax.Array:
        return pinball(y[..., None] - self.parameters(output), np.array(self.levels, np.float32))

    def quantiles(self, parameters: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        shares = [np.interp(levels, self.levels, one) for one in np.eye(len(self.levels))]
        with np.errstate(invalid="ignore"):  # A network that diverged is reported elsewhere.
            return np.sort(parameters, axis=-1) @ np.array(shares)


class Normal(Head):
    outputs = 2
    has_samples = True

    def parameters(self, output: Output) -> jax.Array:
        return jnp.stack(_loc_and_scale(output), axis=-1)

    def loss(self, output: Output, y: jax.Array, std: jax.Array) -> jax.Array:
        loc, scale = _loc_and_scale(output)
        return ((y - loc) / scale) ** 2 / 2 + jnp.log(scale * np.sqrt(2 * np.pi))

    def quantiles(self, parameters: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        return parameters[..., :1] + parameters[..., 1:] * normal_scores(levels)

    def draw(self, parameters: jax.Array, key: jax.Array) -> jax.Array:
        loc, scale = jnp.unstack(parameters, axis=-1)
        return loc + scale * jax.random.normal(key, loc.shape)


class StudentT(Head):
    """Has more than 2 degrees of freedom, so that its variance exists."""

    outputs = 3
    has_samples = True

    def _parts(self, output: Output) -> tuple[jax.Array, ...]:
        loc, scale, third = _loc_and_scale(output)
        return loc, scale, 2 + 2 * _positive(third)

    def parameters(self, output: Output) -> jax.Array:
        return jnp.stack(self._parts(output), axis=-1)

    def loss(self, output: Output, y: jax.Array, std: jax.Array) -> jax.Array:
        loc, scale, freedom = self._parts(output)
        tail = (freedom + 1) / 2 * jnp.log(1 + ((y - loc) / scale) ** 2 / freedom)
        return _log_normaliser(scale, freedom) + tail

    def quantiles(self, parameters: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        from scipy.special import stdtrit

        return parameters[..., :1] + parameters[..., 1:2] * stdtrit(parameters[..., 2:], levels)

    def draw(self, parameters: jax.Array, key: jax.Array) -> jax.Array:
        # Bailey's polar method needs no rejection loop, unlike `jax.random.t`.
        loc, scale, freedom = jnp.unstack(parameters, axis=-1)
        radius, angle = jax.random.uniform(key, (2, *loc.shape))
        squared = freedom * jnp.expm1(-2 * jnp.log1p(-radius) / freedom)
        return loc + scale * jnp.sqrt(squared) * jnp.cos(2 * np.pi * angle)


class NegativeBinomial(Head):
    """Counts. The parameters are the mean and the shape, then `zero` and `unit`."""

    outputs = 2
    has_samples = True

    def parameters(self, output: Output) -> jax.Array:
        loc, scale = _loc_and_scale(output)
        knee = output.scale / 4
        mean = 1e-4 + output.unit * knee * jax.nn.softplus((loc - output.zero) / knee)
        # `scale` is the spread beyond a Poisson distribution's.
        shape = jnp.clip((mean / (output.unit * scale)) ** 2, 1e-4, 1e5)
        return jnp.stack(jnp.broadcast_arrays(mean, shape, output.zero, output.unit), axis=-1)

    def loss(self, output: Output, y: jax.Array, std: jax.Array) -> jax.Array:
        mean, shape, zero, unit = jnp.unstack(self.parameters(output), axis=-1)
        count = jnp.maximum(jnp.round((y - zero) * unit), 0)
        ways = -jax.scipy.special.betaln(shape, count + 1) - jnp.log(shape + count)
        return shape * jnp.log1p(mean / shape) + count * jnp.log1p(shape / mean) - ways

    def quantiles(self, parameters: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        from scipy.stats import nbinom

        mean, shape, zero, unit = np.moveaxis(parameters[..., None], -2, 0)
        return zero + nbinom.ppf(levels, shape, shape / (shape + mean)) / unit

    def draw(self, parameters: jax.Array, key: jax.Array) -> jax.Array:
        mean, shape, zero, unit = jnp.unstack(parameters, axis=-1)
        first, second = jax.random.split(key)
        rate = jnp.minimum(jax.random.gamma(first, shape) * mean / shape, 2e9)
        return zero + jax.random.poisson(second, rate) / unit


@dataclasses.dataclass(frozen=True)
class Point(Head):
    """One value. The second parameter is the scale in which its residuals are measured."""

    error: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # Of (residual, size, std).
    is_point = True

    def parameters(self, output: Output) -> jax.Array:
        value = output.loc + output.scale * output.outputs[..., 0]
        return jnp.stack(jnp.broadcast_arrays(value, output.scale), axis=-1)

    def loss(self, output: Output, y: jax.Array, std: jax.Array) -> jax.Array:
        size = jnp.abs(y - output.zero)
        # What is left of a true zero after rounding is not a value to divide by.
        size = jnp.where(size > 1e-6 * jnp.abs(output.zero), size, 0)
        return self.error(y - self.parameters(output)[..., 0], size, std)

    def quantiles(self, parameters: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        """Return a rough band, for a run that has not yet measured its residuals."""
        return parameters[..., :1] + parameters[..., 1:] * normal_scores(levels)


def _percentage(residual: jax.Array, size: jax.Array, std: jax.Array) -> jax.Array:
    return jnp.abs(residual) / jnp.where(size > 0, size, jnp.inf)


def _positive(x: jax.Array) -> jax.Array:
    """Map 0 to 1, and all numbers smoothly to positive ones."""
    # Beside the floor, `softplus` would gain nothing by its `log1p`, which is slow on a CPU.
    soft = jnp.where(x > 15, 2 * x, jnp.log(1 + jnp.exp(2 * jnp.minimum(x, 15))))
    return _SMALLEST_SCALE + (1 - _SMALLEST_SCALE) / np.log(2) * soft


def _log_normaliser(scale: jax.Array, freedom: jax.Array) -> jax.Array:
    """Return log(scale √(π ν) Γ(ν/2) / Γ(ν/2 + ½)), to float32's precision for ν from 2 on.

    Two steps of Γ(x + 1) = x Γ(x) lead to where Stirling's series for the ratio converges quickly.
    `lgamma` and its derivative would cost more than all the rest of a small network's step.
    """
    x = freedom / 2
    inverse = 1 / (x + 2)
    series = inverse * (1 / 8 - inverse**2 * (1 / 192 - inverse**2 * (1 / 640 - inverse**2 / 843)))
    steps = (1 + 0.5 / x) * (1 + 0.5 / (x + 1))
    return jnp.log(scale * steps * jnp.sqrt(2 * np.pi * x * inverse)) + series


def _loc_and_scale(output: Output) -> tuple[jax.Array, ...]:
    """Return those two, and any further outputs as they are."""
    # Off the last axis, each output's gradient is one block, which a CPU can vectorise.
    first, second, *rest = jnp.unstack(jnp.moveaxis(output.outputs, -1, 0))
    return output.loc + output.scale * first, output.scale * _positive(second), *rest


HEADS: dict[str, Head] = {
    "quantiles": Quantiles(),
    "normal": Normal(),
    "student-t": StudentT(),
    "negative-binomial": NegativeBinomial(),
    "mae": Point(lambda residual, size, std: jnp.abs(residual)),
    "mse": Point(lambda residual, size, std: (residual / std) ** 2),
    "huber": Point(lambda residual, size, std: optax.huber_loss(residual)),
    "mape": Point(_percentage),
}
