"""Making lines into the pixels that a network reads."""

import dataclasses
import itertools
import math
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from jaxtrain._base import LOG, InputError, some, usable_cores
from jaxtrain.ocr._input._cutting import cut
from jaxtrain.ocr._input._dewarp import dewarp
from jaxtrain.ocr._input._digests import digest_of_image, digest_on_page
from jaxtrain.ocr._input._images import open_image
from jaxtrain.ocr._input._line import Line, Prepared, Skipped, without_skipped

_LEAST_WIDTH, _MOST_WIDTH = 32, 16_384
_MOST_PIXELS_TO_DEWARP = 20_000_000  # It takes some fifty bytes for each.
_IMAGES_AT_ONCE = 256
_MOST_THREADS = 8  # Each may hold a whole page.
_LEAST_TO_COMPARE, _MOST_TO_COMPARE = 30, 200  # Lines.
_CLEARLY_LESS = 0.8


@dataclasses.dataclass(frozen=True)
class ImageSettings:
    """How a model wants its lines. kraken can do each of these in the same way, but for `band`."""

    height: int = 48
    width: int = 0  # 0 keeps each line's proportions.
    channels: int = 1
    padding: int = 16  # White columns on each side.
    dewarp: bool = False  # A line that was straightened along its baseline never is.
    black_surround: bool = False  # Of a polygon, as kraken cuts a line that has a baseline.
    band: bool = False  # Such a line is instead a band along its baseline, with nothing hidden.
    clip_band: bool = False  # The band does not grow to hold all the ink inside the polygon.

    @property
    def margin(self) -> int:
        return 0 if self.width else self.padding

    @property
    def may_dewarp(self) -> bool:
        """Whether lines are grey and of any width. kraken dewarps all such."""
        return self.channels == 1 and not self.width

    def pixels(self, image: Image.Image, *, is_level: bool) -> np.ndarray:
        """Return bytes of shape (height, width, channels), with white 0 and black 255."""
        width = self.width or max(int(image.width * self.height / image.height), 1)
        _check_width(width)
        if self.dewarp and not is_level and len(set(image.getextrema())) > 1:
            excess = image.width * image.height / _MOST_PIXELS_TO_DEWARP
            line = dewarp(np.asarray(image.reduce(math.ceil(math.sqrt(excess)))), self.height)
            _check_width(line.shape[1])
        else:
            line = np.asarray(image.resize((width, self.height), Image.Resampling.LANCZOS))
        right = max(self.margin, _LEAST_WIDTH - self.margin - line.shape[1])
        return np.pad(255 - np.atleast_3d(line), ((0, 0), (self.margin, right), (0, 0)))


def _check_width(width: int) -> None:
    if width > _MOST_WIDTH:
        raise InputError(
            f"is too wide ({width:,} pixels once scaled, of at most {_MOST_WIDTH:,}; split it)"
        )


def prepared(
    lines: Iterable[Line], settings: ImageSettings, *, warn: bool = True
) -> Iterator[Prepared | Skipped]:
    """Yield each line with its pixels or a problem. They are made in parallel, a few at a time."""
    # The lines of a page stay together, so that its image is decoded once.
    groups = (
        list(x) for _, x in itertools.groupby(lines, lambda x: x.group if x.region else id(x))
    )
    reading = threading.local()
    damaged: dict[str, str] = {}

    def prepare(group: Sequence[Line]) -> list[Prepared | Skipped]:
        reading.name = str(group[0].source) if group[0].region else group[0].name
        return _from_one_image(group, settings)

    def take_note(message: Any, category: type, *_: Any, **__: Any) -> None:
        if category is not Image.DecompressionBombWarning:  # Sizes have a limit of their own.
            damaged.setdefault(getattr(reading, "name", "?"), str(message).strip())

    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        while batch := list(itertools.islice(groups, _IMAGES_AT_ONCE)):
            with warnings.catch_warnings():
                warnings.filterwarnings("always", module="PIL")
                warnings.showwarning = take_note
                done = list(pool.map(prepare, batch))
            yield from itertools.chain.from_iterable(done)
    if damaged and warn:
        reason = " ".join(next(iter(damaged.values())).split())
        LOG.warning("Ignored damaged metadata in %s (%.100s).", some(damaged, 3), reason)


def dewarping_helps(lines: Sequence[Line], settings: ImageSettings) -> bool:
    """Whether it makes the letters of these transcribed lines clearly more alike in size.

    It does where the crops are loose or the writing wanders. But it takes grey paper and the
    neighbouring lines for ink, and then shrinks the writing.
    """
    loose = [line for line in without_skipped(lines) if line.text and not line.has_baseline]
    if not settings.may_dewarp or len(loose) < _LEAST_TO_COMPARE:
        return False
    sample = loose[:: math.ceil(len(loose) / _MOST_TO_COMPARE)]

    def size_and_spread(dewarp: bool) -> tuple[float, float]:
        trial = dataclasses.replace(settings, dewarp=dewarp, padding=0)
        done = without_skipped(prepared(sample, trial, warn=False))
        sizes = np.log([line.pixels.shape[1] / len(line.text) for line in done] or [1])
        return np.exp(np.median(sizes)), np.median(np.abs(sizes - np.median(sizes)))

    (size, spread), (new_size, new_spread) = size_and_spread(False), size_and_spread(True)
    return bool(new_spread < _CLEARLY_LESS * spread and new_size >= _CLEARLY_LESS * size)


def _from_one_image(lines: Sequence[Line], settings: ImageSettings) -> list[Prepared | Skipped]:
    wanted = [line for line in lines if not isinstance(line, Prepared | Skipped)]
    if not wanted:
        return [line for line in lines if isinstance(line, Prepared | Skipped)]
    source, region = wanted[0].source, wanted[0].region
    page = (region.page_size, region.frame) if region else ()
    try:
        image = open_image(source, "L" if settings.channels == 1 else "RGB", *page)
    except InputError as error:
        problem = f"has a page image that {error}" if region else str(error)
        return [line.failing(problem) for line in lines]
    digest = digest_of_image(image)
    done = {line: _from_image(line, image, digest, settings) for line in wanted}
    return [line if isinstance(line, Prepared | Skipped) else done[line] for line in lines]


def _from_image(
    line: Line, image: Image.Image, digest: str, settings: ImageSettings
) -> Prepared | Skipped:
    edges = None
    try:
        if line.region is not None:
            band = settings.band and line.has_baseline
            black = settings.black_surround and line.has_baseline and not band
            page = image
            image, edges = cut(
                page, line.region, black_surround=black, band=band, clip_band=settings.clip_band
            )
            digest = digest_on_page(digest, page.size, line.region, edges)
        pixels = settings.pixels(image, is_level=line.has_baseline)
        return line.prepared_as(pixels, image.width, digest, edges)
    except InputError as error:
        return line.failing(str(error))
