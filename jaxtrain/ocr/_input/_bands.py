"""Outlines for lines that have only a baseline."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxtrain.ocr._input._line import Line

_ABOVE, _BELOW = 0.7, 0.35  # Of the distance between lines.
_SPACING_IF_ALONE = 0.2  # Of the line's length. The paper in that is then trimmed.
_POINTS, _MOST_TO_COMPARE = 32, 500
_FAINT = 0.03  # Of the ink in a line's darkest row.
_MARGIN = 0.6  # Of the height of its writing, which may have no ascenders.


def with_bands(lines: Sequence[Line]) -> list[Line]:
    """Give each of a page's lines that has no polygon a band, as high as the lines are apart."""
    regions = {x: x.region for x in lines if x.region and x.region.baseline is not None}
    bare = {line: region for line, region in regions.items() if len(region.polygon) < 3}
    if not bare:
        return list(lines)
    tracks = {line: resampled(region.baseline) for line, region in regions.items()}
    spacing = _usual_spacing(np.array(list(tracks.values()))[:_MOST_TO_COMPARE])

    def banded(line: Line) -> Line:
        track = tracks[line]
        along = track[-1] - track[0]
        if -along[0] > abs(along[1]):  # Right-to-left scripts may have theirs drawn backwards.
            along = -along
        length = max(float(np.hypot(*along)), 1e-9)
        up = along @ [[0, -1], [1, 0]] / length * (spacing or _SPACING_IF_ALONE * length)
        polygon = np.vstack([track + _ABOVE * up, track[::-1] - _BELOW * up])
        return line.with_(region=dataclasses.replace(bare[line], polygon=polygon, is_guessed=True))

    return [banded(line) if line in bare else line for line in lines]


def resampled(baseline: np.ndarray | None) -> np.ndarray:
    assert baseline is not None
    travelled = np.concatenate([[0], np.cumsum(np.hypot(*np.diff(baseline, axis=0).T))])
    steps = np.linspace(0, travelled[-1], _POINTS)
    return np.stack([np.interp(steps, travelled, axis) for axis in baseline.T], axis=1)


def _usual_spacing(tracks: np.ndarray) -> float | None:
    """Return the median distance from a baseline's middle to the nearest other baseline."""
    if len(tracks) < 2:
        return None
    distances = np.linalg.norm(tracks[:, None, None, _POINTS // 2] - tracks, axis=-1).min(-1)
    np.fill_diagonal(distances, np.inf)
    return float(np.median(distances.min(1))) or None


def rows_of_writing(grey: np.ndarray) -> tuple[int, int]:
    """Return the top and bottom of the writing in a straightened band, with a margin."""
    ink = np.maximum(np.median(grey) - grey - 32.0, 0).sum(1)
    baseline = int(len(ink) * _ABOVE / (_ABOVE + _BELOW))
    inked, blank = (np.flatnonzero(x(ink, _FAINT * ink.max())) for x in (np.greater, np.less_equal))
    if not len(inked):
        return 0, len(ink)
    nearest = inked[np.abs(inked - baseline).argmin()]
    top, bottom = (
        blank[blank < nearest].max(initial=0),
        blank[blank > nearest].min(initial=len(ink)),
    )
    margin = round(_MARGIN * (bottom - top)) + 1
    return max(top - margin, 0), min(bottom + margin, len(ink))
