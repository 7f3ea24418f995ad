"""Text lines in an alphabet of three shapes, which a network learns in seconds."""

import numpy as np
from machine import UP_TO_TWO
from PIL import Image

import jaxtrain as jt
from jaxtrain._model import assign
from jaxtrain.ocr._input._prepare import ImageSettings
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._text import TextSettings
from jaxtrain.zoo._vgsl._syntax import parse

TINY = "[1,24,0,1 Cr3,3,8 Mp2,2 S1(1x0)1,3]"
QUICK = {
    "spec": TINY,
    "lr": 0.02,
    "batch_size": 4,
    "warmup": 5,
    "augment": False,
    "devices": UP_TO_TWO,
    "progress": False,
}

_SHAPES = {"a": (8, 20), "b": (20, 30), "c": (30, 42)}


def glyph_lines(count, seed=0, shapes=_SHAPES):
    """Return (image, text) pairs. Each letter is a block of ink at its own height.

    Faint specks in the last row make each a line of its own, even where two have one text.
    """
    rng, pairs = np.random.default_rng(seed), []
    for number in range(count):
        text = "".join(rng.choice(list(shapes), rng.integers(2, 5)))
        image = drawn(text, shapes)
        image[-1, :32] -= np.unpackbits(np.uint16([seed, number]).view(np.uint8))
        pairs.append((image, text))
    return pairs


def drawn(text, shapes=_SHAPES | {" ": (2, 6)}):
    """Each character takes 16 columns. A space is a mark at the top."""
    image = np.full((48, 16 * max(len(text), 4)), 255, np.uint8)
    for place, letter in enumerate(text):
        image[slice(*shapes[letter]), 16 * place + 3 : 16 * place + 12] = 0
    return image


def write_lines(folder, pairs):
    folder.mkdir(parents=True, exist_ok=True)
    for number, (image, text) in enumerate(pairs):
        Image.fromarray(image).save(folder / f"{number:03}.png")
        (folder / f"{number:03}.gt.txt").write_text(f"{text}\n", encoding="utf-8")
    return folder


def untrained(spec=TINY, codec="abc"):
    codec, spec = jt.ocr.Codec(codec), parse(spec)
    network, image = {"spec": str(spec.with_output(codec.classes))}, ImageSettings(*spec.image)
    return jt.ocr.Recognizer(Recipe(network, codec, codec.classes, image, TextSettings()))


def wired(alphabet=" abc"):
    """Return a recogniser that needs no training: it reads what `drawn` draws, by its height."""
    recognizer = untrained("[1,48,0,1 Mp1,2 S1(1x0)1,3]", alphabet)
    kernel = np.zeros((48, 5), np.float32)
    kernel[[4, 14, 25, 36], [1, 2, 3, 4]] = 16
    weights = {"layers/O_2/kernel": kernel, "layers/O_2/bias": np.float32([8, 0, 0, 0, 0])}
    assign(recognizer.model, weights)
    return recognizer
