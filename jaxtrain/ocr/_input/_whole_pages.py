"""Telling the image of a whole page from that of a line, a short word or one large character."""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

_WIDEST = 3  # Times its height. Two landscape pages side by side are just under that.
# An image's shorter side, in pixels: the least of any page, the least of a page that is nearly
# blank, and a size that no line has.
_LEAST_SIDE, _LEAST_SIDE_IF_BLANK, _SIDE_OF_NO_LINE = 130, 750, 1500
_WORKING_SIDE = 600
_SMALL = 1 / 12  # Of the shorter side. A line's letters are larger, and a page's are not.
# Small marks in a square of that side: the fewest of any page, and so many that the large marks
# can only be pictures or borders.
_FEWEST_MARKS, _MANY_MARKS = 15, 150
_SLENDEREST, _SPARSEST = 12, 0.06  # Beyond these, a large mark is a rule or a frame.
_LEAST_AREA = 10  # Of a mark, in pixels.
_LEAST_CONTRAST, _DARKEST_PAPER = 8, 80  # In grey levels.


def may_be_a_page(width: int, height: int) -> bool:
    """Whether an image of this size is worth a closer look."""
    return width <= _WIDEST * height and min(width, height) >= _LEAST_SIDE


def must_be_a_page(width: int, height: int) -> bool:
    return may_be_a_page(width, height) and min(width, height) >= _SIDE_OF_NO_LINE


def looks_like_a_page(image: Image.Image) -> bool:
    """Whether a grey image's writing is in marks that are too small to be a line's letters.

    That holds however the rows run, so also for columns, and for a page that is askew or sideways.
    """
    side = min(image.size)
    ink = _ink(np.asarray(image.reduce(math.ceil(side / _WORKING_SIDE)), np.float32))
    marks, _ = ndimage.label(ink, np.ones((3, 3)))
    areas = np.bincount(marks.ravel())[1:]
    boxes = [[axis.stop - axis.start for axis in box] for box in ndimage.find_objects(marks)]
    thickness, length = np.sort(np.reshape(boxes, (-1, 2))).T
    is_large = thickness > _SMALL * min(ink.shape)
    is_rule = (length > _SLENDEREST * thickness) | (areas < _SPARSEST * length * thickness)
    small, large = areas[~is_large & (areas >= _LEAST_AREA)], areas[is_large & ~is_rule]
    density = len(small) * side / image.width
    if density >= _MANY_MARKS:
        return True
    if side >= _LEAST_SIDE_IF_BLANK:
        return bool(small.sum() >= large.sum())
    return density >= _FEWEST_MARKS and bool(small.sum() > 2 * large.sum())


def _ink(grey: np.ndarray) -> np.ndarray:
    """Mark what is darker than the paper on both sides of it, which a shadow or a desk is not."""
    rows, columns = grey.shape
    if np.median(grey[rows // 4 : -rows // 4, columns // 4 : -columns // 4]) < _DARKEST_PAPER:
        grey = 255 - grey  # A negative, as microfilms are.
    reach = min(rows, columns) // 8
    padded = np.pad(ndimage.gaussian_filter(grey, 0.5), reach, mode="edge")
    depth = ndimage.black_tophat(padded, 2 * reach + 1)[reach:-reach, reach:-reach]
    gutters = ndimage.grey_opening(depth, (rows // 2, 1))  # They may be far darker than the ink.
    grain, deepest = np.median(depth), np.percentile(depth - gutters, 99.8)
    return depth > grain + max(0.4 * (deepest - grain), grain, _LEAST_CONTRAST)
