"""The one pmapped step."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxtrain._model import Arrays, Network, Pass
from jaxtrain._parallel import AXIS, Devices
from jaxtrain._run import Report, Sums
from jaxtrain._train._cost import Cost, cost_of
from jaxtrain._train._feed import Call
from jaxtrain._train._gradient import Differentiator, Gradient, Sample, only_if
from jaxtrain._train._loss import weighted_sums
from jaxtrain._train._optimizers import Optimizer
from jaxtrain.data import Strata
from jaxtrain.optim import (
    Anchor,
    Estimator,
    NamedOptimizer,
    Rates,
    aged,
    corrected,
    global_norm,
    learning_rate,
    refresh,
)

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
    anchor: Anchor | None = None
    active: jax.Array | None = None  # False for a member of an ensemble that has stopped.

    @property
    def model_arrays(self) -> Arrays:
        """The variables that are evaluated and shown to the user."""
        return (self.average or self.params) | self.variables


class Tables(NamedTuple):
    """What a phase keeps on the devices."""

    rows: Any  # What the source gathers its batches from.
    strata: Strata | None = None  # What anchors are drawn from.
    rates: Rates | None = None  # Of a named optimiser.


@dataclasses.dataclass(frozen=True)
class Step:
    """An objective and an optimiser, ready to be mapped over the devices."""

    network: Network
    objective: Objective
    optimizer: Optimizer
    devices: Devices
    clip_norm: float | None = None
    dtype: Any = None
    ema: float | None = None
    estimator: Estimator = dataclasses.field(default_factory=Estimator)
    members: int = 0  # Of an ensemble. The state, the rates and training calls then have that axis.

    def optimizer_at(self, rates: Rates | None) -> optax.GradientTransformation:
        """Without `rates`, a named optimiser is good only for its `init`."""
        if not isinstance(self.optimizer, NamedOptimizer):
            return self.optimizer
        return self.optimizer.build(1) if rates is None else self.optimizer.at(rates)

    def bound(self, gather: Gather, data: Any, companions: dict[str, Arrays]) -> Callable:
        """Return `apply(feed, arrays, how)`, which gives the loss and the changed statistics."""
        return lambda feed, arrays, how: self.network.apply(
            self.objective, gather(data, feed), arrays, companions, how
        )

    def probe(self, gather: Gather, data: Any, call: Call, *, training: bool) -> tuple[Cost, Sums]:
        """Trace one micro-batch without running it. This also finds the companions."""
        arrays = self.network.model.get_parameters(grad_only=False)

        def forward(data: Any, feed: Any, weights: jax.Array) -> Sums:
            how = Pass(training, jax.random.key(0), weights != 0, self.dtype if training else None)
            loss, _ = self.bound(gather, data, {})(feed, arrays, how)
            return weighted_sums(loss, weights)

        feed, weights = jax.tree.map(lambda x: x[0, 0, 0], (call.feed, call.weights))
        trace = jax.make_jaxpr(forward, axis_env=[(AXIS, self.devices.total)], return_shape=True)
        jaxpr, sums = trace(data, feed, weights)
        return cost_of(jaxpr.jaxpr), sums

    def pmapped(
        self, gather: Gather, *, training: bool, may_loop: bool, sample: Sample | None = None
    ) -> Callable:
        """Return `run(state, tables, call) -> (state, report)`. Evaluation returns no state."""
        phase = (
            partial(self._train, may_loop=may_loop, sample=sample) if training else self._evaluate
        )

        def one(state: TrainState, tables: Tables, *more: Any) -> tuple[Any, Report]:
            return phase(state, self.bound(gather, tables.rows, state.companions), tables, *more)

        if self.members:
            own = 0 if training else None  # Members draw their own batches, but share validation's.
            first: Any = 0
            one = jax.vmap(one, (0, Tables(None, rates=first), own, own, None))

        def run(state: TrainState, tables: Tables, call: Call) -> tuple[TrainState | None, Report]:
            @jax.jit  # So that sizing the report does not trace the step a second time.
            def advance(carried: TrainState | None, index: jax.Array) -> tuple[Any, Report]:
                feed, weights = jax.tree.map(lambda x: x[index], (call.feed, call.weights))
                return one(carried or state, tables, feed, weights, call.first + index)

            return _repeat(advance, state if training else None, call.count, len(call.weights))

        in_axes = (None, None, Call(feed=0, weights=0, first=None, count=None))
        return self.devices.pmap(run, in_axes=in_axes, out_axes=None, donate=training)

    def _train(
        self,
        state: TrainState,
        apply: Callable,
        tables: Tables,
        feed: Any,
        weights: jax.Array,
        step: jax.Array,
        *,
        may_loop: bool,
        sample: Sample | None,
    ) -> tuple[TrainState, Report]:
        objective, key = Differentiator(apply, self.dtype), _key(state.seed, step, training=True)

        def gradient_at(params: Arrays) -> Gradient:
            return objective.over_batch(
                params, state.variables, feed, weights, key, may_loop=may_loop
            )

        loss, grads, variables, sums, rows = gradient_at(state.params)
        facts = {"rows": rows}
        if (anchor := state.anchor) is not None:
            assert sample is not None and tables.strata is not None
            drawn = tables.strata, sample, _key(state.seed, step, training=None)
            estimate = partial(objective.over_sample, state.params, state.variables, *drawn)
            facts["refreshed"] = anchor.due
            facts["rows"] = 2 * rows + anchor.due * float(sample.batches * sample.batch_size)
            anchor = refresh(self.estimator, anchor, state.params, estimate)
            grads = corrected(anchor, grads, gradient_at(anchor.params).grads)
        norm = global_norm(grads)
        if anchor is not None:
            # Even a skipped step keeps the anchor that it has paid for.
            state = state._replace(anchor=aged(self.estimator, anchor, norm))
        changed = [new for name, new in variables.items() if new is not state.variables[name]]
        finite = jnp.all(jnp.stack([jnp.isfinite(x).all() for x in (loss, norm, *changed)]))
        rule = self.optimizer_at(tables.rates)

        def updated(state: TrainState) -> TrainState:
            updates, optimizer = optax.with_extra_args_support(rule).update(
                clipped := self._clipped(grads, norm),
                state.optimizer,
                state.params,
                value=loss,
                grad=clipped,
                value_fn=_value(gradient_at),
            )
            params = optax.apply_updates(state.params, optax.tree.scale(state.rate_scale, updates))
            state = state._replace(
                params=params, variables=variables, optimizer=optimizer, updates=state.updates + 1
            )
            return state._replace(average=self._averaged(state))

        # A batch without weight has nothing to teach, and momentum must not move on it.
        accept = finite & (sums["loss"][1] != 0) & (True if state.active is None else state.active)
        after = only_if(accept, updated, state, branch=self.devices.platform == "cpu")
        facts |= {"finite": finite, "grad_norm": norm}
        if (rate := learning_rate(rule, after.optimizer, state.updates)) is not None:
            facts["learning_rate"] = rate * state.rate_scale
        return after, Report.pack(sums, **facts)

    def _clipped(self, grads: Arrays, norm: jax.Array) -> Arrays:
        if self.clip_norm is None:
            return grads
        shrink = self.clip_norm / jnp.maximum(norm, self.clip_norm)
        return jax.tree.map(lambda g: (shrink * g).astype(g.dtype), grads)

    def _averaged(self, state: TrainState) -> Arrays | None:
        if self.ema is None:
            return None
        # Dividing by the weight so far leaves the initial parameters out of the average.
        share = (1 - self.ema) / -jnp.expm1(state.updates * math.log(self.ema))
        return optax.incremental_update(state.params, state.average, share)

    def _evaluate(
        self,
        state: TrainState,
        apply: Callable,
        _: Tables,
        feed: Any,
        weights: jax.Array,
        step: jax.Array,
    ) -> tuple[None, Report]:
        feed, weights = jax.tree.map(lambda x: x[0], (feed, weights))
        how = Pass(False, _key(state.seed, step, training=False), weights != 0)
        loss = apply(feed, state.model_arrays, how)[0]
        return None, Report.pack(jax.lax.psum(weighted_sums(loss, weights), AXIS))


def _key(seed: jax.Array, step: jax.Array, *, training: bool | None) -> jax.Array:
    """Return a key for this step and device, or with `training=None` one that all devices share."""
    key = jax.random.fold_in(jax.random.key(seed), step)
    stream = 2**31 - 1 if training is None else 2 * jax.lax.axis_index(AXIS) + training
    return jax.random.fold_in(key, stream)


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
