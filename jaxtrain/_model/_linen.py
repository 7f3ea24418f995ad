"""A Linen module behind the NNX interface.

Flax's own `ToNNX` replaces its variables at each call, which would cut shallow copies loose, and
its `eval()` does not reach a Linen `train` argument.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import linen, nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxtrain._base import InputError
from jaxtrain._model._variables import RecurrentState, RowMask

_TYPES: dict[str, type[nnx.Variable]] = {
    "params": nnx.Param,
    "batch_stats": nnx.BatchStat,
    "cache": nnx.Cache,
    "recurrent": RecurrentState,
}
# Each argument that sets a Linen module's mode, and its value in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class _Submodule(nnx.Module):
    """Holds the variables of one Linen submodule."""


class LinenModule(nnx.Module):
    """Owns a Linen module's variables, under their Linen paths, and applies the module to them."""

    def __init__(self, module: linen.Module, example_inputs: tuple, seed: int) -> None:
        self.linen_module = module
        self.linen_rngs = nnx.Rngs(seed)
        self.row_mask = RowMask()
        # None until train() or eval() is called: the Linen module's own defaults then hold.
        self.deterministic: bool | None = None
        self.dtype: Any = None

        mode: Any = _mode(module.__call__, example_inputs, {}, training=False)
        sown: set[tuple[str, ...]] = set()
        with linen.intercept_methods(partial(_note_sown, sown)):
            annotated = module.init(jax.random.key(seed), *example_inputs, **mode)
        initial, boxes = linen.meta.unbox(annotated), flatten_dict(annotated)
        self.linen_sown = tuple(sorted(sown))
        places = []
        for (collection, *path), value in flatten_dict(initial).items():
            # A sown array keeps its place, unused, since saved parameters may have it.
            if (collection, *path) in sown and isinstance(value, tuple):
                continue
            variable = _TYPES.get(collection, nnx.Variable)(value)
            if isinstance(box := boxes.get((collection, *path)), linen.Partitioned):
                variable.set_metadata(out_sharding=box.names, eager_sharding=False)
            if isinstance(variable, RecurrentState):
                variable.set_value(variable.zeros())
            places.append(((collection, *path), self._attach(path, variable)))
        self.linen_places = tuple(places)

    def __call__(
        self, *args: Any, method: str = "__call__", mutable: Any = (), **kwargs: Any
    ) -> Any:
        """With `mutable`, return the output and what was sown in those collections."""
        training = None if self.deterministic is None else not self.deterministic
        kwargs |= _mode(getattr(self.linen_module, method), args, kwargs, training=training)
        wanted = {mutable} if isinstance(mutable, str) else set(mutable)
        variables = {x: self._find(at) for x, at in self.linen_places if x not in self.linen_sown}
        before = {path: variable.get_value() for path, variable in variables.items()}
        with linen.intercept_methods(partial(_compute_in, self.dtype)):
            output, after = self.linen_module.apply(
                unflatten_dict(before),
                *args,
                method=method,
                rngs={"params": self.linen_rngs()},  # Linen derives every other stream from this.
                mutable=sorted(({path[0] for path in before} | wanted) - {"params"}),
                **kwargs,
            )
        for path, value in flatten_dict(after).items():
            if path in variables and value is not before[path]:
                variables[path].set_value(value)
        if wanted:
            return output, {name: found for name, found in after.items() if name in wanted}
        return output

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("linen_module")
        if not hasattr(linen.Module, name) and callable(getattr(type(module), name, None)):
            return partial(self, method=name)
        raise AttributeError(f"{type(module).__name__} has no attribute {name!r}")

    def _attach(self, path: list[str], variable: nnx.Variable) -> tuple[str, ...]:
        """Store a variable at its Linen path, with `_` added to any name that is taken."""
        node: Any = self
        place = []
        for depth, name in enumerate(path, start=1):
            last = depth == len(path)
            while hasattr(type(node), name) or name in vars(node):
                if not last and isinstance(vars(node).get(name), _Submodule):
                    break
                name += "_"
            else:
                setattr(node, name, variable if last else _Submodule())
            node = getattr(node, name)
            place.append(name)
        return tuple(place)

    def _find(self, place: tuple[str, ...]) -> nnx.Variable:
        node: Any = self
        for name in place:
            node = getattr(node, name)
        return node


def _compute_in(dtype: Any, call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    """Give `dtype` to each layer that has none. Other code gets its inputs as they are."""
    if dtype is not None and getattr(context.module, "dtype", dtype) is None:
        object.__setattr__(context.module, "dtype", dtype)  # It is a copy, made for this call.
    return call(*args, **kwargs)


def _note_sown(sown: set, call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    """Collect the paths of sown values, which are results of one call and not state."""
    module = context.module

    def sow(col: str, name: str, *more: Any, **options: Any) -> bool:
        sown.add((col, *module.path, name))
        return type(module).sow(module, col, name, *more, **options)

    if module.scope is not None:
        object.__setattr__(module, "sow", sow)
    return call(*args, **kwargs)


def _mode(method: Callable, args: tuple, kwargs: dict, *, training: bool | None) -> dict[str, bool]:
    """Return the mode arguments that `method` takes and the caller left out."""
    signature = inspect.signature(method)
    try:
        given = signature.bind_partial(*args, **kwargs).arguments
    except TypeError as error:
        raise InputError(f"The inputs do not fit the Linen module's {signature}: {error}") from None
    return {
        name: _MODE_ARGUMENTS[name] == bool(training)
        for name, parameter in signature.parameters.items()
        if name in _MODE_ARGUMENTS
        and name not in given
        and (training is not None or parameter.default is parameter.empty)
    }
