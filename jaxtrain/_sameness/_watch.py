"""Noticing when something that a compiled function may have read is changed.

JAX compiles a module's attributes, and an objective's globals and closure, into the program. A
`Watch` lists them, and can tell in microseconds whether any has since been replaced or edited.
Only large arrays and long containers take longer, so they have a check of their own.
"""

import itertools
import operator
import sys
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxtrain._sameness._contents import array_digest
from jaxtrain._sameness._walk import MOST_ITEMS, Holder, is_array, package_of, walk

# All other code is followed, since a callback may as well change a setting of an installed package.
_LIBRARIES = {
    *sys.stdlib_module_names,
    *("jax", "jaxlib", "jaxtrain", "flax", "optax", "orbax", "chex", "absl"),
    *("numpy", "ml_dtypes", "scipy", "pandas", "pyarrow", "torch", "tensorflow"),
}
_MOST_BYTES = 2**18  # A larger array is taken to be data.


class Watch:
    """Follows all that can be reached from `roots`. The other arguments are those of `walk`.

    Args:
        earlier: A watch whose digests of large arrays still stand, and need not be taken again.

    Attributes:
        holders: All that was found.
        has_data: Whether `changed_data` has anything to compare.
    """

    def __init__(
        self,
        roots: Sequence[tuple[str, Any]],
        *,
        live: Collection[Any] = (),
        stop_at: tuple[type, ...] = (),
        with_data: bool = True,
        earlier: "Watch | None" = None,
    ) -> None:
        self.holders = walk(roots, _is_followed, live=live, stop_at=stop_at, with_data=with_data)
        arrays = [x for x in self.holders if is_array(x.value) and _may_change(x.value)]
        others = [x for x in self.holders if not is_array(x.value) and _has_parts(x)]
        self._code = _Parts([x for x in others if not x.is_data])
        self._data = _Parts([x for x in others if x.is_data])
        sampled = [x for x in arrays if not x.is_data and isinstance(x.value, np.ndarray)]
        self._samples = [(x, _sample(x.value)) for x in sampled]
        known = {id(x.value): digest for x, digest in earlier._digests} if earlier else {}
        self._digests = [
            (x, known.get(id(x.value)) or array_digest(x.value))
            for x in arrays
            if with_data and (x.is_data or not _is_small(x.value))
        ]
        self.has_data = bool(self._digests or self._data.holders)

    def changed(self) -> str | None:
        """Return the name of something that has changed, if anything has.

        Of the data it sees only a sample of each large array.
        """
        for holder, sample in self._samples:
            if _sample(holder.value) != sample:
                return holder.name
        return self._code.changed()

    def changed_data(self) -> str | None:
        """The same for every element of the large arrays and the long containers."""
        for holder, digest in self._digests:
            if array_digest(holder.value) != digest:
                return holder.name
        return self._data.changed()

    def forget_data(self) -> None:
        """Call this after a change of the data, so that a later watch takes its own digests."""
        self._digests = []

    def arrays(self) -> list[np.ndarray]:
        return [x.value for x in self.holders if isinstance(x.value, np.ndarray)]


class _Parts:
    """The parts of some holders, as they were found."""

    def __init__(self, holders: list[Holder]) -> None:
        self.holders = holders
        self._readers = [holder.read for holder in holders]
        self._parts = [part for holder in holders for part in holder.parts]

    def changed(self) -> str | None:
        now = list(itertools.chain.from_iterable(map(operator.call, self._readers)))
        if len(now) == len(self._parts) and all(map(operator.is_, now, self._parts)):
            return None
        for holder in self.holders:
            parts = holder.read()
            if len(parts) != len(holder.parts):
                return holder.name
            for index, (new, old) in enumerate(zip(parts, holder.parts, strict=True)):
                if new is not old and not _is_same_number(new, old):
                    return holder.name_of(index)
        self._parts = now
        return None


def _is_followed(module: str) -> bool:
    return package_of(module) not in _LIBRARIES


def _has_parts(holder: Holder) -> bool:
    """Say whether a holder has any parts that can be replaced, or may gain some."""
    if isinstance(holder.value, tuple | frozenset):
        return False
    return bool(holder.parts) or isinstance(holder.value, Collection)


def _is_same_number(new: Any, old: Any) -> bool:
    """In Python, 0.0 is equal to -0.0 and to False."""
    return type(new) in (int, float, str) and type(new) is type(old) and repr(new) == repr(old)


def _may_change(array: Any) -> bool:
    """A file that is mapped for reading does not, and may be far too large to read."""
    return not (isinstance(array, np.memmap) and array.mode == "r")


def _is_small(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.nbytes <= _MOST_BYTES


def _sample(array: np.ndarray) -> tuple:
    """Return all of a small array, and some of a large one."""
    elements = array if _is_small(array) else array.flat[:: array.size // MOST_ITEMS | 1]
    return array.shape, elements.tobytes()
