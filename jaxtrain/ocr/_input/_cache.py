"""Keeping the prepared lines of a large set in an SQLite file, with a row a line.

A line's key covers the bytes of its image's file, so a changed image is prepared again, as is a
line that fails its checksum. A file is replaced whole and never edited, so several processes can
share it without locks, on a network file system too.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import sqlite3
import time
import uuid
import weakref
import zlib
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from jaxtrain._base import PathLike, StorageError, cache_folder, local_path
from jaxtrain.ocr._input._line import Line, Prepared, Skipped, without_skipped
from jaxtrain.ocr._input._prepare import ImageSettings, prepared

_VERSION = 5  # Raise it whenever lines are prepared differently.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE lines (key PRIMARY KEY, checksum, source_width, digest, pixels);
"""
_MOST_IN_MEMORY = 400_000_000  # Bytes, if each line is a dozen times as wide as it is high.
_FEW = 2000
_SECONDS_UNTIL_ABANDONED = 3600
_ANY_DIGEST = "[0-9a-f]" * 32


def with_pixels(
    lines: Sequence[Line], settings: ImageSettings, purpose: str, folder: PathLike | None = None
) -> list[Prepared | Skipped]:
    """Prepare lines in memory or, if they are many or a `folder` is given, in a cache."""
    on_disk = [line for line in without_skipped(lines) if isinstance(line.source, Path)]
    size = len(on_disk) * 12 * settings.height**2 * settings.channels
    if not on_disk or (folder is None and size < _MOST_IN_MEMORY):
        return list(prepared(lines, settings))
    root = os.path.commonpath({line.source.parent.absolute() for line in on_disk})
    name = _digest(_VERSION, PIL.__version__, dataclasses.astuple(settings), root).hex()
    file = local_path(folder or cache_folder()) / f"{purpose}-{name}.lines"

    keys = _keys(lines)
    with contextlib.suppress(sqlite3.Error):  # There is no file yet.
        lines = _Reader(file, settings).attach(lines, keys)
    missing = [line for line in compress(lines, keys) if not isinstance(line, Prepared)]
    if len(missing) <= _FEW:
        # Unreadable images are missing every time, and are no reason to write the file again.
        lines = done = list(prepared(lines, settings))
        if all(isinstance(x.pixels, _Stored) for x in without_skipped(compress(done, keys))):
            return done
    try:
        return _rewrite(lines, keys, file, settings)
    except (OSError, sqlite3.Error) as error:
        raise StorageError(
            f"{file}: could not write the cache of lines ({error}). "
            "Free some space, or name another folder with --cache."
        ) from error


class _Reader:
    """Reads one file, and goes on doing so after another has taken its name."""

    def __init__(self, file: Path, settings: ImageSettings) -> None:
        self._database, self._settings = _connect(file, "mode=ro&immutable=1"), settings
        weakref.finalize(self, self._database.close)

    def row(self, key: bytes) -> tuple[int, int, bytes, bytes]:
        query = "SELECT checksum, source_width, digest, pixels FROM lines WHERE key = ?"
        return self._database.execute(query, (key,)).fetchone()

    def attach(self, lines: Sequence[Line], keys: Sequence[bytes | None]) -> list[Line]:
        """Give each line its pixels, if the file has them undamaged."""
        return list(map(self._attached, lines, keys))

    def _attached(self, line: Line, key: bytes | None) -> Line:
        if key is None or isinstance(line, Skipped):
            return line
        try:
            checksum, source_width, digest, pixels = self.row(key)
            if checksum != _checksum(key, source_width, digest, pixels):
                return line
        except (sqlite3.Error, TypeError, ValueError):  # The row is missing, or garbled.
            return line
        height, channels = self._settings.height, self._settings.channels
        stored = _Stored(self, key, (height, len(pixels) // (height * channels), channels))
        return line.prepared_as(stored, source_width, digest.decode())


@dataclasses.dataclass(frozen=True, slots=True)
class _Stored:
    """Stands in for a line's pixels until NumPy asks for them."""

    reader: _Reader
    key: bytes
    shape: tuple[int, int, int]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.frombuffer(self.reader.row(self.key)[-1], np.uint8).reshape(self.shape)


def _connect(file: Path, flags: str) -> sqlite3.Connection:
    # Threads share the connection, and must not share its statements.
    uri = f"{file.absolute().as_uri()}?{flags}"
    return sqlite3.connect(uri, uri=True, check_same_thread=False, cached_statements=0)


def _digest(*parts: Any) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


def _checksum(key: bytes, source_width: int, digest: bytes, pixels: bytes) -> int:
    return zlib.crc32(key + digest + pixels, source_width % 2**32)


def _keys(lines: Sequence[Line]) -> list[bytes | None]:
    """Return what each line is stored under, or None for one that is not to be stored."""

    @functools.cache
    def digest_of_file(file: Path) -> bytes:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()

    def key(line: Line) -> bytes | None:
        if isinstance(line, Skipped) or not isinstance(line.source, Path):
            return None
        place = line.region and [np.asarray(x).tolist() for x in vars(line.region).values()]
        try:
            return _digest(digest_of_file(line.source), place)
        except OSError:
            return None

    return list(map(key, lines))


def _rewrite(
    lines: Sequence[Line], keys: Sequence[bytes | None], file: Path, settings: ImageSettings
) -> list[Prepared | Skipped]:
    file.parent.mkdir(parents=True, exist_ok=True)
    for other in file.parent.glob(f"*-{_ANY_DIGEST}.lines.{_ANY_DIGEST}.partial"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                other.unlink()
    partial = file.with_name(f"{file.name}.{uuid.uuid4().hex}.partial")
    try:
        done: list[Line] = []
        with contextlib.closing(_connect(partial, "nolock=1")) as database, database:
            database.executescript(_SCHEMA)
            for line, key in zip(prepared(lines, settings), keys, strict=True):
                if key and isinstance(line, Prepared):
                    pixels = np.asarray(line.pixels).tobytes()
                    values = line.source_width, line.digest.encode(), pixels
                    row = key, _checksum(key, *values), *values
                    database.execute("INSERT OR IGNORE INTO lines VALUES (?, ?, ?, ?, ?)", row)
                    done.append(line.as_found())  # Its pixels are let go.
                else:
                    done.append(line)
        reader = _Reader(partial, settings)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    # Only a row that can't be read back is prepared again.
    return list(prepared(reader.attach(done, keys), settings))
