"""Devices, with the only `pmap`, and the hosts that share a run."""

from jaxtrain._parallel._devices import AXIS, DeviceChoice, Devices, first_replica, to_host
from jaxtrain._parallel._hosts import (
    connect_hosts,
    from_leader,
    gather,
    host_count,
    host_lost,
    is_coordinator,
    on_leader,
)
