"""Normalisation that leaves padding out of its statistics."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain._base import InputError
from jaxtrain._model import RowMask


class BatchNorm(nnx.Module):
    """Batch normalisation over the real rows of the whole batch, on any number of devices.

    A call keeps the shape (rows, ..., features). After `eval()`, it uses the running statistics.

    Args:
        features: The size of the input's last axis.
        momentum: The share of the running statistics that each batch leaves in place.
        epsilon: Added to the variance.
        rngs: Unused; accepted so that this can stand in for `nnx.BatchNorm`.

    Examples:
        >>> norm = jt.layers.BatchNorm(1)
        >>> x = jnp.array([[1.0], [3.0], [99.0]])
        >>> y = norm(x, mask=jnp.array([True, True, False]))  # 99 is left out of the statistics.
        >>> y[:2, 0].round(3).tolist()
        [-1.0, 1.0]
    """

    def __init__(
        self, features: int, *, momentum: float = 0.99, epsilon: float = 1e-5, rngs: Any = None
    ) -> None:
        self.scale = nnx.Param(jax.device_put(np.ones(features)))
        self.bias = nnx.Param(jax.device_put(np.zeros(features)))
        self.mean = nnx.BatchStat(jax.device_put(np.zeros(features)))
        self.var = nnx.BatchStat(jax.device_put(np.ones(features)))
        self.rows = RowMask()
        self.momentum, self.epsilon = momentum, epsilon
        self.use_running_average = False

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """Normalise `x`, shape (rows, ..., features).

        `mask`, whose shape is a start of (rows, ...), is False at further places to leave out.
        """
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        mean, var = self.mean[...], self.var[...]
        if not self.use_running_average:
            mean, var = self._update(wide, mask)
        y = (wide - mean) * (jax.lax.rsqrt(var + self.epsilon) * self.scale[...]) + self.bias[...]
        return y.astype(jnp.result_type(x, self.scale[...]))

    def _update(self, x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Return the batch's mean and variance, and move the running ones towards them."""
        real = jnp.ones((*x.shape[:-1], 1), bool)
        for flags in (self.rows.read(x.shape[0]), mask):
            if flags is not None:
                real &= jnp.expand_dims(flags != 0, range(flags.ndim, x.ndim))
        axes = range(x.ndim - 1)
        total, count = self.rows.all_devices((jnp.where(real, x, 0).sum(axes), real.sum()))
        mean = total / jnp.maximum(count, 1)
        # A second pass, because E[x²] - E[x]² loses everything when the mean is large.
        squares = self.rows.all_devices((jnp.where(real, x - mean, 0) ** 2).sum(axes))
        var = squares / jnp.maximum(count, 1)
        self._follow(mean, var, count)
        return mean, var

    def _follow(self, mean: jax.Array, var: jax.Array, count: jax.Array) -> None:
        rate = jnp.where(count > 0, 1 - self.momentum, 0)
        for running, batch in ((self.mean, mean), (self.var, var)):
            running[...] += rate * (jax.lax.stop_gradient(batch) - running[...])


class GroupNorm(nnx.Module):
    """Group normalisation of each image over its real columns.

    A call takes images of shape (rows, height, width, features) and their real widths, shape
    (rows,). It keeps the images' shape.

    Args:
        features: The size of the input's last axis.
        groups: Each group of neighbouring channels has its own mean and variance.
        epsilon: Added to the variance.

    Examples:
        >>> norm = jt.layers.GroupNorm(1, groups=1)
        >>> image = jnp.array([1.0, 3.0, 99.0]).reshape(1, 1, 3, 1)
        >>> y = norm(image, widths=jnp.array([2]))  # The last column is padding.
        >>> y[0, 0, :2, 0].round(3).tolist()
        [-1.0, 1.0]
    """

    def __init__(self, features: int, groups: int, *, epsilon: float = 1e-5) -> None:
        if groups < 1 or features % groups:
            raise InputError(f"{features} channels can't be split into {groups} equal groups.")
        self.scale = nnx.Param(jax.device_put(np.ones(features, np.float32)))
        self.bias = nnx.Param(jax.device_put(np.zeros(features, np.float32)))
        self.groups, self.epsilon = groups, epsilon

    def __call__(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        """Normalise `x`, shape (rows, height, width, features), of which `widths` are real."""
        rows, height, width, features = x.shape
        real = (jnp.arange(width) < widths[:, None])[:, None, :, None]
        count = height * jnp.maximum(widths, 1)[:, None, None]

        def group_mean(values: jax.Array) -> jax.Array:
            sums = jnp.where(real, values, 0).sum((1, 2)).reshape(rows, self.groups, -1)
            means = jnp.broadcast_to(sums.mean(-1, keepdims=True) / count, sums.shape)
            return means.reshape(rows, 1, 1, features)

        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        centred = wide - group_mean(wide)
        factor = jax.lax.rsqrt(group_mean(centred**2) + self.epsilon) * self.scale[...]
        return (centred * factor + self.bias[...]).astype(jnp.result_type(x, self.scale[...]))
