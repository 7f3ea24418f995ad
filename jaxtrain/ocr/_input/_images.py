"""Opening images of any depth and mode."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxtrain._base import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".jp2")
MOST_PIXELS = 175_000_000  # Just under Pillow's own limit, which only a global setting moves.

_INTEGER_WHITES = (255, 4095, 65535)
# Resampling rings at sharp edges, which takes values past both black and white.
_MOST_UNDERSHOOT = 0.3  # Of the brightest value.
_MOST_OVERSHOOT = 0.5  # Of white.
_LEAST_BRIGHTNESS = 0.25  # Of white. Values that all stay below this are on some other scale.
_RESCALE = "scale them so that black is 0 and white is 1 or 255"
_WHITE_IS_ZERO = 0  # A TIFF file's photometric interpretation.
_UNSIGNED, _SIGNED = 1, 2  # Its sample formats.


def open_image(source: Any, mode: str, stated_size: Any = None, frame: int = 0) -> Image.Image:
    """Return a path, a Pillow image or an array in mode `L` or `RGB`, upright and laid on white.

    `stated_size` is a page file's, which shows whether its points are those of the stored pixels.
    """
    try:
        if isinstance(source, Path | io.BytesIO):
            with Image.open(source) as opened:
                if frame and frame >= getattr(opened, "n_frames", 1):
                    raise ValueError(f"it has no page {frame + 1}; give each page its own XML file")
                opened.seek(frame)
                return _flat(_within_limit(opened), stated_size).convert(mode)
        image = source if isinstance(source, Image.Image) else _from_array(np.asarray(source))
        return _flat(_within_limit(image), None).convert(mode)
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


def _flat(stored: Image.Image, stated_size: Any) -> Image.Image:
    """Return the image upright, in 8 bits and without transparency."""
    if not stored.width or not stored.height:
        raise ValueError("it has no pixels")
    tags = getattr(stored, "tag_v2", {})  # A TIFF file's, which a turned copy lacks.
    image = _upright(stored, stated_size)
    if image.mode.startswith(("I", "F")) or _sample_format(tags) == _SIGNED:
        return _from_samples(image, tags)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _sample_format(tags: Any) -> int | None:
    if not tags:
        return None
    return tags.get(ExifTags.Base.SampleFormat, (_UNSIGNED,))[0]


def _from_samples(image: Image.Image, tags: Any) -> Image.Image:
    """Pillow's own conversion would clip 16 bits at 255, and so make the whole line white."""
    samples = np.asarray(image)
    # Pillow holds 8 bits as unsigned and 32 as signed, whatever the file says.
    if image.mode == "L":
        samples = samples.view(np.int8)
    elif image.mode == "I" and _sample_format(tags) == _UNSIGNED:
        samples = samples.view(np.uint32)
    grey = _as_bytes(samples)
    # Pillow inverts only files of up to 8 bits.
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    has_channels = array.ndim == 3 and array.shape[-1] <= 4
    if array.ndim != 2 and not has_channels:
        raise ValueError(f"its shape is {array.shape}, not (height, width[, channels])")
    if not array.size:
        raise ValueError("it has no pixels")
    if np.iscomplexobj(array):
        raise ValueError("its values are complex; give real ones")
    if array.dtype == np.uint8 and array.max() != 1:
        return Image.fromarray(array)
    if has_channels and array.shape[-1] in (2, 4):
        _check_alpha(array)
    return Image.fromarray(_as_bytes(array))


def _check_alpha(array: np.ndarray) -> None:
    """All channels are scaled alike, so a mix of scales would leave the line blank or black."""
    colour, alpha = float(array[..., :-1].max()), float(array[..., -1].max())
    if 0 < min(colour, alpha) <= 1 and max(colour, alpha) >= 2:
        raise ValueError(
            f"its colours range up to {colour:g} but its alpha up to {alpha:g}; "
            "put all channels on one scale"
        )


def _as_bytes(array: np.ndarray) -> np.ndarray:
    """Map black to 0 and white to 255. Raises if the values don't show which those are."""
    if not np.isfinite(array).all():
        raise ValueError("it has NaN or infinite values; replace them with the paper's value")
    low, top = float(array.min()), float(array.max())
    found = f"its values range from {low:g} to {top:g}"
    if low < -_MOST_UNDERSHOOT * top:
        raise ValueError(f"{found}, too far below 0; {_RESCALE}")
    white = _white(top)
    # Up to 1, and in 16 unsigned bits, the scale is not in doubt, so the image is simply dark.
    may_be_dark = white == 1 or np.issubdtype(array.dtype, np.uint16)
    if top < _LEAST_BRIGHTNESS * white and not may_be_dark:
        raise ValueError(f"{found}, which is nearly black if white is {white:g}; {_RESCALE}")
    return np.round(np.clip(array, 0, None) * (255.0 / white)).astype(np.uint8)


def _white(top: float) -> float:
    """Return the value of white in an image whose brightest is `top`, which may overshoot."""
    if top < 2:
        return max(top, 1)
    for white in _INTEGER_WHITES:
        if top <= white * (1 + _MOST_OVERSHOOT):
            return max(top, white)
    return top
