"""Telling whether a network has been edited."""

import hashlib
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = (type(None), int, float, complex, str, bytes, range, type(...))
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
            for item in value:
                yield from self.parts(item)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            yield from self.parts(self._inside(value))

    def _inside(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(value)
        if isinstance(value, Mapping):
            return tuple(value.items())
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, property):
            return (value.fget,)
        for name in ("__wrapped__", "__func__", "func"):  # Decorated, bound or partly applied.
            if (inner := getattr(value, name, None)) is not None and not inspect.ismodule(value):
                return inner, getattr(value, "args", None), getattr(value, "keywords", None)
        if not self._is_followed(value):
            if hasattr(value, "__array__") and not isinstance(value, type):
                return np.asarray(value).tobytes()
            return getattr(value, "__name__", type(value).__name__)
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            own = {name: x for name, x in vars(value).items() if _is_written(name, x)}
            return own, value.__bases__
        return None if inspect.ismodule(value) else (type(value), getattr(value, "__dict__", None))

    def _of_function(self, function: types.FunctionType) -> Any:
        names = sorted(_names_in(function.__code__))
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        used += [cell.cell_contents for cell in function.__closure__ or ()]
        for module in used:  # It grows, as `package.module.helper` is followed.
            if inspect.ismodule(module) and self._is_followed(module):
                found = [vars(module)[name] for name in names if name in vars(module)]
                used += [x for x in found if not any(x is other for other in used)]
        return function.__code__, function.__defaults__, function.__kwdefaults__, used

    def _is_followed(self, value: Any) -> bool:
        name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        if not isinstance(name, str) or name in sys.builtin_module_names:
            return False
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return name.partition(".")[0] in self._packages or not file.startswith(_INSTALLED)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_written(name: str, value: Any) -> bool:
    """Leave out what Python and Flax add to a class."""
    return inspect.isfunction(value) or not name.startswith(("__", "_abc_", "_pytree_", "_object_"))
