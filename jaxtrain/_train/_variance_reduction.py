"""Stratified batches, and an extra of the step: SCSG's and SCott's anchors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import jaxpr_as_fun

from jaxtrain._base import LOG, InputError
from jaxtrain._model import Arrays
from jaxtrain._parallel import (
    AXIS,
    device_count,
    device_index,
    first_replica,
    jit,
    sum_over_devices,
)
from jaxtrain._train._calls import Batches, deal
from jaxtrain._train._jaxprs import sources_of
from jaxtrain._train._objective import LossFunction, Objective, divided, values_and_weights
from jaxtrain._train._plain_step import Gradient, PureStep, Shard, State
from jaxtrain.data import (
    DEFAULT_POLICY,
    Resident,
    Source,
    Strata,
    in_batches,
    label_rows,
    stratified,
    stratify,
)
from jaxtrain.optim import (
    Anchor,
    Estimator,
    aged,
    corrected,
    first_anchor,
    global_norm,
    has_anchor,
    refresh,
)

_SHARED_STREAM = 2**31 - 1  # Folded into a step's key. The devices' own streams count from 0.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AnchorSample:
    """An anchor's gradient is taken on `batches` batches of `batch_size`, drawn from `strata`."""

    strata: Strata
    estimator: Estimator = dataclasses.field(metadata={"static": True})
    batches: int = dataclasses.field(metadata={"static": True})
    batch_size: int = dataclasses.field(metadata={"static": True})


def with_anchors(step: PureStep, loss_function: LossFunction, sample: AnchorSample) -> PureStep:
    """Correct each batch's gradient by that batch's at an anchor, and the anchor's precise one."""

    def holding(state: State, anchor: Anchor) -> State:
        return state._replace(extras=state.extras | {"anchor": anchor})

    def init(*given: Any) -> State:
        state = step.init(*given)
        return holding(state, first_anchor(state.params))

    def gradient(state: State, shard: Shard) -> tuple[State, Gradient]:
        def precise() -> Arrays:
            return _sample_gradient(loss_function, state, sample, len(shard.weights))

        was_due = state.extras["anchor"].due
        anchor = refresh(sample.estimator, state.extras["anchor"], state.params, precise)
        _, here = step.gradient(state, shard)
        _, there = step.gradient(state._replace(params=anchor.params), shard)
        grads = corrected(anchor, here.grads, there.grads)
        norm = global_norm(grads)
        rows = 2 * here.logs["rows"] + was_due * float(sample.batches * sample.batch_size)
        logs = {"rows": rows, "grad_norm": norm, "refreshed": was_due}
        # The anchor moves here, so that even a skipped update keeps the one that it has paid for.
        state = holding(state, aged(sample.estimator, anchor, norm))
        return state, here._replace(grads=grads, logs=logs)

    def edit(state: State, change: Callable[[Arrays], Arrays]) -> State:
        due = state.extras["anchor"]._replace(steps_left=jnp.int32(0))  # The loss may have changed.
        return holding(step.edit(state, change), due)

    return step._replace(init=init, gradient=gradient, edit=edit)


def _sample_gradient(
    loss_function: LossFunction, state: State, sample: AnchorSample, micro_batches: int
) -> Arrays:
    """Draw from the strata one micro-batch at a time, and return the mean gradient."""
    # All devices share this key, so that the rows don't depend on how many there are.
    key = jax.random.fold_in(jax.random.key(state.seed), state.step)
    key = jax.random.fold_in(key, _SHARED_STREAM)
    size, device = sample.batch_size, device_index()
    dealt = deal(size, size, device_count(), micro_batches)
    rows, real = (jnp.asarray(x)[device] for x in dealt)

    def add(index: jax.Array, so_far: Any) -> Any:
        batch, part = jnp.divmod(index, micro_batches)
        batch_key = jax.random.fold_in(key, batch)
        indices, weights = (x[rows[part]] for x in sample.strata.draw(batch_key, batch, size))
        own_key = jax.tree_util.Partial(_own_key, batch_key, part, micro_batches)
        grads, (sums, _) = jax.grad(loss_function, has_aux=True)(
            state.params, state.non_trainable, indices, weights * real[part], own_key, state.step
        )
        return optax.tree.add(so_far, (grads, sums["loss"].weight))

    zeros = optax.tree.zeros_like(state.params), jnp.zeros(())
    totals = jax.lax.fori_loop(0, sample.batches * micro_batches, add, zeros)
    return divided(*sum_over_devices(totals))


