"""A text line on its way to the network, and the account of those that can't be used."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain._base import InputError, some

_LOG = logging.getLogger("jaxtrain")
NO_TEXT, EMPTY_TEXT = "has no transcription", "has an empty transcription"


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
    """A line image, and what is known of it.

    Attributes:
        name: For messages: the file, and in a page file the line's id after a `#`.
        source: The path of the image, which may be a whole page, or an image in memory.
        given: The name as a list of paths has it, if it came from one.
        group: Lines of one page or one transcription share this, and are never split up.
        read_from: The lists, page file and transcription that it came from.
        pixels: Once prepared, bytes of shape (height, width, channels), or a handle to them.
        source_width: The width of the line before it was prepared.
        edges: For a line of a page, its upper and lower edge in the page's coordinates, at even
            steps from its left end to its right. The shape is (steps, 2, 2).
        was_cut_by_baseline: Its image is from a page, and kraken has straightened it already.
        digest: Once prepared, what tells it from other lines. Its text and its path play no part.
        part: `validation` or `test`, if its data set marks it so.
        problem: Why the line can't be used: the kind of fault, then any details in brackets.
    """

    name: str
    source: Any = None
    text: str | None = None
    region: Region | None = None
    given: str | None = None
    group: str | None = None
    pixels: Any = None
    source_width: int = 0
    problem: str | None = None
    read_from: tuple[Any, ...] = ()
    entry: Entry | None = None
    edges: np.ndarray | None = None
    was_cut_by_baseline: bool = False
    digest: str = ""
    part: str | None = None

    def with_(self, **changes: Any) -> "Line":
        return dataclasses.replace(self, **changes)

    @property
    def has_baseline(self) -> bool:
        on_its_page = self.region is not None and self.region.baseline is not None
        return on_its_page or self.was_cut_by_baseline

    def failing(self, problem: str) -> "Line":
        return self if self.problem else self.with_(problem=problem)


def usable(lines: Sequence[Line], purpose: str) -> list[Line]:
    """Return the lines without problems, and warn of the rest. Raises if most have problems."""
    check_most_usable(lines, purpose)
    if any(line.problem for line in lines):
        _LOG.warning("Skipped %s:\n  %s", *_account(lines, purpose))
    return [line for line in lines if not line.problem]


def check_most_usable(lines: Sequence[Line], purpose: str) -> None:
    if not lines:
        raise InputError(f"There are no {purpose} lines. Check the lists and page files.")
    # In a project that is under way, most lines may not be transcribed yet.
    begun = [x for x in lines if not (x.problem or "").startswith((NO_TEXT, EMPTY_TEXT))]
    if not begun or 2 * sum(bool(line.problem) for line in begun) > len(begun):
        count, listing = _account(lines, purpose)
        raise InputError(f"{count} can't be used. Mend them, or leave them out:\n  {listing}")


def check_files_were_read(lines: Sequence[Line]) -> None:
    """Name the damaged and missing files. They may be why the inputs seem to have no pages."""
    if unread := [line for line in lines if line.problem and line.source is None]:
        check_most_usable(unread, "input")


def _account(lines: Sequence[Line], purpose: str) -> tuple[str, str]:
    """Count the lines with problems, and name a few of each kind."""
    by_kind = collections.defaultdict(list)
    for line in lines:
        if line.problem:
            by_kind[line.problem.partition(" (")[0]].append(f"{line.name} {line.problem}")
    count = f"{sum(map(len, by_kind.values()))} of {len(lines)} {purpose} lines"
    return count, some((some(names, 10, "\n  ") for names in by_kind.values()), 10, "\n  ")


def widths_of(lines: Sequence[Line]) -> np.ndarray:
    return np.array([line.pixels.shape[1] for line in lines], np.int32)
