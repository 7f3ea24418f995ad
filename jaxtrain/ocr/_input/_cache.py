"""Keeping the prepared lines of a large set in a memory-mapped file.

The file is the pixels, then an index with a row a line, then the number of rows. A line's key
covers the bytes of its image's file, so a changed image is prepared again, as is a line that fails
its checksum. A file is replaced whole and never edited, so several processes can share it.
"""

import contextlib
import dataclasses
import functools
import hashlib
import math
import mmap
import os
import time
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from jaxtrain._base import PathLike, StorageError, cache_folder, local_path
from jaxtrain.ocr._input._digests import LONGEST_DIGEST
from jaxtrain.ocr._input._line import Line
from jaxtrain.ocr._input._prepare import ImageSettings, prepared

_VERSION = 5  # Raise it whenever lines are prepared differently.
_NUMBERS = [(name, "<i8") for name in ("offset", "width", "source_width", "crc")]
_ROW = np.dtype([("key", "V16"), *_NUMBERS, ("digest", f"S{LONGEST_DIGEST}")])
_MOST_IN_MEMORY = 400_000_000  # Bytes, if each line is a dozen times as wide as it is high.
_FEW = 2000
_READS_BETWEEN_RELEASES = 256
_SECONDS_UNTIL_ABANDONED = 3600
_ANY_DIGEST = "[0-9a-f]" * 32


def with_pixels(
    lines: Sequence[Line], settings: ImageSettings, purpose: str, folder: PathLike | None = None
) -> list[Line]:
    """Prepare lines in memory or, if they are many or a `folder` is given, in a cache."""
    on_disk = [line for line in lines if isinstance(line.source, Path) and not line.problem]
    size = len(on_disk) * 12 * settings.height**2 * settings.channels
    if not on_disk or (folder is None and size < _MOST_IN_MEMORY):
        return list(prepared(lines, settings))
    root = os.path.commonpath({line.source.parent.absolute() for line in on_disk})
    name = _digest(_VERSION, PIL.__version__, dataclasses.astuple(settings), root).hex()
    file = local_path(folder or cache_folder()) / f"{purpose}-{name}.lines"

    keys = _keys(lines)
    lines = _attach(lines, keys, file, settings)
    missing = [line for key, line in zip(keys, lines, strict=True) if key and line.pixels is None]
    if len(missing) <= _FEW:
        # Unreadable images are missing every time, and are no reason to write the file again.
        lines = list(prepared(lines, settings))
        if not any(
            key and isinstance(x.pixels, np.ndarray) for key, x in zip(keys, lines, strict=True)
        ):
            return lines
    try:
        return _rewrite(lines, keys, file, settings)
    except OSError as error:
        raise StorageError(
            f"{file}: could not write the cache of lines ({error.strerror or error}). "
            "Free some space, or name another folder with --cache."
        ) from error


class _Mapping:
    def __init__(self, descriptor: int) -> None:
        self.bytes, self._reads = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), 0

    def read(self, offset: int, count: int) -> bytes:
        self._reads += 1
        # Pages that were read count as this process's memory until it lets go of them.
        if self._reads % _READS_BETWEEN_RELEASES == 0 and hasattr(mmap, "MADV_DONTNEED"):
            self.bytes.madvise(mmap.MADV_DONTNEED)
        return self.bytes[offset : offset + count]


@dataclasses.dataclass(frozen=True, slots=True)
class _Stored:
    """Stands in for a line's pixels until NumPy asks for them."""

    mapping: _Mapping
    offset: int
    shape: tuple[int, int, int]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        content = self.mapping.read(self.offset, math.prod(self.shape))
        return np.frombuffer(content, np.uint8).reshape(self.shape)


def _digest(*parts: Any) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


def _crc(pixels: bytes, source_width: int, digest: bytes) -> int:
    return zlib.crc32(pixels + digest, source_width % 2**32)


def _keys(lines: Sequence[Line]) -> list[bytes | None]:
    """Return what each line is stored under, or None for one that is not to be stored."""

    @functools.cache
    def digest_of_file(file: Path) -> bytes:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()

    def key(line: Line) -> bytes | None:
        if line.problem or not isinstance(line.source, Path):
            return None
        place = line.region and [np.asarray(x).tolist() for x in vars(line.region).values()]
        try:
            return _digest(digest_of_file(line.source), place)
        except OSError:
            return None

    return list(map(key, lines))


def _attach(
    lines: Sequence[Line], keys: Sequence[bytes | None], file: Path, settings: ImageSettings
) -> list[Line]:
    """Give each line its pixels if `file` has them. A missing or damaged file has none."""
    with contextlib.suppress(OSError, ValueError), file.open("rb") as stream:
        return _look_up(lines, keys, _Mapping(stream.fileno()), settings)
    return list(lines)


def _look_up(
    lines: Sequence[Line], keys: Sequence[bytes | None], mapping: _Mapping, settings: ImageSettings
) -> list[Line]:
    start = len(mapping.bytes) - 8 - int.from_bytes(mapping.bytes[-8:], "little") * _ROW.itemsize
    index = np.frombuffer(mapping.bytes[max(start, 0) : -8], _ROW)
    if index["width"].sum() * settings.height * settings.channels != start:
        raise ValueError("the index does not match the pixels")
    rows = {key: row for key, *row in index.tolist()}

    def attach(
        line: Line, offset: int, width: int, source_width: int, crc: int, digest: bytes
    ) -> Line:
        pixels = _Stored(mapping, offset, (settings.height, width, settings.channels))
        if _crc(mapping.read(offset, math.prod(pixels.shape)), source_width, digest) != crc:
            return line
        return line.with_(pixels=pixels, source_width=source_width, digest=digest.decode())

    return [attach(x, *rows[key]) if key in rows else x for x, key in zip(lines, keys, strict=True)]


def _rewrite(
    lines: Sequence[Line], keys: Sequence[bytes | None], file: Path, settings: ImageSettings
) -> list[Line]:
    file.parent.mkdir(parents=True, exist_ok=True)
    for other in file.parent.glob(f"*-{_ANY_DIGEST}.lines.{_ANY_DIGEST}.partial"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                other.unlink()
    partial = file.with_name(f"{file.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("w+b") as stream:
            rows, done = [], []
            for line, key in zip(prepared(lines, settings), keys, strict=True):
                if key and not line.problem:
                    content = np.asarray(line.pixels).tobytes()
                    widths = line.pixels.shape[1], line.source_width
                    digest = line.digest.encode()
                    crc = _crc(content, line.source_width, digest)
                    rows.append((key, stream.tell(), *widths, crc, digest))
                    stream.write(content)
                done.append(line.with_(pixels=None, edges=None) if key else line)
            stream.write(np.array(rows, _ROW).tobytes() + len(rows).to_bytes(8, "little"))
            stream.flush()
            mapping = _Mapping(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    return _look_up(done, keys, mapping, settings)
