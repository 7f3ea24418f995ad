"""Noticing that a callback has edited arrays of which the devices hold a copy."""

import time
from collections.abc import Mapping

import jax
import numpy as np

from jaxtrain._base import InputError
from jaxtrain._train._calls import Batches
from jaxtrain.data import Resident, checksum

_FREE_SECONDS, _SHARE_OF_THE_RUN = 0.1, 0.02  # For comparing.


class ResidentEdits:
    """Compares resident data after callbacks, as often as a small share of the time allows."""

    def __init__(self, batches: Mapping[str, Batches | None]) -> None:
        self._arrays = {
            name + jax.tree_util.keystr(path): array
            for name, each in batches.items()
            if each is not None and isinstance(each.source, Resident)
            for path, array in jax.tree.leaves_with_path(each.source.data)
            if isinstance(array, np.ndarray)
        }
        self._checksums: dict[str, str] = {}
        self._may_be_edited = self._may_be_ignored = False
        self._since, self._spent = time.monotonic(), -_FREE_SECONDS

    def before_a_callback(self) -> None:
        if not self._checksums:
            self._checksums = {name: checksum(array) for name, array in self._arrays.items()}
        self._may_be_edited = True

    def before_steps(self) -> None:
        self._may_be_ignored = self._may_be_edited
        if self._spent <= _SHARE_OF_THE_RUN * (time.monotonic() - self._since):
            self.check()

    def check(self) -> None:
        """Raise if steps have ignored an edit, or are about to."""
        if not self._may_be_ignored:
            return
        start = time.monotonic()
        for name, array in self._arrays.items():
            if checksum(array) != self._checksums[name]:
                raise InputError(
                    f"{name} was edited in place during the run, but steps read the copy that is "
                    "on the device. For data that changes, use "
                    "jt.data.arrays(..., resident=False)."
                )
        self._may_be_edited = self._may_be_ignored = False
        self._spent += time.monotonic() - start
