"""The files of a run folder, which may be in a bucket. All of them go through `etils.epath`.

A bucket can neither append to a file nor rename one, but a file appears there whole or not at all.
"""

import concurrent.futures
import contextlib
import functools
import importlib.util
import math
import os
import time
from collections.abc import Callable, Iterator

from etils import epath

from jaxtrain._base import JaxtrainError, PathLike, StorageError, local_path, missing_extra, writing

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
    with _reaching(path):
        return path.exists()


def children(folder: epath.Path) -> list[epath.Path]:
    """List a folder, which may be missing. Unlike `glob`, this allows brackets in its name."""
    try:
        return sorted(path for path in folder.iterdir() if path.name)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except Exception:
        # TensorFlow's error is the same for a missing folder and for one that it could not ask for.
        if is_bucket(folder) and not exists(folder):
            return []
        with _reaching(folder):
            raise


def read_file(path: epath.Path) -> bytes:
    try:
        with as_os_errors(path):
            return path.read_bytes()
    except OSError as error:
        raise StorageError(f"{path}: could not read ({error.strerror or error}).") from error


def write_file(path: epath.Path, content: bytes) -> None:
    """Replace a file so that a failure leaves the old one whole."""
    with changing(path):
        if is_bucket(path):
            path.write_bytes(bytes(content))  # Not every client takes a mapped file.
            return
        partial = path.parent / f".{path.name}.partial"
        try:
            partial.write_bytes(content)
            partial.replace(path)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise


def copy_file(source: epath.Path, target: epath.Path) -> None:
    """Where it can, this makes a hard link, which takes no time and no space."""
    with changing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
    if not is_bucket(source):
        with contextlib.suppress(OSError):
            return os.link(source, target)
    return write_file(target, read_file(source))


def remove_if_empty(folder: epath.Path) -> None:
    with contextlib.suppress(OSError, ValueError), as_os_errors(folder):
        folder.rmdir()


class Uploads:
    """Writes to a bucket in a thread, one thing at a time, since each request stalls the steps."""

    def __init__(self) -> None:
        self._last: concurrent.futures.Future | None = None

    def start(self, upload: Callable[[], object]) -> None:
        self.wait()
        thread = concurrent.futures.ThreadPoolExecutor(1, "jaxtrain-upload")
        self._last = thread.submit(upload)
        thread.shutdown(wait=False)

    def is_busy(self) -> bool:
        """Raises if the last one failed."""
        if self._last is not None and not self._last.done():
            return True
        self.wait()
        return False

    def wait(self) -> None:
        """Raises if the last one failed."""
        last, self._last = self._last, None
        if last is not None:
            last.result()


class GrowingFile:
    """A log. In a bucket it is written anew, and so only every few seconds."""

    def __init__(self, path: epath.Path, content: bytes = b"") -> None:
        self._path, self._content = path, bytearray(content)
        self._written_at, self._is_behind = -math.inf, False
        self._uploads = Uploads()
        with changing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content)

    def add(self, content: bytes) -> None:
        if not is_bucket(self._path):
            with changing(self._path), self._path.open("ab") as file:
                file.write(content)
            return
        self._content += content
        self._is_behind = True
        is_due = time.monotonic() - self._written_at >= _SECONDS_BETWEEN_REWRITES
        if is_due and not self._uploads.is_busy():
            self._uploads.start(functools.partial(write_file, self._path, bytes(self._content)))
            self._written_at, self._is_behind = time.monotonic(), False

    def close(self) -> None:
        self._uploads.wait()
        if self._is_behind:
            write_file(self._path, bytes(self._content))
            self._is_behind = False


@contextlib.contextmanager
def as_os_errors(path: PathLike) -> Iterator[None]:
    """A bucket's client has errors of its own. Where TensorFlow is installed, it is the client."""
    try:
        yield
    except (OSError, JaxtrainError):
        raise
    except Exception as error:
        if not is_bucket(path):
            raise
        raise OSError(f"{error!s:.200}") from error


@contextlib.contextmanager
def changing(path: PathLike) -> Iterator[None]:
    """Turn a failure to write or delete `path` into an error that names it."""
    with writing(path), as_os_errors(path):
        yield


@contextlib.contextmanager
def _reaching(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A bucket's client has errors of its own.
        raise StorageError(
            f"{path} can't be reached ({error!s:.200}). Check its name, and your access to it."
        ) from error
