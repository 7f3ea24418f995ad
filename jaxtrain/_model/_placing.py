"""Choosing a model's devices, and splitting its variables over them."""

from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxtrain._base import LOG, InputError, InputTypeError, some
from jaxtrain._model._variables import (
    Arrays,
    as_jax_array,
    is_as_built,
    mark_as_built,
    stored,
)
from jaxtrain._parallel import (
    AXIS,
    Devices,
    ShardedDevices,
    is_split,
    mesh_of,
    outer_mesh,
    put,
    whole_array,
)

_ROW_AXIS = "data"
_MOST_WHOLE_SHARE, _BYTES_WORTH_A_WARNING = 0.1, 2**26


def devices_for(
    module: nnx.Module, choice: Any, *, shard: bool | None = None, all_hosts: bool
) -> Devices:
    """Return the devices to run a module on. If it is split it stays so, unless `shard` is off."""
    if isinstance(choice, Devices):
        return choice
    if not isinstance(shard, bool | None):
        raise InputTypeError(f"shard must be True or False; got {shard!r:.60}.")
    variables = stored(module)
    present = None if shard is False else mesh_of(_jax_values(variables))
    if isinstance(choice, Mesh):
        if _ROW_AXIS not in choice.axis_names:
            raise InputError(
                f'The mesh needs an axis called "{_ROW_AXIS}", over which the rows of a batch are '
                f"split; it has {some(choice.axis_names)}. That axis may be of size 1."
            )
        devices = ShardedDevices(choice, _ROW_AXIS, shard=shard)
    elif choice is None and present is not None and present.axis_names != (AXIS,):
        rows = _ROW_AXIS if _ROW_AXIS in present.axis_names else present.axis_names[0]
        devices = ShardedDevices(present, rows, shard=shard)
    elif choice is None and present is not None:
        devices = ShardedDevices(present, AXIS, shard=True)
    else:
        all_hosts |= present is not None and present.size > len(present.local_devices)
        whole = Devices(choice, all_hosts=all_hosts)
        if whole.count == 1 or not (shard or present is not None):
            return whole
        devices = ShardedDevices(whole.mesh, AXIS, shard=True)
    follow_annotations(variables, devices)
    return devices


def move(module: nnx.Module, devices: Devices, label: str = "") -> None:
    """Split a module's variables as `devices` do, one at a time. Or gather those that are split.

    A step knows the other models that it calls by their `label`.
    """
    variables = {f"{label} {name}": x for name, x in stored(module).items()}
    if not isinstance(devices, ShardedDevices):
        if mesh_of(_jax_values(variables)) is not None:
            for variable in variables.values():
                _replace(variable, jax.device_put(whole_array(variable.get_raw_value())))
        return
    follow_annotations(variables, devices)
    for name, variable in variables.items():
        value = variable.get_raw_value()
        home = devices.sharding_of(name, np.shape(value))
        # Explicit axes are for a user who works with them. Under any others, every call works.
        if devices.given_mesh in (outer_mesh(), getattr(_sharding(value), "mesh", None)):
            home = NamedSharding(devices.given_mesh, home.spec)
        if _sharding(value) != home:
            _replace(variable, put(value, home))


def warn_of_whole_variables(arrays: Arrays, devices: Devices) -> None:
    """JAX splits an array only into equal parts, so some shapes stay whole on every device."""
    whole = {name: x.nbytes for name, x in arrays.items() if not is_split(x)}
    most = max(_MOST_WHOLE_SHARE * sum(x.nbytes for x in arrays.values()), _BYTES_WORTH_A_WARNING)
    if devices.splits_all and sum(whole.values()) > most:
        LOG.warning(
            "Every device holds all of %s, since no axis is a multiple of %d. To split those %d MB "
            "too, round a size up to one.",
            some(sorted(whole, key=whole.__getitem__, reverse=True), 3),
            devices.total,
            sum(whole.values()) // 10**6,
        )


def placed_like(old: jax.Array, new: Any) -> jax.Array:
    """Return `new` on the mesh that `old` is on. If that is on none, `new` is not split either."""
    if isinstance(old, jax.core.Tracer) or isinstance(new, jax.core.Tracer):
        return new
    if isinstance(old.sharding, NamedSharding):
        return new if getattr(new, "sharding", None) == old.sharding else put(new, old.sharding)
    if is_split(new) or not getattr(new, "is_fully_addressable", True):
        new = whole_array(new)
    return as_jax_array(new)


def _replace(variable: nnx.Variable, value: jax.Array) -> None:
    """Give a variable the same values in another place."""
    was_as_built = is_as_built(variable.get_raw_value())
    variable.set_raw_value(value)
    if was_as_built:
        mark_as_built(variable)


def follow_annotations(variables: dict[str, nnx.Variable], devices: ShardedDevices) -> None:
    """On a user's mesh, a variable is split as it is now, or else as Flax's annotation says."""
    if devices.users_mesh is None:
        return
    for name, variable in variables.items():
        value = variable.get_raw_value()
        spec = nnx.get_partition_spec(variable).get_raw_value()
        if is_split(value):
            present = tuple(getattr(value.sharding, "spec", ()))
            if set(jax.tree.leaves(present)) <= set(devices.mesh.axis_names):
                spec = jax.P(*present)
            elif not spec:  # It is on another mesh, and may be too large to be gathered.
                spec = jax.P(*(x and devices.by_rows.spec[0] for x in present))
        devices.follow(name, np.shape(value), spec or jax.P())


def _sharding(value: Any) -> Any:
    return getattr(value, "sharding", None)


def _jax_values(variables: dict[str, nnx.Variable]) -> dict[str, jax.Array]:
    values = {name: x.get_raw_value() for name, x in variables.items()}
    return {
        name: x
        for name, x in values.items()
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    }
