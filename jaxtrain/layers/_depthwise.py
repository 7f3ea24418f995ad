"""Convolution of each channel by itself.

XLA's CPU kernel for a convolution in groups is forty times slower than adding up shifted copies.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

from jaxtrain.layers._back_ends import by_back_end, computed_once


@partial(jax.custom_vjp, nondiff_argnums=(2,))
@partial(jax.jit, static_argnums=2)  # So that it is traced once for each shape.
def depthwise(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Apply a kernel of (height, width, channels) to `x`, shape (rows, height, width, channels).

    The kernel's sizes are odd, and it is centred. `stride` is the step down the height.
    """
    quick, plain = partial(_add_shifts, stride=stride), partial(_in_groups, stride=stride)
    return by_back_end(x, kernel, cpu=quick, accelerator=plain)


def _in_groups(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x,
        kernel[:, :, None],
        (stride, 1),
        [(size // 2, size // 2) for size in kernel.shape[:2]],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1],
    )


def _add_shifts(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    weights = jnp.unstack(jax.lax.collapse(kernel, 0, 2))
    first, *rest = map(jnp.multiply, _shifts(x, kernel, stride), weights)
    return sum(rest, first)


def _shifts(x: jax.Array, kernel: jax.Array, stride: int) -> Iterator[jax.Array]:
    """Yield what each place of the kernel multiplies."""
    (rows, height, width, channels), size = x.shape, kernel.shape[:2]
    padded = computed_once(jnp.pad(x, [(0, 0), *((each // 2, each // 2) for each in size), (0, 0)]))
    for i, j in itertools.product(*map(range, size)):
        ends = rows, i + height, j + width, channels
        yield jax.lax.slice(padded, (0, i, j, 0), ends, (1, stride, 1, 1))


def _total(x: jax.Array) -> jax.Array:
    """Sum each channel. Its parts are added as they are computed, so that less is stored."""
    first, *rest = jnp.split(x, math.gcd(x.shape[1], 6), axis=1)
    return computed_once(sum(rest, first)).sum((0, 1, 2))


def _forward(x: jax.Array, kernel: jax.Array, stride: int) -> tuple:
    return depthwise(x, kernel, stride), (x, kernel)


@partial(jax.jit, static_argnums=0)
def _backward(stride: int, saved: tuple, d_y: jax.Array) -> tuple:
    def quick(x: jax.Array, kernel: jax.Array, d_y: jax.Array) -> tuple:
        d_y = computed_once(d_y)
        gaps = (0, (x.shape[1] - 1) % stride, stride - 1)
        spread = jax.lax.pad(d_y, d_y.dtype.type(0), [(0, 0, 0), gaps, (0, 0, 0), (0, 0, 0)])
        d_kernel = [_total(shifted * d_y) for shifted in _shifts(x, kernel, stride)]
        d_x = computed_once(_add_shifts(spread, computed_once(kernel[::-1, ::-1]), 1))
        return d_x, jnp.stack(d_kernel).reshape(kernel.shape)

    def plain(x: jax.Array, kernel: jax.Array, d_y: jax.Array) -> tuple:
        return jax.vjp(partial(_in_groups, stride=stride), x, kernel)[1](d_y)

    return by_back_end(*saved, d_y, cpu=quick, accelerator=plain)


depthwise.defvjp(_forward, _backward)
