"""The kinds of variable in a module, and their flat names."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain._base import InputError
from jaxtrain._parallel import AXIS

Arrays = dict[str, Any]
"""A flat dict from names such as `"a/b/kernel"` to NumPy or JAX arrays."""


class RecurrentState(nnx.Variable):
    """State that a module carries from one call to the next, shape (batch, ...).

    Declare it with a batch axis of 1, which stands for any batch size::

        self.hidden = jt.RecurrentState(jnp.zeros((1, features)))

    In `__call__`, read it with `self.hidden.read(len(x))` and store the new state with
    `self.hidden[...] = h`. `fit` resets it to zeros for each batch. It is never saved.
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

    Declare `self.rows = jt.RowMask()`. Inside `fit` it holds one boolean for each row on this
    device; elsewhere every row is real.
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


def is_trainable(variable: nnx.Variable) -> bool:
    return (
        isinstance(variable, nnx.Param)
        and not is_frozen(variable)
        and jnp.issubdtype(jnp.result_type(variable.get_value()), jnp.inexact)
    )


def named(module: nnx.Module, kind: type = nnx.Variable) -> dict[str, Any]:
    """Return a module's variables of one type by name. A tied variable appears once."""
    return {
        "/".join(map(str, path)): variable
        for path, variable in nnx.to_flat_state(nnx.state(module))
        if isinstance(variable, nnx.Variable)
        and isinstance(variable, kind)
        and variable.get_value() is not None
    }


def stored(module: nnx.Module) -> dict[str, nnx.Variable]:
    """Return a module's parameters, statistics and other lasting variables by name."""
    return {name: variable for name, variable in named(module).items() if is_stored(variable)}


def values_of(variables: Mapping[str, nnx.Variable]) -> Arrays:
    return {name: jnp.asarray(variable.get_value()) for name, variable in variables.items()}


def reseed(module: nnx.Module, salt: int) -> None:
    """Move each random stream to a new one, so that a copy does not repeat its source's draws."""
    for key in named(module, nnx.RngKey).values():
        fold = jnp.vectorize(lambda one: jax.random.fold_in(one, salt))
        key.set_value(fold(key.get_value()))


def signature(array: Any) -> str:
    """Describe an array as `float32[8, 1]`."""
    return f"{array.dtype}{list(np.shape(array))}"


def mismatches(expected: Arrays, given: Arrays) -> list[str]:
    """List the names, shapes and dtypes in which `given` differs from `expected`."""
    return [
        *(f"{name} is missing" for name in expected if name not in given),
        *(f"{name} is not in the model" for name in given if name not in expected),
        *(
            f"{name} is {signature(given[name])}, but {signature(array)} in the model"
            for name, array in expected.items()
            if name in given and signature(given[name]) != signature(array)
        ),
    ]


def part_of(arrays: Arrays, index: int) -> Arrays:
    """Return one member's arrays, under their own names."""
    prefix = f"{index}/"
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
