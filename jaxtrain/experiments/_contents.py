"""Digests of what files and folders hold."""

import contextlib
import glob
import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxtrain._base import StorageError, cache_folder, write_whole

POOL_FILE = "pool.sqlite"
_BYTES_WORTH_A_CACHE = 64 * 2**20
_SECONDS_TO_SETTLE = 3  # On some file systems, two writes this close get the same time stamp.


def digest_of_data(value: Any) -> str:
    """Return a short digest of JSON data."""
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest_of_files(paths: Sequence[Path]) -> str | None:
    """Return a digest of the order, names and bytes of these files, folders and glob patterns.

    Returns None if they stand for no file. Large data is read once, and then known by the sizes
    and time stamps of its files. A lone file's name does not count, so it may be anywhere.
    """
    stamps = {}
    for path in paths:
        for file in _files_at(path):
            with contextlib.suppress(OSError):  # It has just been deleted.
                stamps[str(file)] = file.stat()
    if not stamps:
        return None
    is_lone = list(stamps) == [str(path) for path in paths[:1]]
    size = sum(stamp.st_size for stamp in stamps.values())
    age = time.time() - max(stamp.st_ctime for stamp in stamps.values())
    if size < _BYTES_WORTH_A_CACHE or age < _SECONDS_TO_SETTLE:
        return _read(stamps, is_lone)
    key = [
        (name, x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns)
        for name, x in stamps.items()
    ]
    cached = cache_folder() / "digests" / digest_of_data([key, is_lone])
    with contextlib.suppress(OSError):
        return cached.read_text()
    digest = _read(stamps, is_lone)
    with contextlib.suppress(StorageError):
        write_whole(cached, digest.encode())
    return digest


def _read(names: Iterable[str], is_lone: bool) -> str:
    digests = {}
    for name in names:
        with contextlib.suppress(OSError), Path(name).open("rb") as stream:
            digests[name] = hashlib.file_digest(stream, "sha256").hexdigest()
    return digest_of_data(list(digests.values() if is_lone else digests.items()))


def _files_at(path: Path) -> Iterator[Path]:
    """Yield the files that a file, a folder or a glob pattern stands for."""
    # Unlike Path's methods, these take any text, such as one that is too long for a name.
    if os.path.isfile(path):  # noqa: PTH113
        yield path
    elif os.path.isdir(path):  # noqa: PTH112
        yield from _files_below(path)
    elif "*" in str(path) and path.suffix:
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
        yield from (match for match in matches if match.is_file())


def _files_below(folder: Path) -> Iterator[Path]:
    """Follow links, and leave out hidden files and what trainers write."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        is_another_tasks = "recorder.json" in names and parent != str(folder)
        if real in seen or is_another_tasks:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(x for x in folders if not x.startswith((".", "__pycache__")))
        files = [Path(parent, name) for name in names if not name.startswith((".", POOL_FILE))]
        yield from (file for file in sorted(files) if file.is_file())
