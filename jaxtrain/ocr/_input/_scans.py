"""Whole pages and documents that were given as lines, and the commands that find their lines."""

import enum
import glob
import os
import shlex
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from jaxtrain._base import LOG, InputError, some
from jaxtrain.ocr._input._images import MOST_PIXELS, open_image
from jaxtrain.ocr._input._line import Line, without_skipped
from jaxtrain.ocr._input._whole_pages import looks_like_a_page, may_be_a_page, must_be_a_page

_MOST_NAMED = 10  # Files in one message's commands.
_THUMBNAIL = 1  # A bit of the subfile type of a TIFF file's frame.


class _Kind(enum.StrEnum):
    PAGE = "a page"
    PDF = "a PDF"
    TIFF = "a TIFF file of several pages"


# kraken's own `-f pdf` deletes the page images that its output refers to, so these make them.
_SPLITTERS = {
    _Kind.PDF: (["pdftoppm", "-r", "300", "-png"], "*.png", "poppler-utils"),
    _Kind.TIFF: (["tiffsplit"], "*.tif", "libtiff-tools"),
}


def without_scans(lines: Sequence[Line], strays: Collection[Path]) -> list[Line]:
    """Raise if a line is a whole page or a document. One of the `strays` is only left out."""
    with warnings.catch_warnings(action="ignore"):  # They are reported when a line is prepared.
        kinds = {x: _kind_of(x.source) for x in without_skipped(lines) if not x.entry}
    scans = {line: kind for line, kind in kinds.items() if kind}
    if not scans:
        return list(lines)
    kept = [line for line in lines if line not in scans]
    given = {x: kind for x, kind in scans.items() if _file_of(x) not in strays}
    if given or not kept:
        raise InputError(_explained(given or scans))
    LOG.warning("Left out what has no page file yet: %s", _explained(scans))
    return kept


def is_pdf(file: Path) -> bool:
    if not os.access(file, os.R_OK) or not file.is_file():  # A pipe can be read only once.
        return False
    with file.open("rb") as stream:
        return file.suffix.lower() == ".pdf" or stream.read(5) == b"%PDF-"


def _file_of(line: Line) -> Path | None:
    return line.source if isinstance(line.source, Path) else None


def _kind_of(source: Any) -> _Kind | None:
    """Return None for a line. Most show that by their size, and are not decoded."""
    try:
        if isinstance(source, Image.Image):
            width, height = source.size
        elif not isinstance(source, Path):
            height, width = np.shape(source)[:2]
        elif is_pdf(source):
            return _Kind.PDF
        elif not source.is_file():
            return None
        else:
            with Image.open(source) as image:
                width, height = image.size
                if image.format == "TIFF" and _has_several_pages(image):
                    return _Kind.TIFF
        if width * height > MOST_PIXELS or not may_be_a_page(width, height):
            return None
        if must_be_a_page(width, height):
            return _Kind.PAGE
        grey = open_image(source, "L")
    except Exception:  # An image that can't be read is named when it is prepared.
        return None
    return _Kind.PAGE if looks_like_a_page(grey) else None


def _has_several_pages(tiff: Image.Image) -> bool:
    types = (x.getexif().get(ExifTags.Base.NewSubfileType, 0) for x in ImageSequence.Iterator(tiff))
    return sum(not bits & _THUMBNAIL for bits in types) > 1


def _explained(scans: Mapping[Line, _Kind]) -> str:
    """Say what the scans are, and give the commands that make page files of them."""
    (first, kind), *others = scans.items()
    what = f"{first.name} is {kind}, not a line."
    if others:
        what += f" These are no lines either: {some((line.name for line, _ in others), 3)}."
    files = {line.source: kind for line, kind in scans.items() if _file_of(line)}
    if not files:
        what += " Save it as page.png."
        files = {Path("page.png"): _Kind.PAGE}
    pages = [file for file, kind in files.items() if kind is _Kind.PAGE]
    documents = [file for file in files if files[file] is not _Kind.PAGE]
    rows = [_for_pages(pages)] if pages else []
    rows += [_for_document(file, files[file]) for file in documents[:_MOST_NAMED]]
    if len(documents) > _MOST_NAMED:
        rows.append(f"# and likewise for {len(documents) - _MOST_NAMED} more")
    tools = sorted({_SPLITTERS[files[file]][2] for file in documents})
    needs = f"; apt install {' '.join(tools)}" if tools else ""
    return (
        f"{what} jaxtrain reads a page through its ALTO or PAGE file, so give that instead. "
        f"To make one, let kraken find the lines (pip install kraken{needs}):\n  "
    ) + "\n  ".join(rows)


def _for_pages(files: Sequence[Path]) -> str:
    """kraken replaces its outputs unasked, so none may be a file that is already there."""
    folder, pattern = files[0].parent, f"*{glob.escape(files[0].suffix)}"
    is_whole_folder = len(files) > 1 and set(files) == set(folder.glob(pattern))
    if is_whole_folder and not any(file.with_suffix(".xml").exists() for file in files):
        return _for_folder(folder, pattern)
    pairs: list[str] = []
    for file in files[:_MOST_NAMED]:
        output = file.with_suffix(".xml")
        while output.exists() or _argument(output) in pairs:
            output = output.with_suffix(".new.xml")
        pairs += ["-i", _argument(file), _argument(output)]
    command = shlex.join(["kraken", "-a", *pairs, "segment", "-bl"])
    if len(files) > _MOST_NAMED:
        command += f"\n  # and likewise for {len(files) - _MOST_NAMED} more"
    return command


def _for_folder(folder: Path, pattern: str) -> str:
    images = _argument(Path(glob.escape(str(folder)), pattern))
    return shlex.join(["kraken", "-a", "-I", images, "-o", ".xml", "segment", "-bl"])


def _for_document(file: Path, kind: _Kind) -> str:
    """The pages go into a new folder. If that is there already, `mkdir` stops the command."""
    splitter, pattern, _ = _SPLITTERS[kind]
    folder = file.with_name(f"{file.stem}-pages")
    make = shlex.join(["mkdir", _argument(folder)])
    prefix = folder / (file.stem.lstrip(".") or "page")  # A `*` would not match a hidden file.
    split = shlex.join([*splitter, _argument(file), _argument(prefix)])
    return f"{make} && {split} && {_for_folder(folder, pattern)}"


def _argument(path: Path) -> str:
    """Spell a path so that no program takes it for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)
