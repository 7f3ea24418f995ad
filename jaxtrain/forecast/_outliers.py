"""Finding wild values, such as typing errors and codes for "missing", and masking them.

A value is wild if it is one of a few that lie far beyond all the rest of its series, and nothing
explains it. A flood rises and falls through the values between, so it leaves no such gap.
"""

import dataclasses

import numpy as np

from jaxtrain._base import LOG, some
from jaxtrain.forecast._panel import Origins, Panel, blocks

_FEWEST_POINTS = 8
_LONGEST_RUN = 3
_RECENT_STEPS = 5
# These are distances from the median, in multiples of that of the furthest ordinary value.
_FAR = 8
_FAR_FOR_A_SALE = 100  # In a series that is often 0.
_ABSURD = 1000  # No covariate or recurrence explains that.
_SMALLEST_REACH = 0.1  # Of the median. An ordinary value may always lie this far from it.
_MOSTLY_ZEROS = 0.3
_MONTH, _QUARTER = (28, 29, 30, 31, 35), (89, 90, 91, 92)  # In days, to a date or a weekday.
_YEAR = (364, 365, 366, 371, 350, 357, 378, 385, 354, 355, 383, 384)  # Easter and lunar feasts too.


def without_wild_values(panel: Panel, season: int, *, warn: bool = True) -> Panel:
    """Mask the wild values of each whole series."""
    ends = Origins(np.arange(len(panel)), panel.observed_lengths())
    found = _find(panel, ends, season, warn)
    places = [panel.offsets[series] + at for series, own in found.items() for at in own]
    return _masked(panel, places) if places else panel


def without_wild_histories(
    panel: Panel, origins: Origins, season: int, *, warn: bool = True
) -> tuple[Panel, Origins]:
    """Replace what is wild as seen from each origin, which knows nothing of what follows it.

    A network that was trained without gaps reads one badly, so a likely value stands in.
    Windows of one series that differ in what is wild get a copy of the series each.
    """
    found = _find(panel, origins, season, warn)
    if not found:
        return panel, origins
    copies: dict[tuple[int, tuple[int, ...]], int] = {}
    series = [
        copies.setdefault((index, found.get(window, ())), len(copies))
        for window, index in enumerate(origins.series.tolist())
    ]
    copied = panel.take(np.array([index for index, _ in copies]))
    places = [copied.offsets[copy] + at for (_, own), copy in copies.items() for at in own]
    cleaned = _masked(copied, places)
    for (_, own), copy in copies.items():
        for at in own:
            cleaned.series(copy)[at] = _likely_next(cleaned.series(copy)[:at], season)
    return cleaned, Origins(np.array(series), origins.positions)


def _likely_next(before: np.ndarray, season: int) -> float:
    """Return the value of a season ago, moved as the last few have moved since, or else NaN."""
    if len(before) < season or np.isnan(before[-season]):
        return np.nan
    changes = (before[season:] - before[:-season])[-_RECENT_STEPS:]
    changes = changes[~np.isnan(changes)]
    value = before[-season] + (np.median(changes) if len(changes) else 0)
    return max(value, 0) if np.nanmin(before) >= 0 else value


def _masked(panel: Panel, places: list[int]) -> Panel:
    values = panel.values.copy()
    values[places] = np.nan
    return dataclasses.replace(panel, values=values)


def _find(panel: Panel, origins: Origins, season: int, warn: bool) -> dict[int, tuple[int, ...]]:
    """Return the positions of the wild values before each origin that has any."""
    found: dict[int, tuple[int, ...]] = {}
    if panel.schema.get("outliers") == "keep":
        return found
    lengths = np.where(origins.positions < _FEWEST_POINTS, 0, origins.positions)
    for windows, places in blocks(panel.offsets[origins.series], lengths):
        distances = _distances(panel.values[places])
        for row in np.flatnonzero(distances.any(1)):
            series = origins.series[windows[row]]
            if wild := _unexplained(panel, series, distances[row], season):
                found[int(windows[row])] = wild
    if found and warn:
        _warn(panel, {(origins.series[window], at) for window, own in found.items() for at in own})
    return dict(sorted(found.items()))


