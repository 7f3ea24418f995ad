"""Scope-named models."""

import contextlib
import dataclasses
import fnmatch
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from jaxtrain._base import InputError, InputTypeError, PathLike, check_number, some, suggest
from jaxtrain._model import _variables
from jaxtrain._model._linen import LinenModule
from jaxtrain._model._parameter_files import read_parameters, write_parameters
from jaxtrain._model._variables import Arrays, RecurrentState


@dataclasses.dataclass(eq=False)
class Scope:
    """One set of parameters, shared by a model and its shallow copies."""

    name: str
    taken: set[str]  # The names of all scopes that descend from the same model.
    copies: int = 0


class Model:
    """A Flax module with a scope name. Calling the model calls the module.

    Args:
        scope_name: Names this set of parameters among the model's copies.
        module: An NNX module, which is used as it is, or a Linen module.
        example_inputs: For a Linen module: its input, or a tuple of its inputs.
        seed: For a Linen module: seeds its parameters and its random state.
    """

    def __init__(
        self,
        scope_name: str,
        module: nnx.Module | linen.Module,
        example_inputs: Any = None,
        *,
        seed: int = 0,
    ) -> None:
        _check_scope_name(scope_name)
        self._scope = Scope(scope_name, {scope_name})
        self._module = _as_nnx(module, example_inputs, seed)

    @property
    def scope_name(self) -> str:
        return self._scope.name

    @property
    def module(self) -> Any:
        """The Flax NNX module."""
        stand_in = _STAND_IN.get()
        return self._module if stand_in is None else stand_in(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __repr__(self) -> str:
        kind = type(getattr(self._module, "linen_module", self._module)).__name__
        count = sum(x.size for x in self.get_parameters().values())
        return f"Model({self.scope_name!r}, {kind}, {count:,} trainable parameters)"

    def get_parameters(self, grad_only: bool = True) -> Arrays:
        """Return the trainable parameters, keyed like `"a/b/kernel"`.

        With `grad_only=False`, frozen parameters and statistics are included.
        """
        arrays = _variables.stored(self.module)
        if grad_only:
            arrays = {name: v for name, v in arrays.items() if _variables.is_trainable(v)}
        return _variables.values_of(arrays)

    def save_parameters(self, path: PathLike) -> None:
        """Write all parameters and statistics to one safetensors file."""
        write_parameters(path, self.get_parameters(grad_only=False))

    def load_parameters(self, path: PathLike) -> None:
        """Read a file that `save_parameters` wrote.

        Raises:
            ValueError: Names, shapes or dtypes differ. The model is then unchanged.
        """
        assign(self, read_parameters(path), source=str(path))

    def sync_from(self, source: "Model", tau: float = 1.0) -> None:
        """Set each parameter and statistic to `tau * source + (1 - tau) * self`.

        Integer variables can't be blended, so any `tau` above 0 copies them.
        """
        check_number("tau", tau, 0, 1)
        if not isinstance(source, Model):
            raise InputTypeError(f"source must be a jt.Model; got {type(source).__name__}.")
        mine, theirs = self.get_parameters(False), source.get_parameters(False)
        _check_fit(self, theirs, f"Model {source.scope_name!r}")
        if tau > 0:
            blend = jax.tree.map(jnp.copy, theirs) if tau == 1 else _blend(theirs, mine, tau)
            assign(self, blend)

    def freeze(self, *paths: str) -> None:
        """Keep `fit` from changing the parameters and statistics at or below each path.

        A path is a name from `get_parameters`, its first parts (`"encoder"`) or a pattern
        (`"*/bias"`). With no path, the whole model is frozen.
        """
        for variable in self._below(paths):
            variable.set_metadata(frozen=True)

    def unfreeze(self, *paths: str) -> None:
        """Undo `freeze` for these paths, or with no path for the whole model."""
        for variable in self._below(paths):
            if _variables.is_frozen(variable):
                variable.del_metadata("frozen")

    def deepcopy(self, new_scope_name: str, replace: bool = False) -> "Model":
        """Return a model with its own copy of every variable, in a new scope.

        Raises:
            ValueError: The name is this model's own or, without `replace`, another copy's.
        """
        _check_scope_name(new_scope_name)
        if new_scope_name == self.scope_name:
            raise InputError(
                f"{new_scope_name!r} is this model's own scope. "
                "Choose another name, or use shallowcopy() to share its parameters."
            )
        if new_scope_name in self._scope.taken and not replace:
            raise InputError(
                f"The scope {new_scope_name!r} is already taken among this model's copies. "
                "Choose another name, or pass replace=True to take it over."
            )
        module = nnx.clone(self._module, arrays=True)
        copy = self._copy(Scope(new_scope_name, self._scope.taken), module, new_scope_name)
        self._scope.taken.add(new_scope_name)
        return copy

    def shallowcopy(self) -> "Model":
        """Return a model that shares these parameters and statistics, now and later.

        It has its own recurrent state, random state and train or eval mode.
        """
        parts: Any = nnx.split(self._module, lambda _, v: _variables.is_stored(v), ...)
        graph, shared, own = parts
        module = nnx.merge(graph, shared, jax.tree.map(jnp.copy, own), copy=False)
        self._scope.copies += 1
        return self._copy(self._scope, module, f"{self.scope_name} {self._scope.copies}")

    def is_recurrent(self) -> bool:
        """Say whether the module declares any `jt.RecurrentState`."""
        return bool(self._states())

    def internal_state_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each recurrent state, without the batch axis."""
        return {name: state.shape[1:] for name, state in self.get_internal_states().items()}

    def get_internal_states(self) -> Arrays:
        """Return each recurrent state, shape (batch, ...). After a reset, batch is 1."""
        return _variables.values_of(self._states())

    def set_internal_states(self, states: Mapping[str, Any] | None = None) -> None:
        """Set every recurrent state from arrays of shape (batch, ...), or with None to zeros."""
        if states is None:
            states = {name: state.zeros() for name, state in self._states().items()}
        shapes = self.internal_state_shapes()
        given = {name: jnp.shape(value) for name, value in states.items()}
        batch = next(iter(given.values()), ())[:1] or (1,)
        if given != {name: (*batch, *shape) for name, shape in shapes.items()}:
            raise InputError(
                f"Model {self.scope_name!r} needs states of shapes {shapes}, each behind the "
                f"same batch axis; got {given}."
            )
        for name, state in self._states().items():
            state[...] = states[name]

    def reset_internal_states(self) -> None:
        """Set every recurrent state to zeros."""
        self.set_internal_states(None)

    def _states(self) -> dict[str, RecurrentState]:
        return _variables.named(self.module, RecurrentState)

    def _below(self, paths: tuple[str, ...]) -> list[nnx.Variable]:
        variables = _variables.stored(self._module)
        chosen = []
        for path in paths or ("*",):
            if not isinstance(path, str):
                raise InputTypeError(f"Give each path as a string argument; got {path!r}.")
            patterns = (path, f"{path.rstrip('/')}/*")
            names = [n for n in variables if any(fnmatch.fnmatchcase(n, p) for p in patterns)]
            if paths and not names:
                raise InputError(
                    f"Model {self.scope_name!r} has nothing at {path!r}. "
                    f"It has {some(variables, 12)}.{suggest(path, variables)}"
                )
            chosen += [variables[name] for name in names]
        return chosen

    def _copy(self, scope: Scope, module: nnx.Module, salt: str) -> "Model":
        _variables.reseed(module, zlib.crc32(salt.encode()) >> 1)
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _scope=scope, _module=module)
        return copy


_STAND_IN: ContextVar[Callable[[Model], Any] | None] = ContextVar("stand_in", default=None)


@contextlib.contextmanager
def standing_in(find: Callable[[Model], Any] | None) -> Iterator[None]:
    """Make each model's `.module` be `find(model)`, or with None its real module."""
    token = _STAND_IN.set(find)
    try:
        yield
    finally:
        _STAND_IN.reset(token)


def same_scope(first: Model, second: Model) -> bool:
    return first._scope is second._scope


def assign(model: Model, arrays: Arrays, *, source: str = "The state") -> None:
    """Set all of a model's stored variables in place, so that its shallow copies follow."""
    _check_fit(model, arrays, source)
    placed = {name: jnp.asarray(array) for name, array in arrays.items()}
    for name, variable in _variables.stored(model.module).items():
        variable.set_value(placed[name])


def _check_fit(model: Model, arrays: Arrays, source: str) -> None:
    if problems := _variables.mismatches(model.get_parameters(grad_only=False), arrays):
        listing = some(problems, 20, "\n  ")
        raise InputError(
            f"{source} does not fit model {model.scope_name!r}:\n  {listing}\n"
            "Nothing was changed. Build the model with the same layers and sizes."
        )


@jax.jit
def _blend(source: Arrays, target: Arrays, tau: float) -> Arrays:
    def blend(new: jax.Array, old: jax.Array) -> jax.Array:
        if not jnp.issubdtype(old.dtype, jnp.inexact):
            return new
        return (tau * new + (1 - tau) * old).astype(old.dtype)

    return jax.tree.map(blend, source, target)


def _check_scope_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip():
        raise InputError(
            f'A scope name must be non-empty text, as in jt.Model("q", module); got {name!r:.60}.'
        )


def _as_nnx(module: Any, example_inputs: Any, seed: int) -> nnx.Module:
    if isinstance(module, linen.Module):
        if example_inputs is None:
            raise InputError(
                "A Linen module makes its parameters from an input. "
                "Pass one: jt.Model(name, module, example_inputs=x)."
            )
        inputs = example_inputs if isinstance(example_inputs, tuple) else (example_inputs,)
        return LinenModule(module, inputs, seed)
    if not isinstance(module, nnx.Module):
        raise InputTypeError(f"module must be a Flax NNX or Linen module; got {module!r:.60}.")
    return module


def describe_model(model: Model) -> dict[str, Any]:
    """Return the shapes of a model's variables, which are frozen, and settings such as dropout."""
    variables = _variables.stored(model.module)
    arrays = _variables.values_of(variables)
    return {
        "variables": {name: _variables.signature(array) for name, array in arrays.items()},
        "frozen": [name for name, variable in variables.items() if _variables.is_frozen(variable)],
        "settings": {
            "/".join(map(str, (*path, name))): value
            for path, layer in nnx.iter_modules(model.module)
            if type(layer).__module__.startswith(("flax.", "jaxtrain."))
            for name, value in vars(layer).items()
            if isinstance(value, float)
        },
    }
