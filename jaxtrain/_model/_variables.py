"""The kinds of variable in a module, their flat names, and the safetensors file of them."""

import json
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from jaxtrain._base import InputError, MissingFileError, PathLike, local_path, write_whole
from jaxtrain._migrations import migrate_parameters
from jaxtrain._parallel import AXIS, is_split, put, whole_array

_FILE_FORMAT = 1
_DIGESTS: dict[int, str] = {}  # By the id of each array that is still alive.
_AS_BUILT: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()

Arrays = dict[str, Any]
"""A flat dict from names such as `"a/b/kernel"` to NumPy or JAX arrays."""


class RecurrentState(nnx.Variable):
    """State that a module carries from one call to the next, shape (batch, ...).

    Declare it with a batch axis of 1, which stands for any batch size. A step resets it to zeros
    for each batch, and it is never saved.

    Examples:
        >>> class Total(nnx.Module):
        ...     def __init__(self):
        ...         self.total = jt.RecurrentState(jnp.zeros((1, 4)))
        ...
        ...     def __call__(self, x):
        ...         self.total[...] = self.total.read(len(x)) + x
        ...         return self.total[...]
        >>> model = jt.Model("sum", Total())
        >>> [float(model(jnp.ones((2, 4)))[0, 0]) for _ in range(3)]
        [1.0, 2.0, 3.0]
    """

    def read(self, batch_size: int) -> jax.Array:
        """Return the state with shape (batch_size, ...)."""
        value = self.get_value()
        if len(value) not in (1, batch_size):
            raise InputError(
                f"The recurrent state holds {len(value)} sequences, but this call has "
                f"{batch_size}. Call reset_internal_states() before starting a new batch."
            )
        return jnp.broadcast_to(value, (batch_size, *value.shape[1:]))

    def zeros(self) -> jax.Array:
        """Return the state after a reset, shape (1, ...)."""
        value = self.get_value()
        return jnp.zeros((1, *value.shape[1:]), value.dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        # Flax would write into the old array, whose batch axis may have another size.
        if key is Ellipsis:
            self.set_value(jnp.asarray(value, self.get_value().dtype))
        else:
            super().__setitem__(key, value)


class RowMask(nnx.Variable):
    """Tells a module which rows of its batch are real and which are padding.

    Inside a step it holds one boolean for each row on this device. Elsewhere every row is real.

    Examples:
        >>> class Centre(nnx.Module):
        ...     def __init__(self):
        ...         self.rows = jt.RowMask()
        ...
        ...     def __call__(self, x):
        ...         real = self.rows.read(len(x))
        ...         total, count = self.rows.all_devices(((x * real).sum(), real.sum()))
        ...         return x - total / count.clip(1)
        >>> Centre()(jnp.array([1.0, 3.0])).tolist()
        [-1.0, 1.0]
    """

    def __init__(self, value: Any = True, **metadata: Any) -> None:
        super().__init__(jnp.asarray(value), **metadata)

    def read(self, batch_size: int) -> jax.Array:
        """Return True for each real row, shape (batch_size,).

        If the module has folded other axes into the batch axis, each row's flag is repeated.
        """
        mask = jnp.atleast_1d(self.get_value())
        if batch_size % len(mask):
            raise InputError(
                f"The batch has {len(mask)} rows on this device, but a layer that needs the row "
                f"mask was given {batch_size}. Keep the rows on the first axis of its input."
            )
        return jnp.repeat(mask, batch_size // len(mask))

    def all_devices(self, partial_sums: Any) -> Any:
        """Add up a pytree of this device's sums over all the devices that share the batch."""
        inside_step = self.get_value().ndim == 1
        return jax.lax.psum(partial_sums, AXIS) if inside_step else partial_sums


_TRANSIENT = (RecurrentState, RowMask, nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)


def is_stored(variable: object) -> bool:
    """Say whether a variable belongs to the scope: shared by shallow copies, and saved."""
    return isinstance(variable, nnx.Variable) and not isinstance(variable, _TRANSIENT)


def is_frozen(variable: nnx.Variable) -> bool:
    return bool(variable.get_metadata().get("frozen", False))


def is_constant(variable: nnx.Variable) -> bool:
    """Say whether a variable is a parameter that only its freezing keeps from being trained."""
    return is_frozen(variable) and _has_gradient(variable)


def is_trainable(variable: nnx.Variable) -> bool:
    return not is_frozen(variable) and _has_gradient(variable)


def _has_gradient(variable: nnx.Variable) -> bool:
    return isinstance(variable, nnx.Param) and jnp.issubdtype(
        jnp.result_type(variable.get_value()), jnp.inexact
    )


def named(module: nnx.Module, kind: type = nnx.Variable) -> dict[str, Any]:
    """Return a module's variables of one type by name. A tied variable appears once."""
    return {name: variable for name, (_, variable) in _by_name(module, kind).items()}


def parameter_paths(module: nnx.Module) -> dict[str, tuple[str | int, ...]]:
    """Return the keys that lead to each parameter in `nnx.state(module)`, by its name."""
    return {name: path for name, (path, _) in _by_name(module, nnx.Param).items()}


def _by_name(module: nnx.Module, kind: type) -> dict[str, tuple[tuple, Any]]:
    found: dict[str, tuple[tuple, Any]] = {}
    for path, variable in nnx.to_flat_state(nnx.state(module)):
        if not isinstance(variable, nnx.Variable) or variable.get_value() is None:
            continue
        name = "/".join(map(str, path))
        if name in found:
            raise InputError(
                f"The module's variables at {found[name][0]} and {path} would both be called "
                f"{name!r}, so one would be lost. Rename a key, for instance without its '/'."
            )
        found[name] = path, variable
    return {name: (path, x) for name, (path, x) in found.items() if isinstance(x, kind)}


def stored(module: nnx.Module) -> dict[str, nnx.Variable]:
    """Return a module's parameters, statistics and other lasting variables by name."""
    return {name: variable for name, variable in named(module).items() if is_stored(variable)}


def values_of(variables: Mapping[str, nnx.Variable]) -> Arrays:
    return {name: as_jax_array(variable.get_value()) for name, variable in variables.items()}


def as_jax_array(value: Any) -> jax.Array:
    """`jnp.asarray`, which is slow to find that it has nothing to do."""
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def reseed(module: nnx.Module, salt: int) -> None:
    """Move each random stream to a new one, so that a copy does not repeat its source's draws."""
    for key in named(module, nnx.RngKey).values():
        fold = jnp.vectorize(lambda one: jax.random.fold_in(one, salt))
        key.set_value(fold(key.get_value()))


def signature(array: Any) -> str:
    """Describe an array as `float32[8, 1]`."""
    return f"{array.dtype}{list(np.shape(array))}"


def digest_of(array: Any) -> str:
    """Return a checksum of an array. A JAX array never changes, so it is read only once.

    If it is split among processes, all of them must call this.
    """
    if id(array) in _DIGESTS:
        return _DIGESTS[id(array)]
    content = np.ascontiguousarray(whole_array(array)).reshape(-1).view(np.uint8)
    digest = f"{zlib.crc32(content.data, zlib.crc32(signature(array).encode())):08x}"
    if isinstance(array, jax.Array):
        _DIGESTS[id(array)] = digest
        weakref.finalize(array, _DIGESTS.pop, id(array), None)
    return digest


def mark_as_built(module: nnx.Module | nnx.Variable) -> None:
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable) and isinstance(array := node.get_raw_value(), jax.Array):
            _AS_BUILT[id(array)] = array


def is_as_built(array: Any) -> bool:
    """Whether a module had this array when it became a `Model`, so that it may be a random one."""
    return id(array) in _AS_BUILT


def mismatches(expected: Arrays, given: Arrays, place: str = "the model") -> list[str]:
    """List the names, shapes and dtypes in which `given` differs from `expected`."""
    return [
        *(f"{name} is missing" for name in expected if name not in given),
        *(f"{name} is not in {place}" for name in given if name not in expected),
        *(
            f"{name} is {signature(given[name])}, but {signature(array)} in {place}"
            for name, array in expected.items()
            if name in given
            and (given[name].dtype, given[name].shape) != (array.dtype, array.shape)
        ),
    ]


def under(prefix: object, arrays: Arrays) -> Arrays:
    """Return the arrays named `prefix/...`, by the rest of their names."""
    start = f"{prefix}/"
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}


