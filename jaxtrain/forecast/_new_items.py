"""Bands for a short series that has not moved yet, borrowed from the series that have."""

from typing import Any

import numpy as np

from jaxtrain.forecast._cutoffs import history_before
from jaxtrain.forecast._panel import Origins, Panel
from jaxtrain.forecast._windows import movement

_LONGEST_NEW_HISTORY = 36  # A longer one that never changed is taken to be a constant.
_MOST_SERIES, _MOST_POINTS, _GROUPS = 500, 512, 8
_DEVIATION = np.sqrt(np.pi / 2)  # Of a normal error whose mean size is 1.

Spreads = dict[str, list[float]]
"""JSON data: the usual `changes` of series at some `levels`, and their `growth` with the lead."""


def learn_spreads(panel: Panel, horizon: int) -> Spreads | None:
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


def borrow_bands(
    values: np.ndarray, scores: Any, panel: Panel, origins: Origins, spreads: Spreads | None
) -> np.ndarray:
    """Replace the new items' rows of `values`, shape (windows, horizon, ...), and return the rows.

    `scores(rows)` gives their values for a normal distribution with a deviation of 1.
    """
    counts = panel.before(origins, lambda x: np.cumsum(~np.isnan(x), axis=1))
    rows = np.flatnonzero((counts > 0) & (counts <= _LONGEST_NEW_HISTORY))
    if len(rows):
        rows = rows[panel.before(Origins(*(x[rows] for x in origins)), movement) == 0]
    if not len(rows):
        return rows
    # If training gave none, there is only what the other series showed before the first window.
    spreads = spreads or learn_spreads(history_before(panel, origins), values.shape[1])
    if spreads is None:
        return rows[:0]
    last = panel.last_values(Origins(*(x[rows] for x in origins)))
    levels = np.array(spreads["levels"])
    sizes = np.where(last != 0, np.abs(last), levels[0])
    changes = np.exp(np.interp(np.log(sizes), np.log(levels), np.log(spreads["changes"])))
    # Beyond the levels seen, a large series moves in proportion, and a small one as counts do.
    changes *= np.maximum(sizes / levels[-1], 1) * np.sqrt(np.minimum(sizes / levels[0], 1))
    changes *= np.sqrt(3 / (counts[rows] + 2))  # Each further equal point is evidence of calm.
    doublings = np.log2(np.arange(1, values.shape[1] + 1))
    growth = np.interp(doublings, np.arange(len(spreads["growth"])), spreads["growth"])
    deviations = _DEVIATION * changes[:, None] * growth
    values[rows] = last[:, None, None] + deviations[..., None] * scores(rows)
    return rows
