"""Recording how far a run has learnt each series, and finding those steps again in other data.

A series with an id and dates is known by them. An array's id is only its number, and its steps
count from wherever it was cut. So such a series is known by digests of stretches of its values.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtrain._base import LOG, InputError, some
from jaxtrain._run import Learnt
from jaxtrain.forecast._series._orders import OrderRecord, id_checksums, lengths_copied
from jaxtrain.forecast._series._panel import Origins, Panel

# A stretch counts changes of value, since a run of zeros tells no two series apart.
_STRETCH, _SHORTEST_STRETCH = 16, 8
_ABOUT_MOST_STRETCHES = 20_000  # Besides each series' first and last.
_MOST_IN_A_CORPUS = 100_000  # Of those two, and as many of the others.
_VARIED = 8
_LONE = "0"  # As the first of several arrays is called.
_ALLOW = "--allow-learnt (allow_learnt=True)"


def learnt_from(panel: Panel, trained: np.ndarray) -> Learnt:
    """Return the record of a run that trains on the first `trained[i]` points of each series.

    The rest are learnt too, since they choose the epoch and the bands.
    """
    learnt = Learnt()
    for named in _under_each_name(panel):
        stretches = None if _is_identified(named) else _stretches_of(named)
        whole = _record(named, named.observed_lengths(), stretches)
        learnt |= dataclasses.replace(whole, before_validation=_record(named, trained, stretches))
    return learnt


def learnt_lengths(learnt: Learnt, panel: Panel) -> np.ndarray:
    """Return how many points of each series come before the end of what was learnt of it."""
    finders = _lengths_found, _lengths_pretrained
    named = _under_each_name(panel)
    copied = np.minimum(lengths_copied(learnt.orders, named[-1]), panel.observed_lengths())
    return np.max([copied, *(find(learnt, x) for x in named for find in finders)], axis=0)


class CorpusRecord:
    """Gathers the record of a pretraining run, a panel at a time, in bounded memory.

    A stretch of varied values is known by them alone, under any id. One of a few small counts may
    well occur in another series too, so it is known together with its id. The order of the
    values is kept too, for copies whose values differ.
    """

    def __init__(self) -> None:
        # Steps learnt, by digest: from each series' first and last stretch, and from the others.
        self._ends = self._inner = pd.Series([], pd.Index([], np.uint64), np.int64)
        self._is_complete = True
        self._orders = OrderRecord()

    def add(self, panel: Panel) -> None:
        self._orders.add(_under_each_name(panel)[-1])
        for named in _under_each_name(panel):
            self._add(named)
            fine = np.flatnonzero(_are_too_fine(named))
            if len(fine):
                self._add(_without_high_digits(named.take(fine)))

    def _add(self, panel: Panel) -> None:
        found = _stretches_of(panel)
        kept, steps = _chosen(panel.observed_lengths(), found, _MOST_IN_A_CORPUS)
        series, digests = found.series[kept], found.digests[kept]
        is_varied = _count_distinct(panel, series, found.positions[kept]) >= _VARIED
        digests[is_varied] ^= _hashed_ids(panel)[series[is_varied]]
        record = pd.Series(steps, pd.Index(digests))
        is_end = (np.diff(series, prepend=-1) != 0) | (np.diff(series, append=-1) != 0)
        self._ends, lost = _joined(self._ends, record[is_end])
        self._inner, _ = _joined(self._inner, record[~is_end])
        self._is_complete &= not lost

    def learnt(self) -> Learnt:
        both = pd.concat([self._ends, self._inner]).groupby(level=0).max()
        steps = {f"{x:x}": y for x, y in zip(both.index.tolist(), both.tolist(), strict=True)}
        return Learnt(pretrained=steps, orders=self._orders.orders(), is_complete=self._is_complete)


def _joined(first: pd.Series, second: pd.Series) -> tuple[pd.Series, bool]:
    """Return those with the lowest digests, which are a fair sample, and whether any were lost."""
    both = pd.concat([first, second]).groupby(level=0).max()
    return both.iloc[:_MOST_IN_A_CORPUS], len(both) > _MOST_IN_A_CORPUS


def _count_distinct(panel: Panel, series: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Count the values in the `_STRETCH` steps up to each of these points."""
    steps = np.maximum(positions[:, None] - np.arange(_STRETCH), 0)
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.sort(panel.values[panel.offsets[series, None] + steps].astype(np.float32))
        return 1 + (np.diff(values) > 0).sum(1)


