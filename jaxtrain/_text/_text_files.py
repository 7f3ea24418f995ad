"""The one reader of users' text files, however they were saved."""

import codecs
import gzip
import io
import zlib
from pathlib import Path

from jaxtrain._base import InputError, MissingFileError, StorageError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: Path, most: int | None = None) -> bytes:
    """Return a file's content, unpacked if it is gzipped. Raises if that is over `most` bytes."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file.")
    size = -1 if most is None else most + 1
    try:
        with path.open("rb") as file:
            content = unpack(file.read(size), str(path), size)
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"{path}: no such file. Check the path.") from None
    except OSError as error:
        raise StorageError(f"{path}: could not read ({error.strerror}).") from error
    if len(content) == size:
        raise InputError(f"{path} is over the limit of {most:,} bytes for such a file. Split it.")
    return content


def unpack(content: bytes, path: str, size: int = -1) -> bytes:
    """Undo gzip, if it was used, and stop after `size` bytes."""
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(content)).read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from error


def read_text(path: Path) -> str:
    """Return a file's text with `\\n` line ends. It may be UTF-8, UTF-16 or Windows-1252."""
    return decode(read_bytes(path), str(path))


def decode(content: bytes, name: str) -> str:
    encoding = encoding_of(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: this is not valid {encoding} text. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{name} is not a text file: line {line} has a zero byte. Save it as UTF-8 text."
        )
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    start = content[:4096]
    if b"\0" in start:
        # UTF-16 without a mark: digits, spaces and Latin letters have a zero in one half.
        even, odd = start[::2].count(0), start[1::2].count(0)
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        # A stray zero in other text would pass too, but its line ends would be lost.
        has_lines = b"\n" not in start or "\n" in start.decode(encoding, "replace")
        if min(even, odd) * 4 < max(even, odd) and has_lines:
            return encoding
    if content.isascii():
        return "utf-8"
    text = content.decode("utf-8", "surrogateescape")
    wrong = len(text) - len(text.encode("utf-8", "ignore").decode())
    right = len(text) - len(text.encode("ascii", "ignore")) - wrong
    # Text that is mostly sound UTF-8 is damaged UTF-8, and must not be read as something else.
    return "cp1252" if wrong > right else "utf-8"
