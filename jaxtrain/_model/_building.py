"""`jt.sharded`: building a module that no one device holds."""

from collections.abc import Callable
from typing import Any, TypeVar

import flax.errors
import jax
import numpy as np
from flax import nnx

from jaxtrain._base import InputError, InputTypeError
from jaxtrain._model._placing import devices_for, follow_annotations, move
from jaxtrain._model._variables import (
    stored,
)
from jaxtrain._parallel import (
    DeviceChoice,
    ShardedDevices,
    building_on,
    without_outer_mesh,
)

Module = TypeVar("Module", bound=nnx.Module)


@without_outer_mesh
def sharded(build: Callable[[], Module], *, devices: DeviceChoice = None) -> Module:
    """Return the module that `build()` makes, split over the devices from the start.

    Each device makes only its own shards, so the module may be larger than a device or a host.
    Its values are those that `build()` gives on one device.

    Args:
        build: Returns a Flax NNX module. It is traced, as under `jax.jit`. For a Linen module,
            return `jt.Model(name, module, example_inputs).module`.
        devices: As for `jt.fit` with `shard=True`.

    Examples:
        >>> model = jt.Model("q", jt.sharded(lambda: nnx.Linear(64, 8, rngs=nnx.Rngs(0))))
        >>> kernel = model.get_parameters()["kernel"]
        >>> kernel.addressable_data(0).size == kernel.size // jax.device_count()
        True
    """
    if isinstance(build, nnx.Module) or not callable(build):
        raise InputTypeError(
            "jt.sharded needs a function that builds the module, as in jt.sharded(lambda: Net()). "
            "To split a module that is already built, pass shard=True to jt.fit or jt.Step."
        )
    chosen = devices_for(nnx.Module(), devices, shard=True, all_hosts=True)
    if not isinstance(chosen, ShardedDevices):
        return _built(build)
    traced: list[Any] = []

    def make() -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(chosen.mesh.abstract_mesh), building_on(chosen):
            module = _built(build)
        follow_annotations(stored(module), chosen)
        homes = {
            id(x.get_raw_value()): chosen.sharding_of(name, np.shape(x.get_raw_value()))
            for name, x in stored(module).items()
        }
        graph, state = nnx.split(module)
        leaves, tree = jax.tree.flatten(state)
        traced.extend([graph, tree, leaves, homes])
        return [
            jax.lax.with_sharding_constraint(x, homes.get(id(x), chosen.replicated))
            for x in leaves
            if isinstance(x, jax.core.Tracer)
        ]

    made = iter(chosen.jit(make)())
    graph, tree, leaves, homes = traced

    def value_of(leaf: Any) -> Any:
        """Pretrained weights were not traced. Random state and constants stay off the mesh."""
        if not isinstance(leaf, jax.core.Tracer):
            return leaf
        return next(made) if id(leaf) in homes else _on_default_device(next(made))

    module = nnx.merge(graph, jax.tree.unflatten(tree, map(value_of, leaves)))
    move(module, chosen)
    return module


def _built(build: Callable[[], Module]) -> Module:
    try:
        with nnx.use_eager_sharding(False):  # Flax would refuse an axis that the mesh lacks.
            module = build()
    except flax.errors.TraceContextError as error:
        raise InputError(
            "build changes something that was made outside it, such as an nnx.Rngs. Make that "
            "inside, as in jt.sharded(lambda: Net(rngs=nnx.Rngs(0)))."
        ) from error
    if not isinstance(module, nnx.Module):
        raise InputTypeError(f"build must return a Flax NNX module; got {module!r:.60}.")
    # Flax takes a plain array for data, but a traced one for a static attribute.
    for _, layer in nnx.iter_modules(module):
        for name, value in list(vars(layer).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(layer, name, nnx.data(value))
    return module


def _on_default_device(array: jax.Array) -> jax.Array:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = _on_default_device(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return jax.device_put(np.asarray(array))
