"""Drawing a line of text as a worn print."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

_SIZE = 40  # Of the font, in pixels.
_MARGIN = 6


def default_fonts() -> list[Path]:
    """Return the text faces that come with Matplotlib. They cover Latin, Greek and Cyrillic."""
    import matplotlib

    names = ("DejaVuSerif", "DejaVuSans", "STIXGeneral")
    return [Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf") for name in names]


def render(
    text: str, font_file: Path, rng: np.random.Generator, *, right_to_left: bool = False
) -> Image.Image:
    """Return a grey image of `text`, with random slant, blur, ink spread and noise."""
    font = _font(font_file)
    layout: dict[str, Any] = {"anchor": "ls"}
    if font.layout_engine == ImageFont.Layout.RAQM:
        layout["direction"] = "rtl" if right_to_left else "ltr"
    left, top, right, bottom = font.getbbox(text, **layout)
    top, bottom = min(top, -0.8 * _SIZE), max(bottom, 0.25 * _SIZE)
    size = round(right - left) + 2 * _MARGIN, round(bottom - top) + 2 * _MARGIN
    image = Image.new("L", size)
    ImageDraw.Draw(image).text((_MARGIN - left, _MARGIN - top), text, 255, font, **layout)

    slant, rise = rng.uniform(-0.1, 0.1), rng.uniform(-0.5, 0.5) * _MARGIN / size[0]
    matrix = (1, slant, -slant * size[1] / 2, rise, 1, -rise * size[0] / 2)
    image = image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    ink = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0.4, 1.1)))) / 255
    # Noise before a soft threshold frays the edges, and the threshold sets the weight of the ink.
    ink = np.clip(2.5 * (ink + rng.normal(0, 0.07, ink.shape) - rng.uniform(0.1, 0.3)), 0, 1)
    paper, dark = rng.uniform(200, 250), rng.uniform(10, 80)
    grey = paper + (dark - paper) * ink + rng.normal(0, 3, ink.shape)
    return Image.fromarray(grey.clip(0, 255).astype(np.uint8))


@functools.lru_cache(maxsize=64)
def _font(file: Path) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, _SIZE)
