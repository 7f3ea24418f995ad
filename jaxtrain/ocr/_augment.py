"""Random changes to a prepared line that leave its text as it is.

`_augmenters.py` also runs this file as a script, so it imports nothing of jaxtrain.
"""

import contextlib
import itertools
import pickle
import sys

import numpy as np
from PIL import Image, ImageFilter

_SHARE_PER_EPOCH, _MOST_SHARE = 0.15, 0.85


def share_in(epoch: int) -> float:
    """Return the share of lines to change. That slows learning, so it waits until lines repeat."""
    return min(_SHARE_PER_EPOCH * (epoch - 1), _MOST_SHARE)


def augment(pixels: np.ndarray, most_width: int, rng: np.random.Generator) -> np.ndarray:
    """Bend, stretch and slant a line of shape (height, width, channels), and vary its ink."""
    image = _warped(pixels, most_width, rng)
    if rng.random() < 0.3:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.9) * len(pixels) / 48))
    # A power below 1 spreads the ink into its soft edge, and one above 1 thins it.
    curve = np.linspace(0, 1, 256, dtype=np.float32) ** np.float32(np.exp(rng.uniform(-0.6, 0.6)))
    ink = (255 * rng.uniform(0.7, 1.1) * curve)[np.atleast_3d(np.asarray(image))]
    if rng.random() < 0.3:
        ink += rng.uniform(0, 20) * rng.standard_normal((*ink.shape[:2], 1), np.float32)
    return ink.clip(0, 255).astype(np.uint8)


def _warped(pixels: np.ndarray, most_width: int, rng: np.random.Generator) -> Image.Image:
    height, width, channels = pixels.shape
    stretched = min(round(width * np.exp(rng.uniform(-0.15, 0.15))), most_width)
    edges = np.linspace(0, stretched, max(2 * stretched // height, 1) + 1).round().astype(int)
    # Each edge between strips gets a top and a bottom point in the source.
    wobble = rng.normal(0, rng.uniform(0, 0.02) * height, (2, 2, len(edges)))
    slant = rng.normal(0, 0.15) * height / 2
    half = np.exp(rng.uniform(-0.1, 0.15)) * height / 2
    start, end = rng.normal(1.5, 0.03, 2) * height
    middle = np.linspace(start, end, len(edges))
    sides = np.array([[-1], [1]])
    x = edges * width / stretched + sides * slant + wobble[0]
    y = middle + sides * half + wobble[1]
    top, bottom = np.stack([x, y], axis=-1)
    quads = np.hstack([top[:-1], bottom[:-1], bottom[1:], top[1:]]).tolist()
    boxes = [(left, 0, right, height) for left, right in itertools.pairwise(edges)]
    # Above and below the line comes more of its own paper.
    paper = np.median(pixels[::4, ::4], axis=(0, 1)).astype(np.uint8)
    source = np.concatenate([blank := np.broadcast_to(paper, pixels.shape), pixels, blank])
    return Image.fromarray(source[..., 0] if channels == 1 else source).transform(
        (stretched, height),
        Image.Transform.MESH,
        list(zip(boxes, quads, strict=True)),
        Image.Resampling.BICUBIC,
    )


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError):
        while jobs := pickle.load(sys.stdin.buffer):
            pickle.dump([augment(*job) for job in jobs], sys.stdout.buffer)
            sys.stdout.buffer.flush()
