"""Recognising a copy of a series by the order of its values.

Other units, rounding and gaps may hide whether a value is above an earlier one, but never reverse
it. So a series is a copy if, laid against a recorded one, it contradicts none of that one's rises
and falls, and repeats too many of them for chance. Where to lay it is told by its id and dates, or
by a rare run of rises and falls that both have.
"""

import zlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

from jaxtrain.forecast._series._panel import Panel, offsets_of, spans

# A step's symbol has two bits for each of the values before it. Runs store them, as characters.
_LAGS = 3
_UNKNOWN, _RISE, _FALL, _TIE = range(4)
_FIRST_CHARACTER = ord("0")

_MOST_STEPS, _SHORTEST_END = 4_000_000, 64
_EVIDENCE_WITH_ID, _EVIDENCE_WITHOUT = 12, 24  # In steps, each of which is worth about two bits.
_PATTERN = 4  # So many steps that have occurred before are no new evidence.
_MOST_PLACES = 4  # For a rare run to occur in, and to try for each series.
_STEPS_AT_ONCE = 2_000_000


class OrderRecord:
    """Gathers the orders of series. Beyond `_MOST_STEPS` it keeps their ends, then a sample."""

    def __init__(self) -> None:
        self._entries: list[
            tuple[int, int, str]
        ] = []  # The id's checksum, the last time, the symbols.
        self._steps, self._longest = 0, _MOST_STEPS

    def add(self, panel: Panel) -> None:
        lengths = panel.observed_lengths()
        series = np.flatnonzero(lengths > _EVIDENCE_WITH_ID)
        text = (_symbols(panel) + _FIRST_CHARACTER).tobytes().decode()
        ticks = panel.clock.ticks(series, lengths[series] - 1)
        ends = panel.offsets[series] + lengths[series]
        sizes = np.minimum(lengths[series], self._longest)
        rows = np.stack([id_checksums(panel)[series], ticks, ends - sizes, ends], axis=1).tolist()
        self._entries += [(name, tick, text[start:end]) for name, tick, start, end in rows]
        self._steps += int(sizes.sum())
        if self._steps > 2 * _MOST_STEPS:
            self._shrink()

    def orders(self) -> frozenset[str]:
        self._shrink()
        return frozenset(f"{name} {tick} {text}" for name, tick, text in self._entries)

    def _shrink(self) -> None:
        sizes = np.array([len(text) for *_, text in self._entries], int)
        while (
            np.minimum(sizes, self._longest).sum() > _MOST_STEPS and self._longest > _SHORTEST_END
        ):
            self._longest = max(self._longest * 3 // 4, _SHORTEST_END)
        entries = [(name, tick, text[-self._longest :]) for name, tick, text in self._entries]
        entries.sort(key=lambda entry: zlib.crc32(entry[2].encode()))  # A fair sample comes first.
        totals = offsets_of(np.array([len(text) for *_, text in entries], int))
        count = totals.searchsorted(_MOST_STEPS, "right") - 1
        self._entries, self._steps = entries[:count], int(totals[count])


def lengths_copied(orders: Iterable[str], panel: Panel) -> np.ndarray:
    """Return the position in each series at which a recorded series that it copies ends, or 0."""
    lengths, entries = np.zeros(len(panel), int), [entry.split(" ") for entry in sorted(orders)]
    if not entries:
        return lengths
    names, ticks, texts = zip(*entries, strict=True)
    recorded = np.frombuffer("".join(texts).encode(), np.uint8) - np.uint8(_FIRST_CHARACTER)
    offsets, own = offsets_of(np.array(list(map(len, texts)))), _symbols(panel)
    by_id = _laid_by_id(np.array(names, np.int64), np.array(ticks, np.int64), panel)
    by_runs = _laid_by_runs(recorded, offsets, own, panel)
    for pairs, needed in (by_id, _EVIDENCE_WITH_ID), (by_runs, _EVIDENCE_WITHOUT):
        series, entry, end = pairs[["series", "entry", "end"]].to_numpy(np.int64).T
        first = np.maximum(end - np.diff(offsets)[entry], 0)
        sizes = np.maximum(np.minimum(end, panel.lengths[series]) - first, 0)
        starts = panel.offsets[series] + first, offsets[entry + 1] - end + first
        for rows in np.array_split(np.arange(len(sizes)), sizes.sum() // _STEPS_AT_ONCE + 1):
            here, there = (spans(start[rows], sizes[rows]) for start in starts)
            copies = rows[_evidence(own[here], recorded[there], sizes[rows]) >= needed]
            np.maximum.at(lengths, series[copies], end[copies])
    return lengths


def _laid_by_id(names: np.ndarray, ticks: np.ndarray, panel: Panel) -> pd.DataFrame:
    """Return each `series` and `entry` that have one id, and the entry's `end` in the series."""
    own = pd.DataFrame({"name": id_checksums(panel), "series": np.arange(len(panel))})
    pairs = own.merge(pd.DataFrame({"name": names, "entry": np.arange(len(names)), "tick": ticks}))
    last = panel.clock.locate(pairs["series"].to_numpy(), pairs["tick"].to_numpy())
    return pairs.assign(end=last + 1)


def _laid_by_runs(
    recorded: np.ndarray, offsets: np.ndarray, own: np.ndarray, panel: Panel
) -> pd.DataFrame:
    """Like `_laid_by_id`, for the few in which a series shares most rare runs with an entry."""
    size = max(len(recorded).bit_length() + 1, 12)  # Chance gives few such runs twice.
    (there, theirs), (here, ours) = _runs(recorded, size), _runs(own, size)
    order = np.argsort(theirs, kind="stable")
    first, stop = (theirs[order].searchsorted(ours, side) for side in ("left", "right"))
    counts = np.where(stop - first <= _MOST_PLACES, stop - first, 0)
    here, there = here.repeat(counts), there[order[spans(first, counts)]]
    series = panel.offsets.searchsorted(here, "right") - 1
    entry = offsets.searchsorted(there, "right") - 1
    end = here - panel.offsets[series] + offsets[entry + 1] - there
    votes = pd.DataFrame({"series": series, "entry": entry, "end": end}).value_counts(sort=False)
    best = votes.sort_values(ascending=False, kind="stable")
    return best.groupby("series").head(_MOST_PLACES).index.to_frame(index=False)


def _runs(symbols: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return where each run of `size` known changes starts, and those changes as one number."""
    changes, count = symbols & 3, max(len(symbols) - size + 1, 0)
    runs, is_known = np.zeros(count, np.int64), np.ones(count, bool)
    for step in range(size):
        runs <<= 2
        runs |= changes[step : step + count]
        is_known &= changes[step : step + count] != _UNKNOWN
    return np.flatnonzero(is_known), runs[is_known]


def _evidence(own: np.ndarray, recorded: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return how many steps agree in each pair of stretches, or 0 if neither can be a copy.

    A trend or a season is common to many series. So each pattern of steps counts once, and rises
    count only as far as there are falls too.
    """
    pairs = np.repeat(np.arange(len(sizes)), sizes)
    ours, theirs = (np.array([x >> 2 * lag & 3 for lag in range(_LAGS)]) for x in (own, recorded))

    def any_in_pair(where: np.ndarray) -> np.ndarray:
        return np.bincount(pairs[where.any(0)], minlength=len(sizes)) > 0

    differs = (ours != theirs) & (ours != _UNKNOWN) & (theirs != _UNKNOWN)
    # Rounding makes ties, but only in the one that is rounded.
    is_possible = ~any_in_pair(differs & (ours != _TIE)) | ~any_in_pair(differs & (theirs != _TIE))
    # A pattern must not reach back into another pair.
    places = np.flatnonzero(is_possible[pairs])
    places = places[places - offsets_of(sizes)[pairs[places]] >= _PATTERN - 1]
    patterns = pairs[places]
    for step in range(_PATTERN):  # Each fills the other's gaps.
        patterns = patterns << 2 * _LAGS | own[places - step] | recorded[places - step]
    places = places[~pd.Index(patterns).duplicated()]
    rises, falls = (
        np.bincount(pairs[places], ((ours == x) & (theirs == x))[:, places].mean(0), len(sizes))
        for x in (_RISE, _FALL)
    )
    return np.minimum(rises + falls, 3 * np.minimum(rises, falls))


def _symbols(panel: Panel) -> np.ndarray:
    values, positions = panel.values, panel.points().positions
    symbols = np.zeros(len(values), np.uint8)
    for lag in range(_LAGS):
        earlier = np.where(positions > lag, np.roll(values, lag + 1), np.nan)
        change = _RISE * (values >= earlier) + _FALL * (values <= earlier)
        symbols |= change.astype(np.uint8) << 2 * lag
    return symbols


def id_checksums(panel: Panel) -> np.ndarray:
    return np.array([zlib.crc32(name.encode(errors="replace")) for name in panel.ids], np.int64)
