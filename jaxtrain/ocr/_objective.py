"""Calling a network's `loss` and `decode`, and the objectives that training makes of the loss."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain._base import InputError
from jaxtrain._train import Loss
from jaxtrain.ocr._line_batch import LineBatch
from jaxtrain.zoo import RecognizerNet


def has_own(network: type, method: str) -> bool:
    """Whether a network replaces CTC's `loss` or `decode`. A plain Flax module may have neither."""
    return _method(network, method) is not getattr(RecognizerNet, method)


def _method(network: type, name: str) -> Any:
    return getattr(network, name, getattr(RecognizerNet, name))


def loss_of(net: Any, images: jax.Array, widths: jax.Array, labels: jax.Array) -> Loss:
    """Return the network's loss, with a weight for each of its values."""
    result = _method(type(net), "loss")(net, images, widths, labels)
    loss = result if isinstance(result, Loss) else Loss(result)
    shape = getattr(loss.values, "shape", ())
    weights = jnp.asarray(1.0 if loss.weights is None else loss.weights, float)
    if shape[:1] != widths.shape or weights.shape != shape[: weights.ndim]:
        raise InputError(
            f"{type(net).__name__}.loss must return values of shape ({len(widths)}, ...) for "
            f"{len(widths)} lines, or a jt.Loss of them and of weights that start alike; got "
            f"{jax.tree.map(jnp.shape, result)}. Leave the mean over the batch to jaxtrain."
        )
    return dataclasses.replace(loss, weights=jnp.broadcast_to(_like(weights, loss.values), shape))


def line_losses(loss: Loss) -> jax.Array:
    """Return the weighted sum of each line's values, shape (rows,)."""
    weighted = jnp.where(loss.weights != 0, loss.values, 0) * loss.weights
    return weighted.sum(range(1, weighted.ndim))


def decoded(net: Any, images: jax.Array, widths: jax.Array) -> tuple[jax.Array, ...]:
    """Return what the network's `decode` does, and last the number of labels in each line."""
    result = _method(type(net), "decode")(net, images, widths)
    parts = tuple(result) if isinstance(result, tuple | list) else ()
    shapes: list[tuple[int, ...]] = [getattr(part, "shape", ()) for part in parts]
    fits = len(shapes) in (2, 3) and len(shapes[0]) == 2 and shapes[0][0] == widths.shape[0]
    fits = fits and shapes[1:] in ([shapes[0]], [shapes[0], (*shapes[0], 2)])
    if not fits or not jnp.issubdtype(parts[0].dtype, jnp.integer):
        raise InputError(
            f"{type(net).__name__}.decode must return whole-number labels and their confidences, "
            f"each of shape ({widths.shape[0]}, steps), and may add positions of shape "
            f"({widths.shape[0]}, steps, 2); got {jax.tree.map(jax.typeof, result)}."
        )
    has_ended = jnp.pad(parts[0], ((0, 0), (0, 1))) == 0
    return *parts, has_ended.argmax(axis=1)


def objective(net: Any, batch: LineBatch) -> Loss:
    """The network's loss, with each line's weight."""
    return _weighted(loss_of(net, batch.images, batch.widths, batch.labels), batch)


def robust_objective(net: Any, batch: LineBatch) -> Loss:
    """The same loss, but a line's gradient is divided by 1 + its loss per label.

    Another line's text costs some five nats a label, and would otherwise outweigh a dozen lines
    that are nearly read.
    """
    loss = loss_of(net, batch.images, batch.widths, batch.labels)
    fixed, totals = jax.lax.stop_gradient((loss.values, line_losses(loss)))
    trust = 1 / (1 + jnp.maximum(totals, 0) / jnp.maximum(batch.lengths, 1))
    values = fixed + _like(trust, fixed) * (loss.values - fixed)
    return _weighted(dataclasses.replace(loss, values=values), batch)


def _weighted(loss: Loss, batch: LineBatch) -> Loss:
    if batch.weights is None:
        return loss
    return dataclasses.replace(loss, weights=loss.weights * _like(batch.weights, loss.weights))


def _like(leading: jax.Array, other: jax.Array) -> jax.Array:
    """Add trailing axes, so that `leading` broadcasts from the first axis of `other` on."""
    return jnp.expand_dims(leading, range(leading.ndim, other.ndim))