def write_parameters(path: PathLike, arrays: Arrays, lora_scales: dict[str, float]) -> None:
    tensors = {name: np.asarray(whole_array(array), order="C") for name, array in arrays.items()}
    metadata = {"jaxtrain_format": str(_FILE_FORMAT), "lora_scales": json.dumps(lora_scales)}
    content = safetensors.numpy.save(tensors, metadata=metadata)
    write_whole(local_path(path), content)


def read_parameters(path: PathLike, like: Arrays) -> tuple[Arrays, dict[str, float]]:
    """Return the arrays, and the scales of any LoRA among them.

    An array that is split in `like` is split as it is read, so that the host never has them all.
    """

    def placed(name: str, array: np.ndarray) -> Any:
        fits = is_split(like.get(name)) and signature(like[name]) == signature(array)
        return put(array, like[name].sharding) if fits else array

    file = local_path(path)
    if file.is_dir():
        raise InputError(
            f"{path} is a folder, not a parameter file. "
            "For a run folder, use jt.load_run(path).restore(model)."
        )
    if not file.exists():
        raise MissingFileError(f"{path}: no such file. Write one with save_parameters().")
    try:
        with safetensors.safe_open(file, framework="numpy") as tensors:
            metadata = tensors.metadata() or {}
            version = int(metadata.get("jaxtrain_format", _FILE_FORMAT))
            names = tensors.keys()
            arrays = {name: placed(name, tensors.get_tensor(name)) for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is damaged, or is not a safetensors file ({error}). "
            "Give a file that save_parameters() wrote."
        ) from error
    if version > _FILE_FORMAT:
        raise InputError(f"{path} has format {version}, which needs a newer jaxtrain. Upgrade it.")
    return migrate_parameters(arrays, metadata)
