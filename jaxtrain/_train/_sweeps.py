"""Passes over every row of a source, in chunks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Literal, jaxpr_as_fun

from jaxtrain._model import Pass
from jaxtrain._parallel import AXIS
from jaxtrain._run import Record, as_metric
from jaxtrain._train._feed import Call, Feed
from jaxtrain._train._gradient import Differentiator, mean_of
from jaxtrain._train._loss import weight_by_row
from jaxtrain._train._step import Step, TrainState
from jaxtrain.data import Resident, in_batches
from jaxtrain.optim import global_norm


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A source with its data on the devices, each of which takes `chunk` rows at once."""

    step: Step
    feed: Feed
    data: Any
    chunk: int

    def loss_weights(self) -> np.ndarray | None:
        """Return the objective's weight for each row of a resident source.

        None means that the weights are all alike, or that they may change as the model trains.
        """
        assert isinstance(self.feed.source, Resident)
        network, indices = self.step.network, self.feed.source.population().indices
        chunks, real = in_batches(indices, self.chunk)
        data = jax.tree.map(lambda x: x.addressable_data(0), self.data)
        arrays = network.model.get_parameters(grad_only=False)
        others = {label: x.get_parameters(False) for label, x in network.companions.items()}
        changing = arrays, others, jax.random.key(0)

        def weigh(changing: Any, data: Any, indices: jax.Array) -> jax.Array:
            (arrays, others, key), ones = changing, jnp.ones(len(indices))
            apply = self.step.bound(self.feed.gather, data, others)
            return weight_by_row(apply(indices, arrays, Pass(True, key, ones != 0))[0], ones)

        on_one_device = jax.vmap(weigh, (None, None, 0), axis_name=AXIS)
        traced = jax.make_jaxpr(on_one_device)(changing, data, chunks[:1])
        needed, count = _needed_inputs(traced.jaxpr), len(jax.tree.leaves(changing))
        if any(needed[:count]) or not any(needed):
            return None
        # The compiler drops the network, which the weights don't need.
        run, given = jax.jit(jaxpr_as_fun(traced)), jax.tree.leaves(data)
        given = [*jax.tree.leaves(changing), *given]
        weights = [np.asarray(run(*given, chunk[None])[0][0]) for chunk in chunks]
        return np.stack(weights)[real != 0].astype(float)

    def full_batch(self, state: TrainState) -> Record:
        """Return the loss and its gradient's norm over all the rows, in evaluation mode."""
        grads, sums = self._zeros(state.params), []
        for call in self._in_order.calls(None):
            grads, more = self._add(grads, state, self.data, call)
            sums.append(more)
            jax.block_until_ready(sums[-2:][0])  # Keeps the queue, and so the memory, short.
        total, weight = np.sum(jax.device_get(sums), axis=0, dtype=float)
        with np.errstate(all="ignore"):
            loss = total / weight
        norm = _norm_of_mean(grads, weight)
        return {"full_loss": as_metric(loss), "full_grad_norm": as_metric(norm)}

    def _zeros(self, params: Any) -> Any:
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), params)
        return self.step.devices.replicate(zeros)

    @functools.cached_property
    def _in_order(self) -> Feed:
        source = self.feed.source
        if not isinstance(source, Resident):
            return self.feed
        population, size = source.population(), self.chunk * self.feed.devices
        indices, weights = in_batches(population.indices, size)
        if population.odds is not None:
            weights *= in_batches(population.odds / population.odds.mean(), size)[0]
        source = dataclasses.replace(source, plan=lambda _: (indices, weights), steps=len(weights))
        return dataclasses.replace(self.feed, source=source, micro_batches=1, room=1)

    @functools.cached_property
    def _add(self) -> Callable:
        def add(so_far: Any, state: TrainState, data: Any, call: Call) -> Any:
            apply = self.step.bound(self.feed.gather, data, state.companions)
            feed, weights = jax.tree.map(lambda x: x[0], (call.feed, call.weights))
            params, key = state.average or state.params, jax.random.key(state.seed)
            found = Differentiator(apply, training=False).over_batch(
                params, state.variables, feed, weights, key, may_loop=False
            )
            total, weight = found.sums["loss"]
            return optax.tree.add_scale(so_far, weight, found.grads), jnp.stack([total, weight])

        in_axes = (None, None, None, Call(feed=0, weights=0, first=None, count=None))
        return self.step.devices.pmap(add, in_axes=in_axes, out_axes=None, donate=True)


@jax.jit
def _norm_of_mean(grads: Any, weight: Any) -> jax.Array:
    return global_norm(mean_of(grads, weight))


def _needed_inputs(jaxpr: Any) -> list[bool]:
    """Say of each input whether the outputs may depend on it."""
    needed = {x for x in jaxpr.outvars if not isinstance(x, Literal)}
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(x for x in equation.invars if not isinstance(x, Literal))
    return [x in needed for x in jaxpr.invars]
