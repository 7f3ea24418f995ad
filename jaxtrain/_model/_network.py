"""A model as a pure function of its arrays, for use inside a traced step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain._model import _variables
from jaxtrain._model._model import Model, same_scope, standing_in
from jaxtrain._model._variables import Arrays, RecurrentState, RowMask


@dataclasses.dataclass(frozen=True)
class Pass:
    """The conditions of one forward pass on one device."""

    training: bool
    key: jax.Array
    real_rows: jax.Array  # Booleans, shape (rows,).
    dtype: Any = None  # The dtype to compute in, or None for the parameters' own.


class Network:
    """Rebuilds a model's module around traced arrays, and applies a function to it.

    Any other `Model` that the function uses, such as a target network, is a *companion*. It is
    rebuilt in the same way, or its parameters would be frozen into the compiled program.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._used: list[Model] = []

    @property
    def companions(self) -> dict[str, Model]:
        """The models in other scopes that `apply` has seen in use, by label."""
        return {
            _label(other, index): other
            for index, other in enumerate(self._used)
            if not same_scope(other, self.model)
        }

    def split(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        """Split the model's arrays into the trainable ones and the rest."""
        trainable = self.model.get_parameters()
        rest = {name: array for name, array in arrays.items() if name not in trainable}
        return {name: arrays[name] for name in trainable}, rest

    def apply(
        self,
        function: Callable[[Any, Any], Any],
        batch: Any,
        arrays: Arrays,
        companions: dict[str, Arrays],
        how: Pass,
    ) -> tuple[Any, Arrays]:
        """Return `function(net, batch)`, and the statistics that it changed."""
        net = _rebuild(self.model, arrays, how, own_mode=False)
        before = {
            name: variable.get_value()
            for name, variable in _variables.stored(net).items()
            if not isinstance(variable, nnx.Param) and not _variables.is_frozen(variable)
        }

        def rebuild(other: Model, index: int) -> nnx.Module:
            values = (
                arrays if same_scope(other, self.model) else companions.get(_label(other, index))
            )
            own = dataclasses.replace(how, key=jax.random.fold_in(how.key, 2**30 + index))
            return _rebuild(other, values or other.get_parameters(False), own, own_mode=True)

        # Companions are built out here, since the function may use them inside a scan.
        built = {self.model: net} | {other: rebuild(other, i) for i, other in enumerate(self._used)}

        def stand_in(other: Model) -> nnx.Module:
            if other not in built:
                if other not in self._used:
                    self._used.append(other)
                with standing_in(None):
                    return rebuild(other, self._used.index(other))
            return built[other]

        with standing_in(stand_in):
            result = function(net, batch)
        after = {name: variable.get_value() for name, variable in _variables.stored(net).items()}
        changed = {name: after[name] for name in before if after[name] is not before[name]}
        return result, changed


def _label(model: Model, index: int) -> str:
    return f"{index}:{model.scope_name}"


def _rebuild(model: Model, arrays: Arrays, how: Pass, *, own_mode: bool) -> nnx.Module:
    net = nnx.clone(model.module)
    if not how.training:
        net.eval()
    elif not own_mode:
        net.train()
    for index, (name, variable) in enumerate(_variables.named(net).items()):
        if name in arrays:
            variable.set_value(_cast(arrays[name], variable, how.dtype))
        elif isinstance(variable, RecurrentState):
            variable.set_value(variable.zeros())
        elif isinstance(variable, RowMask):
            variable.set_value(how.real_rows)
        elif isinstance(variable, nnx.RngKey):
            key, shape = jax.random.fold_in(how.key, index), variable.get_value().shape
            variable.set_value(jax.random.split(key, shape) if shape else key)
        elif isinstance(variable, nnx.RngCount):
            variable.set_value(jnp.zeros_like(variable.get_value()))
    for _, layer in nnx.iter_modules(net):
        _configure(layer, how.dtype)
    return net


def _cast(array: jax.Array, variable: nnx.Variable, dtype: Any) -> jax.Array:
    narrow = dtype is not None and isinstance(variable, nnx.Param)
    return array.astype(dtype) if narrow and jnp.issubdtype(array.dtype, jnp.floating) else array


def _configure(layer: Any, dtype: Any) -> None:
    attributes = vars(layer)
    # Flax layers without a dtype promote to the widest of their inputs, which would be float32.
    if dtype is not None and attributes.get("dtype", dtype) is None:
        layer.dtype = dtype
    # Frozen statistics would otherwise drift away from what training normalises by.
    statistics = [v for v in attributes.values() if isinstance(v, nnx.BatchStat)]
    if "use_running_average" in attributes and any(map(_variables.is_frozen, statistics)):
        layer.use_running_average = True
