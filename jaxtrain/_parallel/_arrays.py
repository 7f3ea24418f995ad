"""Arrays that are split over devices: telling them, placing them and gathering them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def is_split(array: Any) -> bool:
    """Say whether no device has all of an array."""
    sharding = getattr(array, "sharding", None) if not isinstance(array, jax.core.Tracer) else None
    return sharding is not None and not sharding.is_fully_replicated


def mesh_of(arrays: Mapping[str, Any]) -> Mesh | None:
    """Return the mesh that some of these arrays are split over, or that spans their processes."""
    for array in arrays.values():
        if is_split(array) or not array.is_fully_addressable:
            return getattr(array.sharding, "mesh", None)
    return None


def put(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """`jax.device_put`, which sends nothing between processes for an array that each one has."""
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def on_auto_axes(array: Any) -> Any:
    """Return an array whose type says nothing of its sharding, as those inside a step don't."""
    mesh = getattr(array.sharding, "mesh", None) if not isinstance(array, jax.core.Tracer) else None
    if mesh is None or mesh.abstract_mesh.are_all_axes_auto:
        return array
    with jax.ensure_compile_time_eval():
        return put(array, NamedSharding(Mesh(mesh.devices, mesh.axis_names), array.sharding.spec))


def whole_array(array: Any) -> np.ndarray:
    """Return all of an array on the host. Any process that has a part must call this too."""
    mesh = getattr(array.sharding, "mesh", None) if is_split(array) else None
    if mesh is not None:  # JAX keeps the host's copy while an array lives, so use a new one.
        with jax.set_mesh(mesh):
            array = jax.jit(_same, out_shardings=NamedSharding(mesh, PartitionSpec()))(array)
    return np.asarray(array)


def _same(array: jax.Array) -> jax.Array:
    return array
