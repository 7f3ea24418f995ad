"""Random changes to a prepared line that leave its text as it is.

Sizes are in heights of the line. `_augmenters.py` sends this code to other processes, so it
imports nothing of jaxtrain.
"""

import functools
import itertools

import numpy as np
from PIL import Image, ImageFilter

_SHARE_PER_EPOCH, _MOST_SHARE = 0.15, 0.85
_SHARE_RELIT, _PAPER_GREYS = 0.35, (90, 255)
_GAPS_APART, _GAP_WIDTHS = 4, (0.08, 0.25)


def share_in(epoch: int) -> float:
    """Return the share of lines to change. That slows learning, so it waits until lines repeat."""
    return min(_SHARE_PER_EPOCH * (epoch - 1), _MOST_SHARE)


def distort(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a line that is bent, stretched, slanted, re-inked and relit, as training does.

    Args:
        image: Bytes of shape (height, width, channels), with white 0 and black 255.
        rng: Makes all the random choices.

    Examples:
        An augmentation for `train` or `lines`, which builds on this one:

        >>> def faded(image, rng):
        ...     return (jt.ocr.distort(image, rng) * rng.uniform(0.5, 1)).astype(np.uint8)
        >>> faded(np.zeros((48, 200, 1), np.uint8), np.random.default_rng(0)).shape
        (48, ..., 1)
    """
    image = np.asarray(image)
    if image.ndim != 3 or image.dtype != np.uint8:
        raise ValueError(
            "distort takes uint8 of shape (height, width, channels), such as a row of a batch's "
            f"`pixels`; got {image.dtype} of shape {image.shape}."
        )
    return augment(image, 2 * image.shape[1], rng)


def squeezed(pixels: np.ndarray, most_width: int) -> np.ndarray:
    """Return a line that is scaled down to this many columns, if it has more."""
    height, width, channels = pixels.shape
    if width <= most_width:
        return pixels
    image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
    return np.atleast_3d(np.asarray(image.resize((int(most_width), height))))


def augment(pixels: np.ndarray, most_width: int, rng: np.random.Generator) -> np.ndarray:
    """Bend, stretch and slant a line of shape (height, width, channels), and vary its ink."""
    if rng.random() < _SHARE_RELIT:
        pixels = _relit(pixels, rng)
    paper = _paper_of(pixels)
    image = _warped(pixels, paper, most_width, rng)
    if rng.random() < 0.2:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.9) * len(pixels) / 48))
    ink = _with_other_strokes(np.atleast_3d(np.asarray(image, np.float32)) - paper, rng)
    ink *= np.exp(rng.uniform(-0.3, 0.1) + rng.uniform(0, 0.3) * patches(ink, 1, rng))
    _wipe_gaps(ink, rng)
    if rng.random() < 0.3:
        ink += rng.uniform(0, 20) * rng.standard_normal((*ink.shape[:2], 1), np.float32)
    return (ink + paper).clip(0, 255).astype(np.uint8)


def _paper_of(pixels: np.ndarray) -> np.ndarray:
    return np.percentile(pixels[::4, ::4], 30, axis=(0, 1), method="lower")


def _relit(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give the paper another grey, and the ink another contrast. The white margins stay white.

    A network that has seen only a few pages' paper can't otherwise read a darker scan at all.
    """
    columns = np.flatnonzero(pixels.any(axis=(0, 2)))
    if not len(columns):
        return pixels
    relit = pixels.copy()
    line = relit[:, columns[0] : columns[-1] + 1]
    paper = max(255 - _paper_of(line).mean(), 1)
    greys = rng.uniform(*_PAPER_GREYS) * (np.arange(256) / paper) ** rng.lognormal(-0.1, 0.45)
    line[:] = 255 - greys.clip(0, 255).astype(np.uint8)[255 - line]
    return relit


def _warped(
    pixels: np.ndarray, paper: np.ndarray, most_width: int, rng: np.random.Generator
) -> Image.Image:
    height, width, channels = pixels.shape
    stretched = min(round(width * np.exp(rng.uniform(-0.2, 0.15))), most_width)
    edges = np.linspace(0, stretched, max(3 * stretched // height, 1) + 1).round().astype(int)
    # Each edge between strips gets a top and a bottom point in the source. They move both
    # together, which makes letters wider or narrower, and apart, which twists them.
    together = rng.normal(0, [[[0.04]], [[0.015]]], (2, 1, len(edges)))
    wobble = rng.uniform(0, height) * (together + rng.normal(0, 0.02, (2, 2, len(edges))))
    slant = rng.normal(0, 0.15) * height / 2
    half = np.exp(rng.uniform(-0.12, 0.12)) * height / 2
    start, end = rng.normal(1.5, 0.025, 2) * height
    middle = np.linspace(start, end, len(edges))
    sides = np.array([[-1], [1]])
    x = edges * width / stretched + sides * slant + wobble[0]
    y = middle + sides * half + wobble[1]
    top, bottom = np.stack([x, y], axis=-1)
    quads = np.hstack([top[:-1], bottom[:-1], bottom[1:], top[1:]]).tolist()
    boxes = [(left, 0, right, height) for left, right in itertools.pairwise(edges)]
    # Above and below the line comes more of its own paper.
    source = np.concatenate([blank := np.broadcast_to(paper, pixels.shape), pixels, blank])
    return Image.fromarray(source[..., 0] if channels == 1 else source).transform(
        (stretched, height),
        Image.Transform.MESH,
        list(zip(boxes, quads, strict=True)),
        Image.Resampling.BILINEAR,
    )


def _with_other_strokes(ink: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Thicken the strokes in some places and thin them in others, by up to a pixel a side."""
    padded = np.pad(ink, ((1, 1), (1, 1), (0, 0)), "edge")
    near = ink, padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    thick, thin = functools.reduce(np.maximum, near), functools.reduce(np.minimum, near)
    broad, fine = rng.uniform(0, 0.5, 2)
    change = rng.normal(0, 0.3) + broad * patches(ink, 1, rng) + fine * patches(ink, 1 / 16, rng)
    # A hairline has no ink left once it is thinned in full.
    return ink + change.clip(-0.6, 1) * np.where(change > 0, thick - ink, ink - thin)


def _wipe_gaps(ink: np.ndarray, rng: np.random.Generator) -> None:
    """Wipe out narrow strips, so that the network learns to read a letter by its neighbours too."""
    height, width, _ = ink.shape
    for left in rng.integers(width, size=rng.poisson(width / height / _GAPS_APART)):
        ink[:, left : left + int(rng.uniform(*_GAP_WIDTHS) * height)] = 0


def patches(like: np.ndarray, size: float, rng: np.random.Generator) -> np.ndarray:
    """Return smooth noise of shape (height, width, 1), which changes over this distance."""
    height, width, _ = like.shape
    knots = rng.standard_normal((int(1 / size) + 2, int(width / height / size) + 2), np.float32)
    smooth = Image.fromarray(knots).resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(smooth)[..., None]
