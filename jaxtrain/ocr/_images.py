"""Reading line images and preparing them for a network."""

import dataclasses
import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jaxtrain._core._errors import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp")
_MOST_WIDTH = 16_384


@dataclasses.dataclass(frozen=True)
class ImageSettings:
    height: int = 48
    padding: int = 8  # Blank columns on each side.

    def prepare(self, image: Image.Image) -> np.ndarray:
        """Return a line as bytes of shape (height, width), with paper 0 and ink 255."""
        width = max(round(image.width * self.height / image.height), 1)
        if width > _MOST_WIDTH:
            raise InputError(f"is {width} pixels wide once scaled; the limit is {_MOST_WIDTH}")
        grey = np.asarray(image.resize((width, self.height), Image.Resampling.LANCZOS), np.float32)
        ink, paper = np.percentile(grey, [1, 70])
        line = np.clip((paper - grey) / max(paper - ink, 32), 0, 1)
        return np.pad(np.round(255 * line).astype(np.uint8), ((0, 0), (self.padding,) * 2))


def open_grey(source: Any) -> Image.Image:
    """Return a path, a Pillow image or an array as 8-bit grey, laid on white."""
    try:
        if isinstance(source, str | os.PathLike):
            with Image.open(source) as image:
                return _grey(ImageOps.exif_transpose(image))
        return _grey(source if isinstance(source, Image.Image) else _from_array(np.asarray(source)))
    except FileNotFoundError:
        raise InputError("no such file") from None
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"is not a readable image ({error})") from error


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.dtype != np.uint8:
        top = float(array.max())
        array = np.round(np.clip(array, 0, None) * (255.0 / _full_scale(top))).astype(np.uint8)
    return Image.fromarray(array)


def _full_scale(top: float) -> float:
    return next((white for white in (1, 255, 4095, 65535) if top <= white), top)


def _grey(image: Image.Image) -> Image.Image:
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    if image.mode.startswith(("I", "F")):
        # Pillow would clip 16 bits at 255, and so make the whole line white.
        return _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L")
