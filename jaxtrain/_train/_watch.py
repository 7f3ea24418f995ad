"""Noticing when something that a compiled function has read is changed.

JAX compiles a module's attributes, and an objective's globals and closure, into the program. A
`Watch` lists them, and can tell in microseconds whether any has since been replaced.
"""

import functools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from flax import nnx

from jaxtrain._model import Model

_LIBRARIES = {*sys.stdlib_module_names, "jax", "jaxlib", "flax", "optax", "numpy", "jaxtrain"}
# A longer list or dict is taken to be data. Of a larger NumPy array, only a sample is compared.
_MOST_ITEMS, _MOST_BYTES = 256, 2**18
_MOST_DEPTH = 24

Reader = Callable[[], Any]


class Watch:
    """Follows all that can be reached from `roots`, apart from the `live` variables' values.

    Attributes:
        variables: The Flax variables that were reached, each with the first name that led to it.
    """

    def __init__(
        self, roots: Sequence[tuple[str, Any]], live: Collection[nnx.Variable] = ()
    ) -> None:
        self._live = set(map(id, live))
        self._names: set[str] = {"__call__"}  # Those that the code mentions.
        known = 0
        while known < len(self._names):  # A function that is found may lead to more attributes.
            known = len(self._names)
            self._seen: dict[int, Any] = {}
            self._readers: dict[Reader, str] = {}
            self._lengths: list[tuple[str, Any, int]] = []
            self._arrays: list[tuple[str, np.ndarray, bytes]] = []
            self.variables: list[tuple[str, nnx.Variable]] = []
            for name, root in roots:
                self._visit(root, name, 0)
        self._values = [read() for read in self._readers]

    def changed(self) -> str | None:
        """Return the name of something that has changed, if anything has."""
        if not all(map(operator.is_, map(operator.call, self._readers), self._values)):
            for (read, name), old in zip(self._readers.items(), self._values, strict=True):
                new = read()
                is_same_number = type(new) in (int, float) and type(new) is type(old) and new == old
                if new is not old and not is_same_number:
                    return name
        for name, container, length in self._lengths:
            if len(container) != length:
                return name
        return next(iter(self.edited_arrays()), None)

    def edited_arrays(self) -> dict[str, np.ndarray]:
        """Return the NumPy arrays that have been written into."""
        return {name: array for name, array, sample in self._arrays if _sample(array) != sample}

    def _visit(self, value: Any, name: str, depth: int) -> None:
        if id(value) in self._seen or depth > _MOST_DEPTH or isinstance(value, Model):
            return
        self._seen[id(value)] = value
        if isinstance(value, list | dict | set):
            self._lengths.append((name, value, len(value)))
        if isinstance(value, np.ndarray):
            self._arrays.append((name, value, _sample(value)))
        elif isinstance(value, nnx.Variable):
            self.variables.append((name, value))
            self._readers[partial(value.has_metadata, "frozen")] = name
            if id(value) not in self._live:
                self._readers[value.get_raw_value] = name
        else:
            for part, reader in self._parts(value, name):
                self._readers[reader] = part
                self._visit(reader(), part, depth + (not isinstance(value, nnx.Module)))

    def _parts(self, value: Any, name: str) -> Iterator[tuple[str, Reader]]:
        if isinstance(value, types.FunctionType):
            yield from self._parts_of_function(value)
        elif isinstance(value, types.MethodType):
            yield from ((name, partial(getattr, value, x)) for x in ("__func__", "__self__"))
        elif isinstance(value, functools.partial):
            yield from ((name, partial(getattr, value, x)) for x in ("func", "args", "keywords"))
        elif isinstance(value, dict) and len(value) <= _MOST_ITEMS:
            yield from ((f"{name}[{key!r}]", partial(value.get, key)) for key in list(value))
        elif isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
            yield from ((f"{name}[{i}]", partial(_item, value, i)) for i in range(len(value)))
        elif isinstance(value, property):
            yield name, partial(getattr, value, "fget")
        elif hasattr(value, "__dict__"):
            yield from self._parts_of_object(value, name)
        elif not _is_library(type(value).__module__):
            slots = [x for x in getattr(value, "__slots__", ()) if x in self._names]
            yield from ((f"{name}.{x}", partial(getattr, value, x, None)) for x in slots)

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[tuple[str, Reader]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield name, partial(_content, cell)
        if not _is_library(function.__module__):
            mentioned = _names_in(code)
            self._names |= mentioned
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                yield function.__name__, partial(getattr, function, part)
            for name in sorted(mentioned & function.__globals__.keys()):
                yield name, partial(function.__globals__.get, name)

    def _parts_of_object(self, value: Any, name: str) -> Iterator[tuple[str, Reader]]:
        if isinstance(value, types.ModuleType) and _is_library(value.__name__):
            return
        classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
        holders = [vars(each) for each in classes if not _is_library(each.__module__)]
        for attributes in holders if isinstance(value, type) else [vars(value), *holders]:
            # A Flax layer's own code is not read, so any of its attributes may matter.
            takes_all = isinstance(value, nnx.Pytree) and isinstance(attributes, dict)
            for key in list(attributes):
                if key in self._names or (takes_all and not key.startswith("_pytree")):
                    yield f"{name}.{key}", partial(attributes.get, key)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _sample(array: np.ndarray) -> bytes:
    if array.nbytes <= _MOST_BYTES:
        return array.tobytes()
    return array.flat[:: array.size // _MOST_ITEMS | 1].tobytes()


def _item(items: Any, index: int) -> Any:
    return items[index] if index < len(items) else None


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is not assigned yet.
        return None
