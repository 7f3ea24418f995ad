"""Knowing a line again, whatever its path, its text and the way that it is prepared.

A line image's digest is that of its grey pixels. A line of a page has its page's digest, an `@`,
and its place there: its thickness, four points of its centre line, and four of its baseline if it
has one. Places are matched with some tolerance, since a second export may round the outline, give
only its box or its baseline, or have it drawn again.
"""

import collections
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxtrain.ocr._input._bands import resampled
from jaxtrain.ocr._input._line import Region

_HEX_DIGITS = 20
_POINTS = 4
_MOST_SHIFT = 0.25  # Across the writing, as a share of the thinner line's thickness.
_LEAST_OVERLAP = 0.5  # Along the writing, as a share of the shorter line's length.


def digest_of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_HEX_DIGITS]


def digest_of_image(image: Image.Image) -> str:
    return digest_of_bytes(repr(image.size).encode() + image.convert("L").tobytes())


def digest_on_page(
    page_digest: str, page_size: tuple[int, int], region: Region, edges: np.ndarray
) -> str:
    """Return the digest of a line that was cut out with these `edges` (see `Measured`)."""
    scale = np.divide(page_size, region.page_size or page_size)
    upper, lower = np.moveaxis(edges * scale, 1, 0)
    courses = [(upper + lower) / 2]
    if region.baseline is not None:
        courses.append(resampled(np.clip(region.baseline * scale, 0, page_size)))
    thickness = np.median(np.linalg.norm(upper - lower, axis=1))
    numbers = [thickness, *np.ravel([_smoothed(course) for course in courses])]
    return f"{page_digest}@{','.join(str(round(number)) for number in numbers)}"


def _smoothed(points: np.ndarray) -> np.ndarray:
    """Return a few points of the parabola that is nearest to these evenly spaced ones."""
    curve = np.polyfit(np.linspace(0, 1, len(points)), points, min(len(points) - 1, 2))
    return np.polyval(curve, np.linspace(0, 1, _POINTS)[:, None])


class _Place(NamedTuple):
    thickness: float
    courses: np.ndarray  # The centre line, then any baseline. The shape is (1 or 2, points, 2).

    @classmethod
    def of(cls, digest: str) -> "_Place":
        numbers = np.array(digest.partition("@")[2].split(","), float)
        return cls(numbers[0], numbers[1:].reshape(-1, _POINTS, 2))

    def bounds(self) -> np.ndarray:
        """Return the corners of an upright box, which that of any match reaches into."""
        points, margin = self.courses.reshape(-1, 2), _MOST_SHIFT * self.thickness / 2
        return np.array([points.min(axis=0) - margin, points.max(axis=0) + margin])

    def is_same(self, other: "_Place") -> bool:
        most_shift = _MOST_SHIFT * min(self.thickness, other.thickness)
        pairs = zip(self.courses, other.courses, strict=False)
        return any(_run_together(own, others, most_shift) for own, others in pairs)


def _run_together(first: np.ndarray, second: np.ndarray, most_shift: float) -> bool:
    """Whether two courses overlap lengthwise, and are on average near each other where they do."""
    shorter, longer = sorted((first[-1] - first[0], second[-1] - second[0]), key=np.linalg.norm)
    cos, sin = longer / max(np.linalg.norm(longer), 1)
    turned = [course @ [[cos, -sin], [sin, cos]] for course in (first, second)]
    turned = [course[course[:, 0].argsort()] for course in turned]
    start, end = max(x[0, 0] for x in turned), min(x[-1, 0] for x in turned)
    if end - start < max(_LEAST_OVERLAP * np.linalg.norm(shorter), 1):
        return False
    steps = np.linspace(start, end, 2 * _POINTS)
    own, others = (np.interp(steps, *course.T).mean() for course in turned)
    return bool(abs(own - others) <= most_shift)


class DigestSet:
    """The digests of some lines, among which other lines can be looked up."""

    def __init__(self, digests: Iterable[str]) -> None:
        self._digests = frozenset(digests)
        self._on_page: dict[str, list[str]] = collections.defaultdict(list)
        for digest in self._digests:
            page, _, place = digest.partition("@")
            if place:
                self._on_page[page].append(digest)
        self._bounds: dict[str, np.ndarray] = {}

    def __contains__(self, digest: str) -> bool:
        return digest in self._digests or bool(self.matches(digest))

    def matches(self, digest: str) -> list[str]:
        """Return the digests that stand for the same line as this one."""
        page = digest.partition("@")[0]
        if page == digest or page not in self._on_page:
            return [digest] if digest in self._digests else []
        others, place = self._on_page[page], _Place.of(digest)
        if page not in self._bounds:
            self._bounds[page] = np.stack([_Place.of(x).bounds() for x in others], axis=1)
        (start, end), (starts, ends) = place.bounds(), self._bounds[page]
        is_near = ((starts <= end) & (start <= ends)).all(axis=1)
        near = [others[index] for index in np.flatnonzero(is_near)]
        return [other for other in near if other == digest or place.is_same(_Place.of(other))]
