"""Augmenting lines on many cores, to keep an accelerator fed.

Threads gain little, since Pillow takes the interpreter's lock back for each strip of a line. Unlike
the standard library's processes, loky's don't run a user's script again, and can be sent a function
from a notebook.
"""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any, Self

import numpy as np

from jaxtrain._base import LOG, InputError, start_worker, usable_cores, work_on
from jaxtrain._parallel import DeviceChoice, Devices
from jaxtrain._sameness import code_of, note_run
from jaxtrain.ocr import _augment

Job = tuple[np.ndarray, int, np.random.Generator]
"""A line's pixels, the most columns that it may get, and its random generator."""

Augment = Callable[[np.ndarray, np.random.Generator], Any]
"""A user's `augment(image, rng)`."""

_MOST_PROCESSES = 32
# Augmenting a line takes as long as sending this many shares, so more shares are not always faster.
_SENDS_A_LINE = 4


class Augmenters:
    """So many processes, which start at the first need. With none, this process does the work.

    Attributes:
        code: The fingerprint of the user's `own` function, which replaces the built-in one.
    """

    def __init__(self, count: int = 0, own: Augment | None = None) -> None:
        self._count, self._own = count, own
        self._pool: Any = None
        self.code = None if own is None else code_of(own)

    @classmethod
    def for_devices(cls, augment: bool | Augment, devices: DeviceChoice) -> Self:
        """On a CPU, the cores are busy training."""
        count = 0 if Devices(devices).platform == "cpu" else min(usable_cores(), _MOST_PROCESSES)
        return cls(count, augment if callable(augment) else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
            self._pool = None
        if self.code is not None:
            note_run(self._own, self.code)

    def share_in(self, epoch: int) -> float:
        """Return the share of lines to change. A user's function decides that for itself."""
        return _augment.share_in(epoch) if self._own is None else 1

    def check(self, pixels: Any) -> None:
        """Raise now if the user's function returns something unfit for this line."""
        if self._own is not None:
            _checked(self._own(np.array(pixels), np.random.default_rng(0)), pixels.shape)

    def __call__(self, jobs: Sequence[Job]) -> list[np.ndarray]:
        """The results don't depend on the number of processes."""
        if self._own is None:
            return self._map(_augment.augment, jobs)
        # It gets a copy, which it may change.
        results = self._map(self._own, [(np.array(pixels), rng) for pixels, _, rng in jobs])
        return [
            _augment.squeezed(_checked(result, pixels.shape), most_width)
            for result, (pixels, most_width, _) in zip(results, jobs, strict=True)
        ]

    def _map(self, function: Callable, jobs: Sequence[tuple[Any, ...]]) -> list[Any]:
        if self._count and jobs:
            try:
                self._pool = self._pool or _pool_for(function, self._count)
                count = min(self._count, len(jobs), math.ceil(math.sqrt(_SENDS_A_LINE * len(jobs))))
                shares = list(self._pool.map(work_on, [jobs[at::count] for at in range(count)]))
                return [shares[index % count][index // count] for index in range(len(jobs))]
            except BrokenExecutor as error:
                message = "The processes that augment lines failed (%.200s), so this one does it."
                LOG.warning(message, error)
                self._count = 0
        return [function(*job) for job in jobs]


def _pool_for(function: Callable, count: int) -> Any:
    import cloudpickle
    import loky

    cloudpickle.register_pickle_by_value(_augment)  # To import it would be to import JAX.
    try:
        arguments = cloudpickle.dumps(function), os.getpid()
        # A user's function may use JAX all the same, and must then leave the accelerator alone.
        return loky.ProcessPoolExecutor(
            count, initializer=start_worker, initargs=arguments, env={"JAX_PLATFORMS": "cpu"}
        )
    except Exception as error:  # The function holds a lock, say, or the system has no semaphores.
        raise BrokenExecutor(repr(error)) from error
    finally:
        cloudpickle.unregister_pickle_by_value(_augment)


def _checked(result: Any, shape: tuple[int, ...]) -> np.ndarray:
    image, (height, _, channels) = np.asarray(result), shape
    found = f"{image.dtype} of shape {image.shape}" if image.ndim else f"{result!r:.60}"
    if image.ndim == 2:
        image = image[..., None]
    fits = image.ndim == 3 and image.shape[::2] == (height, channels) and image.size
    if not fits or image.dtype != np.uint8:
        raise InputError(
            f"augment must return uint8 of shape ({height}, any width, {channels}), with white 0 "
            f"and black 255, as it is given; got {found}."
        )
    return image
