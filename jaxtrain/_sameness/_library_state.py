"""What a library's object holds, such as a sparse matrix, a fitted scaler or a generator."""

import hashlib
import pickle
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np


def state_of(value: Any, is_users: Callable[[str], bool]) -> tuple[Any, ...]:
    """Return a digest of what pickling would store, and then the user's code within it.

    Returns nothing for what can't be pickled, such as a connection, which is no data.
    """
    digest = hashlib.sha256()
    pickler = _Pickler(digest.update, is_users)
    try:
        pickler.dump(value)
    except Exception:  # Pickling runs the library's code.
        return ()
    return (digest.hexdigest(), *pickler.code)


class _Pickler(pickle.Pickler):
    """Writes the same bytes in every process."""

    def __init__(self, write: Callable[[Any], None], is_users: Callable[[str], bool]) -> None:
        super().__init__(types.SimpleNamespace(write=write), protocol=5)
        self._is_users = is_users
        self.code: list[Any] = []

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, types.FunctionType | type):
            if self._is_users(str(value.__module__)):
                self.code.append(value)
            return value.__qualname__
        if isinstance(value, set | frozenset) and all(isinstance(x, str) for x in value):
            return repr(sorted(value))
        if isinstance(value, np.random.Generator):
            return _seed_of(value.bit_generator)
        if value is np.random.mtrand._rand or value is random._inst:
            return "the global generator"
        if isinstance(value, np.random.RandomState):
            return _seed_of(value._bit_generator)
        return None


def _seed_of(generator: Any) -> str:
    """Its draws so far don't count if its seed is known, nor does a seed that the system chose."""
    seed = generator.seed_seq
    if seed is None:
        return repr(generator.state)
    if isinstance(seed.entropy, int) and seed.entropy >= 2**64:
        return "unseeded"
    return repr((type(generator).__name__, seed.entropy, seed.spawn_key))
