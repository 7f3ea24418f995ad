"""Reading the lines of ALTO and PAGE files, of any version."""

import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from jaxtrain._base import InputError
from jaxtrain.ocr._input._bands import with_bands
from jaxtrain.ocr._input._images import SUFFIXES
from jaxtrain.ocr._input._layout import Layout
from jaxtrain.ocr._input._line import Line, Region
from jaxtrain.ocr._input._page_text import alto_text, page_text, truth_index
from jaxtrain.ocr._input._uncorrected import uncorrected_in
from jaxtrain.ocr._input._xml import Element, numbers_of, read_xml, tag_of, text_at

ROOTS = ("alto", "PcGts")
_MOST_POINTS = 10_000
_IMAGE_FOLDERS = ("images", "Images", "image", "img", "imgs", "scans", "jpg", "png", "tif", "tiff")
_PAGE_OF_A_PDF = re.compile(r"(?i)\.pdf_\d{6}$")  # As `kraken -f pdf` names its output.
_MEND_FOR_PDF = "kraken -f pdf deletes it; give the PDF here, for a command that keeps its pages"


class Page(NamedTuple):
    image: Path | None
    lines: list[Line]  # In the order of the file, each named `file#id`.


def read_page(file: Path, name: str) -> Page:
    """An ALTO file may have several pages, which are then the frames of its image."""
    root = read_xml(file, ROOTS)
    pages, is_alto = root.findall(".//{*}Page"), tag_of(root) == "alto"
    if not pages or (len(pages) > 1 and not is_alto):
        raise InputError("it must describe exactly one <Page>")
    stated = text_at(root, ".//{*}fileName") if is_alto else pages[0].get("imageFilename", "")
    image = _find_image(file, stated)
    mend = _MEND_FOR_PDF if _PAGE_OF_A_PDF.search(file.stem) else "put it beside the XML file"
    missing = f"has no page image ({stated or 'none is named'}; {mend})"
    layout, truth, uncorrected = Layout(root), truth_index(root), uncorrected_in(root)
    lines: list[Line] = []
    for frame, page in enumerate(pages):
        size = _size_of(page, root)
        own: list[Line] = []
        group = f"{image or file}#{frame}" if frame else str(image or file)
        for element in page.iter("{*}TextLine"):
            number = len(lines) + len(own)
            label = element.get("ID") or element.get("id") or number + 1
            text = alto_text(element) if is_alto else page_text(element)
            entry = layout.entry_of(element, file, number, text, truth)
            entry = dataclasses.replace(entry, is_uncorrected=number in uncorrected)
            line_name = f"{name}#{label}"
            line = Line(line_name, image, text.content, group=group, read_from=(file,), entry=entry)
            try:
                polygon, baseline = alto_points(element) if is_alto else _page_points(element)
                region = Region(polygon, baseline, size, frame, layout.angle_of(element))
                line = line.with_(region=region)
            except ValueError as error:
                line = line.failing(f"has unreadable coordinates ({error})")
            own.append(line if image else line.failing(missing))
        lines += with_bands(own)
    return Page(image, lines)


def _size_of(page: Element, root: Element) -> tuple[float, float] | None:
    size = numbers_of(page, "WIDTH", "HEIGHT") or numbers_of(page, "imageWidth", "imageHeight")
    if size and min(size) > 0:
        return size[0], size[1]
    if (text_at(root, ".//{*}MeasurementUnit") or "pixel").strip() != "pixel":
        raise InputError("it is not measured in pixels, so its <Page> needs a WIDTH and a HEIGHT")
    return None


def _find_image(file: Path, stated: str) -> Path | None:
    def names() -> Iterator[str]:
        for spelling in (stated.strip().replace("\\", "/"), unquote(stated.strip())):
            yield from (spelling, short := PurePosixPath(spelling).name)
            yield from (unicodedata.normalize("NFC", short), unicodedata.normalize("NFD", short))
        for suffix in SUFFIXES:
            yield from (file.stem + suffix, file.stem + suffix.upper())

    # Transkribus keeps the XML files one folder below the images.
    above = file.parent.parent if file.parent.name not in ("", "..") else file.parent / ".."
    near = [file.parent, above]
    for folder in (*near, *(each / name for each in near for name in _IMAGE_FOLDERS)):
        for name in filter(None, names()):
            with contextlib.suppress(OSError):
                if (folder / name).is_file():
                    return folder / name
    return None


def alto_points(line: Element) -> tuple[np.ndarray, np.ndarray | None]:
    """Return its polygon, which may be empty, and its baseline."""
    shape = line.find("{*}Shape/{*}Polygon")
    polygon = _points("" if shape is None else shape.get("POINTS", ""))
    if shape is None and (box := numbers_of(line, "HPOS", "VPOS", "WIDTH", "HEIGHT")):
        polygon = box[:2] + np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * box[2:]
    # Before ALTO 4.2 a baseline was one number, a height, which says that the line is level.
    is_level = numbers_of(line, "BASELINE") is not None
    return polygon, None if is_level else _baseline(_points(line.get("BASELINE", "")))


def _page_points(line: Element) -> tuple[np.ndarray, np.ndarray | None]:
    def points(element: Element | None) -> np.ndarray:
        if element is None:
            return _points("")
        older = " ".join(f"{x.get('x')} {x.get('y')}" for x in element.iter("{*}Point"))
        return _points(element.get("points", older))

    return points(line.find("{*}Coords")), _baseline(points(line.find("{*}Baseline")))


def _baseline(points: np.ndarray) -> np.ndarray | None:
    return points if len(points) > 1 and np.ptp(points, axis=0).max() > 0 else None


def _points(text: str) -> np.ndarray:
    values = np.array(re.sub(r"[(),]", " ", text).split(), float)
    if len(values) % 2 or not np.isfinite(values).all():
        raise ValueError(f"{text:.40} is not pairs of numbers")
    if len(values) > 2 * _MOST_POINTS:
        raise ValueError(f"they are over the limit of {_MOST_POINTS:,} points")
    return values.reshape(-1, 2)
