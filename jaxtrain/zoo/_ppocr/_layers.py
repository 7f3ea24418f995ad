"""Convolutions with batch normalisation, over lines of different widths.

Each maps (rows, height, width, channels) to another such array. Most are given `real`, of shape
(rows, 1, width, 1), which is False at the columns of its result that are padding. Those columns are
zero in every input and result. So a line is read as if it were alone, and sums need no mask.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers import BatchNorm, computed_once, convolve, depthwise, uniform

Activation = Callable[[jax.Array], jax.Array]

_PLACES = (0, 1, 2)


def real_columns(widths: jax.Array, size: int) -> jax.Array:
    """Return shape (rows, 1, size, 1), with True for each line's first `widths` columns."""
    return computed_once((jnp.arange(size) < widths[:, None])[:, None, :, None])


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. `jax.nn.gelu` computes it with erfc, which is slow on a CPU."""
    return x * (0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5)))


def identity(x: jax.Array) -> jax.Array:
    return x


class Norm(BatchNorm):
    """Batch normalisation of an array whose padding is zero, and then an activation."""

    def __init__(self, features: int, activation: Activation = identity) -> None:
        super().__init__(features, momentum=0.9)
        self.activation = activation

    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:  # type: ignore[override]
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        mean, var = self.mean[...], self.var[...]
        if not self.use_running_average:
            wide = computed_once(wide)
            sums = wide.sum(_PLACES), (wide * wide).sum(_PLACES), x.shape[1] * real.sum()
            total, squares, count = self.rows.all_devices(sums)
            mean = total / jnp.maximum(count, 1)
            var = jnp.maximum(squares / jnp.maximum(count, 1) - mean**2, 0)
            self._follow(mean, var, count)
        factor = jax.lax.rsqrt(var + self.epsilon) * self.scale[...]
        shift = self.bias[...] - mean * factor
        return _scaled(self.activation, wide, factor, shift, real).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _scaled(
    activation: Activation, x: jax.Array, factor: jax.Array, shift: jax.Array, real: jax.Array
) -> jax.Array:
    return jnp.where(real, activation(x * factor + shift), 0)


@functools.partial(jax.jit, static_argnums=0)
def _scaled_backward(activation: Activation, saved: tuple, d_y: jax.Array) -> tuple:
    """Working the activation's slope out again is quicker than storing it."""
    x, factor, shift, real = saved
    (d_inner,) = jax.vjp(activation, computed_once(x) * factor + shift)[1](computed_once(d_y))
    d_inner = computed_once(jnp.where(real, d_inner, 0))
    return d_inner * factor, (d_inner * x).sum(_PLACES), d_inner.sum(_PLACES), None


_scaled.defvjp(lambda *given: (_scaled(*given), given[1:]), _scaled_backward)


@jax.custom_vjp
def _product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return x @ matrix


def _product_backward(saved: tuple, d_y: jax.Array) -> tuple:
    """With plain matrices, or a CPU would transpose the whole gradient."""
    x, matrix = saved
    flat_x, flat_d_y = jax.lax.collapse(x, 0, 3), jax.lax.collapse(d_y, 0, 3)
    return d_y @ matrix.T, jnp.einsum("pi,po->io", flat_x, flat_d_y)


_product.defvjp(lambda *given: (_product(*given), given), _product_backward)


def kernel(shape: tuple[int, ...], inputs: int, rngs: nnx.Rngs) -> nnx.Param:
    """Return first weights by He's rule, for a kernel of which each output sees `inputs` values."""
    return nnx.Param(uniform(math.sqrt(6 / inputs))(rngs.params(), shape))


class Pointwise(nnx.Module):
    """A convolution of 1 by 1, which is a matrix product, and a norm."""

    def __init__(self, inputs: int, outputs: int, activation: Activation, rngs: nnx.Rngs) -> None:
        self.kernel = kernel((inputs, outputs), inputs, rngs)
        self.norm = Norm(outputs, activation)

    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:
        return self.norm(_product(x, self.kernel[...]), real)


class Convolution(nnx.Module):
    """A square convolution and a norm. An even kernel reaches further down and to the right."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        activation: Activation,
        rngs: nnx.Rngs,
        *,
        size: int,
        stride: int,
    ) -> None:
        self.kernel = kernel((size, size, inputs, outputs), size * size * inputs, rngs)
        self.norm, self.stride = Norm(outputs, activation), stride

    def __call__(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        """`widths`, shape (rows,), are the real columns of the result."""
        weights = self.kernel[...]
        if len(weights) % 2 == 0:
            x = jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))
        y = computed_once(convolve(x.astype(weights.dtype), weights, (self.stride, self.stride)))
        real = real_columns(widths, y.shape[2])
        return self.norm(jnp.where(real, y, 0), real)


class Depthwise(nnx.Module):
    """A convolution of each channel by itself, and a norm. `stride` is down the height."""

    def __init__(
        self,
        channels: int,
        activation: Activation,
        rngs: nnx.Rngs,
        *,
        size: tuple[int, int],
        stride: int = 1,
    ) -> None:
        self.kernel = kernel((*size, channels), math.prod(size), rngs)
        self.norm, self.stride = Norm(channels, activation), stride

    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:
        return self.norm(jnp.where(real, depthwise(x, self.kernel[...], self.stride), 0), real)
