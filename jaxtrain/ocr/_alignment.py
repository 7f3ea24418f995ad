"""Forced alignment: where in a line's image a known text lies, and how well it fits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from jaxtrain._base import LOG, some
from jaxtrain.ocr._decoding import Mark
from jaxtrain.ocr._input._line import Line, Measured, Prepared, Skipped, usable
from jaxtrain.ocr._predictions import Prediction, spelt, unread
from jaxtrain.ocr._recipe import Recipe

# A text doesn't fit if the model's reading differs by a few times as much as is usual.
_TIMES_THE_USUAL, _LEAST_SHARE, _MOST_SHARE, _FEWEST_ERRORS = 4, 0.25, 0.6, 3


class Aligned(NamedTuple):
    line: Measured | Skipped
    prediction: Prediction  # Of the line's own text.
    loss: float  # CTC's, without the characters that the model doesn't know.
    errors: int  # The labels in which the model's own reading differs.
    length: int  # Of the longer of the two.


def aligned(line: Prepared, log_chances: np.ndarray, recipe: Recipe) -> Aligned:
    """`log_chances` has shape (frames, classes)."""
    entries = recipe.codec.split(recipe.text.for_line(line).to_display(line.text))
    codes = [recipe.codec.labels.get(entry, ()) for entry in entries]
    labels, best = [label for code in codes for label in code], log_chances.argmax(1)
    read = best[(np.diff(best, prepend=0) != 0) & (best != 0)].tolist()
    marks, loss = best_path(log_chances, labels)
    prediction = unread(line, "has a text too long for its image")
    if marks is not None:
        parts, end = [], 0
        for code in codes:  # A character without a label gets no width.
            parts.append([marks.pop(0) for _ in code] or [Mark(0, end, end, 0.0)])
            end = parts[-1][-1].end
        marked = list(zip(entries, parts, strict=True))
        prediction = spelt(marked, line, len(log_chances), recipe, known=line.text)
    errors, length = Levenshtein.distance(labels, read), max(len(labels), len(read), 1)
    return Aligned(line.without_pixels(), prediction, loss, errors, length)


def best_path(log_chances: np.ndarray, labels: Sequence[int]) -> tuple[list[Mark] | None, float]:
    """Return the likeliest place of each label, if all have room, and the loss of all paths."""
    repeats = np.count_nonzero(np.diff(labels) == 0)  # Each needs a blank before it.
    if len(labels) + repeats > len(log_chances):
        return None, np.inf
    states = np.zeros(2 * len(labels) + 1, int)  # A blank lies on each side of each label.
    states[1::2] = labels
    skip = np.where(states != np.append([0, 0], states)[:-2], 0, -np.inf)

    def ways_in(scores: np.ndarray) -> np.ndarray:
        before = np.append([-np.inf, -np.inf], scores)
        return np.array([scores, before[1:-1], before[:-2] + skip])

    best = total = np.where(np.arange(len(states)) == 0, 0, -np.inf)
    moves = []
    for frame in log_chances:
        ways, row = ways_in(best), frame[states]
        moves.append(ways.argmax(0).astype(np.int8))
        best, total = ways.max(0) + row, np.logaddexp.reduce(ways_in(total)) + row
    if np.isinf(loss := -float(np.logaddexp.reduce(total[-2:]))):
        return None, loss
    path = [len(states) - 1 - int(best[::-1][:2].argmax())]
    for move in moves[:0:-1]:
        path.append(path[-1] - int(move[path[-1]]))
    bounds = np.searchsorted(path[::-1], np.arange(1, len(states))).reshape(-1, 2).tolist()
    marks = [
        Mark(label, start, end, float(np.exp(log_chances[start:end, label].max())))
        for label, (start, end) in zip(labels, bounds, strict=True)
    ]
    return marks, loss


def with_misfits_named(found: Sequence[Aligned]) -> Sequence[tuple[Line, Prediction]]:
    """Give a problem to each line whose text is far from what the model reads there, and warn."""
    usable([each.line for each in found], "input")
    usual = np.median([each.errors / each.length for each in found if each.length])
    limit = np.clip(_TIMES_THE_USUAL * usual, _LEAST_SHARE, _MOST_SHARE)

    def judged(each: Aligned) -> Prediction:
        if each.errors < _FEWEST_ERRORS or each.errors <= limit * each.length:
            return each.prediction
        share = each.errors / each.length
        problem = f"has a text that doesn't fit its image (the model reads {share:.0%} otherwise)"
        return unread(each.line, problem)

    results = [(each.line, judged(each)) for each in found]
    tried = [prediction for line, prediction in results if isinstance(line, Measured)]
    if misfits := [f"{x.name} {x.problem}" for x in tried if x.problem]:
        LOG.warning("Check these lines, which were not aligned:\n  %s", some(misfits, 100, "\n  "))
    return results
