"""Trying a user's head before training, for the faults that would give wrong forecasts."""

import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError, check_choice, check_count
from jaxtrain.zoo import LEVELS, Head, Output

_STEPS = (2, 3)
_LOC, _SCALE = 50.0, 4.0  # In the data's own units.


def check_head(head: Head) -> None:
    name = type(head).__name__
    check_count(f"{name}.outputs", head.outputs)
    if head.calibration is not None:
        check_choice(f"{name}.calibration", head.calibration, ("stretch", "residuals"))
    for method in ("parameters", "loss", "quantiles"):
        if getattr(type(head), method) is getattr(Head, method):
            raise InputError(f"{name} must define the method {method}. See jt.zoo.Head.")
    first, second = _quantiles(head, 0.0, 1.0), _quantiles(head, 40.0, 8.0)
    if not np.isfinite(first).all() or (np.diff(first) < -1e-4).any():
        raise InputError(
            f"{name}'s quantiles are not finite, or cross. For any outputs, they must be in order "
            "at all levels. Sort them, or keep its scale positive."
        )
    if not np.allclose(first, second, rtol=1e-3, atol=1.01 * head.counts):
        raise InputError(
            f"{name}'s forecast depends on the units of its batch, which differ between training "
            "and prediction. Build it as output.loc + output.scale * (what the network gives), or "
            "work on (y - output.zero) * output.unit and convert the quantiles back."
        )


def _quantiles(head: Head, reference: float, unit: float) -> np.ndarray:
    """Return the same forecast in the data's units, by way of `(y - reference) / unit`."""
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
    quantiles = np.asarray(head.quantiles(np.asarray(parameters, float), np.array(LEVELS)))
    if quantiles.shape != (*_STEPS, len(LEVELS)):
        raise InputError(
            f"{name}.quantiles must return shape (rows, horizon, levels), here "
            f"{(*_STEPS, len(LEVELS))}; got {quantiles.shape}."
        )
    return reference + unit * quantiles
