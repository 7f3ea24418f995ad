"""A line's words, with their places on the page."""

import bisect
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.ocr._bidi import is_control
from jaxtrain.ocr._input._line import Measured
from jaxtrain.ocr._predictions import Prediction

# The network marks a narrow place for each letter. These are in the widths of a letter.
_BEYOND_THE_MARKS, _HALF_A_SPACE = 1.5, 0.2


class Word(NamedTuple):
    """A word, or with `corners` None a whole line whose words have no known places."""

    text: str
    corners: Any  # Shape (4, 2), in whole units of the page. Clockwise, from its top left.
    confidence: float  # The mean of its characters'.


def words_of(line: Measured, prediction: Prediction) -> list[Word]:
    """Return what lies between its spaces, in logical order. Without positions, all of it."""
    if prediction.text.strip() and not prediction.positions:
        return [Word(prediction.text, None, float(np.mean(prediction.confidences)))]
    matches = list(re.finditer(r"\S+", prediction.text))
    return _placed(line, prediction, [(match[0], slice(*match.span())) for match in matches])


def words_spelt(line: Measured, prediction: Prediction, texts: Sequence[str]) -> list[Word]:
    """Return a word for each of `texts`, which together have the prediction's `letters_of`."""
    owners = [place for place, x in enumerate(prediction.text) for _ in letters_of(x)]
    if not owners:
        return []
    counts = [len(letters_of(text)) for text in texts]
    visible = [place for place, count in enumerate(counts) if count]
    ends = np.cumsum(counts).clip(1, len(owners))
    spans = []
    for place, text in enumerate(texts):
        # One that leaves no trace, such as a direction mark, shares the box of the next.
        shown = visible[min(bisect.bisect_left(visible, place), len(visible) - 1)]
        own = owners[max(ends[shown] - counts[shown], 0) : ends[shown]]
        spans.append((text, slice(own[0], own[-1] + 1)))
    return _placed(line, prediction, spans)


def with_phrase(words: Sequence[Word], phrase: str) -> list[Word]:
    """Join the first run of words that spells `phrase` into one, with a box around them all."""
    texts, parts = [word.text.strip() for word in words], phrase.split()
    for start in range(len(words)):
        end = start + len(parts)
        if texts[start:end] == parts:
            first, last = words[start].corners, words[end - 1].corners
            if (last[0] - first[0]) @ (first[1] - first[0]) < 0:  # It runs from right to left.
                first, last = last, first
            corners = np.array([first[0], last[1], last[2], first[3]])
            return [*words[:start], Word(phrase, corners, words[start].confidence), *words[end:]]
    return list(words)


def split_at_spaces(text: str) -> list[str]:
    """Return parts that single spaces join to `text`. Any further spaces go with the next word."""
    return re.split(r"(?<=\S) (?=\s*\S)", text)


def letters_of(text: str) -> str:
    """Return what stays of a text in every Unicode form, without spaces and direction marks."""
    decomposed = unicodedata.normalize("NFKD", text)
    return "".join(x for x in decomposed if not x.isspace() and not is_control(x))


def _placed(
    line: Measured, prediction: Prediction, spans: Sequence[tuple[str, slice]]
) -> list[Word]:
    """Each word reaches to the spaces on its two sides in the image, or halfway to a letter."""
    if not spans:
        return []
    positions = np.array(prediction.positions, float)
    centres = positions.mean(1)
    is_space = np.array([character.isspace() for character in prediction.text])
    letter = np.ptp(centres) / (len(centres) - 1) if len(centres) > 1 else line.source_width

    def room(distances: np.ndarray) -> float:
        ahead = np.where(distances > 0, distances, np.inf)
        nearest = ahead.argmin()
        if is_space[nearest]:
            return ahead[nearest] - _HALF_A_SPACE * letter
        return ahead[nearest] / 2

    words = []
    for text, own in spans:
        first, last = positions[own].min(), positions[own].max()
        low, high = centres[own].min(), centres[own].max()
        left = np.clip(low - room(low - centres), first - _BEYOND_THE_MARKS * letter, first)
        right = np.clip(high + room(centres - high), last, last + _BEYOND_THE_MARKS * letter)
        confidence = float(np.mean(prediction.confidences[own]))
        words.append(Word(text, _corners(line, left, right), confidence))
    return words


def _corners(line: Measured, left: float, right: float) -> np.ndarray:
    assert line.edges is not None and line.region is not None
    places = np.linspace(0, line.source_width, len(line.edges))
    columns = line.edges.reshape(-1, 4).T
    start, end = np.array([np.interp([left, right], places, x) for x in columns]).T.reshape(2, 2, 2)
    corners = np.array([start[0], end[0], end[1], start[1]])
    # A polygon follows the ink, so between the ends it may reach higher and lower.
    points = np.vstack([corners, *line.edges[(left < places) & (places < right)]])
    down = (start[1] - start[0]) + (end[1] - end[0])
    down /= max(np.hypot(*down), 1e-9)
    depths = points @ down
    corners += np.outer(np.repeat([depths.min(), depths.max()], 2) - depths[:4], down)
    return np.clip(corners, 0, line.region.page_size or np.inf).round().astype(int)
