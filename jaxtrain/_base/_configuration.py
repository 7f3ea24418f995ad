"""A run's configuration as JSON data, and what differs between two of them."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from jaxtrain._base._errors import InputTypeError

# Only names that both sides have are compared. Settings are read out of Flax's and Optax's objects,
# so their names may change with those libraries. Only a list of batches has a checksum.
_BEST_EFFORT = ("model.settings.", "optimizer.settings.", "batch_lists.")
_NEVER_COMPARED = ("task.notes.", "task.options.")


def plain(value: Any) -> Any:
    """Return `value` as strict JSON data. NaN and infinity become None."""
    if hasattr(value, "__array__"):
        import numpy as np  # The command line sets its process up before NumPy may start.

        value = np.asarray(value).tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(vars(value))
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputTypeError(f"config may hold only text, numbers, lists and dicts; got {value!r:.60}.")


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested dicts as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differences(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """List each setting that differs, with both of its values."""
    old, new = flatten(recorded), flatten(current)
    return [
        f"{key} was {_show(old.get(key))}, and is now {_show(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key)
        and not f"{key}.".startswith(_NEVER_COMPARED)
        and (not key.startswith(_BEST_EFFORT) or (key in old and key in new))
    ]


def _show(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else f"{text[:97]}..."
