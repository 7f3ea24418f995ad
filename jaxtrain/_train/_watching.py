"""`fit(watch=True)`: the norms and histograms of each layer's weights, gradients and updates.

Now and then the next step is first taken by a second program, which keeps the state as it is and
returns only statistics. So the program that trains is the same with and without watching.
"""

import collections
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._parallel import from_all_hosts
from jaxtrain._run import BINS, Histogram, Progress, RunWriter
from jaxtrain._train._calls import Call
from jaxtrain._train._fit_step import FitStep
from jaxtrain._train._plain_step import Gradient, State

_KINDS = ("weight", "gradient", "update")
_SHARE_OF_TIME = 0.01
_SHARE_OF_STEPS = 0.02  # The least gap, so that the log grows as the logarithm of a run's length.
_MOST_STACKED = 2**22  # Numbers, which bounds the memory for their copy.
_PATIENCE = 50  # Steps to wait for a shape of batch that needs no further compilation.


class Watch:
    """Logs steps 1, 2, 4 and so on, until the gaps are long enough to make that cheap.

    All processes compute, at the same steps, and the first one writes.
    """

    def __init__(self, step: FitStep, writer: RunWriter | None) -> None:
        self._step, self._writer = step, writer
        self._due = 0  # The next step to log. Like `on_step`, this counts steps from 1.
        self._gap = 0
        self._last = 0, time.perf_counter()  # The step that was logged last, and when.
        self._shapes: set[tuple] = set()

    def cut(self, calls: Iterator[Call], progress: Progress) -> Iterator[Call]:
        """Yield the same steps, with each that is to be logged in a call of its own."""
        for call in calls:
            start, end = 0, int(call.count)
            while start < end:
                count = min(max(self._due - progress.step - 1, 1), end - start)
                yield call.part(start, count)
                start += count

    def log_if_due(self, state: State, call: Call, number: int, members: Sequence[int]) -> None:
        """`call` begins with step `number`, and is about to be run on `state`."""
        if number < self._due or not _names(state):
            return
        shapes = tuple(x.shape for x in jax.tree.leaves(call.inputs))
        if self._shapes and shapes not in self._shapes and number < self._due + _PATIENCE:
            return
        self._shapes.add(shapes)
        jax.block_until_ready(state.step)  # The earlier steps' time is not to count as ours.
        started = time.perf_counter()
        names, found = jax.device_get(self._step.rehearse(state, call, _statistics))
        if self._writer:
            self._writer.log_layers(_by_tag(names, found, members), number)
        self._plan(number, started)

    def _plan(self, number: int, started: float) -> None:
        (last, since), now = self._last, time.perf_counter()
        step_time = max(started - since, 1e-9) / (number - last)
        # In steps. It can seem less than one, if a compilation or an evaluation came between.
        cost = max(1, *from_all_hosts((now - started) / step_time))
        wanted = math.ceil(max(cost / _SHARE_OF_TIME, number * _SHARE_OF_STEPS))
        self._gap = max(min(2 * self._gap, wanted), 1)
        self._due, self._last = number + self._gap, (number, now)


def _names(state: State) -> list[str]:
    return sorted(name for name, x in state.params.items() if x.size)


def _statistics(before: State, found: Gradient, after: State) -> tuple[dict, Histogram]:
    """Return the parameters' names, as keys, and histograms of the shape (parameters, kinds)."""
    arrays: list[jax.Array] = []
    for name in _names(before):
        wide = jnp.promote_types(before.params[name].dtype, jnp.float32)
        old, grads, new = (x[name].astype(wide) for x in (before.params, found.grads, after.params))
        arrays += [abs(x) if jnp.iscomplexobj(x) else x for x in (old, grads, new - old)]
    groups = list(_groups(arrays))
    histograms = [jax.vmap(_histogram)(jnp.stack([arrays[i] for i in group])) for group in groups]
    order = np.argsort(np.concatenate(groups)).reshape(-1, len(_KINDS))
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts)[order], *histograms)
    return dict.fromkeys(_names(before)), joined


def _groups(arrays: list[jax.Array]) -> Iterator[list[int]]:
    """Yield the indices of arrays to stack. Each by itself would take longer to compile."""
    by_shape = collections.defaultdict(list)
    for index, array in enumerate(arrays):
        by_shape[array.shape].append(index)
    for shape, indices in by_shape.items():
        most = max(_MOST_STACKED // math.prod(shape), 1)
        for start in range(0, len(indices), most):
            yield indices[start : start + most]


def _histogram(x: jax.Array) -> Histogram:
    """Nothing here reshapes the array, which would gather a sharded one."""
    low, high = x.min(), x.max()
    places = BINS * ((x - low) / jnp.where(high > low, high - low, 1))
    bins = places.astype(jnp.int32).clip(0, BINS - 1)
    counts = jax.lax.platform_dependent(bins, cpu=_count_by_scatter, default=_count_by_comparing)
    return Histogram(low, high, x.sum(), (x * x).sum(), counts)


def _count_by_scatter(bins: jax.Array) -> jax.Array:
    return jnp.zeros(BINS, jnp.uint32).at[bins].add(1)


def _count_by_comparing(bins: jax.Array) -> jax.Array:
    """In a scatter to so few places, an accelerator's threads would wait for each other."""
    return (bins[..., None] == jnp.arange(BINS)).sum(range(bins.ndim), dtype=jnp.uint32)


def _by_tag(names: dict, histograms: Histogram, members: Sequence[int]) -> dict[str, Any]:
    """An array that is not all finite has only its norm, which says so."""
    tagged: dict[str, Any] = {}
    places = itertools.product(members, enumerate(names), enumerate(_KINDS))
    for member, (row, name), (column, kind) in places:
        place: tuple[int, ...] = row, column
        if histograms.low.ndim > 2:  # An ensemble's.
            place, name = (member, *place), f"{member}/{name}"
        histogram = Histogram(*(x[place] for x in histograms))
        tagged[f"{kind}_norm/{name}"] = math.sqrt(histogram.squares)
        if math.isfinite(histogram.squares):
            tagged[f"{kind}s/{name}"] = histogram
    return tagged
