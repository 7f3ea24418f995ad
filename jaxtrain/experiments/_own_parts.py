"""A forecaster's or a recogniser's own parts within a task, which holds only JSON data.

A part that can be imported is stored by its path, so any process can make it again. Another, such
as an Optax optimiser or a lambda, is kept in this process, and the task has only its fingerprint.
"""

import os
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from jaxtrain._base import InputError, as_part, describe_part
from jaxtrain._sameness import code_of
from jaxtrain.experiments._specs import path_of
from jaxtrain.forecast import FUNCTIONS

_DESCRIBED = ("head", "transforms")
PARTS = (*_DESCRIBED, "optimizer", "augment", *FUNCTIONS)
_KEPT = "kept in its process"
_kept: dict[str, Any] = {}


def store_parts(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return options of a job's `train` with their parts as JSON data."""
    return _mapped(_stored, options)


def restore_parts(options: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `store_parts`, and import what is named by its path. Raises for what is not here."""
    return _mapped(_restored, options)


def parts_here(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each part that is not kept in another process, with a name for its place."""
    for name in PARTS:
        for number, stored in enumerate(_each(options.get(name)), start=1):
            if _is_kept(stored) and stored[_KEPT] not in _kept:
                continue
            part = _restored(name, stored)
            if not isinstance(part, str | bool | None):
                yield f"{name} {number}", part


def check_parts_here(data: Any) -> None:
    """Raise if anything within a task's data is kept in another process."""
    if _is_kept(data):
        _restored(data["option"], data)
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            check_parts_here(item)


def has_its_parts(options: Mapping[str, Any]) -> bool:
    try:
        check_parts_here(dict(options))
    except InputError:
        return False
    return True


def label_of(name: str, value: Any) -> str:
    """Return an option's value as a model's label shows it."""
    if name not in PARTS or isinstance(value, str | bool | None):
        return str(value)
    if isinstance(value, list | tuple) and name == "transforms":
        return ",".join(label_of(name, each) for each in value)
    if hasattr(value, "__name__"):
        return str(value.__name__)
    if name not in _DESCRIBED:
        return "own"
    part = as_part(value)
    fields = describe_part(part)["fields"]
    shown = [f"{key}={x}" for key, x in fields.items() if isinstance(x, str | int | float)]
    return f"{type(part).__name__}({','.join(shown)})".removesuffix("()")


def _mapped(function: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    mapped = dict(options)
    for name in PARTS:
        if options.get(name) is None:
            continue
        if name == "transforms":
            mapped[name] = [function(name, each) for each in _each(options[name])]
        else:
            mapped[name] = function(name, options[name])
    return mapped


def _each(value: Any) -> list[Any]:
    """An Optax optimiser is a named tuple, and one part."""
    return list(value) if type(value) in (list, tuple) else [value]


def _stored(name: str, part: Any) -> Any:
    if isinstance(part, str | int | float | dict | list | os.PathLike | None):
        return part
    if name in _DESCRIBED:
        part = as_part(part)
        if path_of(type(part)):
            return describe_part(part)
    elif path_of(part):
        return path_of(part)
    fingerprint = code_of(part).fingerprint
    _kept[fingerprint] = part
    return {"option": name, _KEPT: fingerprint}


def _restored(name: str, stored: Any) -> Any:
    if _is_kept(stored):
        if stored[_KEPT] not in _kept:
            raise InputError(
                f"its {name} can't be imported, so only the process that made it can train with "
                "it. Use no other workers, or define it at the top level of a module, and give it "
                f'as {name}="package.module:name".'
            )
        return _kept[stored[_KEPT]]
    is_a_path = isinstance(stored, str) and ":" in stored
    if name in _DESCRIBED:
        return as_part(stored) if is_a_path or isinstance(stored, dict) else stored
    if not is_a_path:
        return stored
    try:
        return pkgutil.resolve_name(stored)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Can't import the {name} {stored} ({error}). Put its module on the Python path. What "
            "a notebook defines is known only in its own process, so use no other workers there."
        ) from error


def _is_kept(stored: Any) -> bool:
    return isinstance(stored, dict) and _KEPT in stored
