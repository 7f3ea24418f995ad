"""Laying out a line's strokes as a made-up writer would. Sizes are in x-heights."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxtrain.ocr._handwriting._glyphs import Glyph, glyph

_POINTS_IN_A_JOIN = 36


@dataclasses.dataclass(frozen=True)
class Writer:
    """The habits of one hand.

    Attributes:
        has_pen: Letters are thinned to the path of a pen. Otherwise they keep their font's strokes.
        borrowing: The share of letters whose shape is another font's.
        joining: The share of letters that are joined to the next.
        has_garlands: `n` and `m` hang from the top, like `u`.
        flourish: The length of the strokes that lead into and out of a word, and that cross a `t`.
        haste: How much letters differ from their models and from each other. 1 is usual.
    """

    has_pen: bool
    borrowing: float
    joining: float
    has_garlands: bool
    flourish: float
    haste: float
    stretch: float
    letter_gap: float
    word_gap: float
    slant: float
    ascenders: float
    descenders: float

    @classmethod
    def at_random(cls, rng: np.random.Generator) -> "Writer":
        has_pen = rng.random() < 0.8
        joining = rng.choice([0, 0.6, 0.9, 1], p=[0.15, 0.25, 0.35, 0.25]) * has_pen
        return cls(
            has_pen=has_pen,
            borrowing=rng.choice([0, 0.2, 0.6]) * has_pen,
            joining=joining,
            has_garlands=rng.random() < 0.6 * joining,
            flourish=rng.uniform(0, 1.2) * joining,
            haste=rng.uniform(0.4, 1.7),
            stretch=rng.lognormal(0.1, 0.22),
            letter_gap=rng.uniform(-0.08, 0.15 + 0.5 * joining),
            word_gap=rng.uniform(0.5, 2),
            slant=rng.normal(0.35, 0.38),
            ascenders=rng.lognormal(0.08, 0.28),
            descenders=rng.lognormal(0, 0.3),
        )


def strokes(
    text: str, font: Path, fonts: Mapping[Path, set[str]], writer: Writer, rng: np.random.Generator
) -> np.ndarray:
    """Return the points of a line, shape (count, 2), with y upwards from the baseline.

    Args:
        text: What to write.
        font: The writer's own, which has every character of the text.
        fonts: Those to borrow letters from, each with its characters.
        writer: The hand.
        rng: The source of the differences between letters.
    """
    words, files = [_letters(word) for word in text.split()], list(fonts)
    shapes = {}
    for letter in dict.fromkeys(itertools.chain(*words)):
        other = files[rng.integers(len(files))]
        is_borrowed = rng.random() < writer.borrowing and set(letter) <= fonts[other]
        shapes[letter] = glyph(other if is_borrowed else font, letter, thinned=writer.has_pen)

    pieces, start = [np.zeros((0, 2))], 0.0
    for word in words:
        written, length = _word(word, shapes, writer, rng)
        rise, lift = rng.normal(0, writer.haste * np.array([0.015, 0.08]))
        written[:, 1] += lift + rise * (written[:, 0] - length / 2)
        pieces.append(np.add(written, [start, 0]))
        start += length + writer.word_gap * rng.lognormal(0, 0.3)
    x, y = _wobbled(np.concatenate(pieces), writer.haste, rng).T
    y = (
        y.clip(0, 1)
        + writer.ascenders * np.maximum(y - 1, 0)
        + writer.descenders * np.minimum(y, 0)
    )
    return np.stack([x + writer.slant * y, y], axis=1)


def _letters(word: str) -> list[str]:
    """Keep each combining mark with the letter before it."""
    letters: list[str] = []
    for character in word:
        if letters and unicodedata.category(character) in ("Mn", "Me", "Cf"):
            letters[-1] += character
        else:
            letters.append(character)
    return letters


def _word(
    word: Sequence[str], shapes: Mapping[str, Glyph], writer: Writer, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Return a word's points, and its length."""
    letters, start = [], 0.0
    fading = rng.uniform(0, 0.2) * writer.haste  # Letters get lower towards the end of a word.
    for index, letter in enumerate(word):
        points, advance = _letter(letter, shapes[letter], writer, rng)
        points[:, 1] *= 1 + fading * (0.4 - index / len(word))
        letters.append(np.add(points, [start, 0]))
        start += advance + writer.letter_gap + rng.normal(0, 0.05 * writer.haste)
    joins = [
        _join(letters[index], letters[index + 1], rng)
        for index, pair in enumerate(itertools.pairwise(word))
        if pair[0][0].isalpha() and pair[1][0].islower() and rng.random() < writer.joining
    ]
    return np.concatenate(letters + joins + _flourishes(word, letters, writer, rng)), start


