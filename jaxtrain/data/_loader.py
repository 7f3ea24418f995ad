"""Batches from a user's own loader, and putting that loader back where it was."""

import base64
import contextlib
import copy
import io
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtrain._base import LOG, InputError, InputTypeError
from jaxtrain.data._batches import as_batch, check_rounding, checksum
from jaxtrain.data._sources import Lazy, Resident, Rng, Stream, epoch_of

_STATE_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))  # Grain, PyTorch.
_MEND = "Give it get_state and set_state, or state_dict and load_state_dict."


class Loader:
    """Any iterable of batches, as a source. It is walked once for each epoch.

    A resume restores the state of the loader, or of its iterator, if it has one. Otherwise the
    epoch's earlier batches are drawn again and dropped, and checksums tell whether that worked.
    """

    def __init__(self, iterable: Iterable[Any], name: str) -> None:
        self.iterable, self._name = iterable, name
        self.one_pass = isinstance(iterable, Iterator)
        try:
            self.steps: int | None = len(iterable)  # type: ignore[arg-type]
        except TypeError:
            self.steps = None
        self._iterator: Iterator[Any] | None = None  # Of the pass that is under way.
        self._drawn, self._longest = 0, 1  # Batches so far in that pass, and their most rows.
        self._last: Any = None
        self._first: str | None = None  # The checksum of the latest pass's first batch,
        self._reshuffles = False  # and whether it has ever differed from the pass before.
        self._example: Any = None
        self._peeked: list[Any] = []  # The example, while it is still to be trained on,
        self._before_peeking: dict[str, Any] = {}  # and the position before it.
        self._unverified = False  # Resumed at the start of an epoch, with no state to restore.
        self._rewound = False  # A state was set, and no batch has come since.
        self._initial_state: Any = None  # The loader's before a resume,
        self._restored_state: Any = None  # and the one that it was then given.

    def describe(self) -> dict[str, Any]:
        return {}

    def example(self) -> Lazy:
        """Return the next batch, without using it up."""
        if self._example is None:
            self._before_peeking = self.position()
            iterator = self._iterator or self._begin(1 if self._name == "train" else None)
            self._peeked = list(itertools.islice(iterator, 1))
            self._example = self._peeked[0] if self._peeked else self._batch_of_another_pass()
        batch = as_batch(self._example, f"the first batch of {self._name}")
        return Lazy.of(batch)

    def epoch(self, rng: Rng, skip: int) -> Iterator[tuple[Lazy, int]]:
        """Yield each batch with the rows to pad it to. `restore` has dealt with `skip`."""
        epoch = None if rng is None else epoch_of(rng)
        iterator = self._iterator or self._begin(epoch)
        for item in itertools.chain(_emptying(self._peeked), iterator):
            batch = self._count(item)
            yield batch, self._longest
        again = self._rewound and not self._drawn and not self.one_pass
        self._iterator, self._drawn, self._rewound = None, 0, False
        if again:  # Some loaders, saved at the end of a pass, first give the empty rest of it.
            yield from self.epoch(rng, 0)

    def position(self) -> dict[str, Any]:
        """Return where the loader is, as JSON data."""
        if self._peeked:
            return self._before_peeking
        return {
            "state": self._state(),
            "drawn": self._drawn,
            "longest": self._longest,
            "first": self._first,
            "last": None if self._last is None else checksum(self._last),
            "reshuffles": self._reshuffles,
        }

    def restore(self, saved: Mapping[str, Any], epoch: int, skip: int) -> None:
        """Go to batch `skip` of `epoch`, given what `position` returned there."""
        self._first, self._reshuffles = saved.get("first"), saved.get("reshuffles", False)
        state, methods = saved.get("state"), _state_methods(self.iterable)
        if state is not None and methods:
            self._initial_state = copy.deepcopy(methods[0]())
            # In the order in which an unbroken run would have come to these.
            if skip:
                _set_epoch(self.iterable, epoch)
            methods[1](_decode(state))
            self._begin(None if skip else epoch)
            self._rewound, self._restored_state = True, state
        elif not skip:
            self._begin(epoch)
            self._unverified = not _set_epoch_methods(self.iterable)
            self._warn_if_reshuffled()
        elif (methods := _state_methods(self._begin(epoch))) and state is not None:
            methods[1](_decode(state))
        else:
            return self._replay(saved, skip)
        self._drawn, self._longest = skip, saved["longest"] if skip else 1
        if skip and saved["drawn"] > skip:
            LOG.warning("%s was cut off with a batch drawn but unused. It is left out.", self._name)
        return None

    def _state(self) -> Any:
        if methods := _state_methods(self.iterable) or _state_methods(self._iterator):
            # The loader's own code may fail. A resume will then draw its batches again.
            with contextlib.suppress(Exception):
                return _encode(methods[0]())
        return None

    def _begin(self, epoch: int | None) -> Iterator[Any]:
        if epoch is not None:
            _set_epoch(self.iterable, epoch)
        self._iterator = self.iterable if self.one_pass else iter(self.iterable)  # type: ignore[assignment]
        self._drawn, self._longest = 0, 1
        assert self._iterator is not None
        return self._iterator

    def _count(self, item: Any) -> Lazy:
        self._drawn += 1
        self._last = as_batch(item, f"batch {self._drawn} of {self._name}")
        if self._drawn == 1:
            if self._first is None:
                check_rounding(self._last, self._name)
            before, self._first = self._first, checksum(self._last)
            self._reshuffles |= before not in (None, self._first)
            self._warn_if_reshuffled()
        batch = Lazy.of(self._last)
        self._longest = max(self._longest, batch.rows)
        return batch

    def _replay(self, saved: Mapping[str, Any], skip: int) -> None:
        assert self._iterator is not None
        for item in itertools.islice(self._iterator, skip):
            if self._example is None:
                self._example = item
                if self.one_pass and checksum(as_batch(item, self._name)) != saved.get("first"):
                    # It has not started again, so there is nothing to drop.
                    self._peeked, self._before_peeking = [item], dict(saved)
                    self._drawn = skip
                    break
            self._count(item)
        is_exact = self._last is not None and checksum(self._last) == saved.get("last")
        if not is_exact and not isinstance(self.iterable, Sequence):
            LOG.warning(
                "%s can't be put back where it was: it gives other batches, or another order, than "
                "before. Some rows may be repeated and others left out. %s",
                self._name,
                _MEND,
            )
        elif self.one_pass:
            LOG.warning(
                "%s has no position to restore, so its first %d batches were replayed to put it "
                "back where it was. %s",
                self._name,
                skip,
                _MEND,
            )

    def _warn_if_reshuffled(self) -> None:
        if self._unverified and self._reshuffles:
            self._unverified = False
            LOG.warning(
                "%s can't be put back where it was: it shuffles anew for each epoch, so the order "
                "is not that of an unbroken run. Give it set_epoch, or get_state and set_state.",
                self._name,
            )

    def _batch_of_another_pass(self) -> Any:
        """A restored loader may be at the very end of its pass."""
        methods = _state_methods(self.iterable) if self._rewound else None
        if methods:
            methods[1](self._initial_state)
        batch = next(iter(self.iterable), None) if methods or self._drawn else None
        if methods:
            methods[1](_decode(self._restored_state))
            self._iterator = iter(self.iterable)
        if batch is None:
            raise InputError(f"{self._name} has no batches.")
        return batch


