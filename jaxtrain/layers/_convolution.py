"""Convolution, by the quickest way on each back end."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.layers._back_ends import by_back_end, computed_once
from jaxtrain.layers._joining import join

# Winograd's F(4, 3), at the points 0, ±1, ±2 and infinity.
_POINTS = np.array([0, 1, -1, 2, -2])
_FROM_ROWS = np.array(
    [[*np.poly(np.delete(_POINTS, index))[::-1], 0] for index in range(5)]
    + [np.poly(_POINTS)[::-1]]
)
_SCALES = [np.prod(point - np.delete(_POINTS, index)) for index, point in enumerate(_POINTS)]
_FROM_KERNEL = np.vstack([np.vander(_POINTS, 3, increasing=True) / np.c_[_SCALES], [0, 0, 1]])
_TO_ROWS = np.vstack([np.vander(_POINTS, 4, increasing=True), [0, 0, 0, 1]]).T

# With fewer weights in a row of the kernel, the transforms cost more than they save.
_LEAST_FOR_WINOGRAD = 6000
# Under this many outputs, XLA has no quick CPU kernel for a grey or colour image.
_NARROW, _MOST_PLACES = 32, 9
# On a lower image, a kernel's gradient by patches saves less time than compiling it takes.
_LEAST_HEIGHT_FOR_PATCHES = 12
_MOST_COPIES = 9  # Of the image, in its patches. More would take much memory.
_FEW_INPUTS = 3  # With no more than these, patches are quicker as columns than as rows.


def convolve(
    x: jax.Array,
    kernel: jax.Array,
    strides: tuple[int, int] = (1, 1),
    dilation: tuple[int, int] = (1, 1),
) -> jax.Array:
    """Apply a kernel of (height, width, inputs, outputs) to `x`, (rows, height, width, inputs).

    Each side is padded by half the kernel's reach, rounded down.
    """
    height, width, inputs, outputs = kernel.shape
    ordinary = strides == dilation == (1, 1) and height % 2 and width % 2
    if ordinary and kernel.dtype == jnp.float32:
        if inputs == 1 and outputs < _NARROW and height * width <= _MOST_PLACES:
            return by_back_end(x, kernel, cpu=_as_product, accelerator=_direct)
        if height == 3 and width * inputs * outputs >= _LEAST_FOR_WINOGRAD and x.shape[1] > 4:
            return by_back_end(x, kernel, cpu=_winograd, accelerator=_direct)
    copies = height * width / math.prod(strides)
    if x.shape[1] >= _LEAST_HEIGHT_FOR_PATCHES and copies <= _MOST_COPIES:
        return _by_patches(x, kernel, strides, dilation)
    return _direct(x, kernel, strides, dilation)


def _direct(
    x: jax.Array,
    kernel: jax.Array,
    strides: tuple[int, int] = (1, 1),
    dilation: tuple[int, int] = (1, 1),
) -> jax.Array:
    margins = _margins(kernel, dilation)
    return jax.lax.conv_general_dilated(
        x, kernel, strides, margins, None, dilation, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _margins(kernel: jax.Array, dilation: tuple[int, int]) -> list[tuple[int, int]]:
    reaches = (gap * (size - 1) for gap, size in zip(dilation, kernel.shape, strict=False))
    return [(reach // 2, reach // 2) for reach in reaches]


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _by_patches(
    x: jax.Array, kernel: jax.Array, strides: tuple[int, int], dilation: tuple[int, int]
) -> jax.Array:
    """Convolve directly, but have a CPU find the kernel's gradient as one matrix product."""
    direct = partial(_direct, strides=strides, dilation=dilation)
    inputs, outputs = kernel.shape[2:]
    if inputs > _FEW_INPUTS or outputs >= _NARROW:
        return direct(x, kernel)

    def with_more_inputs(x: jax.Array, kernel: jax.Array) -> jax.Array:
        none, more = (0, 0), (0, _FEW_INPUTS + 1 - inputs)
        x = computed_once(jnp.pad(x, (none, none, none, more)))
        return direct(x, jnp.pad(kernel, (none, none, more, none)))

    return by_back_end(x, kernel, cpu=with_more_inputs, accelerator=direct)


