"""Pairing line images with the text files beside them."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxtrain._base import InputError, JaxtrainError
from jaxtrain._text import decode, read_bytes
from jaxtrain.ocr._input._line import EMPTY_TEXT, NO_TEXT, Line, Skipped

GT_SUFFIX = ".gt.txt"
_MOST_BYTES = 100_000
_CONTROL = re.compile("[\x00-\x08\x0e-\x1b]")
_STAGES = (".bin", ".nrm")  # OCRopus marks binarised and normalised copies of a line with these.


def with_texts(lines: Sequence[Line], suffix: str, encoding: str | None = None) -> list[Line]:
    """Give each line its text, or a problem. An empty text is one: nobody has transcribed it."""
    for line in lines:
        if line.entry and line.entry.rival:
            raise InputError(
                f"{line.entry.file} and {line.entry.rival} have different texts for {line.source}. "
                "Give only the file, or the folder, that has the right one."
            )
    suffix = suffix if suffix[:1] in "._-" else f".{suffix}"
    paired = [_checked(_with_file(line, suffix, encoding)) for line in lines]
    if not any(line.group or line.text is not None for line in paired):
        _suggest_suffix(lines, suffix)
    return paired


def _with_file(line: Line, suffix: str, encoding: str | None) -> Line:
    is_image_file = isinstance(line.source, Path) and not line.region
    if isinstance(line, Skipped) or line.text is not None or not is_image_file:
        return line
    files = (Path(stem + x) for stem in _stems(line.source) for x in (suffix, suffix.upper()))
    file = next((file for file in files if file.is_file()), None)
    if file is None:
        return line.failing(f"{NO_TEXT} ({suffix})" if line.source.exists() else "does not exist")
    line = line.with_(group=str(file), read_from=(*line.read_from, file))
    try:
        content = read_bytes(file, most=_MOST_BYTES)
        rows = decode(content, str(file), encoding).split("\n")
    except JaxtrainError as error:
        return line.failing(f"has an unreadable transcription ({error})")
    return line.with_(text="\n".join(row for row in rows if row.strip()))


def _checked(line: Line) -> Line:
    if line.text is None:
        return line.failing(NO_TEXT)
    if not line.text.strip():
        return line.failing(EMPTY_TEXT)
    if _CONTROL.search(line.text):
        return line.failing("has control characters in its transcription (save it as UTF-8)")
    if len(line.text.strip().splitlines()) > 1:
        return line.failing("has a transcription of several lines")
    return line


def _stems(image: Path) -> Iterator[str]:
    stem = image.with_suffix("")
    yield str(stem)
    if stem.suffix.lower() in _STAGES:
        yield str(stem.with_suffix(""))
    yield str(image)


def _suggest_suffix(lines: Sequence[Line], suffix: str) -> None:
    for line in lines[:20]:
        if isinstance(line.source, Path) and line.region is None and line.source.exists():
            beside = sorted(os.listdir(line.source.parent))  # noqa: PTH208 - names alone
            for stem in (Path(stem).name for stem in _stems(line.source)):
                for name in beside:
                    ending = name.removeprefix(stem)
                    if ending != name and ending[:1] in "._-" and ending.lower().endswith(".txt"):
                        raise InputError(
                            f"No image has a {suffix} file, but {name} lies beside {line.name}. "
                            f"If that is its transcription, pass --gt-suffix {ending}."
                        )