def _own_key(batch_key: jax.Array, part: jax.Array, micro_batches: int) -> jax.Array:
    return jax.random.fold_in(batch_key, device_index() * micro_batches + part)


def label_strata(source: Source, estimator: Estimator, policy: Any) -> np.ndarray | None:
    """Return each training row's stratum, or None if the estimator needs none."""
    if estimator.name == "plain":
        if policy is not None:
            if isinstance(source, Resident):
                label_rows(source.population(), policy)  # A mistake is still reported.
            LOG.warning("The plain gradient does not use strata. Choose stratified or scott.")
        return None
    if not isinstance(source, Resident):
        raise InputError(
            f"The {estimator.name} gradient draws from data on the device, but train is streamed "
            "from the host. Use jt.data.arrays(..., resident=True), or the plain gradient."
        )
    return label_rows(source.population(), DEFAULT_POLICY if policy is None else policy)


def with_strata(
    train: Batches, objective: Objective, estimator: Estimator, labels: np.ndarray, chunk: int
) -> tuple[Batches, AnchorSample | None]:
    """Return stratified batches, or else the same batches and what their anchors draw from."""
    source = train.source
    assert isinstance(source, Resident)
    population, batch_size = source.population(), source.plan(None)[1].shape[1]
    weights = _loss_weights(train, objective, population.indices, chunk)
    strata = stratify(population, labels, weights)
    if not has_anchor(estimator):
        return dataclasses.replace(train, source=stratified(source, strata, batch_size)), None
    batches = len(strata.shares)
    if estimator.name == "scsg":  # It draws as many rows as SCott, but from one stratum.
        strata = stratify(population, np.zeros_like(labels), weights)
    strata = train.devices.replicate(strata, copy=False)
    return train, AnchorSample(strata, estimator, batches, batch_size)


def _loss_weights(
    train: Batches, objective: Objective, indices: np.ndarray, chunk: int
) -> np.ndarray | None:
    """Return the objective's weight for each row, working through `chunk` rows at once.

    None means that the weights are all alike, or that they may change as the model trains.
    """
    chunks, real = in_batches(indices, chunk)
    data = first_replica(train.data)
    changing = *objective.shapes(), jax.random.key(0), jnp.int32(0)

    def weigh(changing: Any, data: Any, indices: jax.Array) -> jax.Array:
        (arrays, others, key, step), ones = changing, jnp.ones(len(indices))
        batch = train.gather(data, indices)
        loss, _ = objective.apply(arrays, others, batch, ones != 0, key, step, training=True)
        _, weights = values_and_weights(loss, ones)
        return weights.reshape(len(ones), -1).sum(axis=1)

    on_one_device = jax.vmap(weigh, (None, None, 0), axis_name=AXIS)
    traced = jax.make_jaxpr(on_one_device)(changing, data, chunks[:1])
    sources = sources_of(traced.jaxpr, traced.jaxpr.outvars)
    needed = [each in sources for each in traced.jaxpr.invars]
    if any(needed[: len(jax.tree.leaves(changing))]) or not any(needed):
        return None

    @jit  # The compiler drops the network, which the weights don't need.
    def run(data: Any, indices: jax.Array) -> jax.Array:
        unused = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), changing)
        return jaxpr_as_fun(traced)(*jax.tree.leaves((unused, data)), indices)[0][0]

    weights = [np.asarray(run(data, each[None])) for each in chunks]
    return np.stack(weights)[real != 0].astype(float)
