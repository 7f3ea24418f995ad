"""What some of Optax's optimisers need from a loop, beyond `init` and `update`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import optax

from jaxtrain._base import InputError, InputTypeError
from jaxtrain.optim._holding import hold_back
from jaxtrain.optim._inspect import parts_of, settings, states_in
from jaxtrain.optim._named import NamedOptimizer, named

Optimizer: TypeAlias = optax.GradientTransformation | NamedOptimizer
Params = dict[str, Any]


class LookaheadState(NamedTuple):
    """Lookahead's slow parameters, kept beside its state so that the step sees only the fast."""

    slow: Params
    inner: optax.OptState


def as_optimizer(optimizer: Any) -> Optimizer:
    """Check what a user gave as an optimiser."""
    if isinstance(optimizer, str):
        return named(optimizer)
    if isinstance(optimizer, NamedOptimizer):
        return optimizer
    if isinstance(optimizer, optax.MultiSteps):
        return optimizer.gradient_transformation()
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputTypeError(
            "optimizer must be an Optax optimiser such as optax.adam(1e-3), a jt.optim.named(...) "
            f"or a name; got {optimizer!r:.60}."
        )
    parts = parts_of(optimizer)
    if "differentially_private_aggregate" in parts:
        raise InputError(
            "This optimizer (DP-SGD) needs each example's own gradient, and a step computes only "
            "their mean. Use another optimiser."
        )
    return _with_slow_parameters(optimizer) if parts[:1] == ["lookahead"] else optimizer


def holding(optimizer: Optimizer, paths: Sequence[str], steps: int) -> Optimizer:
    """Return an optimiser that leaves the parameters at or below `paths` alone for `steps`."""
    if isinstance(optimizer, NamedOptimizer):
        return dataclasses.replace(optimizer, hold=tuple(paths), hold_steps=steps)
    if {"lookahead", "schedule_free"} & set(parts_of(optimizer)):
        raise InputError(
            "Lookahead and schedule-free optimisers move a copy of the parameters, so none can be "
            "held back. Use another optimiser, or leave out freeze_backbone."
        )
    return optax.chain(optimizer, hold_back(paths, steps))


def describe_optimizer(optimizer: Optimizer) -> Any:
    return optimizer if isinstance(optimizer, NamedOptimizer) else settings(optimizer)


def extra_arguments(
    optimizer: optax.GradientTransformation, loss: Any, grads: Params, value_and_grad: Callable
) -> dict[str, Any]:
    """Return what `update` may ask for: the batch's loss and gradient, also as functions."""

    @jax.custom_jvp
    def value(params: Params) -> jax.Array:
        return value_and_grad(params)[0]

    @value.defjvp
    def _(primals: tuple[Params], tangents: tuple[Params]) -> tuple[jax.Array, Any]:
        there, slopes = value_and_grad(*primals)
        return there, optax.tree.vdot(slopes, *tangents)

    arguments: dict[str, Any] = {"value": loss, "grad": grads, "value_fn": lambda x: value(x)}
    parts = parts_of(optimizer)
    if "scale_by_sophia" in parts or "sophia" in parts:
        arguments["obj_fn"] = arguments["value_fn"]
    if "sam" in parts:  # It refuses any other argument.
        return {"grad_fn": lambda params, _: value_and_grad(params)[1]}
    return arguments


def has_evaluation_point(state: optax.OptState) -> bool:
    """Say whether the optimiser evaluates other parameters than those that it trains."""
    return bool(states_in(state, LookaheadState, optax.contrib.ScheduleFreeState))


def evaluation_point(state: optax.OptState, params: Params) -> Params:
    """Return the parameters to evaluate: `params`, unless for lookahead or schedule-free."""
    if isinstance(state, LookaheadState):
        return state.slow
    for own in states_in(state, optax.contrib.ScheduleFreeState):
        z = _covered(own.z)
        trained = {name: params[name] for name in z}
        point = optax.contrib.schedule_free_eval_params(own._replace(z=z), trained)
        params = params | optax.tree.cast_like(point, trained)
    return params


def edit_copies(state: optax.OptState, edit: Callable[[Params], Params]) -> optax.OptState:
    """Apply a user's edit of the parameters to the optimiser's copy, which would undo it."""

    def edited(own: Any) -> Any:
        if isinstance(own, LookaheadState):
            return own._replace(slow=edit(own.slow))
        if isinstance(own, optax.contrib.ScheduleFreeState):
            return own._replace(z=own.z | edit(_covered(own.z)))
        return own

    kinds = LookaheadState, optax.contrib.ScheduleFreeState
    return jax.tree.map(edited, state, is_leaf=lambda node: isinstance(node, kinds))


def _covered(params: Params) -> Params:
    """Under `optax.partition`, an optimiser has only some of the parameters."""
    return {name: x for name, x in params.items() if not isinstance(x, optax.MaskedNode)}


def _with_slow_parameters(lookahead: Any) -> optax.GradientTransformation:
    def init(params: Params) -> LookaheadState:
        return LookaheadState(params, lookahead.init(optax.LookaheadParams(params, params)))

    def update(grads: Params, state: Any, params: Any = None) -> tuple[Params, LookaheadState]:
        both = optax.LookaheadParams(fast=params, slow=state.slow)
        updates, inner = lookahead.update(grads, state.inner, both)
        slow: Any = optax.apply_updates(state.slow, updates.slow)
        return updates.fast, LookaheadState(slow, inner)

    return optax.GradientTransformation(init, update)
