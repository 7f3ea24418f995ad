"""Knowing a line again, whatever its path, its text and the way that it is prepared.

A line image's digest is that of its grey pixels. A line of a page has its page's digest and its own
box, as in `9f86d081884c7d659a2f:40,20,103,67`. Boxes are matched with some tolerance, since a
second export may round the outline, give only its box, or have it drawn again.
"""

import collections
import hashlib
from collections.abc import Iterable

import numpy as np
from PIL import Image

from jaxtrain.ocr._input._line import Region

LONGEST_DIGEST = 64
_HEX_DIGITS = 20
_MOST_SHIFT = 0.25  # Across the writing, as a share of the thinner box's thickness.
_LEAST_OVERLAP = 0.5  # Along the writing, as a share of the shorter box's length.


def digest_of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_HEX_DIGITS]


def digest_of_image(image: Image.Image) -> str:
    return digest_of_bytes(repr(image.size).encode() + image.convert("L").tobytes())


def digest_on_page(page_digest: str, page_size: tuple[int, int], region: Region) -> str:
    scale = np.divide(page_size, region.page_size or page_size)
    points = np.clip(region.polygon * scale, 0, page_size).round().astype(int)
    box = [*points.min(axis=0), *points.max(axis=0)]
    return f"{page_digest}:{','.join(map(str, box))}"


class DigestSet:
    """The digests of some lines, among which other lines can be looked up."""

    def __init__(self, digests: Iterable[str]) -> None:
        self._digests = frozenset(digests)
        self._on_page: dict[str, list[str]] = collections.defaultdict(list)
        for digest in self._digests:
            page, _, box = digest.partition(":")
            if box:
                self._on_page[page].append(digest)
        self._boxes: dict[str, np.ndarray] = {}

    def __contains__(self, digest: str) -> bool:
        return digest in self._digests or bool(self.matches(digest))

    def matches(self, digest: str) -> list[str]:
        """Return the digests that stand for the same line as this one."""
        page = digest.partition(":")[0]
        if page not in self._on_page:
            return [digest] if digest in self._digests else []
        others = self._on_page[page]
        if page not in self._boxes:
            self._boxes[page] = np.array([_box(other) for other in others])
        if page == digest:  # The whole page, read as one line.
            return [digest] if digest in self._digests else []
        is_same = _is_same_place(_box(digest), self._boxes[page])
        return [others[index] for index in np.flatnonzero(is_same)]


def _box(digest: str) -> np.ndarray:
    return np.array(digest.partition(":")[2].split(","), float)


def _is_same_place(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Compare a box (left, top, right, bottom) with `others`, of shape (count, 4)."""
    starts, ends = others[:, :2], others[:, 2:]
    own_size, sizes = box[2:] - box[:2], ends - starts
    smaller, larger = np.minimum(own_size, sizes), np.maximum(own_size, sizes)
    overlap = np.minimum(box[2:], ends) - np.maximum(box[:2], starts)
    shift = np.abs(box[:2] + box[2:] - starts - ends) / 2
    overlaps, is_in_line = overlap >= _LEAST_OVERLAP * smaller, shift <= _MOST_SHIFT * smaller
    as_rows = overlaps[:, 0] & is_in_line[:, 1]
    as_columns = overlaps[:, 1] & is_in_line[:, 0]
    return np.where(larger[:, 0] >= larger[:, 1], as_rows, as_columns)