@partial(jax.jit, static_argnums=(0, 1))  # So that it is traced once for each shape.
def _by_patches_backward(
    strides: tuple[int, int], dilation: tuple[int, int], saved: tuple, d_y: jax.Array
) -> tuple:
    def plain(x: jax.Array, kernel: jax.Array, d_y: jax.Array) -> tuple:
        return jax.vjp(partial(_direct, strides=strides, dilation=dilation), x, kernel)[1](d_y)

    def quick(x: jax.Array, kernel: jax.Array, d_y: jax.Array) -> tuple:
        d_y = computed_once(d_y)
        return plain(x, kernel, d_y)[0], _kernel_gradient(x, kernel, d_y, strides, dilation)

    return by_back_end(*saved, d_y, cpu=quick, accelerator=plain)


_by_patches.defvjp(lambda *given: (_by_patches(*given), given[:2]), _by_patches_backward)


def _kernel_gradient(
    x: jax.Array,
    kernel: jax.Array,
    d_y: jax.Array,
    strides: tuple[int, int],
    dilation: tuple[int, int],
) -> jax.Array:
    """Gather the patch of `x` that each output saw, and multiply them by the outputs' gradients."""
    padded = computed_once(jnp.pad(x, [(0, 0), *_margins(kernel, dilation), (0, 0)]))
    down, across = (
        strides[axis] * jnp.arange(d_y.shape[axis + 1])[:, None]
        + dilation[axis] * jnp.arange(kernel.shape[axis])
        for axis in range(2)
    )
    patches = padded.at[:, down[:, None, :, None], across[:, None]].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    flat_d_y = jax.lax.collapse(d_y, 0, 3)
    if x.shape[3] <= _FEW_INPUTS:
        patches = computed_once(patches.transpose(3, 4, 5, 0, 1, 2)).reshape(-1, len(flat_d_y))
        return (patches @ flat_d_y).reshape(kernel.shape)
    patches = computed_once(patches).reshape(len(flat_d_y), -1)
    # This way round is the quicker, and XLA would turn it to save the transposition.
    return computed_once(jnp.einsum("po,pi->oi", flat_d_y, patches)).T.reshape(kernel.shape)


def _as_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Multiply shifted copies of a one-channel image by the kernel."""
    (rows, height, width, _), size = x.shape, kernel.shape[:2]
    padded = jnp.pad(x[..., 0], [(0, 0), *((each // 2,) * 2 for each in size)])
    places = itertools.product(*map(range, size))
    copies = (padded[:, i : i + height, j : j + width] for i, j in places)
    is_symbolic = jax.export.is_symbolic_dim(width)  # JAX may not prove that the product is a size.
    shifted = jnp.stack([copy if is_symbolic else copy.ravel() for copy in copies])
    product = jnp.tensordot(shifted, kernel.reshape(len(shifted), -1), (0, 0))
    return product.reshape(rows, height, width, -1)


def _winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Make every four rows of the result from six convolutions of one row, rather than twelve."""
    rows, height, width, _ = x.shape
    padded = computed_once(jnp.pad(x, ((0, 0), (1, 3 + -height % 4), (0, 0), (0, 0))))
    tiles = padded.reshape(rows, -1, 4, *x.shape[2:])
    six = *jnp.unstack(tiles[:, :-1], axis=2), *jnp.unstack(tiles[:, 1:, :2], axis=2)
    pairs = zip(_mixed(_FROM_ROWS, six), _mixed(_FROM_KERNEL, jnp.unstack(kernel)), strict=True)
    by_row = _by_patches if kernel.shape[1] <= _MOST_COPIES // 2 else _direct
    four = _mixed(_TO_ROWS, [by_row(row, weights[None], (1, 1), (1, 1)) for row, weights in pairs])
    tiles = join([y[:, :, None] for y in four], axis=2)
    return computed_once(tiles).reshape(rows, -1, width, kernel.shape[-1])[:, :height]


def _mixed(matrix: np.ndarray, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Multiply by a small, sparse matrix, as sums that XLA can fuse."""
    terms = ([float(a) * x for a, x in zip(row, arrays, strict=True) if a] for row in matrix)
    return [sum(rest, first) for first, *rest in terms]
