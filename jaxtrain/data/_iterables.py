"""Batches from a user's own iterable."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxtrain._base import InputError, InputTypeError
from jaxtrain.data._sources import Resident, Rng, Source, Stream


def as_source(batches: Any, name: str) -> Source:
    """Return `batches` as a source. `name` is the argument that it came in."""
    if isinstance(batches, Resident | Stream):
        return batches
    if isinstance(batches, Iterator):
        raise InputTypeError(
            f"{name} is an iterator, so it would be empty after one epoch. Pass a list of "
            "batches, or an object whose __iter__ starts again."
        )
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not is_iterable or isinstance(batches, Mapping | str) or hasattr(batches, "shape"):
        raise InputTypeError(
            f"{name} must be an iterable of batches; got {type(batches).__name__}. "
            "Wrap arrays in jt.data.arrays(data, batch_size=32)."
        )
    try:
        steps = len(batches)
    except TypeError:
        steps = None
    passes = _Passes(batches, name)
    return Stream(batches=passes.start, example=passes.peek, steps=steps)


class _Passes:
    """Iterates once for each epoch, even though the first batch is looked at beforehand."""

    def __init__(self, iterable: Iterable[Any], name: str) -> None:
        self._iterable, self._name = iterable, name
        self._begun: Iterator[Any] | None = None

    def start(self, rng: Rng = None) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        return iter(self._iterable) if begun is None else begun

    def peek(self) -> Any:
        iterator = self.start()
        for first in iterator:
            self._begun = itertools.chain([first], iterator)
            return first
        raise InputError(f"{self._name} has no batches.")
