"""What goes to the devices in one call of the step, and what comes back.

Starting a call takes longer than a small network's step. So where the data is on the devices, a
call takes many steps, and the host sends only their indices.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._parallel import Devices
from jaxtrain._run import StepMetrics
from jaxtrain._train._objective import Sums
from jaxtrain._train._plain_step import Shard
from jaxtrain.data import Lazy, Resident, Rng, Source

_STATIC = {"static": True}


def _as_it_is(data: None, inputs: Any) -> Any:
    return inputs


def _on_this_device(function: Callable) -> Callable:
    return function


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["inputs", "weights", "first", "count", "data", "short"],
    meta_fields=["gather", "map_rows"],
    drop_fields=["sizes", "origins"],
)
@dataclasses.dataclass(frozen=True)
class Call:
    """One or more batches, dealt out to the devices."""

    inputs: Any  # Rows or their indices. Shapes start (devices, steps, micro-batches, rows).
    weights: Any  # Exactly that shape, and 0 for padding.
    first: Any = 0  # The first batch's place in its epoch.
    count: Any = 1  # How many of the steps are to be taken.
    data: Any = None  # What is on the devices, from which `gather(data, inputs)` makes the rows.
    gather: Callable = _as_it_is
    sizes: Any = None  # The real rows over all devices, shape (steps, micro-batches). Host only.
    short: Shard | None = None  # As in a `Shard`.
    origins: Any = None  # As in a `Lazy`, for a streamed batch. Host only.
    map_rows: Callable = _on_this_device  # Outside `pmap`, it runs the objective on the devices.

    def in_axes(self) -> "Call":
        return Call(inputs=0, weights=0, first=None, count=None, gather=self.gather)

    def part(self, start: int, count: int) -> "Call":
        """On the host, return a call of the same shapes that takes only some of these steps."""
        part = dataclasses.replace(self, first=self.first + start, count=np.int32(count))
        if not start:
            return part
        places = np.minimum(start + np.arange(len(self.sizes)), start + count - 1)
        inputs, weights = self.inputs[:, places], self.weights[:, places]
        return dataclasses.replace(part, inputs=inputs, weights=weights, sizes=self.sizes[places])

    def batch_shapes(self) -> Any:
        """Return the shapes of the batch that the objective gets."""
        rows = self.weights.ndim - 1  # An ensemble's call has one more axis before them.
        inputs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[rows:], jax.typeof(x).dtype), self.inputs
        )
        return jax.eval_shape(self.gather, self.data, inputs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedMetrics:
    """A call's logs and sums in one array, with a row a step, so that it makes one transfer."""

    rows: jax.Array
    logs: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(metadata=_STATIC)

    @classmethod
    def pack(cls, sums: Sums, logs: dict[str, jax.Array]) -> "PackedMetrics":
        names = sorted(sums, key=lambda name: name != "loss")
        parts = [*logs.values(), *(part for name in names for part in sums[name])]
        row = jnp.concatenate([jnp.ravel(jnp.asarray(part, float)) for part in parts])
        return cls(row, tuple(logs), tuple((name, sums[name].total.shape) for name in names))

    def unpack(self, steps: int) -> list[StepMetrics]:
        """Wait for the call, and read its first `steps` rows, for each member of an ensemble."""
        rows = np.asarray(self.rows, np.float64)[:steps]
        return [self.split(x) for x in rows.reshape(steps, -1, rows.shape[-1]).swapaxes(0, 1)]

    def means(self) -> dict[str, jax.Array]:
        """For a call of one step, return its metrics, and any `grad_norm`, on the devices."""
        logs, sums = self.split(self.rows)
        metrics = {name: total[0] / weight[0] for name, (total, weight) in sums.items()}
        if "grad_norm" in logs:
            metrics["grad_norm"] = logs["grad_norm"][0]
        return metrics

    def split(self, rows: Any) -> StepMetrics:
        sums, start = {}, len(self.logs)
        for name, shape in self.shapes:
            end = start + math.prod(shape)
            sums[name] = rows[:, start:end].reshape(len(rows), *shape), rows[:, end]
            start = end + 1
        return StepMetrics({name: rows[:, i] for i, name in enumerate(self.logs)}, sums)


