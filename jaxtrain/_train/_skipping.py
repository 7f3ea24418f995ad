"""An extra of the step: skip the update if anything is not finite, or the batch has no weight."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain._train._objective import divided
from jaxtrain._train._plain_step import Gradient, PureStep, Shard, State


def with_skipping(step: PureStep, *, donated: bool) -> PureStep:
    def gradient(state: State, shard: Shard) -> tuple[State, Gradient]:
        state, found = step.gradient(state, shard)
        checks = [jnp.isfinite(divided(*found.sums["loss"])), jnp.isfinite(found.logs["grad_norm"])]
        for name, new in found.non_trainable.items():
            old = state.non_trainable[name]
            if new is not old:  # A running maximum may start at minus infinity, and stay there.
                checks.append((jnp.isfinite(new) | (new == old)).all())
        finite = jnp.stack(checks).all()
        return state, found._replace(logs=found.logs | {"finite": finite})

    def update(state: State, found: Gradient, shard: Shard) -> State:
        # A batch without weight has nothing to teach, and momentum must not move on it.
        accept = found.logs["finite"] & (found.sums["loss"].weight != 0)
        return only_if(accept, lambda x: step.update(x, found, shard), state, donated=donated)

    return step._replace(gradient=gradient, update=update)


def only_if(condition: jax.Array, change: Callable, tree: Any, *, donated: bool) -> Any:
    """Return `change(tree)`, in the dtypes of `tree`, or else `tree`.

    A branch is quicker on a CPU, if it may write over a `donated` tree. An accelerator would wait
    for it, so there the change is always computed, and then selected or not.
    """

    def cast(new: Any, old: jax.Array) -> jax.Array:
        return new if jnp.result_type(new) == old.dtype else jnp.asarray(new, old.dtype)

    def select(new: jax.Array, old: jax.Array) -> jax.Array:
        return old if new is old else jax.lax.select(condition, new, old)

    @functools.partial(jax.jit, inline=True)  # It is traced once for both back ends.
    def changed(tree: Any) -> Any:
        return jax.tree.map(cast, change(tree), tree)

    def selected() -> Any:
        return jax.tree.map(select, changed(tree), tree)

    def branched() -> Any:
        return jax.lax.cond(condition, lambda: changed(tree), lambda: tree)

    return jax.lax.platform_dependent(cpu=branched, default=selected) if donated else selected()
