"""Turning inputs into lines: images, folders, page files, lists of paths and objects in memory."""

import io
import json
import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from os.path import realpath
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from jaxtrain._base import (
    InputError,
    InputTypeError,
    JaxtrainError,
    MissingFileError,
    local_path,
    some,
)
from jaxtrain._text import read_text
from jaxtrain.ocr._input._images import SUFFIXES
from jaxtrain.ocr._input._line import Line, Skipped
from jaxtrain.ocr._input._page_text import with_rivals_named, without_old_ocr
from jaxtrain.ocr._input._pages import read_page
from jaxtrain.ocr._input._scans import is_pdf, without_scans
from jaxtrain.ocr._input._transcriptions import GT_SUFFIX, with_texts
from jaxtrain.ocr._input._xml import OtherXmlError, version_of

_LOG = logging.getLogger("jaxtrain")
# File names change their Unicode form when they move between systems.
_FORMS: Any = ("NFC", "NFD")


class Found(NamedTuple):
    lines: list[Line]
    pages: list[Path]  # One file for each page, even if it has no lines.
    xml_files: dict[Path, Any]  # With its `version_of` when read. Also those that were left out.


def find_lines(inputs: Any, gt_suffix: str = GT_SUFFIX, encoding: str | None = None) -> list[Line]:
    """Return the lines of one input or several, in order. Raises for a whole page or a PDF."""
    return find(inputs, gt_suffix, encoding).lines


def find(inputs: Any, gt_suffix: str = GT_SUFFIX, encoding: str | None = None) -> Found:
    finder, lines = _Finder(gt_suffix, encoding), []
    for number, item in enumerate(_items(inputs), start=1):
        source, text = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
        if not isinstance(text, str | None):
            raise InputTypeError(f"Pair {number} must end in its text; got {text!r:.60}.")
        if not _is_path(source):
            lines.append(Line(f"image {number}", source, text))
        elif text is not None:
            lines.append(Line(os.fspath(source), local_path(source), text))
        elif (path := local_path(source)).exists():
            lines += finder.expand(path, os.fspath(source))
        else:
            raise MissingFileError(f"{source}: no such file or folder. Check the path.")
    return finder.finish(lines)


def line_files(inputs: Any, gt_suffix: str = GT_SUFFIX, encoding: str | None = None) -> list[Path]:
    """Return the images, pages and transcriptions that these transcribed lines are read from."""
    lines = with_texts(find_lines(inputs, gt_suffix, encoding), gt_suffix, encoding)
    named = dict.fromkeys(x for line in lines for x in (line.source, *line.read_from))
    return [file for file in named if isinstance(file, Path) and file.is_file()]


def _items(inputs: Any) -> Iterable[Any]:
    is_pair = isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[1], str)
    if _is_path(inputs) or _is_image(inputs) or (is_pair and _is_image(inputs[0])):
        return [inputs]
    if not isinstance(inputs, Iterable) or isinstance(inputs, bytes) or hasattr(inputs, "columns"):
        raise InputTypeError(f"Give paths, images or (image, text) pairs; got {inputs!r:.60}.")
    return inputs.items() if isinstance(inputs, dict) else inputs


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_image(item: Any) -> bool:
    """Tell one image from a stack of them."""
    shape: Any = getattr(item, "shape", ())
    kind = getattr(getattr(item, "dtype", None), "kind", "O")
    is_picture = len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4)
    return isinstance(item, Image.Image) or (is_picture and kind in "biuf")


