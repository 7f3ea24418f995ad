"""Where the windows of a backtest start."""

import numpy as np
import pandas as pd

from jaxtrain._base import LOG, InputError, check_choice, check_count, some
from jaxtrain.forecast._series._panel import Origins, Panel

CUTOFFS = ("shared", "own")


def rolling_lengths(
    panel: Panel, horizon: int, windows: int, step: int | None, cutoffs: str | None
) -> np.ndarray:
    """Return how many points of each series each window may see, shape (windows, series).

    With `shared` cutoffs, the default for dated series, all series are cut at the same times,
    counted back from the latest value. With `own`, each counts back from its own last value.
    """
    check_count("windows", windows)
    check_count("step", horizon if step is None else step)
    cutoffs = cutoffs or ("shared" if panel.clock.dated else "own")
    check_choice("cutoffs", cutoffs, CUTOFFS)
    lengths, series = panel.observed_lengths(), np.arange(len(panel))
    needed = horizon + (step or horizon) * (windows - 1)
    if needed >= lengths.max():
        raise InputError(
            f"{panel.name}: {windows} windows take up {needed} points, but the longest series has "
            f"{lengths.max()}. Use fewer --windows, or a shorter --step or --horizon."
        )
    back = np.arange(needed, horizon - 1, -(step or horizon))
    if cutoffs == "own":
        return np.maximum(lengths - back[:, None], 0)
    latest = int(panel.clock.times(series, lengths - 1).argmax())
    times = panel.clock.times(np.full(windows, latest), lengths[latest] - 1 - back)
    seen = panel.clock.positions(np.tile(series, windows), times.repeat(len(panel))) + 1
    return np.clip(seen.reshape(windows, len(panel)), 0, panel.lengths)


def origins_of(panel: Panel, lengths: np.ndarray) -> Origins:
    """Return the windows that have a value before them and one after, series by series."""
    series = np.repeat(np.arange(len(panel)), len(lengths))
    origins = Origins(series, lengths.T.ravel())
    kept = ~np.isnan(panel.last_values(origins))
    kept &= origins.positions < panel.observed_lengths()[series]
    return origins.take(kept)


def history_before(panel: Panel, origins: Origins) -> Panel:
    """Return what may be learnt from for all of these windows: the series before their first.

    In a dated backtest that is the earliest cutoff, also for a series that starts later.
    """
    lengths = panel.first_origins(origins)
    if panel.clock.dated and len(np.unique(origins.series)) < len(origins.series):
        earliest = panel.clock.ticks(origins.series, origins.positions - 1).min()
        seen = panel.clock.locate(np.arange(len(panel)), np.full(len(panel), earliest)) + 1
        lengths = np.clip(seen, 0, lengths)
    return panel.head(lengths)


def rounds_of(panel: Panel, origins: Origins) -> np.ndarray:
    """Number the windows, so that those with one number may see each other's histories.

    A later window's history would give away an earlier one's future.
    """
    series, positions = origins
    steps_left = panel.observed_lengths()[series] - positions
    if (steps_left <= 0).all():  # They are all of the future.
        return np.zeros(len(series), int)
    by_time = pd.factorize(panel.clock.times(series, positions), sort=True)[0]
    by_end = pd.factorize(-steps_left, sort=True)[0]
    # Series without dates are cut at the same steps, or else each from its own end.
    return by_time if panel.clock.dated or by_time.max() <= by_end.max() else by_end


def count_horizons(origins: Origins, horizon: int) -> float:
    """Return how many windows these would fill without overlap. They come series by series."""
    gaps = np.where(np.diff(origins.series) == 0, np.diff(origins.positions) / horizon, 1)
    return 1 + np.minimum(gaps, 1).sum()


def warn_of_absent(panel: Panel, series: np.ndarray) -> None:
    """Say which series have no window. Raises if that is all of them."""
    if not len(series):
        raise InputError(
            f"{panel.name}: no series has values both before and after a cutoff. "
            "--cutoffs own counts back from the end of each series."
        )
    absent = np.setdiff1d(np.arange(len(panel)), series)
    if len(absent):
        LOG.warning(
            "%d series have no values on one side of the cutoffs, and are left out: %s. "
            "--cutoffs own counts back from the end of each series.",
            len(absent),
            some(panel.ids[index] for index in absent),
        )
