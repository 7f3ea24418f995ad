"""Trying a user's head before training, for the faults that would give wrong forecasts."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError, check_choice, check_count
from jaxtrain.zoo import LEVELS, Head, Output

_STEPS = (2, 3)
_LOC, _SCALE = 50.0, 4.0  # In the data's own units.
_REFERENCE, _UNIT = 40.0, 8.0
_DRAWS = 4000


def check_head(head: Head) -> None:
    name = type(head).__name__
    check_count(f"{name}.outputs", head.outputs)
    if head.calibration is not None:
        check_choice(f"{name}.calibration", head.calibration, ("stretch", "residuals"))
    for method in ("parameters", "loss", "quantiles"):
        if getattr(type(head), method) is getattr(Head, method):
            raise InputError(f"{name} must define the method {method}. See jt.zoo.Head.")
    first = _quantiles(head, _parameters(head, 0.0, 1.0))
    parameters = _parameters(head, _REFERENCE, _UNIT)
    second = _quantiles(head, parameters)
    if not np.isfinite(first).all() or (np.diff(first) < -1e-4).any():
        raise InputError(
            f"{name}'s quantiles are not finite, or cross. For any outputs, they must be in order "
            "at all levels. Sort them, or keep its scale positive."
        )
    if not np.allclose(first, _REFERENCE + _UNIT * second, rtol=1e-3, atol=1.01 * head.counts):
        raise InputError(
            f"{name}'s forecast depends on the units of its batch, which differ between training "
            "and prediction. Build it as output.loc + output.scale * (what the network gives), or "
            "work on (y - output.zero) * output.unit, and return zero + quantiles / unit."
        )
    if head.has_samples:
        _check_draws(head, parameters, second)


def _check_draws(head: Head, parameters: jax.Array, quantiles: np.ndarray) -> None:
    many = jnp.broadcast_to(parameters[0], (_DRAWS, *parameters.shape[1:]))
    drawn = np.asarray(jax.jit(head.draw)(many, jax.random.key(0)))
    if drawn.shape == many.shape[:-1]:
        # A distribution of counts has many draws at one quantile.
        below, up_to = ((drawn[..., None] < quantiles[0] + x).mean(0) for x in (-1e-3, 1e-3))
        if np.maximum(below - LEVELS, LEVELS - up_to).max() < _DRAWS**-0.5 * 4:
            return
    raise InputError(
        f"{type(head).__name__}.draw must give one value for each step, from the distribution "
        "that its quantiles describe, and in the same units."
    )


def _parameters(head: Head, reference: float, unit: float) -> jax.Array:
    """Describe one and the same forecast, in a batch whose values are `(y - reference) / unit`."""
    column = jnp.ones((_STEPS[0], 1))
    output = Output(
        outputs=jnp.asarray(np.random.default_rng(0).normal(0, 0.5, (*_STEPS, head.outputs))),
        loc=column * (_LOC - reference) / unit,
        scale=column * _SCALE / unit,
        zero=column * -reference / unit,
        unit=column * unit,
    )
    name, parameters = type(head).__name__, head.parameters(output)
    if getattr(parameters, "shape", ())[:-1] != _STEPS:
        raise InputError(
            f"{name}.parameters must return one array of shape (rows, horizon, parameters). Use "
            "jnp.stack(jnp.broadcast_arrays(...), axis=-1)."
        )
    return parameters


def _quantiles(head: Head, parameters: jax.Array) -> np.ndarray:
    name = type(head).__name__
    quantiles = np.asarray(head.quantiles(np.asarray(parameters, float), np.array(LEVELS)))
    if quantiles.shape != (*_STEPS, len(LEVELS)):
        raise InputError(
            f"{name}.quantiles must return shape (rows, horizon, levels), here "
            f"{(*_STEPS, len(LEVELS))}; got {quantiles.shape}."
        )
    return quantiles
