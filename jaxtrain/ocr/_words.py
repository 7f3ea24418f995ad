"""A line's words, with their places on the page."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain.ocr._bidi import is_control
from jaxtrain.ocr._input._line import Line
from jaxtrain.ocr._predictions import Prediction

# The network marks a narrow place for each letter. These are in the widths of a letter.
_BEYOND_THE_MARKS, _HALF_A_SPACE = 1.5, 0.2


class Word(NamedTuple):
    text: str
    corners: np.ndarray  # Shape (4, 2), in whole units of the page. Clockwise, from its top left.
    confidence: float  # The mean of its characters'.


def words_of(line: Line, prediction: Prediction) -> list[Word]:
    """Return them in logical order. Each reaches to the spaces on its two sides in the image."""
    matches = list(re.finditer(r"\S+", prediction.text))
    if not matches:
        return []
    positions = np.array(prediction.positions, float)
    centres = positions.mean(1)
    spaces = centres[[character.isspace() for character in prediction.text]]
    letter = np.ptp(centres) / (len(centres) - 1) if len(centres) > 1 else line.source_width
    words = []
    for match in matches:
        own = slice(*match.span())
        first, last = positions[own].min(), positions[own].max()
        left = spaces[spaces < centres[own].min()].max(initial=-np.inf) + _HALF_A_SPACE * letter
        right = spaces[spaces > centres[own].max()].min(initial=np.inf) - _HALF_A_SPACE * letter
        left = np.clip(left, first - _BEYOND_THE_MARKS * letter, first)
        right = np.clip(right, last, last + _BEYOND_THE_MARKS * letter)
        confidence = float(np.mean(prediction.confidences[own]))
        words.append(Word(match[0], _corners(line, left, right), confidence))
    return words


def respelt(words: Sequence[Word], texts: Sequence[str]) -> list[Word]:
    """Give each text the box of its word. One with a no-break space spans several."""
    found, start = [], 0
    for text in texts:
        count = len("".join(itertools.filterfalse(is_control, text)).split())
        own = words[min(start, len(words) - 1) :][: max(count, 1)]
        start += count
        first, last = own[0].corners, own[-1].corners
        if (last[0] - first[0]) @ (first[1] - first[0]) < 0:  # It runs from right to left.
            first, last = last, first
        found.append(Word(text, np.array([first[0], *last[1:3], first[3]]), own[0].confidence))
    return found


def _corners(line: Line, left: float, right: float) -> np.ndarray:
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
