"""Cutting a source's epochs into calls, and dealing each batch out to the devices."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.data import Lazy, Resident, Rng, Source, as_batch, count_rows


class Call(NamedTuple):
    """The host's input to one call of the step."""

    feed: Any  # Indices or a batch. Shapes start (devices, steps, micro-batches, rows).
    weights: Any  # Exactly that shape, and 0 for padding.
    first: Any  # The number of steps before this call.
    count: Any  # How many of the steps are to be taken.


@dataclasses.dataclass(frozen=True)
class Feed:
    """A source, laid out for some devices.

    Attributes:
        name: The argument that the source came in, for messages.
        devices: Of all processes together.
        share: Those of this process, whose rows alone are in the calls.
        room: The most steps in a call. A stream always has one.
    """

    source: Source
    name: str
    devices: int
    share: slice
    micro_batches: int = 1
    room: int = 1

    @property
    def data(self) -> Any:
        """What is kept on the devices."""
        return self.source.data if isinstance(self.source, Resident) else None

    def gather(self, data: Any, feed: Any) -> Any:
        return self.source.gather(data, feed) if isinstance(self.source, Resident) else feed

    def example(self) -> Call:
        """Return a call of the right shapes, without using up any data."""
        if isinstance(self.source, Resident):
            return next(self.calls(None))
        batch = _as_lazy(self.source.example(), f"the first batch of {self.name}")
        return self._streamed(batch, max(self.source.batch_size, batch.rows), 0)

    def calls(
        self, rng: Rng, *, skip: int = 0, step: int = 0, pause_every: tuple[int, ...] = ()
    ) -> Iterator[Call]:
        """Yield one epoch's calls.

        Args:
            rng: Draws the epoch, or is None for evaluation.
            skip: Batches of this epoch that are already done.
            step: Steps of the run that are already done.
            pause_every: No call runs across a multiple of any of these.
        """
        if not isinstance(self.source, Resident):
            size = self.source.batch_size
            for index, item in enumerate(self.source.batches(rng)):
                batch = _as_lazy(item, f"batch {index + 1} of {self.name}")
                size = max(size, batch.rows)
                if index >= skip:
                    yield self._streamed(batch, size, step + index - skip)
            return

        indices, weights = self.source.plan(rng)
        rows, real = self._deal(weights.shape[1], weights.shape[1])
        while skip < len(weights):
            limits = [every - step % every for every in pause_every]
            count = min(self.room - skip % self.room, len(weights) - skip, *limits)
            steps = np.minimum(skip + np.arange(self.room), skip + count - 1)
            places = steps[None, :, None, None], rows[:, None]
            yield Call(
                indices[places], weights[places] * real[:, None], np.int32(step), np.int32(count)
            )
            skip, step = skip + count, step + count

    def _deal(self, rows: int, size: int) -> list[np.ndarray]:
        return [x[self.share] for x in deal(rows, size, self.devices, self.micro_batches)]

    def _streamed(self, batch: Lazy, size: int, step: int) -> Call:
        rows, real = self._deal(batch.rows, size)
        feed = batch.take(rows[:, None])
        return Call(feed, real[:, None].astype(np.float32), np.int32(step), np.int32(1))


def _as_lazy(item: Any, what: str) -> Lazy:
    if isinstance(item, Lazy):
        return item
    batch = as_batch(item, what)
    return Lazy(count_rows(batch), lambda rows: jax.tree.map(lambda x: x[rows], batch))


def side_by_side(members: Sequence[Iterator[Call]]) -> Iterator[Call]:
    """Join the calls of an ensemble's members, on a new axis after the steps."""
    for calls in zip(*members, strict=True):
        parts = ((call.feed, call.weights) for call in calls)
        feed, weights = jax.tree.map(lambda *x: np.stack(x, axis=2), *parts)
        yield calls[0]._replace(feed=feed, weights=weights)


def deal(
    rows: int, size: int, devices: int, micro_batches: int = 1
) -> tuple[np.ndarray, np.ndarray]:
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
