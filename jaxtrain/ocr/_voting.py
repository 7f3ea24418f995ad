"""Voting by confidence among several networks' readings of a line, after Calamari.

The readings are aligned in *slots*: one for each label of the most typical reading, and one or more
between those. In each slot, each network votes with its chances for all classes.
"""

import collections
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from jaxtrain.ocr._decoding import CANDIDATES, Mark, greedy

Slot = tuple[int, float]
"""A place in the typical reading, and the number among the labels that are put in before it."""
_ITS_OWN = math.inf


def voted(outputs: Sequence[Sequence[np.ndarray]], decode: Callable[..., list[Mark]]) -> list[Mark]:
    """Decode the mean of the votes. Each network gives its `classes` and `chances`."""
    readings = [greedy(*own) for own in outputs]
    typical = _most_typical(readings)
    placed = [_in_slots(reading, typical) for reading in readings]
    slots = sorted({(place, 0.0) for place in range(len(typical) + 1)}.union(*placed))
    marks = [{slots.index(slot): mark for slot, mark in own.items()} for own in placed]
    support = np.bincount([index for own in marks for index in own], minlength=len(slots))

    size = 1 + max(int(classes.max()) for classes, _ in outputs)
    votes = np.zeros((2 * len(slots), size))  # A blank after each slot keeps double letters apart.
    for (classes, chances), own in zip(outputs, marks, strict=True):
        frames = np.zeros((len(classes), size))
        np.put_along_axis(frames, classes, chances, axis=1)
        votes[::2] += _votes_of(frames, own, support) / len(outputs)
    votes[:, 0] = np.maximum(1 - votes[:, 1:].sum(axis=1), 0)
    likeliest = np.argsort(-votes, axis=1, kind="stable")[:, :CANDIDATES]
    decided = decode(likeliest, np.take_along_axis(votes, likeliest, axis=1))

    spans = _spans(marks, len(slots)).repeat(2, axis=0).tolist()
    return [x._replace(start=spans[x.start][0], end=spans[x.start][1]) for x in decided]


def voted_labels(readings: Sequence[Sequence[Mark]]) -> list[Mark]:
    """Vote among networks that give only their labels, each by its confidence in its own.

    Where one read nothing, it votes for that with its mean confidence in the line.
    """
    typical, decided = _most_typical(readings), []
    placed = [_in_slots(reading, typical) for reading in readings]
    gaps = [Mark(0, 0, 0, sum(x.chance for x in own) / max(len(own), 1)) for own in readings]
    for slot in sorted(set().union(*placed)):
        marks = [own.get(slot, gap) for own, gap in zip(placed, gaps, strict=True)]
        votes: dict[int, float] = collections.defaultdict(float)
        for mark in marks:
            votes[mark.label] += mark.chance / len(marks)
        winner = max(marks, key=lambda mark: votes[mark.label])
        if winner.label:
            decided.append(winner._replace(chance=votes[winner.label]))
    return decided


def _most_typical(readings: Sequence[Sequence[Mark]]) -> list[int]:
    texts = [[mark.label for mark in reading] for reading in readings]
    return min(texts, key=lambda text: sum(Levenshtein.distance(text, x) for x in texts))


def _in_slots(reading: Sequence[Mark], typical: Sequence[int]) -> dict[Slot, Mark]:
    slots: dict[Slot, Mark] = {}
    for block in Levenshtein.opcodes(typical, [mark.label for mark in reading]):
        for number, mark in enumerate(reading[block.dest_start : block.dest_end]):
            if block.tag == "insert":
                slots[block.src_start, number] = mark
            else:
                slots[block.src_start + number, _ITS_OWN] = mark
    return slots


def _votes_of(frames: np.ndarray, marks: dict[int, Mark], support: np.ndarray) -> np.ndarray:
    """Map one network's chances from (frames, classes) to (slots, classes).

    Where it read nothing, it votes for what it came nearest to reading, in the slot where most
    others did read something.
    """
    votes = np.zeros((len(support), frames.shape[1]))
    for index, mark in marks.items():
        own = frames[mark.start : mark.end]
        votes[index] = own[own[:, mark.label].argmax()]
    ends = {-1: Mark(0, 0, 0, 0), len(support): Mark(0, len(frames), len(frames), 0)}
    for (before, left), (after, right) in itertools.pairwise(sorted((marks | ends).items())):
        gap, free = frames[left.end : right.start].copy(), support[before + 1 : after]
        if len(gap) and len(free):
            gap[:, [0, left.label, right.label]] = 0  # Those would only lengthen a neighbour.
            votes[before + 1 + free.argmax()] = gap[gap.sum(axis=1).argmax()]
    return votes


def _spans(marks: Sequence[dict[int, Mark]], count: int) -> np.ndarray:
    """Return each slot's first frame and its end. One that no network read lies between others."""
    read = sorted(set().union(*marks))
    means = [np.mean([own[x][1:3] for own in marks if x in own], axis=0) for x in read]
    columns = np.transpose(means or [(0, 1)])
    return np.stack([np.interp(range(count), read or [0], x) for x in columns], 1).astype(int)
