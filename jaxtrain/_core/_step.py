"""The one pmapped step.

Each device sums its rows' weighted losses, their gradients and their weights. Those sums are added
over micro-batches and devices and divided once, so the result does not depend on how the batch was
cut up.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxtrain._core._cost import Cost, cost_of
from jaxtrain._core._devices import AXIS, Devices
from jaxtrain._core._feed import Call
from jaxtrain._core._loss import Sums, weighted_sums
from jaxtrain._core._network import Network, Pass
from jaxtrain._core._report import Report
from jaxtrain._core._variables import Arrays
from jaxtrain.optim._inspect import learning_rate

Objective = Callable[[Any, Any], Any]
Gather = Callable[[Any, Any], Any]


class TrainState(NamedTuple):
    """The part of a run's state that lives on the devices, the same on each."""

    params: Arrays
    variables: Arrays  # Statistics and frozen parameters.
    companions: dict[str, Arrays]  # Other models that the objective reads.
    optimizer: optax.OptState
    updates: jax.Array  # Steps that were not skipped.
    rate_scale: jax.Array  # Cut by reduce-on-plateau.
    seed: jax.Array
    average: Arrays | None = None  # A moving average of `params`.

    @property
    def model_arrays(self) -> Arrays:
        """The variables that are evaluated and shown to the user."""
        return (self.average or self.params) | self.variables


class Gradient(NamedTuple):
    """The result of differentiating over a global batch."""

    loss: jax.Array
    grads: Arrays
    variables: Arrays
    sums: Sums
    rows: jax.Array


@dataclasses.dataclass(frozen=True)
class Step:
    """An objective and an optimiser, ready to be mapped over the devices."""

    network: Network
    objective: Objective
    optimizer: optax.GradientTransformation
    devices: Devices
    clip_norm: float | None = None
    dtype: Any = None
    ema: float | None = None

    def probe(self, gather: Gather, data: Any, call: Call, *, training: bool) -> tuple[Cost, Sums]:
        """Trace one micro-batch without running it. This also finds the companions."""
        arrays = self.network.model.get_parameters(grad_only=False)

        def forward(data: Any, feed: Any, weights: jax.Array) -> Sums:
            how = Pass(training, jax.random.key(0), weights != 0, self.dtype if training else None)
            loss, _ = self.network.apply(self.objective, gather(data, feed), arrays, {}, how)
            return weighted_sums(loss, weights)

        feed, weights = jax.tree.map(lambda x: x[0, 0, 0], (call.feed, call.weights))
        trace = jax.make_jaxpr(forward, axis_env=[(AXIS, len(self.devices))], return_shape=True)
        jaxpr, sums = trace(data, feed, weights)
        return cost_of(jaxpr.jaxpr), sums

    def pmapped(self, gather: Gather, *, training: bool, may_loop: bool) -> Callable:
        """Return `run(state, data, call) -> (state, report)`. Evaluation returns no state."""
        one = partial(self._train, may_loop=may_loop) if training else self._evaluate

        def run(state: TrainState, data: Any, call: Call) -> tuple[TrainState | None, Report]:
            @jax.jit  # So that sizing the report does not trace the step a second time.
            def advance(carried: TrainState | None, index: jax.Array) -> tuple[Any, Report]:
                feed, weights = jax.tree.map(lambda x: x[index], (call.feed, call.weights))
                step = call.first + index
                return one(carried or state, partial(gather, data), feed, weights, step)

            return _repeat(advance, state if training else None, call.count, len(call.weights))

        in_axes = (None, None, Call(feed=0, weights=0, first=None, count=None))
        return self.devices.pmap(run, in_axes=in_axes, out_axes=None, donate=training)

    def _train(
        self,
        state: TrainState,
        gather: Callable,
        feed: Any,
        weights: jax.Array,
        step: jax.Array,
        *,
        may_loop: bool,
    ) -> tuple[TrainState, Report]:
        key = _key(state.seed, step, training=True)

        def gradient_at(params: Arrays) -> Gradient:
            at = state._replace(params=params)
            return self._gradient(at, gather, feed, weights, key, may_loop)

        loss, grads, variables, sums, rows = gradient_at(state.params)
        norm = optax.tree.norm(jax.tree.map(_at_least_float32, grads))
        if self.clip_norm is not None:
            shrink = self.clip_norm / jnp.maximum(norm, self.clip_norm)
            grads = jax.tree.map(lambda g: (shrink * g).astype(g.dtype), grads)
        updates, optimizer = optax.with_extra_args_support(self.optimizer).update(
            grads,
            state.optimizer,
            state.params,
            value=loss,
            grad=grads,
            value_fn=_value(gradient_at),
        )
        params = optax.apply_updates(state.params, optax.tree.scale(state.rate_scale, updates))

        changed = [new for name, new in variables.items() if new is not state.variables[name]]
        finite = jnp.all(jnp.stack([jnp.isfinite(x).all() for x in (loss, norm, *changed)]))
        proposed = state._replace(
            params=params, variables=variables, optimizer=optimizer, updates=state.updates + 1
        )
        if self.ema is not None:
            # Dividing by the weight so far leaves the initial parameters out of the average.
            share = (1 - self.ema) / -jnp.expm1(proposed.updates * math.log(self.ema))
            average = optax.incremental_update(params, state.average, share)
            proposed = proposed._replace(average=average)
        facts = {"finite": finite, "grad_norm": norm, "rows": rows}
        if (rate := learning_rate(self.optimizer, optimizer, state.updates)) is not None:
            facts["learning_rate"] = rate * state.rate_scale
        # A batch without weight has nothing to teach, and momentum must not move on it.
        accept = finite & (sums["loss"][1] != 0)
        return jax.tree.map(partial(_select, accept), proposed, state), Report.pack(sums, **facts)

    def _gradient(
        self,
        state: TrainState,
        gather: Callable,
        feed: Any,
        weights: jax.Array,
        key: jax.Array,
        may_loop: bool,
    ) -> Gradient:
        def total(params: Arrays, variables: Arrays, index: Any) -> tuple[jax.Array, Any]:
            batch = gather(jax.tree.map(lambda x: x[index], feed))
            how = Pass(True, jax.random.fold_in(key, index), weights[index] != 0, self.dtype)
            loss, changed = self.network.apply(
                self.objective, batch, params | variables, state.companions, how
            )
            sums = weighted_sums(loss, weights[index])
            return sums["loss"][0], (sums, changed)

        def micro_batch(variables: Arrays, index: Any) -> tuple[Arrays, Any]:
            grads, (sums, changed) = jax.grad(total, has_aux=True)(state.params, variables, index)
            rows = jnp.sum(weights[index] != 0, dtype=float)
            return variables | _agree(changed, variables, rows), (grads, sums, rows)

        variables, local = _accumulate(micro_batch, state.variables, len(weights), may_loop)
        grads, sums, rows = jax.lax.psum(local, AXIS)
        weight = jnp.where(sums["loss"][1] != 0, sums["loss"][1], 1)
        grads = jax.tree.map(lambda g: (jnp.conj(g) / weight).astype(g.dtype), grads)
        return Gradient(sums["loss"][0] / weight, grads, variables, sums, rows)

    def _evaluate(
        self, state: TrainState, gather: Callable, feed: Any, weights: jax.Array, step: jax.Array
    ) -> tuple[None, Report]:
        feed, weights = jax.tree.map(lambda x: x[0], (feed, weights))
        how = Pass(False, _key(state.seed, step, training=False), weights != 0)
        arrays = state.model_arrays
        loss, _ = self.network.apply(self.objective, gather(feed), arrays, state.companions, how)
        return None, Report.pack(jax.lax.psum(weighted_sums(loss, weights), AXIS))


