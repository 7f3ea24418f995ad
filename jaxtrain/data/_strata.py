"""Drawing rows from strata, on the host or on a device.

The rows lie stratum by stratum along a line of integer *ticks*. Within a stratum each row has
ticks in proportion to its weight in the loss, so a uniform tick draws rows by that weight. Every
draw from a stratum then carries the same weight, and the step's division by the sum of the weights
adds no bias.
"""

import dataclasses
import heapq
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError
from jaxtrain.data._sources import Population, Resident, Rng

_TICKS = 2**30


class Strata(NamedTuple):
    """The rows that have weight, in order of their strata."""

    indices: Any  # (rows, ...), as `Resident.gather` takes them.
    weights: Any  # (rows,): makes one draw stand for its stratum.
    ends: Any  # (rows,): the tick after each row's last.
    bounds: Any  # (strata + 1,): each stratum's first tick.
    shares: Any  # (strata,): of the loss's total weight.

    def pick(self, ticks: Any) -> tuple[Any, Any]:
        """Return the indices and the weights of the rows at `ticks`."""
        xp = np if isinstance(ticks, np.ndarray) else jnp
        rows = xp.searchsorted(self.ends, ticks, side="right")
        return self.indices[rows], self.weights[rows]

    def draw(self, key: jax.Array, part: Any, size: int) -> tuple[jax.Array, jax.Array]:
        """Draw one part of a sample that has as many parts, each of `size` rows, as there are
        strata. The whole has `size` rows from each stratum, and each part mixes them."""
        strata = (jnp.uint32(part) * size + jnp.arange(size, dtype=jnp.uint32)) % len(self.shares)
        low, high = self.bounds[strata], self.bounds[strata + 1]
        return self.pick(jax.random.randint(key, (size,), low, high, jnp.int32))


def stratify(population: Population, labels: np.ndarray, loss_weights: np.ndarray | None) -> Strata:
    """Lay out the rows, leaving out those without weight, and any stratum that is then empty.

    Args:
        labels: A whole number for each row.
        loss_weights: The weight that the objective gives each row, if that is known.
    """
    odds = np.ones(len(labels)) if population.odds is None else population.odds
    mass = odds if loss_weights is None else odds * np.abs(loss_weights)
    if not np.isfinite(mass).all():
        raise InputError(
            f"Row {np.isfinite(mass).argmin()} of train has a weight that is NaN or infinite. "
            "Give it a finite weight, or 0 to leave it out."
        )
    if not mass.any():
        raise InputError("Every row of train has weight 0, so there is nothing to draw.")
    order = np.argsort(labels, kind="stable")
    order = order[mass[order] > 0]
    mass, labels = mass[order], labels[order]
    firsts = np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]])
    sizes, totals = np.diff(firsts, append=len(mass)), np.add.reduceat(mass, firsts)
    ticks = np.ceil(mass * np.repeat(sizes / totals, sizes) * (_TICKS / len(mass)))
    spans = np.add.reduceat(ticks, firsts)
    # From the ticks rather than the mass, so that their rounding leaves no bias.
    weights = odds[order] * np.repeat(spans, sizes) / ticks / totals.sum()
    return Strata(
        indices=population.indices[order],
        weights=weights.astype(np.float32),
        ends=np.cumsum(ticks).astype(np.int32),
        bounds=np.cumsum(np.r_[0, spans]).astype(np.int32),
        shares=(totals / totals.sum()).astype(np.float32),
    )


def stratified(source: Resident, strata: Strata, batch_size: int) -> Resident:
    """Return `source` with every batch drawn across the strata."""
    shape, shares = (source.steps, batch_size), strata.shares.astype(float)
    shares /= shares.sum()
    counts = _allot(shares, batch_size) if len(shares) <= batch_size else batch_size * shares

    def plan(rng: Rng) -> tuple[np.ndarray, np.ndarray]:
        rng = rng or np.random.default_rng(0)
        # Each row is drawn from its own slice of the strata's counts. Whole counts are met exactly.
        places = np.arange(batch_size) + rng.random(shape)
        chosen = np.searchsorted(np.cumsum(counts)[:-1], places, side="right")
        chosen = rng.permuted(chosen, axis=1)  # So that each micro-batch mixes the strata.
        indices, weights = strata.pick(rng.integers(*strata.bounds[[chosen, chosen + 1]]))
        return indices, (weights * batch_size / counts[chosen]).astype(np.float32)

    return dataclasses.replace(source, plan=plan)


def _allot(shares: np.ndarray, rows: int) -> np.ndarray:
    """Give each stratum a row, and each further row to the one whose variance it cuts most."""
    counts = np.ones(len(shares), int)
    gains = [(-(share**2) / 2, index) for index, share in enumerate(shares)]
    heapq.heapify(gains)
    for _ in range(rows - len(shares)):
        index = gains[0][1]
        counts[index] += 1
        gain = shares[index] ** 2 / (counts[index] * (counts[index] + 1))
        heapq.heapreplace(gains, (-gain, index))
    return counts
