"""Choosing the lines to train on and the lines to validate on, so that none is on both sides."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from os.path import realpath

import numpy as np
import scipy

from jaxtrain._base import LOG, InputError, some
from jaxtrain._run import Learnt
from jaxtrain.ocr._input._digests import DigestSet
from jaxtrain.ocr._input._line import Line, Prepared
from jaxtrain.ocr._learnt import are_learnt

# Holding out whole pages may cost this share of the lines more than was asked for.
_MOST_EXCESS = 0.4
_LEAST_OF_WANTED = 0.3  # With fewer lines than this in whole pages, single lines are held out.
_MOST_OF_THE_NEW = 0.5  # Of the lines that are new to a loaded model. It is to learn them, too.
_OTHER_WAYS = "name other validation lines (--valid), or pass --allow-learnt (allow_learnt=True)"

Parts = tuple[list[Prepared], list[Prepared]]
"""The lines to train on, and those to validate on."""


@dataclasses.dataclass(frozen=True)
class Splitter:
    """Shares out lines. Copies of a line stay together, and pages where they can.

    Attributes:
        share: The share of the lines to train on.
        seed: Decides which lines are held out.
        learnt: What the starting model has learnt. It is not validated on.
        allow_learnt: Take every line for a new one, and for no copy of another.
        count: The number of lines to hold out, if a run has chosen that already.
    """

    share: float = 0.9
    seed: int = 0
    learnt: Learnt = dataclasses.field(default_factory=Learnt)
    allow_learnt: bool = False
    count: int | None = None

    def apart(self, lines: list[Prepared], named: list[Prepared]) -> Parts:
        """Settle which side gets the lines that were `named` for validation and are in `lines`.

        There are no validation lines if both are the same set.
        """
        if self.allow_learnt:
            return lines, named
        copies = self._copies([*lines, *named])
        of_lines, of_named = copies[: len(lines)], copies[len(lines) :]
        is_named = np.isin(of_lines, of_named)
        if is_named.all():
            named = list(compress(named, ~np.isin(of_named, of_lines)))
        else:
            lines = list(compress(lines, ~is_named))
        new = list(compress(named, self._are_new(named)))
        if named and not new:
            raise InputError(
                f"The loaded model has learnt all {len(named)} validation lines, such as "
                f"{named[0].name}, so they can't score it. Either {_OTHER_WAYS}."
            )
        if len(new) < len(named):
            left_out = [line.name for line in compress(named, ~self._are_new(named))]
            LOG.warning(
                "Left out %d validation lines that the loaded model has learnt: %s.",
                len(left_out),
                some(left_out, 3),
            )
        return lines, new

    def split(self, lines: list[Prepared]) -> Parts:
        """Hold out a seeded share of the lines, or none if no line is fit for it."""
        new = self._new(lines)
        if not new:
            return lines, []
        pages, copies = self._pages(new), self._copies(new)
        count = self.count
        if count is None or count >= len(lines):  # A resume may have been given other lines.
            count = self._count_to_hold(pages, copies, len(lines))
        is_held = self._fill(pages, count)
        if is_held.sum() != count:
            is_held = self._fill(copies, count)
        held = set(compress(new, is_held))
        return [line for line in lines if line not in held], [x for x in lines if x in held]

    def why_not_split(self, lines: list[Prepared]) -> InputError:
        if self._new(lines):
            return InputError(
                "One line, or copies of it, can't be split. Give more, or name validation lines "
                "(--valid)."
            )
        return InputError(
            f"The loaded model has learnt all {len(lines)} lines, so none can validate it. "
            f"Add new lines, {_OTHER_WAYS}."
        )

    def folds(self, lines: list[Prepared], count: int) -> list[list[Prepared]]:
        """Share the lines out evenly. One that the starting model has learnt is in no fold."""
        new = self._new(lines)
        groups = _grouped(new, self._pages(new))
        if max(map(len, groups), default=0) > len(new) / count:
            groups = _grouped(new, self._copies(new))
        if len(groups) < count and len(new) < len(lines):
            raise InputError(
                f"The loaded model has learnt all but {len(new)} of the lines, which don't make "
                f"{count} folds. Give a smaller --ensemble, {_OTHER_WAYS}."
            )
        if len(groups) < count:
            raise InputError(
                f"{len(groups)} different lines don't make {count} folds. "
                "Give a smaller --ensemble."
            )
        parts: list[list[Prepared]] = [[] for _ in range(count)]
        for index in np.random.default_rng(self.seed).permutation(len(groups)):
            min(parts, key=len).extend(groups[index])
        return parts

    def _count_to_hold(self, pages: np.ndarray, copies: np.ndarray, total: int) -> int:
        """Return the number nearest to the wanted one that whole pages, or else lines, make up."""
        wanted = (1 - self.share) * total
        if len(pages) < total:
            wanted = min(wanted, _MOST_OF_THE_NEW * len(pages))
        wanted = max(wanted, 1)
        rounded = min(math.ceil(wanted - 0.5), total - 1)
        sizes = np.bincount(pages).tolist()
        next_larger = min((size for size in sizes if size > wanted), default=rounded)
        rooms = rounded, wanted + statistics.median(sizes) / 2, next_larger
        most = min(wanted + _MOST_EXCESS * total, total - 1)
        counts = [int(self._fill(pages, room).sum()) for room in rooms]
        counts = [count for count in counts if _LEAST_OF_WANTED * wanted <= count <= most]
        if counts:
            return min(counts, key=lambda count: abs(count - wanted))
        room = min(max(rounded, np.bincount(copies).min()), total - 1)
        return int(self._fill(copies, room).sum())

    def _fill(self, groups: np.ndarray, room: float) -> np.ndarray:
        """Flag the lines of each group that still fits into `room`, in a seeded order."""
        sizes, taken = np.bincount(groups), []
        for group in np.random.default_rng(self.seed).permutation(len(sizes)):
            if sizes[group] <= room:
                taken.append(group)
                room -= sizes[group]
        return np.isin(groups, taken)

    def _are_new(self, lines: Sequence[Prepared]) -> np.ndarray:
        return ~np.array(are_learnt(lines, self.learnt), bool)

    def _new(self, lines: list[Prepared]) -> list[Prepared]:
        if self.allow_learnt:
            return lines
        return list(compress(lines, self._are_new(lines)))

    def _copies(self, lines: Sequence[Prepared]) -> np.ndarray:
        """Number the lines from 0, so that copies of a line have one number."""
        return _linked(self._identities(lines))

    def _pages(self, lines: Sequence[Prepared]) -> np.ndarray:
        """Number the lines from 0, so that those of a page and their copies have one number."""
        identities = self._identities(lines)
        for line, keys in zip(lines, identities, strict=True):
            if line.group:
                keys.append(line.group)
        return _linked(identities)

    def _identities(self, lines: Sequence[Prepared]) -> list[list[str]]:
        if self.allow_learnt:
            return [[] for _ in lines]
        digests = DigestSet(line.digest for line in lines)
        identities = [digests.matches(line.digest) for line in lines]
        for line, keys in zip(lines, identities, strict=True):
            if line.group and line.region is None:  # Such as a line and its binarised copy.
                keys.append(realpath(line.group))
        return identities


def _linked(keys: Sequence[Iterable[Hashable]]) -> np.ndarray:
    """Number items in their order, so that those with a key in common have one number."""
    first_with: dict[Hashable, int] = {}
    links = [(at, first_with.setdefault(key, at)) for at, own in enumerate(keys) for key in own]
    ends = tuple(np.array(links, int).reshape(-1, 2).T)
    graph = scipy.sparse.coo_matrix((np.ones(len(links)), ends), shape=(len(keys), len(keys)))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _grouped(lines: Sequence[Prepared], numbers: np.ndarray) -> list[list[Prepared]]:
    groups = collections.defaultdict(list)
    for line, number in zip(lines, numbers, strict=True):
        groups[number].append(line)
    return list(groups.values())


def in_parts(lines: Sequence[Line], *parts: str | None) -> list[Line]:
    """Of each data set that marks its lines, keep the first of these parts that it has, or all."""
    present = {(line.read_from[:1], line.part) for line in lines}

    def is_wanted(line: Line) -> bool:
        available = (part for part in parts if (line.read_from[:1], part) in present)
        return line.part == next(available, line.part)

    return list(filter(is_wanted, lines))
