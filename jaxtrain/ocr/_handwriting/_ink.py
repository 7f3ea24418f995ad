"""Putting strokes on paper, and cutting the line out as it would be from a page."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from jaxtrain.ocr._augment import patches
from jaxtrain.ocr._handwriting._writer import Writer, strokes

_HEIGHT = 48
_FINER = 2  # Strokes are drawn this many times as large, so their edges come out smooth.
_DOTS = np.arange(14)  # These fill the unit circle evenly, as the seeds of a sunflower do.
_DISC = np.sqrt(_DOTS / _DOTS[-1])[:, None] * np.stack(
    [np.cos(2.4 * _DOTS), np.sin(2.4 * _DOTS)], 1
)


def handwrite(
    text: str, font: Path, fonts: Mapping[Path, set[str]], rng: np.random.Generator
) -> Image.Image:
    """Return a grey image of `text`, by a new writer who has learnt mostly from `font`."""
    writer = Writer.at_random(rng)
    points = strokes(text, font, fonts, writer, rng)
    if not len(points):
        return Image.new("L", (_HEIGHT, _HEIGHT), 255)
    # A line is cut near its ascenders and descenders, and may lose the tips of some.
    low, high = np.percentile(points[:, 1], [0.7, 99.3])
    bottom = min(low, -0.4) - rng.uniform(0, 1.1)
    top = max(high, 1.7) + rng.uniform(0, 1.3)
    points[:, 0] -= points[:, 0].min() - rng.uniform(0, 0.7)
    length = points[:, 0].max() + rng.uniform(0.1, 0.7)
    points = np.concatenate([points, *_surroundings(points, length, bottom, top, rng)])

    x_height = _FINER * _HEIGHT / (top - bottom)
    across = max(x_height, 7 * _FINER * len(text) / length)  # A letter needs two frames or so.
    width = int(length * across / _FINER) + 1
    pixels = (points - [0, top]) * [across, -x_height]
    ink = _inked(pixels, _pen(x_height, writer, rng), width, rng)
    return _on_paper(ink, rng)


def _surroundings(
    points: np.ndarray, length: float, bottom: float, top: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the strokes that reach in from the lines above and below, and any underlining."""
    found = []
    spacing = max((top - bottom) * rng.uniform(0.55, 1.05), 2.6)
    for side in (-1, 1):
        if rng.random() < 0.6:
            other = np.add(points, [rng.uniform(0, length), side * spacing])
            other[:, 0] %= length
            found.append(other[(other[:, 1] > bottom) & (other[:, 1] < top)])
    if rng.random() < 0.05:
        start, end = np.sort(rng.uniform(0, length, 2))
        heights = rng.uniform(-0.6, -0.1, 2)
        found.append(np.linspace([start, heights[0]], [end, heights[1]], int(30 * (end - start))))
    return found


def _pen(x_height: float, writer: Writer, rng: np.random.Generator) -> np.ndarray:
    """Return the places that the pen's tip covers, in pixels from its middle."""
    if not writer.has_pen:
        return _DISC[-3:] * rng.uniform(0.3, 1)
    radius = np.clip(x_height * rng.lognormal(-2.65, 0.35), 0.8, 3)
    flatness = rng.choice([1, rng.uniform(1, 2)])  # A quill has a broad edge.
    angle = rng.normal(-0.5, 0.5)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return radius * _DISC * [flatness**0.7, 1 / flatness] @ turn


def _inked(pixels: np.ndarray, pen: np.ndarray, width: int, rng: np.random.Generator) -> np.ndarray:
    """Return how much of each pixel the pen has covered, shape (height, width, 1)."""
    rates = rng.normal(0, 0.15, (2, 3))
    pressure = 1 + rng.uniform(0, 0.2) * np.sin((pixels @ rates).astype(np.float32)).sum(axis=1)
    canvas = np.zeros((_FINER * _HEIGHT + 2, _FINER * width + 2), np.uint8)  # With a rim to drop.
    x, y = (
        (pixels[:, axis, None] + 1.5 + pressure[:, None] * pen[:, axis])
        .astype(int)
        .clip(0, end - 1)
        for axis, end in enumerate(canvas.shape[::-1])
    )
    canvas[y, x] = 255
    image = Image.fromarray(canvas[1:-1, 1:-1]).reduce(_FINER)
    image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.1, 0.75)))
    return np.minimum(np.asarray(image, np.float32)[..., None] * rng.uniform(1, 1.6) / 255, 1)


def _on_paper(ink: np.ndarray, rng: np.random.Generator) -> Image.Image:
    if rng.random() < 0.07:  # A scan in black and white.
        return Image.fromarray((255 - 255 * np.clip(3 * ink[..., 0] - 0.4, 0, 1)).astype(np.uint8))
    marks = ink * np.exp(rng.uniform(0, 0.25) * patches(ink, 1 / 4, rng))
    if rng.random() < 0.2:  # The other side of the leaf shows through.
        behind = np.roll(ink[:, ::-1], rng.integers(_HEIGHT), axis=0)
        marks += rng.uniform(0.03, 0.12) * (behind + np.roll(behind, (1, 1), (0, 1)))
    if rng.random() < 0.15:  # Ruled paper.
        marks[rng.integers(_HEIGHT // 2, _HEIGHT)] += rng.uniform(0.1, 0.4)
    contrast = rng.uniform(0.28, 0.98) ** 2  # From faint pencil to black ink.
    stains, grain = patches(ink, 1, rng), patches(ink, 1 / 24, rng)
    marks += rng.uniform(0, 0.07) * stains + rng.uniform(0, 0.05) * grain
    paper = rng.triangular(100, 240, 255)
    grey = paper * (1 - contrast * np.minimum(marks, 1.1)) + rng.uniform(0, 2) * stains
    if rng.random() < 0.1:  # kraken leaves black around a line's polygon.
        grey[_outside_a_polygon(ink, rng)] = 0
    return Image.fromarray(grey[..., 0].clip(0, 255).astype(np.uint8))


def _outside_a_polygon(ink: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    rows = np.arange(_HEIGHT)[:, None, None]
    above, below = (_HEIGHT * (0.1 + 0.07 * patches(ink, 1 / 2, rng)[:1]) for _ in range(2))
    return ((rows < above) | (rows > _HEIGHT - below)) & (ink < 0.2)
