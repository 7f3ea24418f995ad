"""Our two kinds of batch source: resident on the device, or streamed from the host.

Both draw an epoch from a random generator that depends only on the seed and the epoch. For
evaluation the generator is None, and they give each example once, in order.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.data._batches import count_rows

Rng = np.random.Generator | None


def epoch_rng(seed: int, epoch: int) -> np.random.Generator:
    return np.random.default_rng([seed, epoch])


def epoch_of(rng: Any) -> int:
    """Return the epoch, counting from 1, that `epoch_rng` made this generator for."""
    return rng.bit_generator.seed_seq.entropy[1]


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Population:
    """Every row that a resident source can draw, and what strata can be made from.

    Attributes:
        indices: Shape (rows, ...), as `Resident.gather` takes them.
        odds: How likely each row is to be drawn, if not all alike.
        fields: By name, functions that give a value for each row. `time` must be among them.
        features: `features(rows)` gives numbers to cluster by, shape (len(rows), features).
        own: Turns the user's labels or function into a label for each row.
        hint: Added to the error for an unknown policy.
    """

    indices: np.ndarray
    odds: np.ndarray | None = None
    fields: Mapping[str, Callable[[], np.ndarray]]
    features: Callable[[np.ndarray], np.ndarray]
    own: Callable[[Any], Any]
    hint: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Resident:
    """Data that is put on the device once. The host sends only indices.

    Attributes:
        data: A pytree of arrays.
        gather: `gather(data, indices)` builds a batch inside the step, from shape (rows, ...).
        plan: `plan(rng)` gives an epoch's indices, shape (steps, batch_size, ...), and their
            weights, shape (steps, batch_size).
        steps: Batches in an epoch.
        describe: Returns what must stay the same for a run to resume.
        population: Returns all the rows, for strata and the full-batch loss.
    """

    data: Any
    gather: Callable[[Any, Any], Any]
    plan: Callable[[Rng], tuple[np.ndarray, np.ndarray]]
    steps: int
    describe: Callable[[], dict[str, Any]]
    population: Callable[[], Population]

    def __repr__(self) -> str:
        return f"<{self.steps} batches an epoch, gathered on the device>"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Stream:
    """Batches that the host makes while the device works on the one before.

    Attributes:
        batches: `batches(rng)` gives an epoch's batches, each as a `Lazy`.
        example: Returns one batch, without using up any epoch's.
        batch_size: Shorter batches are padded to this, or to the epoch's longest so far.
        steps: Batches in an epoch, if known.
        describe: Returns what must stay the same for a run to resume.
        learnt: The record that a run keeps of having trained on them, if there is one.
    """

    batches: Callable[[Rng], Iterable[Any]]
    example: Callable[[], Any]
    batch_size: int = 1
    steps: int | None = None
    describe: Callable[[], dict[str, Any]] = dict
    learnt: Any = None

    def __repr__(self) -> str:
        return f"<{self.steps or 'some'} batches an epoch, streamed from the host>"

    def epoch(self, rng: Rng, skip: int) -> Iterator[tuple["Lazy", int]]:
        """Yield each batch after the first `skip`, with the rows to pad it to."""
        size = self.batch_size
        for index, batch in enumerate(self.batches(rng)):
            size = max(size, batch.rows)
            if index >= skip:
                yield batch, size


@dataclasses.dataclass(frozen=True)
class Lazy:
    """A batch of which only the rows that this process needs are ever made.

    Attributes:
        take: `take(places)` gives a pytree of arrays whose shapes start with that of `places`.
        origins: Each row's index in its data set, if that is known.
    """

    rows: int
    take: Callable[[np.ndarray], Any]
    origins: np.ndarray | None = None

    @classmethod
    def of(cls, batch: Any) -> "Lazy":
        rows = count_rows(batch)

        def take(places: np.ndarray) -> Any:
            if np.array_equal(places.ravel(), np.arange(rows)) and _is_on_device(batch):
                return jax.tree.map(lambda x: x.reshape(places.shape + x.shape[1:]), batch)
            return jax.tree.map(lambda x: x[places], batch)

        return cls(rows, take)


def _is_on_device(batch: Any) -> bool:
    """Arrays on the host must be copied, since a loader may fill the same ones again."""
    return all(isinstance(x, jax.Array) for x in jax.tree.leaves(batch))


def in_batches(order: np.ndarray, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut indices into a plan. The last batch is filled by repeating its rows with weight 0."""
    batch_size = min(batch_size, len(order))
    steps = -(-len(order) // batch_size)
    last = (steps - 1) * batch_size
    filled = np.concatenate([order[:last], np.resize(order[last:], (batch_size, *order.shape[1:]))])
    weights = (np.arange(len(filled)) < len(order)).astype(np.float32)
    return filled.reshape(steps, batch_size, *order.shape[1:]), weights.reshape(steps, batch_size)
