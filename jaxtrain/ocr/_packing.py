"""A recogniser in one file, as MessagePack: its recipe, its learnt lines and its arrays."""

import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import serialization

from jaxtrain._base import InputError, plain, writing
from jaxtrain._model import assign
from jaxtrain._parallel import DeviceChoice, is_split, whole_array
from jaxtrain._run import Learnt
from jaxtrain.ocr._network_files import NetworkFiles
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._recognizer import Recognizer


def to_bytes(recognizer: Recognizer) -> Any:
    """Return the file's content. That of a sharded network is a view of a temporary file."""
    arrays = recognizer.model.get_parameters(grad_only=False)
    recipe = plain(recognizer._recipe.to_config())
    notes = {"recipe": recipe, "learnt": recognizer._learnt.as_data()}
    pack = serialization.msgpack_serialize
    if not any(map(is_split, arrays.values())):
        return pack(notes | {"arrays": {name: np.asarray(x) for name, x in arrays.items()}})
    # The same content, but it goes to disk one array at a time, and waits there.
    with writing(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
        file.write(_start_of_a_map(len(notes) + 1))
        file.writelines(pack(key) + pack(value) for key, value in notes.items())
        file.write(pack("arrays") + _start_of_a_map(len(arrays)))
        file.writelines(pack(name) + pack(whole_array(x)) for name, x in arrays.items())
        file.flush()
        return np.memmap(file, mode="r").data


def _start_of_a_map(entries: int) -> bytes:
    """In MessagePack, each key and its value follow this."""
    return b"\xdf" + entries.to_bytes(4)


def from_bytes(
    stored: bytes,
    *,
    source: str,
    mend: str,
    devices: DeviceChoice,
    shard: bool,
    files: NetworkFiles | None = None,
) -> Recognizer:
    """Return the recogniser. If it is damaged, the error names its `source` and the `mend`."""
    try:
        content: Mapping[str, Any] = serialization.msgpack_restore(stored)
        recipe, arrays = Recipe.from_config(content["recipe"], files), content["arrays"]
        learnt = Learnt.from_data(content["learnt"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{source} is damaged ({error}). {mend}") from error
    recognizer = Recognizer(recipe, devices=devices, shard=shard)
    assign(recognizer.model, arrays, source=source)
    recognizer._learnt = learnt
    return recognizer
