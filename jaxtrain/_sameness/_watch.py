"""Noticing when something that a compiled function may have read is changed.

JAX compiles a module's attributes, and an objective's globals and closure, into the program. A
`Watch` lists them, and can tell in microseconds whether any has since been replaced or edited.
Only large arrays and long containers take longer, so they have a check of their own.
"""

import itertools
import operator
import sys
import types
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
_MOST_BYTES = 2**18  # A larger array is taken to be data,
_MOST_COMPILED_IN = 2**22  # unless it has as many elements as a constant, and at most these.


class Watch:
    """Follows all that can be reached from `roots`. The other arguments are those of `walk`.

    Args:
        constant_sizes: The numbers of elements of the arrays that are compiled in.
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
        constant_sizes: Collection[int] = (),
        earlier: "Watch | None" = None,
    ) -> None:
        self.holders = walk(roots, _is_followed, live=live, stop_at=stop_at, with_data=with_data)
        self._constant_sizes = {size for size in constant_sizes if size <= _MOST_COMPILED_IN}
        known = {id(x.value): digest for x, digest in earlier._digests} if earlier else {}
        self._samples: list[tuple[Holder, tuple]] = []
        self._digests: list[tuple[Holder, str]] = []
        code, data = [], []
        for holder in self.holders:
            value = holder.value
            if is_array(value) and _may_change(value):
                is_sampled = isinstance(value, np.ndarray) and not holder.is_data
                if is_sampled:
                    self._samples.append((holder, self._sample(value)))
                if with_data and not (is_sampled and self._is_compared_whole(value)):
                    self._digests.append((holder, known.get(id(value)) or array_digest(value)))
            elif _has_parts(holder):
                is_compiled_in = len(holder.keys) in self._constant_sizes
                if holder.is_data and not (is_compiled_in and len(holder.keys) > MOST_ITEMS):
                    data.append(holder)
                else:
                    code.append(holder)
        self._code, self._data = _Parts(code), _Parts(data)
        self.has_data = bool(self._digests or self._data.holders)

    def changed(self) -> str | None:
        """Return the name of something that has changed, if anything has.

        It sees all but the data, and a sample of each large array among that.
        """
        for holder, sample in self._samples:
            if self._sample(holder.value) != sample:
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

    def _is_compared_whole(self, array: np.ndarray) -> bool:
        return array.nbytes <= _MOST_BYTES or array.size in self._constant_sizes

    def _sample(self, array: np.ndarray) -> tuple:
        if self._is_compared_whole(array):
            return array.shape, array.tobytes()
        return array.shape, array.flat[:: array.size // MOST_ITEMS | 1].tobytes()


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
            parts = tuple(holder.read())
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
    if isinstance(holder.value, tuple | frozenset) or is_array(holder.value):
        return False
    if isinstance(holder.value, types.FunctionType) and not holder.is_own:
        return False  # What a library's function encloses, only the library can replace.
    return bool(holder.parts) or isinstance(holder.value, Collection)


def _is_same_number(new: Any, old: Any) -> bool:
    """In Python, 0.0 is equal to -0.0 and to False."""
    return type(new) in (int, float, str) and type(new) is type(old) and repr(new) == repr(old)


def _may_change(array: Any) -> bool:
    """A file that is mapped for reading does not, and may be far too large to read."""
    return not (isinstance(array, np.memmap) and array.mode == "r")
