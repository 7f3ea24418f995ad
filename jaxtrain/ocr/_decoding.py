"""From the likeliest classes of each frame to a line's labels.

Both decoders take `classes` and their `chances`, shape (frames, candidates), likeliest first.
"""

import dataclasses
import heapq
import math
from typing import NamedTuple

import numpy as np

from jaxtrain.ocr._ngrams import NGrams

CANDIDATES = 8
_LEAST_CHANCE = 1e-3
# A language model charges for every character, so without a refund it would favour leaving some
# out. This, in nats, did best on French and Greek validation lines.
_REFUND = 4.0


class Mark(NamedTuple):
    """A label, the frames from `start` up to `end` that gave it, and its highest chance there."""

    label: int
    start: int
    end: int
    chance: float


def greedy(classes: np.ndarray, chances: np.ndarray) -> list[Mark]:
    """Take each frame's likeliest class, merge repeats and drop blanks."""
    starts = np.flatnonzero(np.diff(classes[:, 0], prepend=-1))
    ends, peaks = [*starts[1:], len(classes)], np.maximum.reduceat(chances[:, 0], starts)
    runs = zip(classes[starts, 0], starts, ends, peaks, strict=False)
    return [Mark(int(label), int(a), int(b), float(peak)) for label, a, b, peak in runs if label]


@dataclasses.dataclass(slots=True)
class _Prefix:
    """The weight of all paths that spell some labels, by whether they end in a blank."""

    blank: float = 0.0
    label: float = 0.0
    marks: tuple[Mark, ...] = ()  # Of the heaviest way in, which weighed `heaviest`.
    heaviest: float = 0.0

    def add(self, blank: float, label: float, marks: tuple[Mark, ...]) -> None:
        self.blank, self.label = self.blank + blank, self.label + label
        if blank + label > self.heaviest:
            self.marks, self.heaviest = marks, blank + label


def beam_search(
    classes: np.ndarray,
    chances: np.ndarray,
    width: int,
    ngrams: NGrams | None = None,
    weight: float = 0.0,
) -> list[Mark]:
    """Find the labels whose paths together are likeliest, keeping `width` prefixes at a time."""
    beam: dict[tuple[int, ...], _Prefix] = {(): _Prefix(blank=1.0)}
    for frame, (row, row_chances) in enumerate(
        zip(classes.tolist(), chances.tolist(), strict=True)
    ):
        least = min(_LEAST_CHANCE, row_chances[0])
        options = [(label, p) for label, p in zip(row, row_chances, strict=True) if p >= least]
        grown: dict[tuple[int, ...], _Prefix] = {}
        # Dividing by the total keeps a long line's weights from vanishing.
        total = sum(prefix.blank + prefix.label for prefix in beam.values())
        for labels, prefix in beam.items():
            blank, held, marks = prefix.blank / total, prefix.label / total, prefix.marks
            for label, chance in options:
                if not label:
                    grown.setdefault(labels, _Prefix()).add((blank + held) * chance, 0, marks)
                    continue
                repeats = labels[-1:] == (label,)
                if repeats and held:
                    longer = marks[-1]._replace(end=frame + 1, chance=max(marks[-1].chance, chance))
                    grown.setdefault(labels, _Prefix()).add(0, held * chance, (*marks[:-1], longer))
                new = (blank if repeats else blank + held) * chance
                if ngrams is not None:
                    new *= (ngrams.probabilities(labels)[label] * math.exp(_REFUND)) ** weight
                if new:
                    mark = Mark(label, frame, frame + 1, chance)
                    grown.setdefault((*labels, label), _Prefix()).add(0, new, (*marks, mark))
        beam = dict(heapq.nlargest(width, grown.items(), lambda x: x[1].blank + x[1].label)) or beam
    return list(next(iter(beam.values())).marks)
