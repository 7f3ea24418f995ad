"""Max pooling."""

import functools
import itertools

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers._back_ends import computed_once

# Past this many places in a window, unrolling the comparisons costs more than it saves.
_LARGEST_TILE = 16


def max_pool(
    x: jax.Array, window: tuple[int, int], strides: tuple[int, int] | None = None
) -> jax.Array:
    """Take the maximum of each whole window of a batch of images.

    A tie sends its gradient to the first of its places.

    Args:
        x: Shape (rows, height, width, channels).
        window: Its height and width.
        strides: The steps down and across. By default, the window.

    Returns:
        Shape (rows, windows down, windows across, channels).

    Examples:
        >>> image = jnp.array([[1, 2, 3, 4, 9], [5, 6, 7, 8, 9]], float).reshape(1, 2, 5, 1)
        >>> pooled = jt.layers.max_pool(image, (2, 2))  # The last column fills no window.
        >>> pooled.shape, pooled.ravel().tolist()
        ((1, 1, 2, 1), [6.0, 8.0])
    """
    strides = strides or window
    if strides != window or window[0] * window[1] > _LARGEST_TILE:
        return nnx.max_pool(x, window, strides)
    # Windows that tile the image are several times quicker without `reduce_window` on a CPU.
    rows, height, width, channels = x.shape
    height, width = height // window[0], width // window[1]
    tiles = x[:, : height * window[0], : width * window[1]]
    return _tile_max(tiles.reshape(rows, height, window[0], width, window[1], channels), window)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _tile_max(tiles: jax.Array, window: tuple[int, int]) -> jax.Array:
    return _tile_max_forward(tiles, window)[0]


def _tile_max_forward(tiles: jax.Array, window: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    places = [tiles[:, :, i, :, j] for i, j in itertools.product(*map(range, window))]
    top = functools.reduce(jnp.maximum, places)
    winner = jnp.full(top.shape, len(places) - 1, jnp.int8)
    for index in reversed(range(len(places) - 1)):
        winner = jnp.where(places[index] == top, index, winner)
    return computed_once(top), winner


def _tile_max_backward(window: tuple[int, int], winner: jax.Array, d_top: jax.Array) -> tuple:
    # A CPU vectorises a loop over a few channels only if all its numbers are of one type.
    place = jnp.arange(window[0] * window[1], dtype=d_top.dtype).reshape(window[0], 1, window[1], 1)
    winner = computed_once(winner.astype(d_top.dtype))[:, :, None, :, None]
    return (jnp.where(winner == place, d_top[:, :, None, :, None], 0),)


_tile_max.defvjp(_tile_max_forward, _tile_max_backward)
