"""Scope-named models."""

import collections
import contextlib
import dataclasses
import fnmatch
import math
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import linen, nnx

from jaxtrain._base import LOG, InputError, InputTypeError, PathLike, check_number, some, suggest
from jaxtrain._model import _variables
from jaxtrain._model._linen import LinenModule
from jaxtrain._model._lora_scales import lora_scales, rescaled_for
from jaxtrain._model._placing import placed_like
from jaxtrain._model._variables import (
    Arrays,
    RecurrentState,
    read_parameters,
    signature,
    write_parameters,
)


@dataclasses.dataclass(eq=False)
class Scope:
    """One set of parameters, shared by a model and its shallow copies."""

    name: str
    taken: set[str]  # The names of all scopes that descend from the same model.
    copies: int = 0
    unwritten_steps: float = 0
    held: list[nnx.Variable] = dataclasses.field(default_factory=list)  # See `statistics_held`.
    models: "weakref.WeakSet[Model]" = dataclasses.field(default_factory=weakref.WeakSet)
    loads: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def __getstate__(self) -> dict[str, Any]:
        """For `copy` and `pickle`. Each model that is copied with it joins it again."""
        return vars(self) | {"models": weakref.WeakSet()}


class Loaded(NamedTuple):
    """What `load_parameters` did. Each field is a list of names."""

    loaded: list[str]
    missing: list[str]  # In the model, but not in the file.
    unused: list[str]  # In the file, but not in the model.
    mismatched: list[str]  # In both, but of another shape or dtype.