Source = Resident | Stream | Loader


def as_source(batches: Any, name: str) -> Source:
    """Return `batches` as a source. `name` is the argument that it came in."""
    if isinstance(batches, Source):
        return batches
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not is_iterable or isinstance(batches, Mapping | str) or hasattr(batches, "shape"):
        raise InputTypeError(
            f"{name} must be an iterable of batches; got {type(batches).__name__}. "
            "Wrap arrays in jt.data.arrays(data, batch_size=32)."
        )
    return Loader(batches, name)


def read_again(source: Source, name: str) -> Source:
    """Return a source of the same batches, which may be walked while `source` is in mid-pass."""
    if not isinstance(source, Loader):
        return source
    if source.one_pass:
        raise InputError(f"{name} goes through train again, so train can't be an iterator.")
    if isinstance(source.iterable, Sequence):
        return Loader(source.iterable, name)
    return Loader(copy.copy(source.iterable), name)  # A loader may keep its position in itself.


@contextlib.contextmanager
def keeping_position(source: Source) -> Iterator[None]:
    """Raise if the code inside moves a loader that is in mid-pass."""
    if not isinstance(source, Loader) or source._iterator is None:
        yield
        return
    before = source._state()
    yield
    if source._state() != before:
        raise InputError(
            "Evaluation moved the position of train, so batches would be repeated or left out. "
            "Give valid, and any callback, a loader of its own."
        )


def _emptying(items: list[Any]) -> Iterator[Any]:
    while items:
        yield items.pop()


def _state_methods(holder: Any) -> tuple[Callable, Callable] | None:
    for get, put in _STATE_METHODS:
        if callable(getattr(holder, get, None)) and callable(getattr(holder, put, None)):
            return getattr(holder, get), getattr(holder, put)
    return None


def _set_epoch_methods(loader: Any) -> list[Callable]:
    """PyTorch's loaders leave `set_epoch` to their sampler or their data set."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)
    holders = (*samplers, batch_sampler, getattr(loader, "dataset", None))
    if hasattr(loader, "set_epoch"):
        return [loader.set_epoch]
    return list({id(x): x.set_epoch for x in holders if hasattr(x, "set_epoch")}.values())  # type: ignore[union-attr]


def _set_epoch(loader: Any, epoch: int) -> None:
    for set_epoch in _set_epoch_methods(loader):
        set_epoch(epoch - 1)  # Loaders count from 0.


def _encode(value: Any) -> Any:
    """Turn a loader's state into JSON data that keeps its types, since nothing is pickled."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return {"tuple" if isinstance(value, tuple) else "list": [_encode(x) for x in value]}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    np.save(content := io.BytesIO(), np.asarray(value), allow_pickle=False)
    return {"tensor" if type(value).__module__ == "torch" else "array": _encode(content.getvalue())}


def _decode(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind in ("list", "tuple"):
        items = [_decode(x) for x in content]
        return items if kind == "list" else tuple(items)
    if kind == "dict":
        return {_decode(key): _decode(item) for key, item in content}
    if kind == "bytes":
        return base64.b64decode(content)
    array = np.load(io.BytesIO(_decode(content)))
    return sys.modules["torch"].from_numpy(array) if kind == "tensor" else array[()]
