"""Muon for a network's weight matrices, with Adam for the rest."""

import functools
import math
from typing import Any

import jax
import optax

_LEAST_SIDE = 8  # An array with fewer rows or columns is only a few vectors, such as biases.
_ADAMS_SIZE = 0.2  # The root mean square of a usual update of Adam's, so that one rate serves both.


def muon_direction(momentum: Any) -> optax.GradientTransformation:
    """Make all singular values of each matrix's momentum alike, so that rare directions move too.

    See Jordan et al. (2024), "Muon: an optimizer for hidden layers in neural networks".
    """
    muon = optax.chain(
        optax.contrib.scale_by_muon(
            beta=momentum, weight_dimension_numbers=functools.partial(jax.tree.map, _axes)
        ),
        optax.stateless_with_tree_map(_as_large_as_adams),
    )
    rules = {"muon": muon, "adam": optax.scale_by_adam(b2=0.99)}
    return optax.partition(rules, functools.partial(jax.tree.map, _rule_for))


def _rule_for(array: jax.Array) -> str:
    return "muon" if array.ndim >= 2 and min(array.shape[-2:]) >= _LEAST_SIDE else "adam"


def _axes(array: jax.Array) -> Any:
    """An image kernel is one matrix, from patches to channels. Other arrays are stacks of them."""
    inputs = (0, 1, 2) if array.ndim == 4 else (-2,)
    return optax.contrib.MuonDimensionNumbers(reduction_axis=inputs, output_axis=-1)


def _as_large_as_adams(update: jax.Array, _: Any) -> jax.Array:
    inputs = math.prod(update.shape[axis] for axis in _axes(update).reduction_axis)
    return update * _ADAMS_SIZE * math.sqrt(max(inputs, update.shape[-1]))
