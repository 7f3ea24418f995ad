"""Forecasting beyond a network's reach: paths go on from its deciles, and are then pooled."""

import jax
import jax.numpy as jnp
import numpy as np

PATH_LEVELS = np.arange(1, 10) / 10


def paths_from(quantiles: jax.Array, levels: np.ndarray) -> jax.Array:
    """Return the deciles, shape (paths, ...), from shape (..., levels)."""
    return jnp.moveaxis(_interpolated(PATH_LEVELS, levels, quantiles), -1, 0)


def pooled(quantiles: jax.Array, levels: np.ndarray) -> jax.Array:
    """Return the quantiles of the mixture of paths, from shape (paths, ..., levels)."""
    masses = np.outer(_masses(PATH_LEVELS), _masses(levels)).ravel()
    values = jax.lax.collapse(jnp.moveaxis(quantiles, 0, -2), -2)
    order = jnp.argsort(values)
    below = jnp.cumsum(jnp.asarray(masses)[order], axis=-1)
    return _interpolated(levels, below, jnp.take_along_axis(values, order, -1))


def _masses(levels: np.ndarray) -> np.ndarray:
    """Give each level the probability that is nearer to it than to its neighbours."""
    edges = np.concatenate([[0], levels, [1]])
    widths = edges[2:] - edges[:-2]
    return widths / widths.sum()


_interpolated = jnp.vectorize(jnp.interp, signature="(m),(n),(n)->(m)")
