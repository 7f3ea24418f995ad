"""What a recogniser read in a line."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from jaxtrain.ocr._decoding import Mark
from jaxtrain.ocr._input._line import Line, Prepared
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._text import TextSettings


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A line's text in logical order, with a confidence and a position for each character.

    Attributes:
        name: The path as it was given, with `#id` for a line of a page.
        confidences: From 0 to 1.
        positions: The left and right of where the network saw each character, in pixels of the
            line's image or, on a page, along the straightened line. CTC marks a narrow place in
            or beside a letter, not its whole width. Empty if a network's own decoding gives none.
        problem: Why the line could not be read. Its text is then empty.
        page: The ALTO or PAGE file that the line is in, if any.
        is_kept: `keep_text` left the line's own text in the page's copy, and not this reading.

    Examples:
        >>> lines = jt.ocr.synth(["one line"], "lines", count=2)
        >>> spec = "[1,16,0,1 Mp2,2 S1(1x0)1,3]"
        >>> recognizer = jt.ocr.train(lines, spec=spec, epochs=1, progress=False)
        >>> good, bad = recognizer.predict([lines[0], np.full((16, 64), np.nan)])
        >>> len(good.text) == len(good.confidences) == len(good.positions)
        True
        >>> bad
        Prediction(name='image 2', text='', problem="is not a readable image (it has NaN ...)")
    """

    name: str
    text: str
    confidences: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    positions: tuple[tuple[int, int], ...] = dataclasses.field(default=(), repr=False)
    problem: str | None = None
    page: str | None = dataclasses.field(default=None, repr=False)
    is_kept: bool = dataclasses.field(default=False, repr=False)


def unread(line: Line, problem: str) -> Prediction:
    return Prediction(line.given or line.name, "", problem=problem)


def make_prediction(
    line: Prepared, marks: Sequence[Mark], frames: int, recipe: Recipe
) -> Prediction:
    spans = recipe.codec._spans(mark.label for mark in marks)
    return spelt([(entry, marks[start:end]) for entry, start, end in spans], line, frames, recipe)


def spelt(
    entries: Sequence[tuple[str, Sequence[Mark]]],
    line: Prepared,
    frames: int,
    recipe: Recipe,
    known: str | None = None,
) -> Prediction:
    """Make the prediction that has these entries of the codec, from left to right."""
    display = "".join(entry for entry, _ in entries)
    text, places = recipe.text.for_line(line).from_display(display, known)
    shown = [marks for entry, marks in entries for _ in entry]
    parts = [shown[place] for place in places]

    width, margin = line.pixels.shape[1], recipe.image.margin
    columns = np.array([(part[0].start, part[-1].end) for part in parts]) * width / max(frames, 1)
    shares = ((columns - margin) / (width - 2 * margin)).clip(0, 1)
    positions = np.round(shares * line.source_width).astype(int).tolist()
    confidences = tuple(min(mark.chance for mark in part) for part in parts)
    return Prediction(line.given or line.name, text, confidences, tuple(map(tuple, positions)))


class Reading(NamedTuple):
    """One scored line."""

    name: str
    truth: str
    text: str
    errors: int


def reading_of(line: Line, text: str, settings: TextSettings) -> Reading:
    """Compare the clean `text` that was read with the line's transcription."""
    truth = settings.clean(line.text or "")
    return Reading(line.name, truth, text, Levenshtein.distance(truth, text))
