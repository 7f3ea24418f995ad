"""What an objective returns, and how it becomes weighted sums."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain._base import InputError, InputTypeError
from jaxtrain._run import RESERVED, Sums


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """Per-example losses. The training loss is `sum(weights * values) / sum(weights)`.

    Attributes:
        values: Shape (rows, ...).
        weights: Shape (rows,) or any longer start of the shape of `values`. The default is 1.
        metrics: More per-example values to average, by name. Each is weighted like the loss, and
            axes that the loss does not have are kept. A `(values, weights)` pair brings its own
            weights.
    """

    values: Any
    weights: Any = None
    metrics: Mapping[str, Any] | None = None


def weighted_sums(loss: Any, row_weights: jax.Array) -> Sums:
    """Reduce an objective's result over one device's rows. `row_weights` has shape (rows,)."""
    loss = _as_loss(loss)
    weights = _weights("The loss", loss.values, loss.weights, row_weights)
    sums = {"loss": _total(loss.values, weights)}
    for name, metric in (loss.metrics or {}).items():
        if not isinstance(name, str) or name in RESERVED or name.startswith("val_"):
            raise InputError(f"A metric can't be called {name!r}: the history needs that name.")
        if isinstance(metric, tuple):
            values, own = metric
            sums[name] = _total(values, _weights(f"Metric {name!r}", values, own, row_weights))
        else:
            sums[name] = _total(metric, weights)
    return sums


def weight_by_row(loss: Any, given: jax.Array) -> jax.Array:
    """Return each row's whole weight in an objective's result. `given` has shape (rows,)."""
    loss = _as_loss(loss)
    return _weights("The loss", loss.values, loss.weights, given).reshape(len(given), -1).sum(1)


def _as_loss(loss: Any) -> Loss:
    if not isinstance(loss, Loss | jax.Array):
        raise InputTypeError(
            f"The objective must return jt.Loss(per_example_values); got {type(loss).__name__}."
        )
    return loss if isinstance(loss, Loss) else Loss(loss)


def _weights(what: str, values: Any, weights: Any, row_weights: jax.Array) -> jax.Array:
    """Return the weight of each element of `values`."""
    shape = jnp.shape(values)
    if shape[:1] != row_weights.shape:
        raise InputError(
            f"{what} must have one value for each of the {len(row_weights)} rows on its first "
            f"axis; got shape {shape}. Leave the mean over the batch to jaxtrain."
        )
    weights = jnp.asarray(1.0 if weights is None else weights, float)
    if weights.ndim > len(shape) or any(
        size not in (1, wanted) for size, wanted in zip(weights.shape, shape, strict=False)
    ):
        raise InputError(
            f"{what} has shape {shape}, so its weights must have that shape or a start of it, "
            f"such as {shape[:1]}; got {weights.shape}."
        )
    rows = _lead(row_weights, len(shape))
    combined = jnp.where(rows != 0, rows * _lead(weights, len(shape)), 0)
    return jax.lax.stop_gradient(jnp.broadcast_to(combined, shape))


def _total(values: Any, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sum `values` over the leading axes that it shares with `weights`."""
    values = jnp.asarray(values, weights.dtype)
    shared = 0
    while shared < min(values.ndim, weights.ndim) and values.shape[shared] == weights.shape[shared]:
        shared += 1
    weights = _lead(weights.sum(range(shared, weights.ndim)), values.ndim)
    return (jnp.where(weights != 0, values, 0) * weights).sum(range(shared)), weights.sum()


def _lead(x: jax.Array, ndim: int) -> jax.Array:
    """Add trailing axes, so that `x` broadcasts from the first axis on."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))
