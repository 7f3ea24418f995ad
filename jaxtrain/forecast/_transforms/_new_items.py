"""Prediction intervals for a short series that has not moved yet, from the series that have."""

import dataclasses
from typing import Self

import numpy as np

from jaxtrain.forecast._series._cutoffs import history_before
from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._series._statistics import movement
from jaxtrain.forecast._transforms._transform import NormalScores, Transform, Transformed, unchanged

_LONGEST_NEW_HISTORY = 36  # A longer one that never changed is taken to be a constant.
_MOST_SERIES, _MOST_POINTS, _GROUPS = 500, 512, 8
_DEVIATION = np.sqrt(np.pi / 2)  # Of a normal error whose mean size is 1.

Spreads = dict[str, list[float]]
"""JSON data: the usual `changes` of series at some `levels`, and their `growth` with the lead."""


@dataclasses.dataclass(frozen=True)
class NewItems(Transform):
    """Replaces the forecast of a new item, which would otherwise be a constant."""

    horizon: int
    spreads: Spreads | None = None

    def fit(self, panel: Panel) -> Self:
        return dataclasses.replace(self, spreads=_learn_spreads(panel, self.horizon))

    def apply_to_windows(self, panel: Panel, origins: Origins, normal: NormalScores) -> Transformed:
        counts = panel.before(origins, lambda x: np.cumsum(~np.isnan(x), axis=1))
        rows = np.flatnonzero((counts > 0) & (counts <= _LONGEST_NEW_HISTORY))
        if len(rows):
            rows = rows[panel.before(origins.take(rows), movement) == 0]
        if not len(rows):
            return Transformed(panel, origins, unchanged)
        # If training gave none, there is only what the other series showed before the first window.
        spreads = self.spreads or _learn_spreads(history_before(panel, origins), self.horizon)
        if spreads is None:
            return Transformed(panel, origins, unchanged)
        last = panel.last_values(origins.take(rows))
        deviations = _deviations(spreads, last, counts[rows], self.horizon)

        def undo(forecasts: np.ndarray) -> np.ndarray:
            forecasts[rows] = last[:, None, None] + deviations[..., None] * normal(rows)
            return forecasts

        return Transformed(panel, origins, undo)


def _learn_spreads(panel: Panel, horizon: int) -> Spreads | None:
    """Return None if no series has moved."""
    lengths, leads = panel.observed_lengths(), 2 ** np.arange(horizon.bit_length() + 1)
    longest = np.flatnonzero(lengths >= min(np.median(lengths), _LONGEST_NEW_HISTORY))
    found = []
    for index in longest[:: -(-len(longest) // _MOST_SERIES)].tolist():
        values = panel.series(index)[: lengths[index]][-_MOST_POINTS:]
        values = values[~np.isnan(values)]
        if len(values) > 1 and np.ptp(values) > 0:
            lags = np.minimum(leads, len(values) // 2)
            changes = [np.abs(values[lag:] - values[:-lag]).mean() for lag in lags]
            found.append([np.abs(values).mean(), *changes])
    if not found:
        return None
    table = np.array(sorted(found))
    groups = np.array([np.median(x, 0) for x in np.array_split(table, min(_GROUPS, len(table)))])
    growth = np.maximum.accumulate(np.median(table[:, 1:] / table[:, 1:2], axis=0))
    return {
        "levels": groups[:, 0].tolist(),
        "changes": groups[:, 1].tolist(),
        "growth": growth.tolist(),
    }


def _deviations(spreads: Spreads, last: np.ndarray, counts: np.ndarray, horizon: int) -> np.ndarray:
    """Return shape (items, horizon), for items that have had `counts` values equal to `last`."""
    levels = np.array(spreads["levels"])
    sizes = np.where(last != 0, np.abs(last), levels[0])
    changes = np.exp(np.interp(np.log(sizes), np.log(levels), np.log(spreads["changes"])))
    # Beyond the levels seen, a large series moves in proportion, and a small one as counts do.
    changes *= np.maximum(sizes / levels[-1], 1) * np.sqrt(np.minimum(sizes / levels[0], 1))
    changes *= np.sqrt(3 / (counts + 2))  # Each further equal point is evidence of calm.
    doublings = np.log2(np.arange(1, horizon + 1))
    growth = np.interp(doublings, np.arange(len(spreads["growth"])), spreads["growth"])
    return _DEVIATION * changes[:, None] * growth
