"""Carrying a user's edits to a model over into the state of a step."""

import jax
import jax.numpy as jnp

from jaxtrain._model import (
    Arrays,
)
from jaxtrain._train._plain_step import PureStep, State


def with_edits(step: PureStep, state: State, before: Arrays, after: Arrays) -> State:
    """Take over each value that the user changed in the model, from `before` to `after`.

    The model may have held an average, so the other values go on from the state's own.
    """

    def change(arrays: Arrays) -> Arrays:
        edited = arrays.keys() & after.keys()
        return arrays | {x: jnp.where(before[x] != after[x], after[x], arrays[x]) for x in edited}

    return step.edit(state, change)


def carried_over(old: State, fresh: State) -> State:
    """After freezing or unfreezing, fill a fresh state with all of the old one that still fits.

    A part of the optimiser that counts steps and gains a parameter starts again. Adam would
    otherwise not correct that parameter's empty moments, and take steps several times too large.
    """
    known = dict(jax.tree.leaves_with_path(old))
    added = [path for path, _ in jax.tree.leaves_with_path(fresh) if path not in known]
    # Such a path is (optimizer, ..., part, "mu", parameter).
    counted = {path[:-1] for path in known}  # The parts that count steps.
    restarted = {path[:-2] for path in added if path[0].name == "optimizer"} & counted

    def choose(path: tuple, new: jax.Array) -> jax.Array:
        fits = path in known and known[path].shape == new.shape
        return known[path] if fits and not {path[:-1], path[:-2]} & restarted else new

    return jax.tree.map_with_path(choose, fresh)