def _are_too_fine(panel: Panel) -> np.ndarray:
    """Whether float32, in which digests see values, hides most of each series' changes."""
    values, starts = np.append(panel.values, np.nan), panel.offsets[:-1]
    lowest, highest = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    return highest - lowest < 1e-5 * np.abs(highest)


def _without_high_digits(panel: Panel) -> Panel:
    """Return what is left of each value when its float32 is taken away."""
    with np.errstate(over="ignore"):
        return panel.with_values(panel.values - panel.values.astype(np.float32))


def _lengths_pretrained(learnt: Learnt, panel: Panel) -> np.ndarray:
    if not learnt.pretrained:
        return np.zeros(len(panel), int)
    each = [_stretches_of(panel)]
    if _are_too_fine(panel).any():
        each.append(_stretches_of(_without_high_digits(panel)))
    each += [x._replace(digests=x.digests ^ _hashed_ids(panel)[x.series]) for x in each]
    lengths = np.max([_matched(learnt.pretrained, found, len(panel)) for found in each], axis=0)
    return np.minimum(lengths, panel.observed_lengths())


def _matched(stretches: Mapping[str, int], found: "_Stretches", count: int) -> np.ndarray:
    """Return how far each of `count` series was learnt, by the stretches that are recorded."""
    lengths = np.zeros(count, int)
    digests = pd.Index([int(digest, 16) for digest in stretches], dtype=np.uint64)
    matches = digests.get_indexer(pd.Index(found.digests))
    ends = found.positions + np.array(list(stretches.values()))[matches]
    np.maximum.at(lengths, found.series[matches >= 0], ends[matches >= 0])
    return lengths


def _under_each_name(panel: Panel) -> list[Panel]:
    """A lone series without an id is named after its column, which may be spelt anew or lost."""
    if len(panel) > 1 or panel.schema.get("id"):
        return [panel]
    return [panel, dataclasses.replace(panel, ids=(_LONE,))]


def _lengths_found(learnt: Learnt, panel: Panel) -> np.ndarray:
    lengths = np.zeros(len(panel), int)
    if learnt.stretches:
        lengths = _matched(learnt.stretches, _stretches_of(panel), len(panel))
    series = np.flatnonzero([name in learnt.series for name in panel.ids])
    if panel.clock.dated and len(series):
        ticks = np.array([learnt.series[panel.ids[index]] for index in series])
        by_time = panel.clock.locate(series, ticks) + 1
        needs_values = learnt.stretches and not _is_identified(panel)
        lengths[series] = np.minimum(by_time, lengths[series]) if needs_values else by_time
    return np.clip(lengths, 0, panel.observed_lengths())


def past_trained_steps(lengths: np.ndarray, learnt: Learnt, panel: Panel) -> np.ndarray:
    """Move the start of each series' validation steps past those that were trained on."""
    lengths = np.maximum(lengths, learnt_lengths(learnt.trained, panel))
    if (lengths >= panel.observed_lengths()).all():
        raise InputError(
            f"{panel.name}: the model to start from was trained on all of these steps, so none "
            f"can validate. Give later data, start from a model that has not seen these, or "
            f"pass {_ALLOW}."
        )
    return lengths


def check_unlearnt(panel: Panel, origins: Origins, lengths: np.ndarray) -> None:
    """Raise if a window starts within the first `lengths[i]` points of its series."""
    is_learnt = origins.positions < lengths[origins.series]
    if is_learnt.any():
        raise InputError(
            f"{panel.name}: this model has learnt from the steps to be scored, so the scores would "
            f"flatter it: {_listing(panel, origins.series[is_learnt], lengths)}. Score later "
            f"steps, use a model that was trained on less, or pass {_ALLOW}."
        )


