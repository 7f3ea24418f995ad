"""What one training step computes: forward, gradient, sum over devices, update.

Each device adds up its rows' weighted losses, their gradients and their weights. Those sums are
added over micro-batches and devices and divided once, so each row counts the same however the
batch was cut up. All of this runs inside a `pmap`. For a sharded state, or an objective that needs
all rows at once, it runs as on one device (`_mapping.py`).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxtrain._model import Arrays
from jaxtrain._parallel import device_index, sum_over_devices
from jaxtrain._train._objective import LossFunction, Sums, divided
from jaxtrain.optim import edit_copies, evaluation_point, extra_arguments, global_norm


class State(NamedTuple):
    """All that training carries from step to step. Each device has all of it, or a shard."""

    params: Arrays  # The trainable parameters.
    non_trainable: Arrays  # Batch statistics and frozen parameters.
    optimizer: optax.OptState
    step: jax.Array  # Batches so far.
    updates: jax.Array  # Those of them that were not skipped.
    rate_scale: jax.Array  # A factor on each update, which reduce-on-plateau cuts.
    seed: jax.Array
    extras: dict[str, Any]  # What the wrappers of the step keep, each under its own name.


class Shard(NamedTuple):
    """One device's share of a batch. Shapes start with (micro-batches, rows)."""

    inputs: Any  # The rows themselves, or their indices in data that is on the device.
    weights: jax.Array  # 0 for padding.
    short: "Shard | None" = None  # A last micro-batch with fewer rows, where none may be padded.

    def micro_batch(self, index: Any) -> tuple[Any, jax.Array]:
        return jax.tree.map(lambda x: x[index], (self.inputs, self.weights))


class Gradient(NamedTuple):
    """What was found on a whole batch."""

    grads: Arrays  # Of the weighted mean loss.
    non_trainable: Arrays  # With the new batch statistics.
    sums: Sums
    logs: dict[str, jax.Array]  # Such as `grad_norm`, for the history.


class PureStep(NamedTuple):
    """A step as pure functions. An extra takes one of these, and returns one with some wrapped."""

    init: Callable[[Arrays, Arrays, jax.Array], State]
    gradient: Callable[[State, Shard], tuple[State, Gradient]]
    update: Callable[[State, Gradient, Shard], State]
    eval_params: Callable[[State], Arrays]  # Those to evaluate, save and give to the model.
    edit: Callable[[State, Callable[[Arrays], Arrays]], State]  # Applies a user's change to them.


def train_step(step: PureStep, state: State, shard: Shard) -> tuple[State, Gradient]:
    state, gradient = step.gradient(state, shard)
    state = step.update(state, gradient, shard)
    return state._replace(step=state.step + 1), gradient


