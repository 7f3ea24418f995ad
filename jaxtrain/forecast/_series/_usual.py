"""The value that each known covariate usually has: no promotion, and the regular price."""

import numpy as np
import pandas as pd

from jaxtrain.forecast._series._panel import Covariate, Origins, Panel, spans

_RECENT_STEPS, _RECENT_SECONDS = 26, 91 * 86_400  # Whichever is longer.
_OFF_LABELS = {"0", "false", "no", "n", "off", "none"}
_OFTEN_OFF = 0.1  # The share of its steps from which a covariate's zeros mean "off".
_SHUT = 0.1  # A series is shut where it has less than this share of its other values.
_REGULAR = 0.25  # The share of the recent steps from which a number is the regular one.


def usual_values(panel: Panel, origins: Origins) -> dict[str, Covariate]:
    """Return each known covariate's usual value for each origin, from the steps before it.

    One that is often 0, as a promotion is, is usually off. Any other has its commonest recent
    value among the steps without such a promotion, or its median there if no number is common.
    """
    starts = panel.offsets[origins.series]
    # An item without a history has only its plan.
    has_history = ~np.isnan(panel.last_values(origins))
    lengths = np.where(has_history, origins.positions, panel.lengths[origins.series])
    places, rows = spans(starts, lengths), np.repeat(np.arange(len(starts)), lengths)
    sizes = np.nan_to_num(np.abs(panel.values[places]))
    columns = {name: _as_numbers(column)[places] for name, column in panel.known.items()}

    off, is_promoted = {}, np.zeros(len(places), bool)
    for name, values in columns.items():
        off[name] = _off_values(panel.known[name], values, sizes, rows, len(starts))
        # An item may be promoted all through its launch.
        off[name][~has_history] = np.fmax.reduce(off[name])
        is_promoted |= np.abs(values - off[name][rows]) > 0

    recent = max(_RECENT_STEPS, _RECENT_SECONDS / (panel.clock.seconds or np.inf))
    # Later steps count more, so that a new list price soon becomes the regular one.
    weights = np.maximum(1 - ((starts + lengths - 1)[rows] - places) / recent, 0)
    usual = {}
    for name, values in columns.items():
        categories, found = panel.known[name].categories, off[name]
        least = _REGULAR if categories is None else 0
        for counts in (weights * ~is_promoted, weights, np.ones(len(rows))):
            kept = (counts > 0) & ~np.isnan(values) & np.isnan(found)[rows]
            commonest = _commonest(values[kept], counts[kept], rows[kept], least)
            found[commonest.index] = commonest
        if categories is not None:
            found = np.nan_to_num(found, nan=-1).astype(np.int32)
        usual[name] = Covariate(found, categories)
    return usual


def _as_numbers(column: Covariate) -> np.ndarray:
    return np.where(column.is_missing, np.nan, column.values)


def _off_values(
    column: Covariate, values: np.ndarray, sizes: np.ndarray, rows: np.ndarray, count: int
) -> np.ndarray:
    """Return the value that means "off" for each row that is usually off, or else NaN."""
    labels = enumerate(column.categories or ["0"])
    code = next((code for code, label in labels if label.lower() in _OFF_LABELS), np.nan)
    is_off = values == code
    is_on = ~is_off & ~np.isnan(values)
    off, on, size_off, size_on, negative = (
        np.bincount(rows, each, count)
        for each in (is_off, is_on, is_off * sizes, is_on * sizes, values < 0)
    )
    is_often_off = (off > 0) & (off >= _OFTEN_OFF * (off + on)) & (negative == 0)
    # With a flag such as `open`, a baseline of days that are shut would say nothing.
    is_shut = (on > off) & (size_off * on < _SHUT * size_on * off)
    return np.where(is_often_off & ~is_shut, code, np.nan)


def _commonest(
    values: np.ndarray, weights: np.ndarray, rows: np.ndarray, least: float
) -> pd.Series:
    """Return each row's value with the most weight, or its median if that has under `least`."""
    table = pd.DataFrame({"row": rows, "value": values, "weight": weights})
    sums = table.groupby(["row", "value"], as_index=False)["weight"].sum()
    best = sums.loc[sums.groupby("row")["weight"].idxmax()].set_index("row")
    each = table.groupby("row")
    is_common = best["weight"] >= least * each["weight"].sum()
    return best["value"].where(is_common, each["value"].median())
