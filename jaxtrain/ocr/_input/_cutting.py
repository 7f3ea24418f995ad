"""Cutting a line out of its page, and straightening it along its baseline."""

import numpy as np
import scipy
from PIL import Image, ImageDraw

from jaxtrain._base import InputError
from jaxtrain.ocr._input._bands import rows_of_writing
from jaxtrain.ocr._input._images import MOST_PIXELS, same_proportions
from jaxtrain.ocr._input._line import Region

_STRIP = 8  # The width of the strips that are each straightened as a whole, in pixels.
_LONGEST_BASELINE = 100_000
_DISTANCES_AT_ONCE = 10_000_000
_LEAST_TURN = 10  # In degrees. Less is a page's skew, which a line's own outline allows for.
_MOST_EDGE_POINTS = 128
# A band reaches this far past a polygon's usual top and bottom, but only so far past its furthest
# corner. The unit is its usual thickness.
_ABOVE, _BELOW, _PAST_THE_CORNERS = 0.25, 0.2, 0.1
_FAINTEST_INK = 0.3  # Of the contrast between a line's strokes and its paper.


def cut(
    page: Image.Image,
    region: Region,
    *,
    black_surround: bool,
    band: bool = False,
    clip_band: bool = False,
) -> tuple[Image.Image, np.ndarray]:
    """Return the line, with black or its own paper wherever the polygon does not reach.

    With `band`, nothing is hidden in the rows that `_rows_of_band` gives. Unless `clip_band` is
    set, the rows above and below them are added as far as the polygon has ink there.
    Also returns its edges, as `Measured` has them.
    """
    width, height = size = region.page_size or page.size
    if not same_proportions(size, page.size):
        raise InputError(
            f"is on a page of another shape than its image ({width:g}x{height:g} against "
            f"{page.width}x{page.height}; use the image that was transcribed)"
        )
    # Coordinates may be in another unit, or be those of a larger scan.
    scale = np.divide(page.size, size)
    polygon = region.polygon * scale
    if len(polygon) < 3 or np.linalg.matrix_rank(polygon - polygon[0]) < 2:
        raise InputError("has an empty polygon")
    band = band and not region.is_guessed  # That is a band already.
    margin = _ABOVE * np.ptp(np.clip(polygon, 0, page.size), axis=0).min() if band else 0
    corner = np.clip(np.floor(polygon.min(axis=0) - margin), 0, page.size)
    end = np.clip(np.floor(polygon.max(axis=0) + margin) + 1, 0, page.size)
    patch = page.crop((*corner, *end))
    mask = Image.new("L", patch.size)
    ImageDraw.Draw(mask).polygon((polygon - corner).clip(-1e6, 1e6).ravel().tolist(), fill=255)
    if mask.getbbox() is None:
        raise InputError("has a polygon that lies off the page")

    paper = np.percentile(np.asarray(patch)[np.asarray(mask) > 0], 70, axis=0)
    colour = tuple(np.atleast_1d(paper * (not black_surround)).astype(int).tolist())
    if not band:
        patch = Image.composite(patch, Image.new(patch.mode, patch.size, colour), mask)
    outline = (np.clip(polygon, corner, end) - corner).astype(float)
    baseline: np.ndarray | None
    if region.baseline is not None:
        baseline = _forwards(np.clip(region.baseline * scale, 0, page.size) - corner, outline)
    else:
        baseline = _through_the_middle(outline, region.angle)
    mesh = None
    if baseline is not None:
        size, mesh = _mesh(baseline, outline, margin)
        method, smooth = Image.Transform.MESH, Image.Resampling.BILINEAR
        patch = patch.transform(size, method, mesh, smooth, fillcolor=colour)
        mask = mask.transform(size, method, mesh)
    left, top, right, bottom = mask.getbbox() or (0, 0, *mask.size)
    if region.is_guessed:
        rows = rows_of_writing(np.asarray(patch.crop((left, top, right, bottom)).convert("L")))
        top, bottom = top + rows[0], top + rows[1]
    edges = _edges(np.asarray(mask.crop((left, top, right, bottom))) > 0) + np.array([left, top])
    edges = edges if mesh is None else _before_straightening(edges, mesh)
    if band:
        top, bottom = _rows_of_band(np.asarray(mask) > 0)
    if band and not clip_band:
        first, last = _rows_of_ink(np.asarray(patch.convert("L")), np.asarray(mask) > 0)
        mask.paste(255, (0, top, mask.width, bottom))  # The added rows show no other line.
        patch = Image.composite(patch, Image.new(patch.mode, patch.size, colour), mask)
        top, bottom = min(top, first), max(bottom, last)
    return patch.crop((left, top, right, bottom)), ((edges + corner) / scale).astype(np.float32)