def plain_step(
    loss_function: LossFunction,
    optimizer: optax.GradientTransformation,
    *,
    clip_norm: float | None = None,
    cpu_may_loop: bool = False,
) -> PureStep:
    """Return the step without any extras.

    Args:
        loss_function: Calls the user's objective on one micro-batch, and sums its weighted losses.
        optimizer: Turns gradients into updates.
        clip_norm: The largest global norm of a gradient.
        cpu_may_loop: Lets a CPU loop over the micro-batches, as an accelerator always does.
    """
    # Forward and backward, on one micro-batch. With `jit`, the network is traced only once.
    backward = jax.jit(jax.grad(loss_function, has_aux=True))

    def gradient(state: State, shard: Shard) -> tuple[State, Gradient]:
        def one_part(non_trainable: Arrays, index: Any, part: Any) -> tuple[Arrays, Any]:
            inputs, weights = part
            key = jax.tree_util.Partial(training_key, state.seed, state.step, index)
            grads, (sums, statistics) = backward(
                state.params, non_trainable, inputs, weights, key, state.step
            )
            rows = jnp.sum(weights != 0, dtype=float)
            return _with_statistics(non_trainable, statistics, rows), (grads, sums, rows)

        def micro_batch(non_trainable: Arrays, index: Any) -> tuple[Arrays, Any]:
            return one_part(non_trainable, index, shard.micro_batch(index))

        count = len(shard.weights)
        non_trainable, totals = _accumulate(micro_batch, state.non_trainable, count, cpu_may_loop)
        if shard.short is not None:
            non_trainable, more = one_part(non_trainable, count, shard.short.micro_batch(0))
            totals = optax.tree.add(totals, more)
        grads, sums, rows = sum_over_devices(totals)
        grads = divided(grads, sums["loss"].weight)
        logs = {"rows": rows, "grad_norm": global_norm(grads)}
        return state, Gradient(grads, non_trainable, sums, logs)

    def update(state: State, found: Gradient, shard: Shard) -> State:
        def value_and_grad(params: Arrays) -> tuple[jax.Array, Arrays]:  # For line searches.
            _, there = gradient(state._replace(params=params), shard)
            return divided(*there.sums["loss"]), there.grads

        grads = _clipped(found.grads, found.logs["grad_norm"], clip_norm)
        extra = extra_arguments(optimizer, divided(*found.sums["loss"]), grads, value_and_grad)
        updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
            grads, state.optimizer, state.params, **extra
        )
        return state._replace(
            params=optax.apply_updates(state.params, optax.tree.scale(state.rate_scale, updates)),
            non_trainable=found.non_trainable,
            optimizer=optimizer_state,
            updates=state.updates + 1,
        )

    def init(params: Arrays, non_trainable: Arrays, seed: jax.Array) -> State:
        zero, one = jnp.int32(0), jnp.float32(1)
        return State(
            params, non_trainable, optimizer.init(params), zero, zero, one, seed, extras={}
        )

    def eval_params(state: State) -> Arrays:
        return evaluation_point(state.optimizer, state.params)

    def edit(state: State, change: Callable[[Arrays], Arrays]) -> State:
        return state._replace(
            params=change(state.params),
            non_trainable=change(state.non_trainable),
            optimizer=edit_copies(state.optimizer, change),
        )

    return PureStep(init, gradient, update, eval_params, edit)


def device_key(seed: jax.Array, step: jax.Array, *, training: bool) -> jax.Array:
    """Return a key for this step, device and mode. No random state is carried along."""
    key = jax.random.fold_in(jax.random.key(seed), step)
    return jax.random.fold_in(key, 2 * device_index() + int(training))


def training_key(seed: jax.Array, step: jax.Array, micro_batch: Any) -> jax.Array:
    return jax.random.fold_in(device_key(seed, step, training=True), micro_batch)


def evaluation_key(seed: jax.Array, batch: jax.Array) -> jax.Array:
    return device_key(seed, batch, training=False)


def _accumulate(
    micro_batch: Callable, non_trainable: Arrays, count: int, cpu_may_loop: bool
) -> Any:
    """Add up what `micro_batch(non_trainable, index)` gives, passing its first along."""

    def add(index: Any, carry: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
        # Without the barrier, XLA may hold the activations of all unrolled micro-batches at once.
        (non_trainable, so_far), index = jax.lax.optimization_barrier((carry, index))
        non_trainable, more = micro_batch(non_trainable, index)
        return non_trainable, optax.tree.add(so_far, more)

    def looped(carry: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
        return jax.lax.fori_loop(1, count, add, carry)

    def unrolled(carry: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
        for index in range(1, count):
            carry = add(index, carry)
        return carry

    first = micro_batch(non_trainable, 0)
    if count <= 2:
        return unrolled(first)
    if cpu_may_loop:
        return looped(first)
    return jax.lax.platform_dependent(first, cpu=unrolled, default=looped)


def _with_statistics(before: Arrays, statistics: Arrays, rows: jax.Array) -> Arrays:
    """Take the new statistics, unless the micro-batch was all padding."""
    if not statistics:
        return before
    has_rows = sum_over_devices(rows) > 0
    return before | {
        name: jnp.where(has_rows, new, before[name]).astype(before[name].dtype)
        for name, new in statistics.items()
    }


def _clipped(grads: Arrays, norm: jax.Array, clip_norm: float | None) -> Arrays:
    if clip_norm is None:
        return grads
    shrink = clip_norm / jnp.maximum(norm, clip_norm)
    return jax.tree.map(lambda x: (shrink * x).astype(x.dtype), grads)