def _flourishes(
    word: Sequence[str], letters: Sequence[np.ndarray], writer: Writer, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the strokes that a running pen adds to a word's letters."""
    found = []
    for index, (letter, points) in enumerate(zip(word, letters, strict=True)):
        if not letter.islower() or not len(points) or not writer.flourish:
            continue
        left, right = points[:, 0].min(), points[:, 0].max()
        before, after, bar = writer.flourish * rng.uniform(0.2, 1, 3)
        if index == 0 and rng.random() < 0.3:
            found.append(_join(np.array([[left - before, rng.uniform(0, 0.3)]]), points, rng))
        if index == len(word) - 1 and rng.random() < 0.4:
            found.append(_join(points, np.array([[right + after, rng.uniform(0, 0.7)]]), rng))
        if letter == "t" and rng.random() < 0.6:
            start = np.array([left + rng.uniform(-0.4, 0.4), rng.uniform(0.9, 1.4)])
            end = start + (0.6 + 2 * bar) * np.array([1, rng.normal(0.08, 0.08)])
            found.append(np.linspace(start, end, 2 * _POINTS_IN_A_JOIN))
    return found


def _letter(
    letter: str, shape: Glyph, writer: Writer, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Return one instance of a letter, and its advance."""
    points = shape.points - [shape.advance / 2, 0.5]
    if writer.has_garlands and letter in ("n", "m") and rng.random() < 0.85:
        points = -points
    points[shape.is_mark] += writer.haste * rng.normal([0.1, 0.08], [0.2, 0.12])
    if letter in ("i", "j") and rng.random() < 0.08 * writer.haste:
        points = points[~shape.is_mark]
    width, height, shear, twist, lift = writer.haste * rng.normal(0, [0.14, 0.12, 0.09, 0.08, 0.06])
    width = writer.stretch * np.exp(width)
    points = points @ [[width, twist], [shear, np.exp(height)]]
    advance = width * shape.advance
    return np.add(points, [advance / 2, 0.5 + lift]), advance


def _join(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a curve from the right of one letter to the left of the next."""
    first, second = (each[np.abs(each[:, 1] - 0.5) < 0.55] for each in (first, second))
    if not len(first) or not len(second):
        return np.zeros((0, 2))
    start, end = first[(first @ [1, -0.2]).argmax()], second[(second @ [1, -0.2]).argmin()]
    middle = (start + end) / 2 + rng.uniform(0, 0.4) * (end - start) @ [[0, -1], [1, 0]]
    along = np.linspace(0, 1, _POINTS_IN_A_JOIN)[:, None]
    return (1 - along) ** 2 * start + 2 * along * (1 - along) * middle + along**2 * end


def _wobbled(points: np.ndarray, haste: float, rng: np.random.Generator) -> np.ndarray:
    """Move the points by a few waves, from a letter's size to a word's, so strokes stay joined."""
    lengths = np.array([1.2, 1.6, 2.2, 3, 5, 12]) * rng.lognormal(0, 0.2, 6)
    angles = rng.uniform(0, np.pi, 6)
    waves = 2 * np.pi * np.stack([np.cos(angles), np.sin(angles)]) / lengths
    phases = (points @ waves + rng.uniform(0, 2 * np.pi, 6)).astype(np.float32)
    return points + np.sin(phases) @ (haste * 0.024 * rng.normal(size=(2, 6)) * lengths**0.6).T
