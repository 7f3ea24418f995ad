"""The devices of a run: choosing them, placing arrays on them, and `pmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain._base import InputError, check_count
from jaxtrain._parallel._hosts import gather, host_count

AXIS = "devices"

DeviceChoice = int | Sequence[Any] | None


class Devices:
    """The devices that share each batch: all local ones, the first `choice`, or those listed.

    With `all_hosts`, the same devices of every other process join them.
    """

    def __init__(self, choice: DeviceChoice = None, *, all_hosts: bool = False) -> None:
        self.members = _choose(choice)
        self._everyone = _on_all_hosts(self.members) if all_hosts else self.members
        self.total = len(self._everyone)
        first = self._everyone.index(self.members[0])
        self.share = slice(first, first + len(self.members))  # This process's, of the total.
        self.platform: str = self.members[0].platform
        # Any placement but pmap's own mesh and axis name makes the second call trace again.
        self._replicated = NamedSharding(Mesh(np.array(self.members), (AXIS,)), PartitionSpec())

    def __len__(self) -> int:
        return len(self.members)

    def pmap(self, function: Callable, *, in_axes: Any, out_axes: Any, donate: bool) -> Callable:
        """Map `function` over the devices, donating its first argument if asked."""
        return jax.pmap(
            function,
            AXIS,
            in_axes=in_axes,
            out_axes=out_axes,
            devices=self._everyone,
            donate_argnums=(0,) if donate else (),
        )

    def replicate(self, tree: Any, *, copy: bool = True) -> Any:
        """Put a pytree on every device. With `copy`, each leaf is safe to donate."""
        # Donating an alias deletes its source, and donating one buffer twice crashes.
        placed = jax.device_put(tree, self._replicated)
        return _copy(placed) if copy else placed


def _choose(choice: DeviceChoice) -> list[Any]:
    present = jax.local_devices()
    if choice is None:
        return list(present)
    if isinstance(choice, Sequence) and not isinstance(choice, str):
        if not choice or len(set(choice)) != len(choice):
            raise InputError(f"devices must list at least one device, each once; got {choice}.")
        return list(choice)
    check_count("devices", choice)
    if int(choice) > len(present):
        hint = ""
        if present[0].platform == "cpu":
            hint = f" Set JAX_NUM_CPU_DEVICES={choice} before starting Python to get more."
        raise InputError(f"{choice} devices were asked for, but JAX sees {len(present)}.{hint}")
    return list(present[: int(choice)])


def _on_all_hosts(members: list[Any]) -> list[Any]:
    if jax.process_count() != host_count():
        raise InputError("JAX has several processes. Call jt.connect_hosts first, in each of them.")
    if host_count() == 1:
        return members
    if len(set(counts := gather(len(members)))) > 1:
        raise InputError(f"Every process needs as many devices as the others; they have {counts}.")
    places = [jax.local_devices().index(device) for device in members]
    return [jax.local_devices(host)[place] for host in range(host_count()) for place in places]


@jax.jit
def _copy(tree: Any) -> Any:
    # The cast drops weak types, which would make the step's second call trace again.
    return jax.tree.map(lambda x: jnp.array(x, dtype=x.dtype), tree)


def first_replica(tree: Any) -> Any:
    """Copy a replicated pytree to its first device, where it outlives the next donation."""
    return _copy(jax.tree.map(lambda x: x.addressable_data(0), tree))


def to_host(tree: Any) -> Any:
    """Copy a pytree of arrays into NumPy arrays that share no memory with a device."""
    return jax.tree.map(np.array, tree)
