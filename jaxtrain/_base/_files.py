"""Writing a file so that a failure leaves the old one whole."""

import contextlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxtrain._base._errors import InputError, InputTypeError, StorageError

PathLike = str | os.PathLike[str]


def local_path(path: PathLike) -> Path:
    """Return `path` with `~` expanded. Raises for a URL, which `Path` would take for a folder."""
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"Expected a path; got {type(path).__name__}.")
    if "://" in str(path):
        raise InputError(f"{path}: this must be a local path. Copy or mount it first.")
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


def write_whole(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replace the file at `path` in one step. Of two writers, the last one wins."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    parts = [content] if isinstance(content, bytes) else content
    with writing(path):
        if path.exists() and not path.is_file():  # Such as /dev/null, or a pipe.
            with path.open("wb") as file:
                file.writelines(parts)
            return
        path = path.resolve()  # A link stays a link.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = beside(path)
        try:
            with partial.open("wb") as file:
                file.writelines(parts)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def check_not_inputs(outputs: Iterable[PathLike | None], inputs: Iterable[object]) -> None:
    """Raise if an output is one of the paths among `inputs`, by any spelling or through a link."""
    existing = {_identity(output): output for output in outputs if output is not None}
    existing.pop(None, None)
    if not existing:
        return
    for given in inputs:
        if isinstance(given, str | os.PathLike) and (output := existing.get(_identity(given))):
            raise InputError(
                f"Writing {output} would replace the input {given}. Choose another name."
            )


def _identity(path: PathLike) -> tuple[int, int] | None:
    try:
        status = Path(path).expanduser().resolve().stat()
    except (OSError, ValueError, RuntimeError):
        return None
    return status.st_dev, status.st_ino


def beside(path: Path) -> Path:
    """Return a hidden name, which no other writer has, under which to make `path`."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")


def link_tree(source: Path, target: Path) -> None:
    """Copy a folder, by hard links where the file system has them."""

    def link(old: str, new: str) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copy2(old, new)

    with writing(target):
        shutil.copytree(source, target, symlinks=True, copy_function=link, dirs_exist_ok=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Lock a file or folder, and say whether that worked. The lock dies with its process."""
    if sys.platform == "win32":
        yield True
        return
    import portalocker

    mode = os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT
    descriptor: Any = os.open(path, mode, 0o666)
    try:
        try:
            portalocker.lock(descriptor, portalocker.LOCK_EX | portalocker.LOCK_NB)
            free = True
        except portalocker.LockException as error:
            # Any other error is a file system without locks, which is no reason not to train.
            free = not isinstance(error, portalocker.AlreadyLocked)
        yield free
    finally:
        # Closing is not enough while a forked data loader holds a copy of the descriptor.
        with contextlib.suppress(OSError, portalocker.LockException):
            portalocker.unlock(descriptor)
        os.close(descriptor)


def cache_folder() -> Path:
    """Return the folder for what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxtrain")


def scratch_folder() -> str:
    """Return a folder for large temporary files. The system's own is often in memory."""
    with contextlib.suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
        return str(cache_folder())
    return tempfile.gettempdir()
