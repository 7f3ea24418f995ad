"""A model as a pure function of its arrays, for use inside a traced step.

In an evaluation pass every layer is in evaluation mode. In a training pass:

    The model that is trained      is in training mode,
    but for a frozen part of it    on which the user has called `eval()`.
    Any other model                is in evaluation mode, unless the user has called its `train()`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain._base import LOG, some
from jaxtrain._model._model import Model, has_chosen_mode, same_scope, standing_in
from jaxtrain._model._variables import Arrays, RecurrentState, RowMask, is_frozen, named, stored
from jaxtrain._parallel import on_auto_axes

_MODE_FLAGS = ("deterministic", "use_running_average")  # What Flax's `eval()` sets.
_OTHER_MODELS_STREAM = 2**30  # Folded into a key. The model's own random streams count from 0.


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """The conditions of one forward pass on one device."""

    training: bool
    key: jax.Array
    real: jax.Array  # False for padding, shape (rows,).
    dtype: Any = None  # The dtype to compute in, or None for the parameters' own.


class PureModel:
    """Rebuilds a model's module around traced arrays, and applies a function to it.

    Any other `Model` that the function calls, such as a target network, is rebuilt in the same way.
    Otherwise its parameters would be constants of the compiled program.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.called: list[Model] = []  # The other models, as tracing finds them.
        self.left_training: set[tuple] | None = None  # See `keep_frozen_modes`.

    @property
    def others(self) -> dict[str, Model]:
        """The called models that have parameters of their own, by their label in checkpoints."""
        return {
            _label(other, index): other
            for index, other in enumerate(self.called)
            if not same_scope(other, self.model)
        }

    def apply(
        self,
        function: Callable[[nnx.Module], Any],
        arrays: Arrays,
        others: dict[str, Arrays],
        forward: ForwardPass,
    ) -> tuple[Any, Arrays]:
        """Return `function(net)`, and the statistics that it changed."""
        net = nnx.clone(self.model.module)
        if forward.training:
            self._set_training_mode(net)
        _fill(net, arrays, forward)
        before = {
            name: variable.get_value()
            for name, variable in stored(net).items()
            if not isinstance(variable, nnx.Param) and not is_frozen(variable)
        }

        def rebuild(other: Model) -> nnx.Module:
            index = self.called.index(other)
            values = arrays if same_scope(other, self.model) else others.get(_label(other, index))
            module = nnx.clone(other.module)
            if not has_chosen_mode(other):
                module.eval()
            own = dataclasses.replace(
                forward, key=jax.random.fold_in(forward.key, _OTHER_MODELS_STREAM + index)
            )
            values = values or jax.tree.map(on_auto_axes, other.get_parameters(False))
            return _fill(module, values, own)

        # Known models are built out here, since the function may call them inside a scan.
        built = {self.model: net} | {other: rebuild(other) for other in self.called}

        def stand_in(other: Model) -> nnx.Module:
            if other in built:
                return built[other]
            if other not in self.called:
                self.called.append(other)
            with standing_in(None):
                return rebuild(other)

        with standing_in(stand_in):
            result = function(net)
        after = {name: variable.get_value() for name, variable in stored(net).items()}
        return result, {name: after[name] for name in before if after[name] is not before[name]}

    def keep_frozen_modes(self) -> None:
        """Call this before `eval()` on the user's behalf, which is not to change any training."""
        if self.left_training is None:
            layers = _layers_with_a_mode(self.model.module)
            self.left_training = {path for path, x in layers.items() if x.frozen and not x.in_eval}

    def warn_of_overruled_modes(self) -> None:
        """A whole model in evaluation mode is usual. Only a part in it was surely a choice."""
        layers = _layers_with_a_mode(self.model.module)
        modes = {"/".join(map(str, path)): x.in_eval for path, x in layers.items() if not x.frozen}
        if len(set(modes.values())) > 1:
            LOG.warning(
                "Training steps put %s in training mode. To keep a part of a model in evaluation "
                "mode, also freeze it.",
                some(name for name, in_eval in modes.items() if in_eval),
            )

    def _set_training_mode(self, net: nnx.Module) -> None:
        """A part that is both frozen and in evaluation mode stays so."""
        layers = _layers_with_a_mode(net)
        net.train()
        for path, layer in layers.items():
            if layer.frozen and layer.in_eval and path not in (self.left_training or ()):
                layer.module.eval()


@dataclasses.dataclass(frozen=True)
class _Layer:
    module: nnx.Module
    in_eval: bool
    frozen: bool


def _layers_with_a_mode(net: nnx.Module) -> dict[tuple, _Layer]:
    parameters = named(net, nnx.Param)

    def part_is_frozen(path: tuple) -> bool:
        """A layer without parameters, such as dropout, belongs to the part around it."""
        prefix = "".join(f"{name}/" for name in path)
        frozen = [is_frozen(x) for name, x in parameters.items() if name.startswith(prefix)]
        return all(frozen) if frozen or not path else part_is_frozen(path[:-1])

    layers = {}
    for path, module in nnx.iter_modules(net):
        if flags := [vars(module)[flag] for flag in _MODE_FLAGS if flag in vars(module)]:
            layers[path] = _Layer(module, any(flags), part_is_frozen(path))
    return layers


def _label(model: Model, index: int) -> str:
    return f"{index}:{model.scope_name}"


def _fill(net: nnx.Module, arrays: Arrays, forward: ForwardPass) -> nnx.Module:
    """Give a clone its arrays, fresh recurrent and random state, and the pass's dtype."""
    if not forward.training:
        net.eval()
    for index, (name, variable) in enumerate(named(net).items()):
        if name in arrays:
            variable.set_value(_cast(arrays[name], variable, forward.dtype))
        elif isinstance(variable, RecurrentState):
            variable.set_value(variable.zeros())
        elif isinstance(variable, RowMask):
            variable.set_value(forward.real)
        elif isinstance(variable, nnx.RngKey):
            key, shape = jax.random.fold_in(forward.key, index), variable.get_value().shape
            variable.set_value(jax.random.split(key, shape) if shape else key)
        elif isinstance(variable, nnx.RngCount):
            variable.set_value(jnp.zeros_like(variable.get_value()))
    for _, layer in nnx.iter_modules(net):
        _configure(layer, forward.dtype)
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
    if "use_running_average" in attributes and any(map(is_frozen, statistics)):
        layer.use_running_average = True
