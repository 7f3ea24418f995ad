"""The files of a run folder, which may be in a bucket. All of them go through `etils.epath`.

A bucket can neither append to a file nor rename one, but a file appears there whole or not at all.
"""

import contextlib
import importlib.util
import math
import time
from collections.abc import Iterator

from etils import epath

from jaxtrain._base import PathLike, StorageError, local_path, missing_extra, writing

_SECONDS_BETWEEN_REWRITES = 10.0
_BUCKET_CLIENTS = ("gcsfs", "tensorflow")


def is_bucket(path: PathLike) -> bool:
    return str(path).startswith("gs://")


def run_path(path: PathLike) -> epath.Path:
    """Return an absolute path, or a bucket's."""
    if not str(path).startswith("gs://"):
        return epath.Path(local_path(path).absolute())
    if not any(map(importlib.util.find_spec, _BUCKET_CLIENTS)):
        raise missing_extra(f"Using {path}", "gcs")
    return epath.Path(path)


def exists(path: epath.Path) -> bool:
    """This is the first contact with a bucket, so it is where a wrong one is explained."""
    try:
        return path.exists()
    except Exception as error:  # A bucket's client has errors of its own.
        raise StorageError(
            f"{path} can't be reached ({error!s:.200}). Check its name, and your access to it."
        ) from error


def children(folder: epath.Path) -> list[epath.Path]:
    """List a folder, which may be missing. Unlike `glob`, this allows brackets in its name."""
    try:
        return sorted(path for path in folder.iterdir() if path.name)
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_file(path: epath.Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StorageError(f"{path}: could not read ({error.strerror or error}).") from error


def write_file(path: epath.Path, content: bytes) -> None:
    """Replace a file so that a failure leaves the old one whole."""
    with _writing(path):
        if is_bucket(path):
            path.write_bytes(content)
            return
        partial = path.parent / f".{path.name}.partial"
        try:
            partial.write_bytes(content)
            partial.replace(path)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise


class GrowingFile:
    """A log. In a bucket it is written anew, and so only every few seconds."""

    def __init__(self, path: epath.Path, content: bytes = b"") -> None:
        self._path, self._content = path, bytearray(content)
        self._written_at, self._is_behind = -math.inf, False
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content)

    def add(self, content: bytes) -> None:
        if not is_bucket(self._path):
            with _writing(self._path), self._path.open("ab") as file:
                file.write(content)
            return
        self._content += content
        self._is_behind = True
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_REWRITES:
            self.close()

    def close(self) -> None:
        if self._is_behind:
            write_file(self._path, bytes(self._content))
            self._written_at, self._is_behind = time.monotonic(), False


@contextlib.contextmanager
def _writing(path: epath.Path) -> Iterator[None]:
    with writing(path):
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) or not is_bucket(path):
                raise
            raise OSError(str(error)) from error  # A bucket's client has errors of its own.
