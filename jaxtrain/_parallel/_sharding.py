"""Devices that split the state among them: where each array belongs, and how a step runs there."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain._parallel._arrays import put
from jaxtrain._parallel._devices import AXIS, Devices, for_each_leaf, new_buffers

Shape = tuple[int, ...]

# Otherwise a CPU gathers every layer's weights before it uses the first, and holds all their
# gradients until it can add them up at once.
_CPU_OPTIONS = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-all-reduce-combiner",
}
_BUILDING_ON: ContextVar["ShardedDevices | None"] = ContextVar("building_on", default=None)


class ShardedDevices(Devices):
    """A mesh over the devices of all processes. A step is compiled for it with `jit`.

    Args:
        mesh: Its axis `row_axis` shares the rows of a batch out. One whose only axis is `AXIS` is
            jaxtrain's own, and any other is a user's.
        shard: True also splits every array of the state over `row_axis`, if its shape allows.
            False splits none over it.
    """

    is_sharded = True

    def __init__(self, mesh: Mesh, row_axis: str, *, shard: bool | None) -> None:
        self.given_mesh, self._row_axis, self.splits_all = mesh, row_axis, bool(shard)
        self._usable_axes = {x for x, size in mesh.shape.items() if size > 1}
        if shard is False:
            self._usable_axes.discard(row_axis)
        # Explicit axes would ask every operation of the step to say how its result is split.
        self.mesh = Mesh(mesh.devices, mesh.axis_names)
        self.users_mesh = None if mesh.axis_names == (AXIS,) else self.mesh
        self.local, self.count, self.total = mesh.local_devices, mesh.size, mesh.shape[row_axis]
        self.platform = self.local[0].platform
        self.compiler_options = _CPU_OPTIONS if self.platform == "cpu" else None
        by_rows = np.moveaxis(mesh.devices, mesh.axis_names.index(row_axis), 0)
        self.share = np.flatnonzero([set(np.ravel(x)) & set(self.local) != set() for x in by_rows])
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_rows = NamedSharding(self.mesh, PartitionSpec(row_axis))
        self._specs: dict[tuple[tuple[str, ...], Shape], PartitionSpec] = {}

    def follow(self, name: str, shape: Shape, spec: PartitionSpec) -> None:
        """Split a variable as its user asks, and likewise what an optimiser keeps for it."""
        self._specs.setdefault((_words(name), shape), spec)

    def sharding_of(self, name: str, shape: Shape) -> NamedSharding:
        words = _words(name)
        endings = ((words[start:], tuple(shape)) for start in range(len(words)))
        asked = next((self._specs[x] for x in endings if x in self._specs), PartitionSpec())
        axes = [self._usable(x, size) for x, size in zip(asked, shape, strict=False)]
        axes += [()] * (len(shape) - len(axes))
        if self.splits_all and not any(self._row_axis in x for x in axes):
            left = [size // self._parts(x) for size, x in zip(shape, axes, strict=True)]
            if fitting := [size for size in left if size and size % self.total == 0]:
                axes[left.index(max(fitting))] += (self._row_axis,)
        while axes and not axes[-1]:
            axes.pop()
        return NamedSharding(self.mesh, PartitionSpec(*(x or None for x in axes)))

    def replicate(self, tree: Any, *, copy: bool = True) -> Any:
        placed = jax.tree.map(lambda x: put(x, self.replicated), tree)
        return new_buffers(placed) if copy else placed

    def place(self, tree: Any, *, copy: bool = True) -> Any:
        placed = jax.tree.map(put, tree, self.shardings_of(tree))
        return new_buffers(placed) if copy else placed

    def jit(self, function: Callable, *, donate: bool = False) -> Callable:
        options = self.compiler_options
        inner = jax.jit(function)  # Only the outermost `jit` may have options.
        outermost = jax.jit(function, donate_argnums=(0,) * donate, compiler_options=options)

        def run(*arguments: Any) -> Any:
            is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments))
            return (inner if is_traced else outermost)(*arguments)

        return run

    def for_state(self, function: Callable) -> Callable:
        return self.jit(lambda *arguments: self._as_state(function(*arguments)))

    def jointly(self, function: Callable, *, in_axes: Any, donate: bool) -> Callable:
        def placing_results(*arguments: Any) -> Any:
            state, rest = function(*arguments)
            return self._as_state(state), jax.lax.with_sharding_constraint(rest, self.replicated)

        program = self.jit(placing_results, donate=donate)

        def run(*arguments: Any) -> Any:
            leaves, tree = jax.tree.flatten(arguments)
            placed = map(self._over_all, leaves, for_each_leaf(in_axes, arguments))
            return program(*jax.tree.unflatten(tree, placed))

        return run

    def spread(self, batch: Any) -> Any:
        # On a mesh of two axes, XLA counts the padding of unequal shares into a scatter's sums.
        if self.count > self.total and len(jax.tree.leaves(batch)[0]) % self.total:
            return jax.lax.with_sharding_constraint(batch, self.replicated)
        return super().spread(batch)

    def _as_state(self, tree: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, self.shardings_of(tree))

    def _over_all(self, array: Any, axis: int | None) -> Any:
        if axis is None:
            return array
        if self.count == len(self):
            return jax.device_put(array, self.by_rows)
        shape = self.total, *array.shape[1:]
        return jax.make_array_from_process_local_data(self.by_rows, np.asarray(array), shape)

    def _usable(self, asked: Any, size: int) -> tuple[str, ...]:
        """Return the axes that split a dimension, of those that the mesh has, if they divide it."""
        axes = tuple(x for x in jax.tree.leaves(asked) if x in self._usable_axes)
        return axes if size % self._parts(axes) == 0 else ()

    def _parts(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[x] for x in axes)


@contextlib.contextmanager
def building_on(devices: ShardedDevices) -> Iterator[None]:
    token = _BUILDING_ON.set(devices)
    try:
        yield
    finally:
        _BUILDING_ON.reset(token)


def put_weights(array: np.ndarray) -> jax.Array:
    """Put pretrained weights on a device as they are read, or inside `jt.sharded` on all."""
    if (devices := _BUILDING_ON.get()) is None:
        return jax.device_put(array)
    with jax.ensure_compile_time_eval():
        return put(array, devices.sharding_of("", array.shape))


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", name))
