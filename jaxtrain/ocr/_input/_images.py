"""Opening images of any depth and mode."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxtrain._base import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".jp2")
MOST_PIXELS = 175_000_000  # Just under Pillow's own limit, which only a global setting moves.


def open_image(source: Any, mode: str, stated_size: Any = None) -> Image.Image:
    """Return a path, a Pillow image or an array in mode `L` or `RGB`, upright and laid on white.

    `stated_size` is a page file's, which shows whether its points are those of the stored pixels.
    """
    try:
        if isinstance(source, Path):
            with Image.open(source) as opened:
                return _flat(_upright(_within_limit(opened), stated_size)).convert(mode)
        image = source if isinstance(source, Image.Image) else _from_array(np.asarray(source))
        return _flat(_upright(_within_limit(image), None)).convert(mode)
    except FileNotFoundError:
        raise InputError("does not exist") from None
    except Image.DecompressionBombError:
        raise InputError(f"is too large (over {MOST_PIXELS:,} pixels; scale it down)") from None
    except Exception as error:  # Pillow's decoders raise all kinds on a damaged file.
        raise InputError(f"is not a readable image ({error})") from error


def same_proportions(size: Any, other: Any) -> bool:
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) < 0.05


def _within_limit(image: Image.Image) -> Image.Image:
    """A file's header gives its size, so nothing has been decoded yet."""
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    return image


def _upright(image: Image.Image, stated_size: Any) -> Image.Image:
    if image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
        return image
    turned = ImageOps.exif_transpose(image)
    return turned if stated_size is None or same_proportions(turned.size, stated_size) else image


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim not in (2, 3):
        raise ValueError(f"its shape is {array.shape}, not (height, width[, channels])")
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.dtype != np.uint8 or array.max() == 1:
        if not np.isfinite(top := float(array.max())):
            raise ValueError("it has NaN or infinite values")
        array = np.round(np.clip(array, 0, None) * (255.0 / _full_scale(top))).astype(np.uint8)
    return Image.fromarray(array)


def _full_scale(top: float) -> float:
    # Resampling can take a float image a little over 1.
    return max(top, 1) if top < 2 else next((x for x in (255, 4095, 65535) if top <= x), top)


def _flat(image: Image.Image) -> Image.Image:
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    if image.mode.startswith(("I", "F")):
        # Pillow would clip 16 bits at 255, and so make the whole line white.
        return _from_array(np.asarray(image))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
