"""Writing a file so that a failure leaves the old one whole."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from jaxtrain._core._errors import InputError, InputTypeError, StorageError

PathLike = str | os.PathLike[str]


def local_path(path: PathLike) -> Path:
    """Return `path` with `~` expanded. Raises for a URL, which `Path` would take for a folder."""
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"Expected a path; got {type(path).__name__}.")
    if "://" in str(path):
        raise InputError(f"{path}: only local paths are supported. Copy or mount it first.")
    return Path(path).expanduser()


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn a failure to write `path` into an error that names it."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"{path}: could not write ({error.strerror or error}). "
            "Check the path, its permissions and the free disk space."
        ) from error


def write_whole(path: Path, content: bytes) -> None:
    """Replace the file at `path` in one step, making its folder if need be."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
