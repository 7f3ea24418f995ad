"""Telling whether a network has been edited."""

import argparse
import contextlib
import dataclasses
import hashlib
import inspect
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
_PLAIN = (type(None), int, float, complex, str, bytes, range, type(...))
# Where an object keeps the function that it decorates, binds or partly applies, or its derivatives.
_WRAPPED = ("__wrapped__", "__func__", "func", "args", "keywords", "fwd", "bwd", "jvp")
PYTHON = sys.implementation.cache_tag


def fingerprint(network: type) -> str:
    """Return a digest of the code that a network can run, and of the constants that it names.

    It follows names into the network's own package, jaxtrain, and all code that is not installed.
    It is of the code as loaded, so it works in a notebook, and comments and neighbours don't count.
    Each version of Python has its own.
    """
    walk = _Walk({"jaxtrain", network.__module__.partition(".")[0]})
    digest = hashlib.sha256("\0".join(walk.parts(network)).encode(errors="replace"))
    return f"{PYTHON}-{digest.hexdigest()[:16]}"


class _Walk:
    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        self._seen: dict[int, Any] = {}  # Keeping the objects keeps their ids apart.

    def parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, set | frozenset):
            yield from sorted("".join(self.parts(item)) for item in value)
        elif isinstance(value, tuple):
            yield f"{len(value)} items"
            for item in value:
                yield from self.parts(item)
        elif id(value) in self._seen:
            yield _name_of(value)
        else:
            self._seen[id(value)] = value
            yield from self.parts(self._inside(value))

    def _inside(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(value)
        if isinstance(value, Mapping):
            return tuple(value.items())
        if isinstance(value, slice):
            return value.start, value.stop, value.step
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, type) and self._is_followed(value.__module__):
            own = {name: x for name, x in vars(value).items() if _is_written(name, x)}
            return own, value.__bases__
        if isinstance(value, type | types.ModuleType):
            return value.__name__
        return self._of_object(value)

    def _of_object(self, value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return type(value), [getattr(value, x.name, None) for x in dataclasses.fields(value)]
        is_namespace = isinstance(value, types.SimpleNamespace | argparse.Namespace)
        if is_namespace or self._is_followed(type(value).__module__):
            return type(value), getattr(value, "__dict__", None)
        if hasattr(value, "__array__"):
            return _of_array(value)
        # The rest of a library's object may be state, such as a cache or a logger's level.
        return _name_of(value), [getattr(value, name, None) for name in _WRAPPED]

    def _of_function(self, function: types.FunctionType) -> Any:
        enclosed = list(_enclosed_by(function))
        # A decorator gives its wrapper the `__module__` of what it wraps, but not its globals.
        if not self._is_followed(function.__globals__.get("__name__")):
            # Such as an initialiser's scale. What else a library encloses may be state.
            settings = [x for x in enclosed if isinstance(x, _PLAIN) or inspect.isfunction(x)]
            return function.__name__, settings, getattr(function, "__wrapped__", None)
        names = sorted(_names_in(function.__code__))
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        used += enclosed
        for module in used:  # It grows, as `package.module.helper` is followed.
            if inspect.ismodule(module) and self._is_followed(module.__name__):
                found = [vars(module)[name] for name in names if name in vars(module)]
                used += [x for x in found if not any(x is other for other in used)]
        return function.__code__, function.__defaults__, function.__kwdefaults__, used

    def _is_followed(self, module: str | None) -> bool:
        if not isinstance(module, str) or module in sys.builtin_module_names:
            return False
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        return module.partition(".")[0] in self._packages or not file.startswith(_INSTALLED)


def _name_of(value: Any) -> str:
    return (
        value.__name__ if callable(value) and hasattr(value, "__name__") else type(value).__name__
    )


def _of_array(value: Any) -> Any:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.dtype.hasobject:  # Its bytes are addresses.
        return array.tolist()
    return array.shape, array.dtype.name, array.tobytes()


def _enclosed_by(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable was never set.
            yield cell.cell_contents


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_written(name: str, value: Any) -> bool:
    """Leave out what Python and Flax add to a class."""
    return inspect.isfunction(value) or not name.startswith(("__", "_abc_", "_pytree_", "_object_"))
