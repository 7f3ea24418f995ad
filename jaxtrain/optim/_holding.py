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

    def is_below(name: str, path: str) -> bool:
        return f"{name}/".startswith(f"{path.strip('/')}/")

    def init(params: Any) -> jax.Array:
        for path in paths:
            if not any(is_below(name, path) for name in params):
                raise InputError(f"There is no parameter {path!r} to hold. See {some(params)}.")
        return jnp.zeros((), jnp.int32)

    def update(updates: Any, count: Any, params: Any = None) -> tuple[Any, jax.Array]:
        held = [name for name in updates if any(is_below(name, path) for path in paths)]
        cancelled = {name: jnp.where(count < steps, 0, updates[name]) for name in held}
        return updates | cancelled, count + 1

    return optax.GradientTransformation(init, update)
