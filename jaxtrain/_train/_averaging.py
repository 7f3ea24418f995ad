"""An extra of the step: evaluate a moving average of the parameters."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from jaxtrain._model import Arrays
from jaxtrain._train._plain_step import PureStep, State


def with_average(step: PureStep, decay: float) -> PureStep:
    def holding(state: State, average: Any) -> State:
        return state._replace(extras=state.extras | {"average": average})

    def init(*given: Any) -> State:
        state = step.init(*given)
        return holding(state, state.params)

    def update(*given: Any) -> State:
        state = step.update(*given)
        # Dividing by the weight so far leaves the initial parameters out of the average.
        share = (1 - decay) / -jnp.expm1(state.updates * math.log(decay))
        average = optax.incremental_update(step.eval_params(state), eval_params(state), share)
        return holding(state, average)

    def eval_params(state: State) -> Arrays:
        return state.extras["average"]

    def edit(state: State, change: Callable[[Arrays], Arrays]) -> State:
        return holding(step.edit(state, change), change(eval_params(state)))

    return PureStep(init, step.gradient, update, eval_params, edit)
