"""Data sets as windows are drawn from them: points in one file, and a few numbers a series.

The file is in memory while it is small. So a window may come from anywhere in a data set of any
size, and a batch is as well mixed as if all were in memory.
"""

import dataclasses
import tempfile
import weakref
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxtrain._base import InputError, scratch_folder, writing
from jaxtrain.forecast._pretraining._synthetic import Synthetic
from jaxtrain.forecast._series._panel import Panel, offsets_of
from jaxtrain.forecast._series._statistics import movement
from jaxtrain.forecast._transforms._cleaning import cleaned

_MOST_BYTES_IN_MEMORY = 1 << 26
_BYTES_A_POINT = 16


class Cut(NamedTuple):
    """Windows in the data's own units."""

    history: np.ndarray  # (rows, context), NaN where missing.
    future: np.ndarray  # (rows, horizon)
    movement: np.ndarray  # (rows,): the mean size of a change before the origin.
    origins: np.ndarray  # (rows,): places among the stored points.


class Pool(Protocol):
    """The windows of one data set, for training or for validation."""

    @property
    def name(self) -> str: ...

    def draw(self, rng: np.random.Generator, rows: int, context: int, horizon: int) -> Cut: ...


class Points:
    """Each point's value, and its series' movement so far. The file goes with its process."""

    def __init__(self) -> None:
        self.folder, self.count = scratch_folder(), 0
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=self.folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, points: np.ndarray) -> None:
        with writing(self.folder):
            self._file.write(points.data)
            self._file.flush()
        self.count += len(points)

    def read_into(self, points: np.ndarray, start: int) -> None:
        # A memory map would be simpler, but all that was ever read of it counts as memory in use.
        self._file.seek(start * _BYTES_A_POINT)
        self._file.readinto(points.data.cast("B"))


@dataclasses.dataclass(frozen=True)
class StoredPool:
    """All arrays have a place among the `points` for each series.

    Attributes:
        firsts: Its first origin.
        limits: No target is taken from here on.
        counts: How many origins come before its own, and at the end how many there are.
    """

    name: str
    points: Points
    starts: np.ndarray
    firsts: np.ndarray
    limits: np.ndarray
    counts: np.ndarray

    def draw(self, rng: np.random.Generator, rows: int, context: int, horizon: int) -> Cut:
        drawn = rng.integers(self.counts[-1], size=rows)
        series = np.searchsorted(self.counts, drawn, side="right") - 1
        origins = self.firsts[series] + drawn - self.counts[series]
        starts = np.maximum(origins - context, self.starts[series])
        stops = np.minimum(origins + horizon, self.limits[series])
        cut = np.full((rows, context + horizon, 2), np.nan)
        for row, left, start, stop in zip(cut, origins - context, starts, stops, strict=True):
            self.points.read_into(row[start - left : stop - left], int(start))
        return Cut(cut[:, :context, 0], cut[:, context:, 0], cut[:, context - 1, 1], origins)


@dataclasses.dataclass(frozen=True)
class SyntheticPool:
    source: Synthetic

    @property
    def name(self) -> str:
        return f"synthetic({self.source.count}, seed={self.source.seed})"

    def draw(self, rng: np.random.Generator, rows: int, context: int, horizon: int) -> Cut:
        values = np.asarray(self.source.draw(rng, rows, context + horizon), float)
        history = values[:, :context]
        return Cut(history, values[:, context:], movement(history)[:, -1], np.zeros(rows, int))


class Corpus(NamedTuple):
    """One data set.

    Attributes:
        valid: None if nothing is held out.
        windows: How many there are to train on, or None if they are synthetic.
        facts: What must stay the same for a run to resume, as JSON data.
    """

    train: Pool
    valid: Pool | None
    windows: int | None
    facts: dict[str, Any]


def synthetic_corpus(source: Synthetic, validation: int | None) -> Corpus:
    """It is validated on series that are new, even if it has a count."""
    valid = SyntheticPool(dataclasses.replace(source, count=None)) if validation else None
    facts = {"series": source.count, "seed": source.seed}
    return Corpus(SyntheticPool(source), valid, None, facts)


def stored_corpus(
    name: str, panels: Iterable[Panel], points: Points, horizon: int, validation: int | None
) -> Corpus:
    """Add a data set to the `points`, a panel at a time. No series may be in two of them."""
    places, frequencies, checksum, before = [], set(), 0, points.count
    for raw in panels:
        panel = cleaned(raw, raw.clock.season, None)
        # A NaN has many spellings.
        for part in (panel.offsets, np.where(np.isnan(panel.values), np.inf, panel.values)):
            checksum = zlib.crc32(part.tobytes(), checksum)
        moves = panel.running(movement)
        # A history that has never moved has no scale, and the forecaster just continues it.
        flat = np.add.reduceat(np.append(moves <= 0, False), panel.offsets[:-1], dtype=int)
        starts = points.count + panel.offsets[:-1]
        places.append(np.stack([starts, starts + flat + 1, starts + panel.observed_lengths()]))
        points.append(np.stack([panel.values, moves], axis=-1))
        frequencies.add(panel.clock.freq)
    starts, firsts, ends = np.concatenate(places, axis=1)
    cuts = np.maximum(ends - (validation or 0), starts)

    def pool(firsts: np.ndarray, stops: np.ndarray, limits: np.ndarray) -> StoredPool:
        counts = offsets_of(np.maximum(stops - firsts, 0))
        return StoredPool(name, points, starts, firsts, limits, counts)

    train, valid = pool(firsts, cuts, cuts), None
    if not train.counts[-1]:
        mend = "Give a smaller --validation, or leave it out." if validation else "Leave it out."
        raise InputError(
            f"{name} has no window to train on: no series has a change of value with a further "
            f"step to learn after it. {mend}"
        )
    if validation:
        firsts = np.maximum(firsts, cuts)
        valid = pool(firsts, np.minimum(np.maximum(ends - horizon, firsts) + 1, ends), ends)
    facts = {
        "series": len(starts),
        "points": points.count - before,
        "frequencies": sorted(filter(None, frequencies)),
        "checksum": f"{checksum:08x}",
    }
    return Corpus(train, valid, int(train.counts[-1]), facts)
