"""How the devices share a step's work. There are three ways.

| The state  | The objective          | The step runs                                              |
|------------|------------------------|------------------------------------------------------------|
| Replicated | Treats rows one by one | In a `pmap`                                                |
| Sharded    | Treats rows one by one | As on one device, but the objective in a `shard_map`       |
| Either     | Needs all rows at once | As on one device, on the real rows, and XLA shares it out  |

Flax's batch normalisation needs all rows, and so do a contrastive loss and a count of tokens. A
short batch then compiles once more. On a user's own mesh, XLA always shares the work out.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError
from jaxtrain._parallel import Devices, by_device, by_xla
from jaxtrain._train._backward_rules import from_the_mean
from jaxtrain._train._calls import Call
from jaxtrain._train._objective import Objective
from jaxtrain._train._plain_step import Shard
from jaxtrain._train._row_flow import RowUse, row_use


def over_devices(
    function: Callable,
    devices: Devices,
    objective: Objective,
    example: Call,
    *,
    training: bool,
    donate: bool,
) -> Callable:
    """Return `function(state, given, call) -> (state, metrics)`, compiled for all the devices.

    Args:
        function: What one device does with its share of a call.
        devices: Those that share each batch.
        objective: What `function` calls. It decides whether a batch may be cut up and padded.
        example: A call like those to come.
        training: The mode in which the objective is called.
        donate: The result may take the memory of `state`.
    """
    use = row_use(objective, example.batch_shapes(), training=training)
    if use.compares and example.weights.shape[-2] > 1:
        raise InputError(
            "The objective compares the rows of a batch, but with accumulate it would see only "
            "one part of them at a time. Use accumulate=1 (--accumulate 1), with a smaller batch "
            "if memory is short."
        )
    in_axes = None, None, example.in_axes()
    if not use.needs_whole_batch and not devices.is_sharded:
        return devices.pmap(function, in_axes=in_axes, out_axes=None, donate=donate)

    @functools.cache
    def program(sizes: tuple[int, ...] | None) -> Callable:
        def on_all_rows(state: Any, given: Any, call: Call) -> Any:
            call = _joined(call, sizes)
            if not sees_all_rows(use, devices):
                return function(state, given, _for_each_device(call, devices))
            return function(state, given, _for_xla(call, devices, use))

        return devices.jointly(on_all_rows, in_axes=in_axes, donate=donate)

    if not use.needs_whole_batch:
        return program(None)

    def run(state: Any, given: Any, call: Call) -> Any:
        parts = list(_of_one_size(call))
        if len(parts) == 1:
            return program(parts[0][0])(state, given, call)
        done = []
        for sizes, part in parts:
            after, metrics = program(sizes)(state, given, part)
            done.append((metrics.rows, part.count))
            if after is not None:  # Evaluation gives no state.
                state = after
        rows = np.concatenate([np.asarray(rows)[:count] for rows, count in done])
        return after, dataclasses.replace(metrics, rows=rows)

    return run


def sees_all_rows(use: RowUse, devices: Devices) -> bool:
    """Say whether the objective gets a whole micro-batch, rather than one device's share."""
    return use.needs_whole_batch or devices.users_mesh is not None


def _of_one_size(call: Call) -> Iterator[tuple[tuple[int, ...], Call]]:
    """Cut a call wherever the batch's size changes, as it does at the end of an epoch."""
    start = 0
    for sizes, steps in itertools.groupby(map(tuple, call.sizes[: call.count].tolist())):
        count = len(list(steps))
        yield sizes, call.part(start, count)
        start += count


def _joined(call: Call, sizes: tuple[int, ...] | None) -> Call:
    """Undo the dealing. With `sizes`, the real rows of each micro-batch, drop the padding too."""
    axis = call.weights.ndim - 3  # Of the micro-batches, once that of the devices is gone.

    def rows_of(micro_batches: slice, rows: int | None) -> Shard:
        def take(x: jax.Array) -> jax.Array:
            x = jnp.moveaxis(x, 0, axis + 1)
            x = jax.lax.collapse(x, axis + 1, axis + 3)
            return x[(slice(None),) * axis + (micro_batches, slice(rows))]

        return jax.tree.map(take, Shard(call.inputs, call.weights))

    if sizes is None:
        inputs, weights, short = rows_of(slice(None), None)
    else:
        full, rest = divmod(sum(sizes), sizes[0])
        inputs, weights, _ = rows_of(slice(full), sizes[0])
        short = rows_of(slice(full, full + 1), rest) if rest else None
    return dataclasses.replace(call, inputs=inputs, weights=weights, short=short)


def _for_xla(call: Call, devices: Devices, use: RowUse) -> Call:
    """The objective sees all rows, and XLA is asked to share them out."""

    def gather(data: Any, inputs: Any) -> Any:
        return devices.spread(call.gather(data, inputs))

    def map_rows(function: Callable) -> Callable:
        mapped = by_xla(function, devices)
        return from_the_mean(mapped) if use.needs_mean else mapped

    return dataclasses.replace(call, gather=gather, map_rows=map_rows)


def _for_each_device(call: Call, devices: Devices) -> Call:
    """The objective sees one device's rows and gathered weights, just as it does in a `pmap`."""

    def map_rows(function: Callable) -> Callable:
        def with_axis(*arguments: Any) -> Any:
            return jax.tree.map(lambda x: jnp.asarray(x)[None], function(*arguments))

        def run(arrays: Any, rows: Any, rest: Any) -> Any:
            padded = _padded(rows[0], rows[1], devices.total)
            sums, statistics = by_device(with_axis, devices)(arrays, padded, rest)
            return jax.tree.map(lambda x: x.sum(0), sums), jax.tree.map(lambda x: x[0], statistics)

        return run

    return dataclasses.replace(call, map_rows=map_rows)


def _padded(inputs: Any, weights: jax.Array, shares: int) -> tuple[Any, jax.Array]:
    """Only an anchor's rows need this. They are drawn inside the step, so they were not dealt."""
    if not (more := -len(weights) % shares):
        return inputs, weights
    rows = np.arange(len(weights) + more) % len(weights)
    return jax.tree.map(lambda x: x[rows], inputs), jnp.pad(weights, (0, more))