def _rows_of_band(inside: np.ndarray) -> tuple[int, int]:
    """Return the top and bottom of a band round a straightened polygon, given as a mask.

    Medians decide, so a stray corner doesn't shrink the writing. The band is higher than most of
    the polygon, because a tight one cuts off accents and the marks of abbreviations.
    """
    columns = inside[:, inside.any(axis=0)]
    if not columns.size:
        return 0, len(inside)
    tops, bottoms = columns.argmax(axis=0), len(inside) - columns[::-1].argmax(axis=0)
    thickness = np.median(bottoms) - np.median(tops)
    top = max(np.median(tops) - _ABOVE * thickness, tops.min() - _PAST_THE_CORNERS * thickness)
    bottom = min(
        np.median(bottoms) + _BELOW * thickness, bottoms.max() + _PAST_THE_CORNERS * thickness
    )
    return max(int(top), 0), min(int(np.ceil(bottom)), len(inside))


def _rows_of_ink(grey: np.ndarray, inside: np.ndarray) -> tuple[int, int]:
    """Return the top and bottom of the ink inside a mask. Without any, the top is the lower."""
    if not inside.any():
        return len(grey), 0
    contrast = np.abs(grey - np.median(grey))  # A tight polygon may hold more ink than paper.
    is_ink = inside & (contrast > _FAINTEST_INK * np.percentile(contrast[inside], 99))
    rows = np.flatnonzero(is_ink.any(axis=1))
    return int(rows.min(initial=len(grey))), int(rows.max(initial=-1)) + 1


def _forwards(baseline: np.ndarray, outline: np.ndarray) -> np.ndarray:
    """Some tools draw the baselines of right-to-left scripts backwards.

    Letters stand on a baseline, so if they seem to hang from one that runs leftwards, it is one of
    those. One that runs up or down the page is taken as it is.
    """
    across, down = baseline[-1] - baseline[0]
    if -across <= abs(down) / 2:
        return baseline
    _, sideways = _project(outline, *_track(baseline, outline))
    return baseline[::-1] if sideways.min() + sideways.max() > 0 else baseline


def _through_the_middle(outline: np.ndarray, angle: float) -> np.ndarray | None:
    """Return a track in the direction of turned writing, unless the outline lies across that."""
    along = np.array([np.cos(np.radians(angle)), -np.sin(np.radians(angle))])
    length, height = np.ptp(outline @ along), np.ptp(outline @ [-along[1], along[0]])
    if abs(angle) < _LEAST_TURN or height > 2 * length:
        return None
    return outline.mean(0) + np.outer([-0.5, 0.5], length * along)