class Model:
    """A Flax module with a scope name. Calling the model calls the module.

    Args:
        scope_name: Names this set of parameters among the model's copies.
        module: An NNX module, which is used as it is, or a Linen module.
        example_inputs: For a Linen module: its input, or a tuple of its inputs.
        seed: For a Linen module: seeds its parameters and its random state.

    Examples:
        >>> model = jt.Model("q", nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> model(jnp.ones((5, 3))).shape
        (5, 2)
        >>> target, actor = model.deepcopy("target"), model.shallowcopy()
        >>> target.sync_from(model, tau=0.01)
        >>> model.freeze("bias")
        >>> list(actor.get_parameters()), list(target.get_parameters())
        (['kernel'], ['bias', 'kernel'])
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
        self._scope.models.add(self)
        self._module = _as_nnx(module, example_inputs, seed)
        _variables.mark_as_built(self._module)
        self._chose_mode = False  # Whether `train` or `eval` has been called.

    @property
    def scope_name(self) -> str:
        return self._scope.name

    @property
    def module(self) -> Any:
        """The Flax NNX module."""
        stand_in = _STAND_IN.get()
        return self._module if stand_in is None else stand_in(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        held = [(variable, variable.get_raw_value()) for variable in self._scope.held]
        try:
            return self.module(*args, **kwargs)
        finally:
            for variable, value in held:
                if variable.get_raw_value() is not value:
                    variable.set_value(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._scope.models.add(self)

    def __repr__(self) -> str:
        kind = type(getattr(self._module, "linen_module", self._module)).__name__
        count = sum(x.size for x in self.get_parameters().values())
        return f"Model({self.scope_name!r}, {kind}, {count:,} trainable parameters)"

    def eval(self) -> Self:
        """Turn dropout off, and normalise by the running statistics. `fit` leaves a model so."""
        self.module.eval()
        self._chose_mode = True
        return self

    def train(self) -> Self:
        """Turn dropout on, and normalise by the batch's statistics.

        A step does this by itself for the model that it trains. Any other model that an objective
        calls runs in evaluation mode, unless this was called on it.
        """
        self.module.train()
        self._chose_mode = True
        return self

    def get_parameters(self, grad_only: bool = True) -> Arrays:
        """Return the trainable parameters, keyed like `"a/b/kernel"`.

        With `grad_only=False`, frozen parameters and statistics are included.
        """
        arrays = _variables.stored(self.module)
        if grad_only:
            arrays = {name: v for name, v in arrays.items() if _variables.is_trainable(v)}
        return _variables.values_of(arrays)

    def save_parameters(self, path: PathLike) -> None:
        """Write all parameters and statistics to one safetensors file.

        A sharded model is gathered on the host for this, and all of its processes must call it.
        """
        write_parameters(path, self.get_parameters(grad_only=False), lora_scales(self.module))

    def load_parameters(self, path: PathLike, *, strict: bool = True) -> Loaded:
        """Read a file that `save_parameters` wrote.

        Args:
            path: A safetensors file.
            strict: With False, load whatever fits by name, shape and dtype, and leave the rest.

        Returns:
            Lists of names: `loaded`, `missing` from the file, `unused` in it, and `mismatched`.

        Raises:
            ValueError: With `strict`, names, shapes or dtypes differ. The model is then unchanged.

        Examples:
            >>> jt.Model("old", nnx.Linear(3, 2, rngs=nnx.Rngs(0))).save_parameters("old.weights")
            >>> wider = jt.Model("new", nnx.Linear(5, 2, rngs=nnx.Rngs(0)))
            >>> wider.load_parameters("old.weights", strict=False)
            Loaded(loaded=['bias'], missing=[], unused=[], mismatched=['kernel'])
        """
        own = self.get_parameters(grad_only=False)
        given = rescaled_for(self.module, *read_parameters(path, like=own))
        shared = [name for name in own if name in given]
        fitting = {x: given[x] for x in shared if signature(given[x]) == signature(own[x])}
        assign(self, given if strict else own | fitting, source=str(path))
        count_load(self, fitting)
        if own and not fitting:
            LOG.warning("Nothing in %s fits model %r, so it is unchanged.", path, self.scope_name)
        return Loaded(
            loaded=list(fitting),
            missing=[name for name in own if name not in given],
            unused=[name for name in given if name not in own],
            mismatched=[name for name in shared if name not in fitting],
        )

    def sync_from(self, source: "Model", tau: float = 1.0) -> None:
        """Set each parameter and statistic to `tau * source + (1 - tau) * self`.

        Integer variables can't be blended, so any `tau` above 0 copies them.
        """
        check_number("tau", tau, 0, 1)
        if not isinstance(source, Model):
            raise InputTypeError(f"source must be a jt.Model; got {type(source).__name__}.")
        mine, theirs = self.get_parameters(False), source.get_parameters(False)
        _check_fit(self, mine, theirs, f"Model {source.scope_name!r}")
        theirs = rescaled_for(self.module, theirs, lora_scales(source.module))
        if tau > 0:
            theirs = jax.tree.map(placed_like, mine, theirs)
            blend = jax.tree.map(jnp.copy, theirs) if tau == 1 else _blend(theirs, mine, tau)
            assign(self, blend)
            count_load(self, blend)

    def freeze(self, *paths: str, store: bool = True) -> None:
        """Keep training from changing the parameters and statistics at or below each path.

        A path is a name from `get_parameters`, its first parts (`"encoder"`) or a pattern
        (`"*/bias"`). With no path, the whole model is frozen.

        A run stores frozen parameters once. With `store=False` it keeps only their checksums, for
        pretrained weights that you will load again before you resume or restore it.
        """
        for variable in self._below(paths):
            variable.set_metadata(frozen=True)
            if not store and _variables.is_constant(variable):
                variable.set_metadata(loaded=_variables.digest_of(variable.get_value()))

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
        vars(copy).update(vars(self), _scope=scope, _module=module, _chose_mode=False)
        scope.models.add(copy)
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


@contextlib.contextmanager
def statistics_held(model: Model) -> Iterator[None]:
    """Keep calls of a model, or of its shallow copies, from changing its batch statistics."""
    scope = model._scope
    before, scope.held = scope.held, list(_variables.named(model.module, nnx.BatchStat).values())
    try:
        yield
    finally:
        scope.held = before


def has_chosen_mode(model: Model) -> bool:
    """Flax's layers start in training mode, so their flags alone don't tell what a user wants."""
    return model._chose_mode


def same_scope(first: Model, second: Model) -> bool:
    return first._scope is second._scope


def shallow_copies(model: Model) -> list[Model]:
    """Return the other models of its scope."""
    return [other for other in model._scope.models if other._module is not model._module]


def count_load(model: Model, names: Iterable[str]) -> None:
    """Note that a user has set these variables whole, even if to the values that they had."""
    model._scope.loads = model._scope.loads + collections.Counter(list(names))


def load_counts(model: Model) -> collections.Counter[str]:
    """Return how often each variable was loaded. Each load makes a new counter."""
    return model._scope.loads


def count_unwritten_steps(model: Model, *, written: bool) -> None:
    model._scope.unwritten_steps += -math.inf if written else 1


def unwritten_steps(model: Model) -> float:
    """Return how many steps have trained a state of this model, unless one was ever written."""
    return model._scope.unwritten_steps


def assign(
    model: Model,
    arrays: Arrays,
    *,
    source: str = "The state",
    variables: dict[str, nnx.Variable] | None = None,
) -> None:
    """Set all of a model's stored `variables` in place, so that its shallow copies follow.

    A variable that is on a mesh stays there, split as it is.
    """
    variables = variables or _variables.stored(model.module)
    own = _variables.values_of(variables)
    _check_fit(model, own, arrays, source)
    for name, variable in variables.items():
        variable.set_value(placed_like(own[name], arrays[name]))


def _check_fit(model: Model, own: Arrays, arrays: Arrays, source: str) -> None:
    if problems := _variables.mismatches(own, arrays):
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
    arrays = model.get_parameters(grad_only=False)
    return {
        "variables": {name: signature(array) for name, array in arrays.items()},
        "frozen": frozen_names(model),
        "settings": {
            "/".join(map(str, (*path, name))): value
            for path, layer in nnx.iter_modules(model.module)
            if type(layer).__module__.startswith(("flax.", "jaxtrain."))
            for name, value in vars(layer).items()
            if isinstance(value, float)
        },
    }


def frozen_names(model: Model) -> list[str]:
    return [name for name, x in _variables.stored(model.module).items() if _variables.is_frozen(x)]


def set_frozen(model: Model, names: list[str]) -> None:
    model.unfreeze()
    for name, variable in _variables.stored(model.module).items():
        if name in names:
            variable.set_metadata(frozen=True)


def constant_names(model: Model) -> list[str]:
    """Return the names of the frozen parameters, without any frozen statistics."""
    variables = _variables.stored(model.module)
    return [name for name, x in variables.items() if _variables.is_constant(x)]


def left_out(model: Model, arrays: Arrays) -> dict[str, str]:
    """Return the checksums of those `arrays` that still are what `freeze(store=False)` saw."""
    variables = _variables.stored(model.module).items()
    loaded = {
        name: x.get_metadata().get("loaded") for name, x in variables if _variables.is_frozen(x)
    }
    return {
        x: seen for x, seen in loaded.items() if seen and _variables.digest_of(arrays[x]) == seen
    }


def as_left_out(model: Model, checksums: Mapping[str, str], run: object) -> Arrays:
    """Return the model's own parameters of these names. Raises unless they have these checksums."""
    own = model.get_parameters(grad_only=False) if checksums else {}
    if other := [
        x for x in checksums if x not in own or _variables.digest_of(own[x]) != checksums[x]
    ]:
        raise InputError(
            f"{run} does not store its frozen parameters, and model {model.scope_name!r} has other "
            f"values for {some(other, 3)}. First load the weights that the run started from."
        )
    return {name: own[name] for name in checksums}
