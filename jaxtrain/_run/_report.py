"""What a call tells the host about its steps, packed into one small array."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Sums = dict[str, tuple[jax.Array, jax.Array]]
"""For the loss and each metric: the weighted total and the sum of the weights."""


class Outcome(NamedTuple):
    """A report on the host. Every array has the steps on its first axis."""

    facts: dict[str, np.ndarray]
    sums: dict[str, tuple[np.ndarray, np.ndarray]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Report:
    """Scalar facts and weighted sums, one row a step, so that a call makes a single transfer."""

    rows: jax.Array
    facts: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def pack(cls, sums: Sums, **facts: jax.Array) -> "Report":
        """Make the report of one step."""
        names = sorted(sums, key=lambda name: name != "loss")
        parts = [*facts.values(), *(part for name in names for part in sums[name])]
        row = jnp.concatenate([jnp.ravel(jnp.asarray(part, float)) for part in parts])
        return cls(row, tuple(facts), tuple((name, sums[name][0].shape) for name in names))

    def unpack(self, steps: int) -> list[Outcome]:
        """Wait for the call, and read its first `steps` rows, for each member."""
        rows = np.asarray(self.rows, np.float64)[:steps]
        return [self._outcome(x) for x in rows.reshape(steps, -1, rows.shape[-1]).swapaxes(0, 1)]

    def _outcome(self, rows: np.ndarray) -> Outcome:
        sums = {}
        start = len(self.facts)
        for name, shape in self.shapes:
            end = start + math.prod(shape)
            sums[name] = rows[:, start:end].reshape(len(rows), *shape), rows[:, end]
            start = end + 1
        return Outcome({name: rows[:, i] for i, name in enumerate(self.facts)}, sums)