def _edges(inside: np.ndarray) -> np.ndarray:
    """Return the top and bottom of a mask at even steps along it, shape (steps, 2, 2)."""
    height, width = inside.shape
    xs = np.linspace(0, width, min(width // _STRIP + 2, _MOST_EDGE_POINTS))
    columns = inside[:, np.minimum(xs.astype(int), width - 1)]
    ys = np.stack([columns.argmax(0), height - columns[::-1].argmax(0)], axis=1)
    return np.stack(np.broadcast_arrays(xs[:, None], ys), axis=-1)


def _before_straightening(points: np.ndarray, mesh: list) -> np.ndarray:
    quads, height = np.array([quad for _, quad in mesh]).reshape(-1, 4, 2), mesh[0][0][3]
    strips = np.minimum(points[..., 0] // _STRIP, len(quads) - 1).astype(int)
    along, down = points[..., :1] / _STRIP - strips[..., None], points[..., 1:] / height
    upper_left, lower_left, lower_right, upper_right = np.moveaxis(quads[strips], -2, 0)
    upper = upper_left + along * (upper_right - upper_left)
    lower = lower_left + along * (lower_right - lower_left)
    return upper + down * (lower - upper)


def _mesh(baseline: np.ndarray, outline: np.ndarray, margin: float) -> tuple[tuple[int, int], list]:
    """Return the size of the straight line, and for each strip its box there and its source."""
    centres, along = _track(baseline, outline)
    lengthwise, sideways = _project(outline, centres, along)
    top, bottom = np.floor(sideways.min() - margin), np.ceil(sideways.max() + margin)
    places = np.arange(np.floor(lengthwise.min()), lengthwise.max() + _STRIP, _STRIP)
    nearest = places.astype(int).clip(0, len(centres) - 1)
    spine = centres[nearest] + (places - nearest)[:, None] * along[nearest]
    down = along[nearest] @ [[0, 1], [-1, 0]]
    upper, lower = spine + top * down, spine + bottom * down
    quads = np.hstack([upper[:-1], lower[:-1], lower[1:], upper[1:]]).tolist()
    height = max(int(bottom - top), 1)
    if len(quads) * _STRIP * height > MOST_PIXELS:
        raise InputError(f"is too large (over {MOST_PIXELS:,} pixels once straight; redraw it)")
    boxes = [(index * _STRIP, 0, (index + 1) * _STRIP, height) for index in range(len(quads))]
    return (len(quads) * _STRIP, height), list(zip(boxes, quads, strict=True))


def _track(baseline: np.ndarray, outline: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a point for each pixel of the baseline's length, and the direction there."""
    travelled = np.concatenate([[0], np.cumsum(np.hypot(*np.diff(baseline, axis=0).T))])
    if travelled[-1] > _LONGEST_BASELINE:
        raise InputError(f"has too long a baseline (over {_LONGEST_BASELINE:,} pixels; redraw it)")
    if travelled[-1] < 2:
        return baseline[:1], np.array([[1.0, 0.0]])
    steps = np.arange(travelled[-1])
    centres = np.stack([np.interp(steps, travelled, axis) for axis in baseline.T], axis=1)
    # At a sharp bend the strips would cross, so the direction turns over a line's height.
    height = max(np.ptp(outline, axis=0).min(), 4)
    along = scipy.ndimage.gaussian_filter1d(
        np.gradient(centres, axis=0), min(height, 200) / 2, axis=0
    )
    return centres, along / np.maximum(np.hypot(*along.T), 1e-9)[:, None]


def _project(
    outline: np.ndarray, centres: np.ndarray, along: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return how far along the baseline, and how far below it, points of the outline are."""
    shares = np.linspace(0, 1, max(256 // len(outline), 1), endpoint=False)[:, None, None]
    points = (outline + shares * (np.roll(outline, -1, axis=0) - outline)).reshape(-1, 2)
    parts = np.array_split(points, len(points) * len(centres) // _DISTANCES_AT_ONCE + 1)
    squares = (centres**2).sum(axis=1)
    nearest = np.concatenate([(squares - 2 * part @ centres.T).argmin(axis=1) for part in parts])
    (x, y), (cos, sin) = (points - centres[nearest]).T, along[nearest].T
    return nearest + x * cos + y * sin, y * cos - x * sin
