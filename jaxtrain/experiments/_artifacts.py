"""The file formats of artifacts. None of them can hold code."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain._base import InputError, InputTypeError

_TEXT = (".txt", ".csv", ".md", ".html", ".yaml", ".svg", ".log")


def to_json(value: Any) -> bytes:
    def convert(odd: Any) -> Any:
        if isinstance(odd, Mapping):
            return dict(odd)
        if hasattr(odd, "__array__"):
            return np.asarray(odd).tolist()
        raise InputTypeError(f"Only text, numbers, lists and dicts can be stored; got {odd!r:.60}.")

    return json.dumps(value, indent=1, default=convert).encode()


def encode(name: str, value: Any) -> tuple[str, bytes]:
    """Return the file's name, with the suffix that suits `value` if it had none, and its bytes."""
    buffer, kind = io.BytesIO(), type(value).__module__.partition(".")[0]
    if isinstance(value, bytes):
        return name, value
    if isinstance(value, str):
        suffix, content = Path(name).suffix if name.endswith(_TEXT) else ".txt", value.encode()
    elif kind == "pandas":
        frame = value.to_frame(value.name or "value") if value.ndim == 1 else value
        frame.rename(columns=str).to_parquet(buffer)
        suffix, content = ".parquet", buffer.getvalue()
    elif kind == "matplotlib":
        value.savefig(buffer, format="png", dpi=120)
        suffix, content = ".png", buffer.getvalue()
    elif np.ndim(value if hasattr(value, "__array__") else 0):
        try:
            np.save(buffer, np.asarray(value), allow_pickle=False)
        except ValueError:
            raise InputError(f"Artifact {name!r} is an array of objects. Use a frame.") from None
        suffix, content = ".npy", buffer.getvalue()
    else:
        suffix, content = ".json", to_json(value)
    return name.removesuffix(suffix) + suffix, content


def decode(path: Path) -> Any:
    if path.suffix == ".parquet":
        import pandas as pd

        return pd.read_parquet(path)
    if path.suffix == ".npy":
        return np.load(path, allow_pickle=False)
    content = path.read_bytes()
    if path.suffix == ".json":
        return json.loads(content)
    return content.decode() if path.suffix in _TEXT else content
