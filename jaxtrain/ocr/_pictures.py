"""Prepared lines and their readings, for people to look at."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from jaxtrain.ocr._batches import stack_images
from jaxtrain.ocr._input._line import Prepared
from jaxtrain.ocr._predictions import Reading

_SAMPLES = 8


def picture(lines: Sequence[Any]) -> Image.Image:
    """Return the pixels of some lines as one image, dark on light, one below another."""
    sheet = 255 - np.concatenate(stack_images(lines, max(x.shape[1] for x in lines))["images"])
    return Image.fromarray(sheet[..., 0] if sheet.shape[-1] == 1 else sheet)


def samples(lines: Sequence[Prepared], readings: Sequence[Reading]) -> dict[str, Any]:
    """Return a few lines from all over the set, each as an image and as text, for TensorBoard."""
    exhibits: dict[str, Any] = {}
    for number, index in enumerate(range(0, len(lines), -(-len(lines) // _SAMPLES)), start=1):
        name, truth, text, _ = readings[index]
        exhibits[f"line {number}/image"] = picture([lines[index].pixels])
        # Indented, so that Markdown leaves it alone.
        shown = f"    file   {name}\n    truth  {truth}\n    read   {text}"
        exhibits[f"line {number}/reading"] = shown.encode(errors="replace").decode()
    return exhibits
