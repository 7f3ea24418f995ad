"""A text line at each stage of its way to the network, and the account of the skipped ones."""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from jaxtrain._base import InputError, some

_LOG = logging.getLogger("jaxtrain")
NO_TEXT, EMPTY_TEXT = "has no transcription", "has an empty transcription"
Usable = TypeVar("Usable")


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Where a line is on its page. Points have shape (count, 2), as x and y."""

    polygon: np.ndarray
    baseline: np.ndarray | None
    page_size: tuple[float, float] | None  # The page's width and height in the points' unit.
    frame: int = 0  # Of an image file that has several pages.
    angle: float = 0  # The clockwise turn, in degrees, that sets a line without a baseline upright.
    is_guessed: bool = False  # The polygon is only a band around the baseline.


@dataclasses.dataclass(frozen=True)
class Text:
    """A line's text as a page file has it, which may be a program's and no transcription."""

    content: str | None
    words: tuple[str, ...] = ()  # The texts of its own word elements.
    index: float = 0  # Of PAGE's TextEquiv. One with only a confidence has infinity.
    has_confidence: bool = False
    other_indices: tuple[float, ...] = ()  # Of its further TextEquivs.


@dataclasses.dataclass(frozen=True)
class Entry:
    """What a page file says of a line, besides its place."""

    file: Path
    number: int  # Among the file's lines, from 0.
    text: Text
    truth_index: int | None  # Of the TextEquivs that are transcriptions, if they have one.
    rank: tuple[int, ...]  # Sorts the lines into reading order.
    line_types: tuple[str, ...]
    region_types: tuple[str, ...]
    direction: str | None  # "L" or "R", for the side that it starts on.
    is_uncorrected: bool = False  # Its text is a model's, on a page that nobody has corrected.
    rival: str | None = None  # A file that was left out, and has other text for the same image.


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Line:
    """A line as it was found. Each later stage is a subclass, with what that stage adds.

    Attributes:
        name: For messages: the file, and in a page file the line's id after a `#`.
        source: The path of the image, which may be a whole page, or an image in memory.
        given: The name as a list of paths has it, if it came from one.
        group: Lines of one page or one transcription share this, and are never split up.
        read_from: The lists, page file and transcription that it came from.
        was_cut_by_baseline: Its image is from a page, and kraken has straightened it already.
        part: `validation` or `test`, if its data set marks it so.
    """

    name: str
    source: Any = None
    text: str | None = None
    region: Region | None = None
    given: str | None = None
    group: str | None = None
    read_from: tuple[Any, ...] = ()
    entry: Entry | None = None
    was_cut_by_baseline: bool = False
    part: str | None = None

    @property
    def has_baseline(self) -> bool:
        on_its_page = self.region is not None and self.region.baseline is not None
        return on_its_page or self.was_cut_by_baseline

    def with_(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def as_found(self) -> "Line":
        return Line(**_fields(self, Line))

    def failing(self, problem: str) -> "Skipped":
        """A line that is skipped already keeps its first problem."""
        if isinstance(self, Skipped):
            return self
        return Skipped(**_fields(self, Line), problem=problem)

    def prepared_as(
        self, pixels: Any, source_width: int, digest: str, edges: np.ndarray | None = None
    ) -> "Prepared":
        own = _fields(self, Line)
        own["text"] = self.text or ""
        return Prepared(**own, pixels=pixels, source_width=source_width, digest=digest, edges=edges)


@dataclasses.dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Skipped(Line):
    """A line that can't be used. It keeps its place among the others."""

    problem: str  # The kind of fault, then any details in brackets.


@dataclasses.dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Measured(Line):
    """What stays of a prepared line once it has been read, and its pixels are let go.

    Attributes:
        text: Empty if it has no transcription.
        source_width: The width of the line before it was scaled.
        digest: What tells it from other lines. Its text and its path play no part.
        edges: For a line of a page, its upper and lower edge in the page's coordinates, at even
            steps from its left end to its right. The shape is (steps, 2, 2). The cache has none.
    """

    text: str
    source_width: int
    digest: str
    edges: np.ndarray | None


@dataclasses.dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Prepared(Measured):
    """A line that is ready for a network."""

    pixels: Any  # Bytes of shape (height, width, channels), or the cache's handle to them.

    def without_pixels(self) -> Measured:
        return Measured(**_fields(self, Measured))


def _fields(line: Line, stage: type[Line]) -> dict[str, Any]:
    return {field.name: getattr(line, field.name) for field in dataclasses.fields(stage)}


def only_skipped(lines: Iterable[object]) -> list[Skipped]:
    return [line for line in lines if isinstance(line, Skipped)]


def without_skipped(lines: Iterable[Usable | Skipped]) -> list[Usable]:
    return [line for line in lines if not isinstance(line, Skipped)]


def usable(lines: Sequence[Usable | Skipped], purpose: str) -> list[Usable]:
    """Return the lines that are not skipped, and warn of the rest. Raises if most are skipped."""
    check_most_usable(lines, purpose)
    if only_skipped(lines):
        _LOG.warning("Skipped %s:\n  %s", *_account(lines, purpose))
    return without_skipped(lines)


def is_untranscribed(line: Line) -> bool:
    return isinstance(line, Skipped) and line.problem.startswith((NO_TEXT, EMPTY_TEXT))


def check_most_usable(lines: Sequence[object], purpose: str) -> None:
    if not lines:
        raise InputError(f"There are no {purpose} lines. Check the lists and page files.")
    # In a project that is under way, most lines may not be transcribed yet.
    faulty = [line for line in only_skipped(lines) if not is_untranscribed(line)]
    if len(without_skipped(lines)) < max(len(faulty), 1):
        count, listing = _account(lines, purpose)
        raise InputError(f"{count} can't be used. Mend them, or leave them out:\n  {listing}")


def check_files_were_read(lines: Sequence[Line]) -> None:
    """Name the damaged and missing files. They may be why the inputs seem to have no pages."""
    if unread := [line for line in only_skipped(lines) if line.source is None]:
        check_most_usable(unread, "input")


def _account(lines: Sequence[object], purpose: str) -> tuple[str, str]:
    """Count the skipped lines, and name a few of each kind."""
    by_kind = collections.defaultdict(list)
    for line in only_skipped(lines):
        by_kind[line.problem.partition(" (")[0]].append(f"{line.name} {line.problem}")
    count = f"{sum(map(len, by_kind.values()))} of {len(lines)} {purpose} lines"
    return count, some((some(names, 10, "\n  ") for names in by_kind.values()), 10, "\n  ")
