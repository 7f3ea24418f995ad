"""Differentiating the objective, inside the step.

Each device sums its rows' weighted losses, their gradients and their weights. Those sums are added
over micro-batches and devices and divided once, so the result does not depend on how the batch was
cut up.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxtrain._model import Arrays, Pass
from jaxtrain._parallel import AXIS
from jaxtrain._run import Sums
from jaxtrain._train._feed import deal
from jaxtrain._train._loss import weighted_sums
from jaxtrain.data import Strata


class Gradient(NamedTuple):
    """The result of differentiating over a global batch."""

    loss: jax.Array
    grads: Arrays
    variables: Arrays
    sums: Sums
    rows: jax.Array


@dataclasses.dataclass(frozen=True)
class Sample:
    """The size of an anchor's sample: `batches` of the training batch's size and layout."""

    batches: int
    batch_size: int
    micro_batches: int


class Differentiator:
    """The objective as a function of the parameters.

    Args:
        apply: `apply(feed, arrays, how)` returns the loss, and the statistics that it changed.
    """

    def __init__(self, apply: Callable, dtype: Any = None, *, training: bool = True) -> None:
        def total(
            params: Arrays, variables: Arrays, feed: Any, weights: jax.Array, key: jax.Array
        ) -> tuple[jax.Array, Any]:
            how = Pass(training, key, weights != 0, dtype)
            loss, changed = apply(feed, params | variables, how)
            sums = weighted_sums(loss, weights)
            return sums["loss"][0], (sums, changed)

        # With `jit`, a step that takes several gradients traces the network once.
        self.local = jax.jit(jax.grad(total, has_aux=True))

    def over_batch(
        self,
        params: Arrays,
        variables: Arrays,
        feed: Any,
        weights: jax.Array,
        key: jax.Array,
        *,
        may_loop: bool,
    ) -> Gradient:
        """`feed` and `weights` are this device's, with the micro-batches on their first axis."""

        def micro_batch(variables: Arrays, index: Any) -> tuple[Arrays, Any]:
            own = jax.tree.map(lambda x: x[index], (feed, weights))
            grads, (sums, changed) = self.local(
                params, variables, *own, jax.random.fold_in(key, index)
            )
            rows = jnp.sum(weights[index] != 0, dtype=float)
            return variables | _agree(changed, variables, rows), (grads, sums, rows)

        variables, local = _accumulate(micro_batch, variables, len(weights), may_loop)
        grads, sums, rows = _over_devices(local)
        total, weight = sums["loss"]
        return Gradient(mean_of(total, weight), mean_of(grads, weight), variables, sums, rows)

    def over_sample(
        self, params: Arrays, variables: Arrays, strata: Strata, sample: Sample, key: jax.Array
    ) -> Arrays:
        """Draw from the strata one micro-batch at a time, and return the mean gradient.

        `key` must be the same on every device, so that the rows don't depend on their number.
        """
        size, device = sample.batch_size, jax.lax.axis_index(AXIS)
        dealt = deal(size, size, jax.lax.axis_size(AXIS), sample.micro_batches)
        rows, real = (jnp.asarray(x)[device] for x in dealt)

        def add(index: jax.Array, so_far: Any) -> Any:
            batch, part = jnp.divmod(index, sample.micro_batches)
            batch_key = jax.random.fold_in(key, batch)
            indices, weights = (x[rows[part]] for x in strata.draw(batch_key, batch, size))
            own_key = jax.random.fold_in(batch_key, device * sample.micro_batches + part)
            grads, (sums, _) = self.local(params, variables, indices, weights * real[part], own_key)
            return optax.tree.add(so_far, (grads, sums["loss"][1]))

        zeros = optax.tree.zeros_like(params), jnp.zeros(())
        local = jax.lax.fori_loop(0, sample.batches * sample.micro_batches, add, zeros)
        return mean_of(*_over_devices(local))


def mean_of(totals: Any, weight: jax.Array) -> Any:
    """Divide a loss or its gradients. The conjugate is the way down for complex parameters."""
    # XLA merges a product into whatever uses it, but gives a division a pass of its own.
    share = 1 / jnp.where(weight != 0, weight, 1)
    return jax.tree.map(lambda x: (jnp.conj(x) * share).astype(x.dtype), totals)


def select(take_new: jax.Array, new: Any, old: jax.Array) -> jax.Array:
    return old if new is old else jnp.where(take_new, new, old).astype(old.dtype)


def only_if(condition: jax.Array, change: Callable, tree: Any, *, branch: bool) -> Any:
    """Return `change(tree)`, in the dtypes of `tree`, or else `tree`.

    A CPU does less with a `branch`. An accelerator would wait for it, so it computes and selects.
    """
    if not branch:
        return jax.tree.map(lambda new, old: select(condition, new, old), change(tree), tree)

    def cast(new: Any, old: jax.Array) -> jax.Array:
        return new if jnp.result_type(new) == old.dtype else jnp.asarray(new, old.dtype)

    return jax.lax.cond(condition, lambda x: jax.tree.map(cast, change(x), x), lambda x: x, tree)


def _over_devices(sums: Any) -> Any:
    # On one device, `psum` would still copy every gradient.
    return sums if jax.lax.axis_size(AXIS) == 1 else jax.lax.psum(sums, AXIS)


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
        return select(all_rows > 0, merged, old)

    return {name: merge(new, old[name]) for name, new in changed.items()}
