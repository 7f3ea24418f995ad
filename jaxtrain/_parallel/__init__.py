"""Devices, with the only `pmap` and `shard_map`, and the hosts that share a run."""

from jaxtrain._parallel._arrays import is_split, mesh_of, on_auto_axes, put, whole_array
from jaxtrain._parallel._connect import connect_hosts
from jaxtrain._parallel._devices import (
    AXIS,
    DeviceChoice,
    Devices,
    as_one_device,
    device_count,
    device_index,
    explaining_device_errors,
    first_replica,
    sum_over_devices,
    to_host,
)
from jaxtrain._parallel._gathering import by_device, by_xla
from jaxtrain._parallel._hardware import announce_devices
from jaxtrain._parallel._hosts import (
    HostSync,
    from_all_hosts,
    from_leader,
    host_count,
    is_coordinator,
    on_leader,
    wait_for_all_hosts,
)
from jaxtrain._parallel._outer_mesh import (
    is_tracing,
    outer_mesh,
    with_outer_mesh,
    without_outer_mesh,
)
from jaxtrain._parallel._programs import jit, short_run
from jaxtrain._parallel._sharding import ShardedDevices, building_on, put_weights
