"""Summing up code and the values that it names, so that another process can compare them.

A fingerprint is of the code as it is loaded, so it works in a notebook, and comments and neighbours
don't count. It starts with `PYTHON`, since each version of Python has its own bytecode.
"""

import datetime
import enum
import functools
import hashlib
import importlib.machinery
import importlib.util
import numbers
import pathlib
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrain._base import versions
from jaxtrain._sameness._contents import array_digest
from jaxtrain._sameness._walk import (
    FRAMEWORKS,
    IMPORTERS,
    INSTALLED,
    Holder,
    has_attribute,
    is_array,
    is_jax_array,
    is_plain,
    package_of,
    walk,
)

PYTHON = sys.implementation.cache_tag
_MOST_OWN_BYTES = 2**24
_NETWORKS = ("jaxtrain.layers.", "jaxtrain.zoo.")
_SHOWN_BY_REPR = (numbers.Number, enum.Enum, datetime.date, datetime.timedelta, re.Pattern)


def fingerprint(value: Any) -> str:
    """Return a digest of a class, a function or any other value, before any of it has run.

    It follows names into all code that is not installed, the value's own package, and jaxtrain's
    layers and networks. It imports what their functions would.
    """
    is_own = _own_modules(value)

    def follows(module: str) -> bool:
        return f"{module}.".startswith(_NETWORKS) or is_own(module)

    holders = walk([("value", [value])], follows, before_running=True)
    places: dict[int, int] = {}
    for holder in holders:
        places.setdefault(id(holder.value), len(places))

    def shown(part: Any) -> str:
        return f"{_shown(part)} {places.get(id(part))}"

    return _summed_up(_line(holder, shown) for holder in holders)


class Texts(NamedTuple):
    """The texts and paths in the user's code, any of which may name a file or a module.

    Attributes:
        folders: Those of the code's source files.
        imports_by_name: Whether the code has a call such as `import_module`.
    """

    texts: list[str]
    folders: list[pathlib.Path]
    imports_by_name: bool


def texts_of(value: Any) -> Texts:
    """Return the texts of the user's code that `fingerprint` follows."""
    holders = walk([("value", [value])], _own_modules(value), before_running=True, with_data=False)
    parts = list(_constants(part for x in holders if x.is_own for part in x.parts))
    code = [x for x in parts if isinstance(x, types.CodeType)]
    return Texts(
        sorted({str(x) for x in parts if isinstance(x, str | pathlib.PurePath)}),
        sorted({pathlib.Path(x.co_filename).parent for x in code}),
        any(IMPORTERS.intersection(x.co_names) for x in code),
    )


def source_files(module: str) -> list[pathlib.Path]:
    """Return the files of the user's top-level module or package of this name, if there is one."""
    if not module.isidentifier() or module.startswith("__") or not _is_users(module):
        return []
    spec = importlib.machinery.PathFinder.find_spec(module)
    if spec is None:
        return []
    if spec.submodule_search_locations is None:
        return [pathlib.Path(str(spec.origin))]
    folders = map(pathlib.Path, spec.submodule_search_locations)
    return sorted(file for folder in folders for file in folder.rglob("*.py"))


def own_fingerprint(
    roots: Sequence[tuple[str, Any]],
    *,
    live: Collection[Any] = (),
    stop_at: tuple[type, ...] = (),
    only_code: bool = False,
) -> str:
    """Return a digest of the user's own code among `roots`, which no upgrade of a library changes.

    It leaves out long containers and very large arrays, which are data, and with `only_code` all
    values. The other arguments are those of `walk`.
    """
    holders = walk(roots, _is_users, live=live, stop_at=stop_at, with_data=False)
    own = [x for x in holders if x.is_own and not _is_very_large(x.value)]
    if only_code:
        own = [x for x in own if "__code__" in x.keys]
    return _summed_up(sorted({_line(holder, _shown) for holder in own}))


@functools.cache
def libraries_fingerprint() -> str:
    """Return a digest of the libraries' versions, and of jaxtrain's source between its releases."""
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    sources = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    return _summed_up([repr(versions()), *sources])


def _own_modules(value: Any) -> Callable[[str], bool]:
    """Return a test for the user's modules, which those of the value's own package also pass."""
    own = package_of(getattr(value, "__module__", None))
    is_library = own in FRAMEWORKS or own in sys.stdlib_module_names
    return lambda module: (package_of(module) == own and not is_library) or _is_users(module)


def _constants(parts: Iterable[Any]) -> Iterator[Any]:
    for part in parts:
        yield part
        if isinstance(part, types.CodeType):
            yield from _constants(part.co_consts)
        elif type(part) is tuple:
            yield from _constants(part)


def _is_users(module: str) -> bool:
    """Say whether a module is neither installed nor part of jaxtrain, without importing it."""
    package = package_of(module)
    if package in FRAMEWORKS or package in sys.builtin_module_names:
        return False
    if package in sys.modules:
        loaded = vars(sys.modules[package])
        place = loaded.get("__file__") or next(iter(loaded.get("__path__", ())), "")
    elif spec := importlib.util.find_spec(package):
        place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    else:
        place = ""
    # A script that is started with `python -m`, or by a tool, is the user's wherever it is.
    return package == "__main__" or not place.startswith(INSTALLED)


def _is_very_large(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes > _MOST_OWN_BYTES


def _line(holder: Holder, shown: Callable[[Any], str]) -> str:
    if is_array(holder.value):
        return array_digest(holder.value)
    parts = [shown(part) for part in holder.parts]
    if isinstance(holder.value, set | frozenset):
        parts.sort()
    names = [key for key in holder.keys if isinstance(key, str)]
    return repr((names, parts))


def _shown(value: Any) -> str:
    """Describe a part by itself. What it holds has lines of its own."""
    if isinstance(value, types.CodeType):
        arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        constants = [_shown(constant) for constant in value.co_consts]
        return repr((value.co_code, value.co_exceptiontable, value.co_names, arguments, constants))
    if is_plain(value) or isinstance(value, _SHOWN_BY_REPR):
        return repr(value)
    if isinstance(value, frozenset):
        return repr(sorted(map(_shown, value)))
    if isinstance(value, pathlib.PurePath):  # Its folder may differ from machine to machine.
        return value.name
    if is_jax_array(value):
        return array_digest(value)
    if (callable(value) or isinstance(value, types.ModuleType)) and has_attribute(
        value, "__name__"
    ):
        return str(value.__name__)
    return type(value).__name__


def _summed_up(lines: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for line in lines:
        digest.update(f"{line!a}\n".encode())
    return f"{PYTHON}-{digest.hexdigest()[:32]}"
