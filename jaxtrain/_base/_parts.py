"""Storing a user's part, such as a head or a transform, as its class's name and its fields."""

import dataclasses
import inspect
import math
import pkgutil
import weakref
from typing import Any

from jaxtrain._base._errors import InputError, InputTypeError

# Classes and functions that no import reaches, as those of a notebook's cell or inside a function.
_SEEN: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def describe_part(part: Any) -> dict[str, Any]:
    """Return JSON data from which `restore_part` makes an equal object."""
    if dataclasses.is_dataclass(part):
        fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    else:
        fields = vars(part)
    name = type(part).__name__
    stored = {key: _stored(value, f"{name}.{key}") for key, value in fields.items()}
    return {"class": path_of(type(part)), "fields": stored}


def restore_part(description: dict[str, Any]) -> Any:
    """Return the object that `describe_part` described. Its constructor is not called again."""
    part = object.__new__(_find(description["class"]))
    for name, value in description["fields"].items():
        object.__setattr__(part, name, _restored(value))
    return part


def as_part(given: Any) -> Any:
    """Return a part that is given as itself, its class, `"package.module:Class"` or described."""
    if isinstance(given, dict) and given.keys() == {"class", "fields"}:
        return restore_part(given)
    if isinstance(given, str):
        given = _find(given)
    return given() if isinstance(given, type) else given


def path_of(definition: Any) -> str:
    module = definition.__module__
    if module.startswith("jaxtrain."):  # Its files may move, but its package goes on offering it.
        module = ".".join(module.split(".")[:2])
    path = f"{module}:{definition.__qualname__}"
    _SEEN[path] = definition
    return path


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        if path in _SEEN:
            return _SEEN[path]
        raise InputError(
            f"Can't import {path} ({error}). Name it as package.module:Class, and put its module "
            "on the Python path. If a script or notebook defines it, run that definition first."
        ) from error


def _stored(value: Any, place: str) -> Any:
    """Return a field as JSON data. What JSON lacks becomes a dict whose `kind` says what it is."""
    import numpy as np  # The command line sets its process up before NumPy may start.

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"kind": "float", "value": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value) is list:
        return [_stored(item, place) for item in value]
    if type(value) is tuple:
        return {"kind": "tuple", "value": _stored(list(value), place)}
    if type(value) is dict:
        if "kind" not in value and all(isinstance(key, str) for key in value):
            return {key: _stored(item, place) for key, item in value.items()}
        return {"kind": "dict", "value": _stored(list(map(list, value.items())), place)}
    if hasattr(value, "__array_namespace__") or isinstance(value, np.ndarray):
        array = np.asarray(value)
        if array.dtype.kind in "biufU":
            items = _stored(array.ravel().tolist(), place)
            shape = list(array.shape)
            return {"kind": "array", "value": items, "dtype": array.dtype.str, "shape": shape}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {"kind": "part", "value": describe_part(value)}
    if inspect.isfunction(value) and "<" not in value.__qualname__:
        return {"kind": "function", "value": f"{value.__module__}:{value.__qualname__}"}
    raise InputTypeError(
        f"{place} holds {value!r:.60}, which a run can't store. Keep only numbers, text, arrays, "
        "dataclasses and top-level functions in its fields, or lists, tuples and dicts of those."
    )


def _restored(value: Any) -> Any:
    import numpy as np

    if isinstance(value, list):
        return [_restored(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "kind" not in value:
        return {key: _restored(item) for key, item in value.items()}
    kind, content = value["kind"], value["value"]
    if kind == "part":
        return restore_part(content)
    if kind == "array":
        return np.array(_restored(content), value["dtype"]).reshape(value["shape"])
    makers: dict[str, Any] = {"float": float, "tuple": tuple, "dict": dict, "function": _find}
    return makers[kind](_restored(content))
