"""Running a step whose objective needs all the rows of a batch at once.

Flax's batch normalisation does, and so do a contrastive loss and a count of tokens. Such a step is
compiled as for one device, on the real rows alone, and XLA shares its work out. A short batch then
compiles once more.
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
from jaxtrain._parallel import Devices
from jaxtrain._train._calls import Call
from jaxtrain._train._objective import Objective
from jaxtrain._train._plain_step import Shard
from jaxtrain._train._row_flow import row_use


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
    if not use.needs_whole_batch:
        return devices.pmap(function, in_axes=in_axes, out_axes=None, donate=donate)

    @functools.cache
    def program(sizes: tuple[int, ...]) -> Callable:
        def on_real_rows(state: Any, given: Any, call: Call) -> Any:
            return function(state, given, _joined(call, sizes, devices))

        return devices.jointly(on_real_rows, in_axes=in_axes, donate=donate)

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


def _of_one_size(call: Call) -> Iterator[tuple[tuple[int, ...], Call]]:
    """Cut a call wherever the batch's size changes, as it does at the end of an epoch."""
    start, capacity = 0, call.weights.shape[1]
    for sizes, steps in itertools.groupby(map(tuple, call.sizes[: call.count].tolist())):
        count = len(list(steps))
        part = dataclasses.replace(call, first=call.first + start, count=np.int32(count))
        if start:
            places = np.minimum(start + np.arange(capacity), start + count - 1)
            part = dataclasses.replace(
                part, inputs=call.inputs[:, places], weights=call.weights[:, places]
            )
        yield sizes, part
        start += count


def _joined(call: Call, sizes: tuple[int, ...], devices: Devices) -> Call:
    """Undo the dealing, and drop the padding. `sizes` has the real rows of each micro-batch."""
    axis = call.weights.ndim - 3  # Of the micro-batches, once that of the devices is gone.

    def rows_of(micro_batches: slice, rows: int) -> Shard:
        def take(x: jax.Array) -> jax.Array:
            x = jnp.moveaxis(x, 0, axis + 1)
            x = jax.lax.collapse(x, axis + 1, axis + 3)
            return x[(slice(None),) * axis + (micro_batches, slice(rows))]

        return jax.tree.map(take, Shard(call.inputs, call.weights))

    def gather(data: Any, inputs: Any) -> Any:
        return devices.spread(call.gather(data, inputs))

    full, rest = divmod(sum(sizes), sizes[0])
    inputs, weights, _ = rows_of(slice(full), sizes[0])
    short = rows_of(slice(full, full + 1), rest) if rest else None
    return dataclasses.replace(call, inputs=inputs, weights=weights, short=short, gather=gather)
