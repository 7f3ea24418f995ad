"""Finding line images and their transcriptions, and preparing them."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain._core._errors import InputError, MissingFileError, some
from jaxtrain.data._text_files import read_text
from jaxtrain.ocr._images import SUFFIXES, ImageSettings, open_grey

_LOG = logging.getLogger("jaxtrain")


@dataclasses.dataclass(frozen=True)
class Line:
    """A line image, by path or in memory, and what is known of it."""

    name: str
    source: Any
    text: str | None = None
    pixels: Any = None
    problem: str | None = None  # Why the line can't be used.

    def failing(self, problem: str) -> "Line":
        return dataclasses.replace(self, problem=problem)


def find_lines(inputs: Any) -> list[Line]:
    """Expand images, folders, lists of paths, in-memory images and (image, text) pairs."""
    if isinstance(inputs, str | os.PathLike) or hasattr(inputs, "__array_interface__"):
        inputs = [inputs]
    lines: list[Line] = []
    for item in inputs:
        source, text = item if isinstance(item, tuple) else (item, None)
        if isinstance(source, str | os.PathLike):
            lines += [Line(name, Path(name), text) for name in _expand(os.fspath(source))]
        else:
            lines.append(Line(f"image {len(lines) + 1}", source, text))
    return lines


def _expand(name: str) -> Iterator[str]:
    path = Path(name)
    if path.is_dir():
        found = sorted(
            file.relative_to(path)
            for file in path.rglob("*")
            if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")
        )
        if not found:
            raise InputError(f"{name} has no images ({', '.join(SUFFIXES)}).")
        yield from (os.path.join(name, file) for file in found)  # noqa: PTH118 - keeps `name` as given
    elif not path.exists():
        raise MissingFileError(f"{name}: no such file or folder. Check the path.")
    elif path.suffix.lower() == ".txt":
        for entry in filter(None, map(str.strip, read_text(path).split("\n"))):
            yield str(path.parent / entry.strip('"').replace("\\", "/"))
    else:
        yield name


def with_text(line: Line, suffix: str) -> Line:
    """Read the transcription beside a line's image."""
    if line.text is not None:
        return line
    if not isinstance(line.source, Path):
        return line.failing("has no transcription")
    file = line.source.with_name(line.source.stem + suffix)
    if not file.is_file():
        return line.failing(f"has no {suffix} file")
    try:
        text = read_text(file).strip()
    except InputError:
        return line.failing("has an unreadable transcription")
    if "\n" in text:
        return line.failing("has a transcription of several lines")
    return dataclasses.replace(line, text=text)


def with_pixels(lines: Sequence[Line], settings: ImageSettings) -> list[Line]:
    """Read and prepare each line's image, in parallel."""

    def prepare(line: Line) -> Line:
        if line.problem:
            return line
        try:
            return dataclasses.replace(line, pixels=settings.prepare(open_grey(line.source)))
        except InputError as error:
            return line.failing(str(error))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(prepare, lines))


def usable(lines: Sequence[Line], purpose: str) -> list[Line]:
    """Return the lines without problems, and warn of the rest. Raises if most have problems."""
    good = [line for line in lines if not line.problem]
    examples = some((f"{line.name} {line.problem}" for line in lines if line.problem), 3, "; ")
    summary = f"{len(lines) - len(good)} of {len(lines)} {purpose} lines"
    if not lines:
        raise InputError(f"There are no {purpose} lines.")
    if 2 * len(good) < len(lines):
        raise InputError(
            f"{summary} can't be used: {examples}. "
            "If the transcriptions have another ending, give it with --gt-suffix."
        )
    if len(good) < len(lines):
        _LOG.warning("Skipped %s: %s.", summary, examples)
    return good


def widths_of(lines: Sequence[Line]) -> np.ndarray:
    return np.array([line.pixels.shape[1] for line in lines], np.int32)