@dataclasses.dataclass(frozen=True)
class Batches:
    """A source of batches, cut into calls for some devices."""

    source: Source
    devices: Devices
    micro_batches: int
    data: Any = None  # A resident source's, on the devices.
    gather: Callable = _as_it_is
    capacity: int = 1  # The most steps in a call. Only a resident source can have more than one.

    @classmethod
    def of(cls, source: Source, devices: Devices, micro_batches: int = 1) -> "Batches":
        if not isinstance(source, Resident):
            return cls(source, devices, micro_batches)
        data = devices.replicate(source.data, copy=False)
        return cls(source, devices, micro_batches, data, source.gather)

    def with_capacity(self, steps: int) -> "Batches":
        if not isinstance(self.source, Resident):
            return self
        return dataclasses.replace(self, capacity=min(max(steps, 1), self.source.steps))

    def example(self) -> Call:
        """Return a call of the right shapes, without using up any data."""
        if isinstance(self.source, Resident):
            return next(self.calls(None))
        batch = self.source.example()
        size = max(batch.rows, getattr(self.source, "batch_size", 1))
        return call_of(batch, size, self.devices, self.micro_batches)

    def calls(
        self, rng: Rng, skip: int = 0, steps_done: int = 0, pause_every: tuple[int, ...] = ()
    ) -> Iterator[Call]:
        """Yield one epoch's calls.

        Args:
            rng: Draws the epoch, or is None for evaluation.
            skip: Batches of this epoch that are already done.
            steps_done: Steps of the run that are already done.
            pause_every: No call runs across a multiple of any of these steps.
        """
        if not isinstance(self.source, Resident):
            for index, (batch, size) in enumerate(self.source.epoch(rng, skip), start=skip):
                yield call_of(batch, size, self.devices, self.micro_batches, index)
            return

        indices, weights = self.source.plan(rng)
        size = weights.shape[1]
        dealt = deal(size, size, self.devices.total, self.micro_batches)
        rows, real = (x[self.devices.share] for x in dealt)
        lengths = size - np.argmax(weights[:, ::-1] != 0, axis=1)  # Any padding comes last.
        sizes = _micro_batch_sizes(lengths, size, self.micro_batches)
        while skip < len(weights):
            limits = [every - steps_done % every for every in pause_every]
            count = min(self.capacity - skip % self.capacity, len(weights) - skip, *limits)
            steps = np.minimum(skip + np.arange(self.capacity), skip + count - 1)
            places = steps[None, :, None, None], rows[:, None]
            numbers = np.int32(skip), np.int32(count)
            dealt = indices[places], weights[places] * real[:, None]
            yield Call(*dealt, *numbers, self.data, self.gather, sizes[steps])
            skip, steps_done = skip + count, steps_done + count


def call_of(batch: Lazy, size: int, devices: Devices, micro_batches: int, first: int = 0) -> Call:
    """Make a call of one batch, padded to at least `size` rows."""
    dealt = deal(batch.rows, size, devices.total, micro_batches)
    rows, real = (x[devices.share, None] for x in dealt)
    sizes = _micro_batch_sizes(np.array([batch.rows]), size, micro_batches)
    numbers = np.int32(first), np.int32(1)
    weights = real.astype(np.float32)
    return Call(batch.take(rows), weights, *numbers, sizes=sizes, origins=batch.origins)


def _micro_batch_sizes(lengths: np.ndarray, size: int, micro_batches: int) -> np.ndarray:
    """Return the real rows that `deal` gives each micro-batch, in batches of these lengths."""
    most = -(-size // micro_batches)
    return np.clip(lengths[:, None] - most * np.arange(micro_batches), 0, most)


def one_behind(results: Iterable[Any]) -> Iterator[Any]:
    """Yield each result once the next is under way, so that the devices never wait for the host."""
    for result, _ in itertools.pairwise(itertools.chain(results, [None])):
        yield result


def deal(rows: int, size: int, devices: int, micro_batches: int = 1) -> tuple[Any, Any]:
    """Place `rows` rows, in a batch meant for `size`, on the devices.

    A micro-batch holds the same rows on any number of devices. Spare places repeat real rows.

    Returns:
        The row in each place, and whether the place is real rather than padding. Both have shape
        (devices, micro_batches, rows on a device).
    """
    per_micro_batch = -(-size // micro_batches)
    per_device = -(-per_micro_batch // devices)
    device, micro_batch, place = np.indices((devices, micro_batches, per_device))
    within = device * per_device + place
    row = micro_batch * per_micro_batch + within
    return row % rows, (within < per_micro_batch) & (row < rows)


def for_each_batch(one_step: Callable, state: Any, call: Call) -> tuple[Any, PackedMetrics]:
    """On one device, repeat `one_step(state, shard, place) -> (state, metrics)`.

    The count is traced, so a call that is not full needs no new compilation.
    """

    @jax.jit  # So that sizing the metrics does not trace the step a second time.
    def advance(state: Any, index: jax.Array) -> tuple[Any, PackedMetrics]:
        shard = jax.tree.map(lambda x: x[index], Shard(call.inputs, call.weights, call.short))
        return one_step(state, shard, call.first + index)

    zero, capacity = jnp.zeros_like(call.count), len(call.weights)
    if capacity == 1:
        state, metrics = advance(state, zero)
        return state, jax.tree.map(lambda row: row[None], metrics)

    def body(index: jax.Array, carry: tuple[Any, PackedMetrics]) -> tuple[Any, PackedMetrics]:
        state, metrics = advance(carry[0], index)
        return state, jax.tree.map(lambda rows, row: rows.at[index].set(row), carry[1], metrics)

    _, one = jax.eval_shape(advance, state, zero)
    blank = jax.tree.map(lambda row: jnp.zeros((capacity, *row.shape), row.dtype), one)
    return jax.lax.fori_loop(zero, call.count, body, (state, blank))
