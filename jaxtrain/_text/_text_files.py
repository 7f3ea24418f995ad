"""The one reader of users' text files, however they were saved."""

from pathlib import Path

import chardet

from jaxtrain._base import LOG, InputError, some
from jaxtrain._text._unpacking import File, read_bytes

ENCODING_HELP = "That of text files that are not Unicode, such as cp1251.  [default: cp1252]"
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WESTERN = "windows-1252"


def read_text(path: Path | File, encoding: str | None = None) -> str:
    """Return a file's text with `\\n` line ends. `encoding` is for a file that is not Unicode."""
    return decode(read_bytes(path), File.at(path).name, encoding)


def decode(
    content: bytes, name: str, encoding: str | None = None, guessed: list[str] | None = None
) -> str:
    """Like `read_text`. A file whose encoding is a guess is warned of, or added to `guessed`."""
    known = unicode_form(content) or encoding
    try:
        text = content.decode(known or _WESTERN)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: this is not {known or f'Unicode or {_WESTERN}'} text. "
            "Save the file as UTF-8, or name its encoding with --encoding."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{name} is not a text file: line {line} has a zero byte. Save it as UTF-8 text."
        )
    if not known and not text.isascii():
        warn_of_guesses([name]) if guessed is None else guessed.append(name)
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def unicode_form(content: bytes) -> str | None:
    """Return the Unicode encoding that `content` is in, if it is in one."""
    # DOS's end of a file would make a short text look binary. And chardet would take the last
    # byte of a Western "café" for UTF-8 that was cut short, unless something follows it.
    sample = content.rstrip(b"\x1a") + content[:4]
    return chardet.detect(
        sample,
        max_bytes=len(sample) + 1,
        include_encodings=_UNICODE,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]


def warn_of_guesses(names: list[str]) -> None:
    if names:
        LOG.warning(
            f"{some(names, 3)}: not Unicode, so read as Western text (Windows-1252). If that is "
            "wrong, save as UTF-8, or name the encoding, as in --encoding cp1251."
        )


def check_encoding(encoding: str | None) -> None:
    try:
        b" ".decode(encoding or "utf-8", "ignore")
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"{encoding!r} is not an encoding. Give --encoding a name such as cp1251 or shift_jis."
        ) from None
