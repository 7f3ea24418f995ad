"""A character n-gram model over labels, with Witten-Bell smoothing."""

import gzip
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from jaxtrain._base import InputError
from jaxtrain._run import TRAINING_TEXT

_MOST_REMEMBERED = 20_000_000  # Probabilities, over all the contexts that were asked for.


def packed(texts: Iterable[str]) -> bytes:
    """Return a training text as a run stores it."""
    return gzip.compress("\n".join(texts).encode(errors="replace"), mtime=0)


def unpacked(content: bytes) -> list[str]:
    try:
        return gzip.decompress(content).decode().split("\n")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        message = f"The run's {TRAINING_TEXT} is damaged ({error}). Restore it from a copy."
        raise InputError(message) from error


class NGrams:
    """Keeps every n-gram, sorted by its context read backwards, and counts on demand.

    Label 0 stands for what is before a line.
    """

    def __init__(self, lines: Iterable[Sequence[int]], order: int, classes: int) -> None:
        self.order, self._classes = order, classes
        stream = np.concatenate([np.pad(np.array(x, np.int32), (order - 1, 0)) for x in lines])
        places = np.flatnonzero(stream)
        before = [stream[places - back] for back in range(1, order)]
        ranks = np.lexsort(before[::-1]) if before else slice(None)
        self._before, self._next = [column[ranks] for column in before], stream[places][ranks]
        self._known: dict[tuple[int, ...], tuple[int, int, np.ndarray]] = {}

    def probabilities(self, labels: tuple[int, ...]) -> np.ndarray:
        """Return the chance of each class to follow a line that starts with `labels`."""
        if len(self._known) * self._classes > _MOST_REMEMBERED:
            self._known.clear()
        return self._after((*labels[: -self.order : -1], *[0] * self.order)[: self.order - 1])[2]

    def _after(self, context: tuple[int, ...]) -> tuple[int, int, np.ndarray]:
        """Return the range of the n-grams with this backwards context, and what follows it."""
        if context not in self._known:
            start, end, chances = 0, len(self._next), np.full(self._classes, 1 / self._classes)
            if context:
                start, end, chances = self._after(context[:-1])
                column, label = self._before[len(context) - 1][start:end], context[-1]
                start, end = start + column.searchsorted(np.array([label, label + 1], np.int32))
            if end > start:
                counts = np.bincount(self._next[start:end], minlength=self._classes)
                kinds = np.count_nonzero(counts)
                chances = (counts + kinds * chances) / (end - start + kinds)
            self._known[context] = start, end, chances
        return self._known[context]