def _distances(values: np.ndarray) -> np.ndarray:
    """Return how far out each value of (series, steps) lies, with its sign. Most get 0."""
    counts, rows = (~np.isnan(values)).sum(1), np.arange(len(values))
    median = np.sort(values, axis=1)[rows, counts // 2, None]
    deviations = np.nan_to_num(values - median)
    few = np.minimum(counts // _FEWEST_POINTS, 5) + counts // 200
    largest = np.sort(np.abs(deviations), axis=1)[:, ::-1][:, : few.max() + 2]
    reach = np.maximum(largest[:, 1:], _SMALLEST_REACH * np.abs(median))
    far = np.where((values == 0).sum(1) >= _MOSTLY_ZEROS * counts, _FAR_FOR_A_SALE, _FAR)
    gaps = (largest[:, :-1] > far[:, None] * reach) & (reach > 0)
    gaps &= np.arange(gaps.shape[1]) < few[:, None]
    last_gap = gaps.shape[1] - 1 - gaps[:, ::-1].argmax(1)
    ordinary = np.where(gaps.any(1), reach[rows, last_gap], np.inf)[:, None]
    return np.where(np.abs(deviations) > ordinary, deviations / ordinary, 0)


def _unexplained(panel: Panel, series: int, distances: np.ndarray, season: int) -> tuple[int, ...]:
    far, length, wild = np.flatnonzero(distances), len(distances), []
    last = np.flatnonzero(~np.isnan(panel.series(series)[:length]))[-1]
    for run in np.split(far, np.flatnonzero(np.diff(far) > 1) + 1):
        is_a_new_level = len(run) > _LONGEST_RUN or (len(run) > 1 and run[-1] == last)
        for at in () if is_a_new_level else run.tolist():
            alike = far[np.abs(np.log(np.abs(distances[far] / distances[at]))) < 1.5]
            if abs(distances[at]) > _ABSURD or not (
                _recurs(panel, at, alike, season, length) or _is_planned(panel, series, at, length)
            ):
                wild.append(at)
    return tuple(wild)


def _recurs(panel: Panel, at: int, alike: np.ndarray, season: int, length: int) -> bool:
    """Whether values like this one come each season, month, quarter or year, or evenly."""
    spacings, own = np.diff(alike), alike == at
    if len(alike) > 2 and 1 < spacings.min() == spacings.max():
        return True
    if season > 1 and _comes_every((season,), alike, own, length):
        return True
    if not panel.clock.dated:
        return False
    times = panel.clock.times(np.zeros(len(alike) + 2, int), np.array([0, *alike, length]))
    days = ((times - times[0]).total_seconds() / 86_400).to_numpy()
    return any(_comes_every(x, days[1:-1], own, days[-1]) for x in (_MONTH, _QUARTER, _YEAR))


def _comes_every(lags: tuple[int, ...], times: np.ndarray, own: np.ndarray, span: float) -> bool:
    """Two errors may be such a lag apart by chance, so a long history must show three."""
    linked = np.isin(np.abs(times[:, None] - times).round(), lags).any(1)
    return bool(linked[own].any() and (linked.sum() > 2 or span < 4 * lags[0]))


def _is_planned(panel: Panel, series: int, at: int, length: int) -> bool:
    """Whether a known covariate is unusual then, as on the day of a promotion."""
    for column in panel.known.values():
        values = column.values[panel.offsets[series] :][:length]
        is_rare = 0 < (values == values[at]).mean() < 0.25
        is_a_flag = column.categories is not None or len(np.unique(values)) < length / 4
        is_extreme = min((values < values[at]).mean(), (values > values[at]).mean()) < 0.02
        if is_rare and (is_a_flag or is_extreme):
            return True
    return False


def _warn(panel: Panel, wild: set[tuple[int, int]]) -> None:
    series, positions = np.array(sorted(wild)).T
    times = panel.clock.format(panel.clock.times(series, positions))
    named = (
        f"{panel.series(index)[at]:.10g} in {panel.ids[index]!r} at {time}"
        for index, at, time in zip(series, positions, times, strict=True)
    )
    count = "1 wild value is" if len(wild) == 1 else f"{len(wild):,} wild values are"
    LOG.warning(
        f"{panel.name}: {count} read as missing: {some(named)}. "
        "Correct any error, or give --outliers keep."
    )
