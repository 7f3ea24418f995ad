"""A font's letters as clouds of points, which can be bent at will.

Points are (x, y) in x-heights, with y upwards from the baseline. Every font is set upright, so
that the letters of several can be mixed.
"""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import scipy
from PIL import Image, ImageDraw, ImageFont

_X_HEIGHT = 30  # In pixels, as the letters are traced.
_SHORT_LETTERS, _UPRIGHT_LETTERS = "aemnou", "dhilmnpu"
_RING = ((0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0), (0, 0))  # Clockwise from north.


@dataclasses.dataclass(frozen=True)
class Glyph:
    """One letter.

    Attributes:
        points: Shape (count, 2).
        is_mark: Shape (count,). Whether a point is in a dot or an accent above the letter.
        advance: The distance to the start of the next letter.
    """

    points: np.ndarray
    is_mark: np.ndarray
    advance: float


@dataclasses.dataclass(frozen=True)
class _Face:
    font: ImageFont.FreeTypeFont
    baseline: float  # In pixels below the font's own, above which some fonts float.
    slant: float = 0


@functools.lru_cache(maxsize=65_536)
def glyph(file: Path, letter: str, *, thinned: bool) -> Glyph:
    """Return a letter with its accents: all of its ink, or only the middle of its strokes."""
    return _traced(_face(file), letter, thinned=thinned)


@functools.lru_cache(maxsize=1024)
def _face(file: Path) -> _Face:
    font = ImageFont.truetype(file, 200)
    _, top, _, bottom = np.median([font.getbbox(x, anchor="ls") for x in _SHORT_LETTERS], axis=0)
    scale = _X_HEIGHT / max(min(bottom, 0) - top, 20)
    face = _Face(font.font_variant(size=200 * scale), min(bottom, 0) * scale)
    letters = [_traced(face, letter, thinned=False).points for letter in _UPRIGHT_LETTERS]

    def uprightness(slant: float) -> float:
        columns = (np.rint((x - slant * y) * _X_HEIGHT) for x, y in map(np.transpose, letters))
        return sum((np.unique(each, return_counts=True)[1] ** 2).sum() for each in columns)

    return dataclasses.replace(face, slant=max(np.linspace(-0.3, 1.2, 31), key=uprightness))


def _traced(face: _Face, letter: str, *, thinned: bool) -> Glyph:
    left, top, right, bottom = (int(x) for x in face.font.getbbox(letter, anchor="ls"))
    image = Image.new("L", (right - left + 2, bottom - top + 2))
    ImageDraw.Draw(image).text((1 - left, 1 - top), letter, 255, face.font, anchor="ls")
    ink = np.asarray(image) > 64
    if thinned:
        ink = _thinned(ink)
    rows, columns = np.nonzero(ink)
    y = (face.baseline - (rows + top - 1)) / _X_HEIGHT
    x = (columns + left - 1) / _X_HEIGHT - face.slant * (y - 0.5)
    piece = scipy.ndimage.label(ink, np.ones((3, 3)))[0][rows, columns]
    is_mark = ~np.isin(piece, piece[y < 1])
    points = np.stack([x, y], axis=1).astype(np.float32)
    return Glyph(points, is_mark, face.font.getlength(letter) / _X_HEIGHT)


def _thinned(ink: np.ndarray) -> np.ndarray:
    """Peel strokes down to one pixel, by the rules of Guo and Hall (1989)."""
    height, width = ink.shape
    padded = np.pad(ink, 1)
    middle = padded[1:-1, 1:-1]
    ring = [padded[row : row + height, column : column + width] for row, column in _RING]
    before = None
    while before != middle.sum():
        before = middle.sum()
        for n, ne, e, se, s, sw, w, nw in (ring, ring[4:] + ring[:4]):
            pieces = np.sum([~n & (ne | e), ~e & (se | s), ~s & (sw | w), ~w & (nw | n)], axis=0)
            neighbours = np.minimum(
                np.sum([nw | n, ne | e, se | s, sw | w], axis=0),
                np.sum([n | ne, e | se, s | sw, w | nw], axis=0),
            )
            is_on_this_side = ~((s | sw | ~nw) & w)
            middle &= ~((pieces == 1) & (neighbours >= 2) & (neighbours <= 3) & is_on_this_side)
    return middle
