"""The one reader of users' text files, however they were saved."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chardet

from jaxtrain._base import InputError
from jaxtrain._text._unpacking import File, read_bytes

ENCODING_HELP = "That of text files that are not Unicode, such as cp1251.  [default: detected]"
# A code page that gives other text than Western needs this confidence, and this lead on the next.
_LEAST_CONFIDENCE, _LEAST_LEAD = 0.01, 3
_THAI = ("cp874", "tis-620")  # They would win for a lone Western accent among numbers.
# UTF-8's accents, and whole words of another script. Western text has neither.
_NOT_WESTERN = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\x80-\xff]{3}")


def read_text(path: Path | File, encoding: str | None = None) -> str:
    """Return a file's text with `\\n` line ends. `encoding` is for a file that is not Unicode."""
    return decode(read_bytes(path), File.at(path).name, encoding)


def decode(content: bytes, name: str, encoding: str | None = None) -> str:
    """Like `read_text`, for the content of the file `name`."""
    encoding = encoding_of(content, encoding)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: this is not {encoding} text. Correct it, or name the file's "
            "encoding, as in --encoding cp1252 for Western text or cp1251 for Cyrillic."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{name} is not a text file: line {line} has a zero byte. Save it as UTF-8 text."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(content: bytes, named: str | None = None) -> str:
    """Return the Unicode form of `content`, or else `named`, or else its evident code page.

    A few names among many numbers may fit several code pages. Such a file is held to UTF-8, so
    that it is refused and not garbled.
    """
    best, *others = chardet.detect_all(
        content,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=_THAI,
        max_bytes=len(content) + 1,
        ignore_threshold=True,
        compat_names=False,
    )
    found = best["encoding"]
    if found is None or found == "ascii":
        return "utf-8"
    if found.startswith("utf"):
        return found
    if named:
        return named
    return found if _is_evident(content, found, best["confidence"], others) else "utf-8"


def _is_evident(content: bytes, found: str, confidence: float, others: Sequence[Any]) -> bool:
    text = content.decode(found, "replace")
    if text == content.decode("cp1252", "replace"):
        return not _NOT_WESTERN.search(content)
    rivals = [x["encoding"] for x in others if _LEAST_LEAD * x["confidence"] > confidence]
    agree = all(content.decode(rival, "replace") == text for rival in rivals)
    return agree and confidence >= _LEAST_CONFIDENCE


def check_encoding(encoding: str | None) -> None:
    try:
        b" ".decode(encoding or "utf-8", "ignore")
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"{encoding!r} is not an encoding. Give --encoding a name such as cp1251 or shift_jis."
        ) from None