def _key(seed: jax.Array, step: jax.Array, *, training: bool) -> jax.Array:
    """Return a key that depends only on the seed, the step and the device."""
    key = jax.random.fold_in(jax.random.key(seed), step)
    return jax.random.fold_in(key, 2 * jax.lax.axis_index(AXIS) + training)


def _repeat(advance: Callable, state: Any, count: jax.Array, room: int) -> tuple[Any, Report]:
    """Take `count` steps of at most `room`. A shorter call needs no new compilation."""
    zero = jnp.zeros_like(count)
    if room == 1:
        state, report = advance(state, zero)
        return state, jax.tree.map(lambda row: row[None], report)

    def body(index: jax.Array, carry: tuple[Any, Report]) -> tuple[Any, Report]:
        state, report = advance(carry[0], index)
        return state, jax.tree.map(lambda rows, row: rows.at[index].set(row), carry[1], report)

    _, one = jax.eval_shape(advance, state, zero)
    blank = jax.tree.map(lambda row: jnp.zeros((room, *row.shape), row.dtype), one)
    return jax.lax.fori_loop(zero, count, body, (state, blank))


def _accumulate(micro_batch: Callable, variables: Arrays, count: int, may_loop: bool) -> Any:
    """Add up what `micro_batch(variables, index)` gives, passing the variables along."""

    def add(index: Any, carry: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
        # Without the barrier, XLA may hold the activations of all unrolled micro-batches at once.
        (variables, so_far), index = jax.lax.optimization_barrier((carry, index))
        variables, more = micro_batch(variables, index)
        return variables, optax.tree.add(so_far, more)

    carry = micro_batch(variables, 0)
    if may_loop and count > 2:
        return jax.lax.fori_loop(1, count, add, carry)
    for index in range(1, count):
        carry = add(index, carry)
    return carry


def _agree(changed: Arrays, old: Arrays, rows: jax.Array) -> Arrays:
    """Make new statistics the same on every device: their mean, weighted by real rows."""
    all_rows = jax.lax.psum(rows, AXIS) if changed else rows

    def merge(new: jax.Array, old: jax.Array) -> jax.Array:
        new = jnp.asarray(new, old.dtype)
        if jnp.issubdtype(old.dtype, jnp.inexact):
            merged = jax.lax.psum(jnp.where(rows > 0, new * (rows / all_rows), 0), AXIS)
        else:
            merged = jax.lax.pmax(new, AXIS)
        return _select(all_rows > 0, merged, old)

    return {name: merge(new, old[name]) for name, new in changed.items()}


def _value(gradient_at: Callable[[Arrays], Gradient]) -> Callable:
    """Return the global loss as a differentiable function, which line searches ask for."""

    @jax.custom_jvp
    def value(params: Arrays) -> jax.Array:
        return gradient_at(params).loss

    @value.defjvp
    def _(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[jax.Array, Any]:
        found = gradient_at(*primals)
        return found.loss, optax.tree.vdot(found.grads, *tangents)

    return lambda params: value(params)


def _select(take_new: jax.Array, new: Any, old: jax.Array) -> jax.Array:
    return old if new is old else jnp.where(take_new, new, old).astype(old.dtype)


def _at_least_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
