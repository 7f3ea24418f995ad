"""The devices of a run: choosing them, placing arrays on them, and `pmap`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain._base import InputError, OutOfMemoryError, check_count
from jaxtrain._parallel._arrays import is_split, whole_array
from jaxtrain._parallel._hosts import from_all_hosts, host_count, host_lost
from jaxtrain._parallel._programs import Program, jit

AXIS = "devices"

DeviceChoice = int | Sequence[Any] | Mesh | None


class Devices:
    """The devices that share each batch: all local ones, the first `choice`, or those listed.

    Each holds the whole state. With `all_hosts`, the same devices of every other process join them.

    Attributes:
        local: Those of this process.
        count: How many there are in all processes.
        total: Into how many shares the rows of a batch are dealt.
        share: Which of those are this process's.
        users_mesh: The mesh whose axes a module may name, if the user gave one.
    """

    is_sharded = splits_all = False
    users_mesh: Mesh | None = None

    def __init__(self, choice: DeviceChoice = None, *, all_hosts: bool = False) -> None:
        self.local = _choose(choice)
        everyone = _on_all_hosts(self.local) if all_hosts else self.local
        self.count = self.total = len(everyone)
        first = everyone.index(self.local[0])
        self.share: Any = slice(first, first + len(self.local))
        self.platform: str = self.local[0].platform
        # Any placement but pmap's own mesh and axis name makes the second call trace again.
        self.replicated = NamedSharding(Mesh(np.array(self.local), (AXIS,)), PartitionSpec())
        self.mesh = Mesh(np.array(everyone), (AXIS,))
        self.by_rows = NamedSharding(self.mesh, PartitionSpec(AXIS))

    def __len__(self) -> int:
        return len(self.local)

    def pmap(
        self, function: Callable, *, in_axes: Any, out_axes: int | None, donate: bool
    ) -> Callable:
        """Map `function` over the devices, donating its first argument if asked."""

        def transform(of_leaves: Callable, arguments: tuple, donated: range) -> Callable:
            return jax.pmap(
                lambda *leaves: of_leaves(*map(anew_if_empty, leaves)),
                AXIS,
                in_axes=for_each_leaf(in_axes, arguments),
                out_axes=out_axes,
                devices=list(self.mesh.devices),
                donate_argnums=donated,
            )

        return Program(function, transform, donate=donate)

    def jointly(self, function: Callable, *, in_axes: Any, donate: bool) -> Callable:
        """Compile `function` as for one device, and let XLA share its work out among all.

        It takes the arguments that `pmap` would, but sees the shares of all devices at once. It
        returns a pair: what is placed like a state, and what each device gets whole.
        """
        whole = NamedSharding(self.mesh, PartitionSpec())

        def transform(of_leaves: Callable, arguments: tuple, donated: range) -> Callable:
            return jax.jit(
                lambda *leaves: of_leaves(*map(anew_if_empty, leaves)),
                out_shardings=whole,
                donate_argnums=donated,
            )

        program = Program(function, transform, donate=donate)

        def run(*arguments: Any) -> Any:
            leaves, tree = jax.tree.flatten(arguments)
            placed = map(self._over_all, leaves, for_each_leaf(in_axes, arguments))
            results = program(*jax.tree.unflatten(tree, placed))
            if self.total == len(self):
                return results
            return multihost_utils.global_array_to_host_local_array(results, self.mesh, whole.spec)

        return run

    def spread(self, batch: Any) -> Any:
        """Inside `jointly`, ask XLA to share the rows of a batch out among the devices."""
        return jax.lax.with_sharding_constraint(batch, self.by_rows)

    def jit(self, function: Callable) -> Callable:
        """`jax.jit`, for a function that calls these devices' programs."""
        return jax.jit(function)

    def for_state(self, function: Callable) -> Callable:
        """Compile a function whose result is a state, or a part of one."""
        return jit(function, out_shardings=self.replicated)

    def _over_all(self, array: Any, axis: int | None) -> Any:
        """Return this process's array, or its share of one, as an array on all devices."""
        spec = PartitionSpec() if axis is None else PartitionSpec(AXIS)
        if self.total > len(self):
            return multihost_utils.host_local_array_to_global_array(array, self.mesh, spec)
        if axis is None and isinstance(array, jax.Array):
            return array
        # For a host's array, XLA might choose a sharding that the mesh can't express.
        return jax.device_put(array, NamedSharding(self.mesh, spec))

    def replicate(self, tree: Any, *, copy: bool = True) -> Any:
        """Put a pytree on every device. With `copy`, each leaf is safe to donate."""
        # Donating an alias deletes its source, and donating one buffer twice crashes.
        placed = jax.device_put(tree, self.replicated)
        return new_buffers(placed) if copy else placed

    def place(self, tree: Any, *, copy: bool = True) -> Any:
        """Like `replicate`, for a state or a model's variables, which other devices may split."""
        gathered = jax.tree.map(
            lambda x: self.replicate(whole_array(x), copy=False) if is_split(x) else x, tree
        )
        return self.replicate(gathered, copy=copy)

    def sharding_of(self, name: str, shape: tuple[int, ...]) -> NamedSharding:
        """Return where an array of the state belongs. `name` ends with that of its variable."""
        return self.replicated

    def shardings_of(self, tree: Any) -> Any:
        return jax.tree.map_with_path(
            lambda path, x: self.sharding_of(jax.tree_util.keystr(path), np.shape(x)), tree
        )