def unlearnt(panel: Panel, origins: Origins, lengths: np.ndarray) -> Origins:
    """Leave out the windows that `check_unlearnt` refuses. Raises if that is all of them."""
    is_learnt = origins.positions < lengths[origins.series]
    if is_learnt.all():
        check_unlearnt(panel, origins, lengths)
    if is_learnt.any():
        LOG.warning(
            f"{is_learnt.sum():,} of the {len(is_learnt):,} windows are left out, since this model "
            f"has learnt from their steps: {_listing(panel, origins.series[is_learnt], lengths)}."
        )
    return origins.take(~is_learnt)


def _listing(panel: Panel, series: np.ndarray, lengths: np.ndarray) -> str:
    series = np.unique(series)
    times = panel.clock.format(panel.clock.times(series, lengths[series] - 1))
    return some(f"{panel.ids[i]!r} up to {time}" for i, time in zip(series, times, strict=True))


def _is_identified(panel: Panel) -> bool:
    """Whether the series have dates, and ids that are not just numbering or the target's name."""
    has_names = len(panel) > 1 and not all(name.isdecimal() for name in panel.ids)
    return panel.clock.dated and (has_names or bool(panel.schema.get("id")))


class _Stretches(NamedTuple):
    """One for each change of value, but a series that repeats itself has only the first of each."""

    series: np.ndarray
    positions: np.ndarray  # Of the last change in each.
    changes: np.ndarray  # How many its series has had by then.
    digests: np.ndarray


def _record(panel: Panel, lengths: np.ndarray, stretches: _Stretches | None) -> Learnt:
    times = {}
    if panel.clock.dated:
        series = np.flatnonzero(lengths)
        ticks = panel.clock.ticks(series, lengths[series] - 1).tolist()
        times = {panel.ids[index]: tick for index, tick in zip(series, ticks, strict=True)}
    if stretches is None:
        return Learnt(series=times)
    kept, steps_left = _chosen(lengths, stretches, _ABOUT_MOST_STRETCHES)
    digests = (f"{digest:x}" for digest in stretches.digests[kept].tolist())
    return Learnt(series=times, stretches=dict(zip(digests, steps_left.tolist(), strict=True)))


def _chosen(lengths: np.ndarray, stretches: _Stretches, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the stretches to record, and how many steps were learnt from the end of each on."""
    steps_left = lengths[stretches.series] - stretches.positions
    usable = np.flatnonzero((steps_left > 0) & (stretches.changes >= _SHORTEST_STRETCH))
    is_last = np.diff(stretches.series[usable], append=-1) != 0
    spacing = max(_STRETCH, len(usable) // most)
    kept = usable[is_last | ((stretches.changes[usable] - _STRETCH) % spacing == 0)]
    return kept, steps_left[kept]


def _hashed_ids(panel: Panel) -> np.ndarray:
    return _scrambled(id_checksums(panel).astype(np.uint64))


def _stretches_of(panel: Panel) -> _Stretches:
    """A digest covers the id, and the values and the gaps of up to `_STRETCH` changes."""
    places = np.flatnonzero(~np.isnan(panel.values))
    series = np.searchsorted(panel.offsets, places, side="right") - 1
    with np.errstate(over="ignore"):  # A copy of the data in float32 is the same data.
        bits = (panel.values[places].astype(np.float32) + 0).view(np.uint32)
    has_changed = (np.diff(series, prepend=-1) != 0) | (bits != np.roll(bits, 1))
    places, series, bits = places[has_changed], series[has_changed], bits[has_changed]

    changes = np.arange(1, len(series) + 1) - np.searchsorted(series, np.arange(len(panel)))[series]
    gaps = np.where(changes > 1, np.diff(places, prepend=0), 0).astype(np.uint64)
    digests = _scrambled(gaps << np.uint64(32) | bits)
    for covered in 2 ** np.arange(_STRETCH.bit_length() - 1):  # Each turn doubles what they cover.
        earlier = np.roll(digests, covered) * (changes > covered)
        digests = _scrambled(_scrambled(digests) + earlier)
    digests ^= _hashed_ids(panel)[series]

    is_first = ~pd.Index(digests).duplicated()
    fields = series, places - panel.offsets[series], changes, digests
    return _Stretches(*(field[is_first] for field in fields))


def _scrambled(words: np.ndarray) -> np.ndarray:
    """Hash each uint64. Runs store the results, so this must never change."""
    words = (words + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio.
    return words ^ (words >> np.uint64(29))
