"""Users' files as plain bytes, whether they are compressed, in an archive or behind a pipe."""

import contextlib
import dataclasses
import math
import os
import re
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from jaxtrain._base import (
    InputError,
    JaxtrainError,
    MissingFileError,
    StorageError,
    check_memory,
    writing,
)

# Any file may unpack to the first size. Beyond it, a file may grow by the factor.
_FREELY_UNPACKED, _MOST_GROWTH = 250_000_000, 200
_CHUNK = 1 << 22
_COMPRESSED = re.compile(r"(?i)\.(gz|bz2|xz|zst)$")
_ARCHIVES = (".zip", ".tar", ".tgz", ".tbz2", ".txz")


@dataclasses.dataclass
class _Allowance:
    """How many bytes the file `name` may unpack to, and has so far, with all that is in it."""

    name: str
    most: float
    used: int = 0

    def spend(self, size: int) -> None:
        self.used += size
        if self.used > self.most:
            raise InputError(
                f"{self.name} unpacks to over {self.most:,} bytes, the limit for a file of its "
                "size. If it is sound, unpack it first."
            )


@dataclasses.dataclass(frozen=True)
class File:
    """A file or folder.

    Attributes:
        path: Where it is, which may be an unpacked copy.
        name: What the user knows it as.
        allowance: That of the file that it was unpacked from, if it was.
    """

    path: Path
    name: str
    allowance: _Allowance | None = None

    @classmethod
    def at(cls, path: "Path | File") -> "File":
        return path if isinstance(path, File) else cls(path, str(path))

    def __truediv__(self, part: str | Path) -> "File":
        return File(self.path / part, str(Path(self.name, part)), self.allowance)

    @property
    def stem(self) -> str:
        return Path(_COMPRESSED.sub("", self.name)).stem

    @property
    def suffix(self) -> str:
        """The ending that tells the format: `.csv` for `Sales.CSV.gz`."""
        return Path(_COMPRESSED.sub("", self.name)).suffix.lower()

    @property
    def is_archive(self) -> bool:
        return self.suffix in _ARCHIVES


@contextlib.contextmanager
def unpacked(file: File) -> Iterator[File]:
    """Give a plain file that can be read more than once or, for an archive, a folder."""
    if file.path.is_dir():
        yield file
        return
    with _opened(file) as (stream, is_compressed), contextlib.ExitStack() as stack:
        if file.path.is_file() and not is_compressed and not file.is_archive:
            yield file
            return
        allowance = _allowance_of(file)
        with writing(tempfile.gettempdir()):
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "unpacked")
            with copy.open("wb") as target:
                target.writelines(_chunks(file, stream, allowance))
        if file.is_archive:
            yield _extracted(file, copy)
        else:
            yield File(copy, file.name, allowance)


def read_bytes(path: Path | File, most: int | None = None) -> bytes:
    """Return a file's content, decompressed. Raises if that is over `most` bytes."""
    file, content = File.at(path), bytearray()
    if file.path.is_dir():
        raise InputError(f"{file.name} is a folder. Give a file.")
    if file.is_archive:
        raise InputError(f"{file.name} is an archive. Unpack it, and give what it holds.")
    with _opened(file) as (stream, is_compressed):
        for chunk in _chunks(file, stream, _allowance_of(file) if is_compressed else None):
            content += chunk
            if most is not None and len(content) > most:
                raise InputError(
                    f"{file.name} is over the limit of {most:,} bytes for such a file. Split it."
                )
    return bytes(content)


def count_unpacked(file: File, size: int) -> None:
    """Raise if `file` can't unpack to `size` bytes: more than can be read, or than real data do."""
    _allowance_of(file).spend(size)
    _check_memory(file, size)


def _allowance_of(file: File) -> _Allowance:
    if file.allowance:
        return file.allowance
    if not file.path.is_file():  # A pipe has no size to go by.
        return _Allowance(file.name, math.inf)
    return _Allowance(file.name, max(_FREELY_UNPACKED, _MOST_GROWTH * file.path.stat().st_size))


def _check_memory(file: File, size: int) -> None:
    check_memory(size, f"Reading {file.name}", "Give a part of it.")


@contextlib.contextmanager
def _opened(file: File) -> Iterator[tuple[BinaryIO, bool]]:
    try:
        # By descriptor, so that xopen goes by the content, and not by a name that may be stale.
        raw = os.fdopen(os.open(file.path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb")
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"{file.name}: no such file. Check the path.") from None
    except OSError as error:
        raise StorageError(f"{file.name}: could not read ({error.strerror}).") from error
    with raw, xopen(raw, "rb", threads=0) as stream:
        yield stream, stream is not raw


def _chunks(file: File, stream: BinaryIO, allowance: _Allowance | None) -> Iterator[bytes]:
    size = 0
    with _explaining_damage(file):
        while chunk := stream.read(_CHUNK):
            size += len(chunk)
            if allowance:
                allowance.spend(len(chunk))
            _check_memory(file, size)
            yield chunk


def _extracted(file: File, archive: Path) -> File:
    # One level down, so that nothing beside the folder can be taken for part of the archive.
    folder = archive.with_name("content")
    content = File(folder, file.name, _allowance_of(file))
    with _explaining_damage(file):
        folder.mkdir()
        if file.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                count_unpacked(content, sum(member.file_size for member in zipped.infolist()))
                zipped.extractall(folder)
        else:
            with tarfile.open(archive, "r:") as tar:
                count_unpacked(content, sum(member.size for member in tar))
                tar.extractall(folder, filter="data")
                # Each link to a file is read as one more copy of it.
                links = [folder / x.name.lstrip("/") for x in tar if x.issym() or x.islnk()]
                count_unpacked(content, sum(x.stat().st_size for x in links if x.is_file()))
            if (own := folder / Path(file.name).name).is_file():  # So pandas names its table.
                own.rename(folder / file.stem)
    return content


@contextlib.contextmanager
def _explaining_damage(file: File) -> Iterator[None]:
    try:
        yield
    except (JaxtrainError, MemoryError):
        raise
    except Exception as error:  # Each format has errors of its own.
        raise InputError(
            f"{file.name} is damaged, or can't be unpacked ({error}). Copy it again."
        ) from error