def as_one_device(function: Callable) -> Callable:
    """Let code that is written for `pmap` run outside it, as if on the only device."""

    def run(*arguments: Any) -> Any:
        mapped = jax.vmap(lambda _: function(*arguments), axis_name=AXIS)
        return jax.tree.map(lambda x: x[0], mapped(np.zeros(1)))

    return run


def device_count() -> int:
    """Inside a step, return how many devices share the rows. In `jointly` that is 1."""
    try:
        return jax.lax.axis_size(AXIS)
    except NameError:
        return 1


def device_index() -> Any:
    """Inside a step, return this device's place among all."""
    # A plain 0 keeps `as_one_device` from mapping over all that is made from it.
    return 0 if device_count() == 1 else jax.lax.axis_index(AXIS)


def sum_over_devices(tree: Any) -> Any:
    """Inside a step, add up a pytree over the devices."""
    # On one device, `psum` would still copy every gradient.
    return tree if device_count() == 1 else jax.lax.psum(tree, AXIS)


@contextlib.contextmanager
def explaining_device_errors(accumulate: int, devices: Devices) -> Iterator[None]:
    """Turn the errors of the devices that a user can mend into ones that say how."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        text = str(error)
        if "RESOURCE_EXHAUSTED" in text or "Out of memory" in text:
            advice = ""
            if not devices.is_sharded:
                advice = (
                    " If the model itself is too large, split it over several devices with --shard "
                    "(shard=True)."
                )
            raise OutOfMemoryError(
                f"The device ran out of memory ({text.splitlines()[0]:.200}). Use a smaller "
                f"--batch-size, or keep it and work through each batch in parts, with --accumulate "
                f"{2 * accumulate} (accumulate={2 * accumulate}).{advice}"
            ) from error
        if host_count() > 1 and any(word in text for word in ("Gloo", "NCCL", "UNAVAILABLE")):
            raise host_lost(error) from error
        raise


def anew_if_empty(x: jax.Array) -> jax.Array:
    """On several devices, JAX 0.11.2's compiler can crash on an input that has no elements."""
    return x if np.size(x) else jnp.zeros_like(x)


def for_each_leaf(axes: Any, arguments: tuple) -> tuple[int | None, ...]:
    """In `axes`, one 0 or None may stand for a whole part of the arguments."""
    found: list[int | None] = []

    def add(axis: int | None, part: Any) -> None:
        found.extend(axis for _ in jax.tree.leaves(part))

    jax.tree.map(add, axes, arguments, is_leaf=lambda axis: axis is None)
    return tuple(found)


def _choose(choice: DeviceChoice) -> list[Any]:
    present = jax.local_devices()
    if choice is None:
        return list(present)
    if isinstance(choice, Mesh):
        return choice.local_devices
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


def _on_all_hosts(local: list[Any]) -> list[Any]:
    if jax.process_count() != host_count():
        raise InputError("JAX has several processes. Call jt.connect_hosts first, in each of them.")
    if host_count() == 1:
        return local
    if len(set(counts := from_all_hosts(len(local)))) > 1:
        raise InputError(f"Every process needs as many devices as the others; they have {counts}.")
    places = [jax.local_devices().index(device) for device in local]
    return [jax.local_devices(host)[place] for host in range(host_count()) for place in places]


@jax.jit
def new_buffers(tree: Any) -> Any:
    # The cast drops weak types, which would make the step's second call trace again.
    return jax.tree.map(lambda x: jnp.array(x, dtype=x.dtype), tree)


def first_replica(tree: Any) -> Any:
    """Return a replicated pytree as its first device has it."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


def to_host(tree: Any) -> Any:
    """Copy a pytree of arrays into NumPy arrays that share no memory with a device."""
    return jax.tree.map(np.array, tree)