class _Finder:
    """Expands paths. A folder or a shell's `*` brings more than lines, and that is left out."""

    def __init__(self, gt_suffix: str, encoding: str | None) -> None:
        self._gt_suffix, self._encoding = gt_suffix, encoding
        self._left_out: list[str] = []
        self._open_lists: set[Path] = set()
        self._page_images: set[str] = set()
        self._described: dict[str, str] = {}  # For each page image, the file that gave its lines.
        self._repeats: dict[str, list[Line]] = {}  # The lines of later files for those images.
        self._other_xml: list[str] = []
        self._xml_files: dict[Path, Any] = {}
        self._page_files: set[Path] = set()  # Those of them that could be read as pages.
        self._blank: dict[str, Path] = {}  # For each page image, a file that has no lines.
        self._in_projects: set[Path] = set()  # The files of each folder that has page files.

    def expand(self, path: Path, name: str) -> list[Line]:
        suffix = path.suffix.lower()
        if path.is_dir():
            return self._in_folder(path, name)
        if suffix == ".xml":
            return self._on_page(path, name)
        if suffix == ".arrow":
            return _in_data_set(path, name)
        if suffix in SUFFIXES or suffix in Image.registered_extensions() or is_pdf(path):
            return [Line(name, path)]
        return [] if self._is_transcription(path) else list(self._in_list(path))

    def finish(self, lines: list[Line]) -> Found:
        if self._other_xml and not lines:
            raise InputError(f"{self._other_xml[0]}. Give ALTO or PAGE files, or images.")
        if self._left_out:
            _LOG.warning(
                "Left out %d files that are no line image, page file or text of one: %s.",
                len(self._left_out),
                some(self._left_out, 3),
            )
        if self._repeats:
            _LOG.warning("Left out files whose page was already read: %s.", some(self._repeats, 3))
        lines = with_rivals_named(without_old_ocr(lines), self._repeats)
        pages = [*dict.fromkeys(line.entry.file for line in lines if line.entry)]
        pages += [file for image, file in self._blank.items() if image not in self._described]
        lines = [line for line in lines if not self._has_page_file(line)]
        return Found(without_scans(lines, self._in_projects), pages, self._xml_files)

    def _has_page_file(self, line: Line) -> bool:
        is_image = self._page_images and isinstance(line.source, Path) and not line.group
        return bool(is_image) and line.text is None and realpath(line.source) in self._page_images

    def _is_transcription(self, path: Path) -> bool:
        stem = str(path).removesuffix(self._gt_suffix)
        has_image = stem != str(path) and any(Path(stem + x).exists() for x in SUFFIXES)
        return has_image or path.name.lower().endswith(GT_SUFFIX)

    def _on_page(self, path: Path, name: str) -> list[Line]:
        self._xml_files.setdefault(path, version_of(path))
        try:
            image, lines = read_page(path, name)
        except OtherXmlError as error:
            self._other_xml.append(f"{name}: {error}")
            self._left_out.append(name)
            return []
        except JaxtrainError as error:
            self._page_images |= {realpath(path.with_suffix(suffix)) for suffix in SUFFIXES}
            return [Skipped(name, problem=f"is not a readable page file ({error})")]
        self._page_files.add(path)
        if not lines:
            self._blank.setdefault(realpath(image or path), path)
        if image is not None:
            self._page_images.add(page := realpath(image))
            # Transkribus exports each page as both ALTO and PAGE.
            if lines and self._described.setdefault(page, realpath(path)) != realpath(path):
                self._repeats[name] = lines
                return []
        return lines

    def _in_folder(self, folder: Path, name: str) -> list[Line]:
        found = sorted(_files_below(folder))
        files = [x for x in found if x.suffix.lower() in (*SUFFIXES, ".xml", ".pdf")]
        self._left_out += map(str, _unused(found, files))
        if not files:
            raise InputError(f"{name} has no images ({', '.join(SUFFIXES)}) and no page files.")
        # Unlike a Path, this keeps `name` as it was given.
        names = (os.path.join(name, file.relative_to(folder)) for file in files)  # noqa: PTH118
        lines = [line for own in map(self.expand, files, names) for line in own]
        if not self._page_files.isdisjoint(files):
            self._in_projects.update(files)
        return lines

    def _in_list(self, file: Path) -> Iterator[Line]:
        if file.resolve() in self._open_lists:
            raise InputError(f"{file} lists itself. Remove that entry.")
        self._open_lists.add(file.resolve())
        for number, row in enumerate(read_text(file, self._encoding).split("\n"), start=1):
            entry = row.strip().strip("\x1a")
            if len(entry) > 1 and entry[0] == entry[-1] and entry[0] in "\"'":
                entry = entry[1:-1]
            if entry and (path := _listed(entry, file.parent)):
                for line in self.expand(path, str(path)):
                    given = entry.rstrip("/\\") + line.name.removeprefix(str(path))
                    yield line.with_(given=line.given or given, read_from=(*line.read_from, file))
            elif entry and not entry.startswith("#"):
                problem = f"does not exist (line {number} of the list {file})"
                yield Skipped(str(file.parent / entry), given=entry, problem=problem)
        self._open_lists.remove(file.resolve())


def _in_data_set(file: Path, name: str) -> list[Line]:
    """Read what `ketos compile` wrote."""
    import pyarrow as pa

    try:
        with pa.ipc.open_file(file) as reader:
            table = reader.read_all()
        rows = [(row["im"], row["text"]) for row in table["lines"].to_pylist()]
        kind = json.loads(table.schema.metadata[b"lines"])["type"]
    except (pa.ArrowException, OSError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} is not a data set of ketos ({error}). Give the images or pages themselves."
        ) from error
    parts: list[str | None] = [None] * len(rows)
    for part in ("validation", "test"):
        if part in table.column_names:
            marks = table[part].to_pylist()
            parts = [part if mark else other for mark, other in zip(marks, parts, strict=True)]
    line = Line(name, read_from=(file,), was_cut_by_baseline=kind.endswith("baseline"))
    return [
        line.with_(name=f"{name}#{index + 1}", source=io.BytesIO(image), text=text, part=part)
        for index, ((image, text), part) in enumerate(zip(rows, parts, strict=True))
    ]


def _files_below(folder: Path) -> Iterator[Path]:
    """Follow links, and leave out hidden files and the litter of archives."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(x for x in folders if not x.startswith(".") and x != "__MACOSX")
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _unused(found: list[Path], read: list[Path]) -> Iterator[Path]:
    """Yield the pictures in other formats, and the transcriptions that have no image."""
    stems = {(file.parent, file.name.partition(".")[0]) for file in read}
    for file in found:
        is_picture = file.suffix.lower() in Image.registered_extensions()
        is_alone = (file.parent, file.name.partition(".")[0]) not in stems
        if is_alone and (is_picture or file.name.lower().endswith(GT_SUFFIX)):
            yield file


def _listed(entry: str, folder: Path) -> Path | None:
    """Find a list's entry beside the list or, as ketos does, in the current folder."""
    slashed = os.path.expanduser(entry.replace("\\", "/"))  # noqa: PTH111 - never raises
    for base in (folder, Path()):
        for spelling in (entry, slashed, *(unicodedata.normalize(x, slashed) for x in _FORMS)):
            if os.path.exists(base / spelling):  # noqa: PTH110 - never raises
                return base / spelling
    return None
