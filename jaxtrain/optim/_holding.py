"""Keeping some parameters as they are for the first steps."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxtrain._base import InputError, some


def hold_back(paths: Sequence[str], steps: int) -> optax.GradientTransformation:
    """Cancel the first `steps` updates of the parameters at or below `paths`.

    It goes last in a chain. So it also cancels weight decay, and the optimiser's moments are warm
    when the parameters start to move.
    """

    def is_below(place: jax.tree_util.KeyPath, path: str) -> bool:
        return f"{_name_of(place)}/".startswith(f"{path.strip('/')}/")

    def init(params: Any) -> jax.Array:
        places = [place for place, _ in jax.tree.leaves_with_path(params)]
        for path in paths:
            if not any(is_below(place, path) for place in places):
                names = some(map(_name_of, places))
                raise InputError(f"There is no parameter {path!r} to hold. See {names}.")
        return jnp.zeros((), jnp.int32)

    def update(updates: Any, count: Any, params: Any = None) -> tuple[Any, jax.Array]:
        def held(place: jax.tree_util.KeyPath, change: jax.Array) -> jax.Array:
            if any(is_below(place, path) for path in paths):
                return jnp.where(count < steps, 0, change)
            return change

        return jax.tree.map_with_path(held, updates), count + 1

    return optax.GradientTransformation(init, update)


def _name_of(place: jax.tree_util.KeyPath) -> str:
    """A parameter has the same name in a flat dict and in a nested tree."""
    return jax.tree_util.keystr(place, simple=True, separator="/")
