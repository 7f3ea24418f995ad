"""Reading any frame of forecasts as windows of a panel."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, InputTypeError, some
from jaxtrain._tables import unescaped
from jaxtrain.forecast._io._frames import levels_in
from jaxtrain.forecast._series._panel import Origins, Panel, offsets_of


class ReadForecasts(NamedTuple):
    origins: Origins
    quantiles: np.ndarray  # (windows, rows, levels), NaN where the frame has no row.
    levels: list[float]
    mean: np.ndarray  # (windows, rows). It is the median if the frame has no mean.
    steps: np.ndarray  # (windows, rows * total): those that each row sums, or -1.


def check_forecasts(forecasts: pd.DataFrame) -> None:
    if not isinstance(forecasts, pd.DataFrame):
        raise InputTypeError(f"forecasts must be a frame; got {type(forecasts).__name__}.")
    if missing := {"unique_id", "ds", "forecast"} - set(forecasts.columns):
        raise InputError(f"The forecasts have no column {some(sorted(missing))}.")
    if forecasts.empty:
        raise InputError("The forecasts have no rows.")


def read_forecasts(forecasts: pd.DataFrame, panel: Panel, total: int) -> ReadForecasts:
    """Find the window and the step of each row, which is the sum of `total` steps."""
    ids = forecasts["unique_id"].astype(str)
    series = pd.Index(panel.ids).get_indexer(ids)
    if (series < 0).any():  # They may have been read from our CSV.
        series = pd.Index(panel.ids).get_indexer(ids.map(unescaped))
    if (series < 0).any():  # Whole numbers may have become floats.
        series = pd.Index(panel.ids).get_indexer(ids.str.removesuffix(".0"))
    if (series < 0).any():
        raise InputError(f"{panel.name} has no series {some(ids[series < 0].unique())}.")
    places = _positions(panel, series, forecasts["ds"])
    if "cutoff" in forecasts:
        starts = _positions(panel, series, forecasts["cutoff"]) + 1
    else:
        starts = pd.Series(places).groupby(series).transform("min").to_numpy() - (total - 1)
    if ((places < starts) | (starts < 1) | (starts > panel.lengths[series])).any():
        raise InputError(f"Each forecast must start after a point of its series in {panel.name}.")
    if (repeated := pd.MultiIndex.from_arrays([series, starts, places]).duplicated()).any():
        row = forecasts.iloc[repeated.argmax()]
        raise InputError(
            f"Series {str(row['unique_id'])!r} has two forecasts for {row['ds']}. Score each "
            "model on its own, and tell the windows of a backtest apart by a `cutoff` column."
        )
    rows, windows = pd.MultiIndex.from_arrays([series, starts]).factorize()
    levels = levels_in(forecasts)
    names = [*levels.values(), "mean" if "mean" in forecasts else "forecast"]
    numbers = _numbers(forecasts[names])
    # Steps after the data can't be scored.
    inside = np.flatnonzero(places < panel.lengths[series])
    inside = inside[np.lexsort((places[inside], rows[inside]))]
    rows, series, starts, ends = (x[inside] for x in (rows, series, starts, places))
    ranks = np.arange(len(rows)) - rows.searchsorted(rows)
    firsts = np.where(ranks > 0, np.roll(ends, 1) + 1, starts)
    values = np.full((len(windows), ranks.max(initial=0) + 1, len(names)), np.nan)
    steps = np.full((*values.shape[:2], total), -1)
    values[rows, ranks] = numbers[inside]
    steps[rows, ranks] = _summed_positions(panel, series, firsts, ends, total) - starts[:, None]
    origins = Origins(*(windows.get_level_values(level).to_numpy() for level in (0, 1)))
    steps = steps.reshape(len(windows), -1)
    return ReadForecasts(origins, values[..., :-1], list(levels), values[..., -1], steps)


def _summed_positions(
    panel: Panel, series: np.ndarray, firsts: np.ndarray, ends: np.ndarray, total: int
) -> np.ndarray:
    """Return the `total` positions that each row sums, of those from `firsts` to `ends`.

    Where there are more, the forecast has skipped those for which the data has no value.
    """
    has_value, offsets = ~np.isnan(panel.values), panel.offsets[series]
    seen, lengths = offsets_of(has_value), ends - firsts + 1
    counts = seen[offsets + ends + 1] - seen[offsets + firsts]
    wrong = (lengths < total) | ((counts > total) & (lengths % total > 0))
    if wrong.any():
        row = wrong.argmax(keepdims=True)
        time = panel.clock.format(panel.clock.times(series[row], ends[row]))[0]
        raise InputError(
            f"With total={total}, each row must end a sum of {total} steps from its cutoff, and "
            f"that of {panel.ids[series[row[0]]]!r} for {time} does not. If the forecast skips "
            f"steps, leave them out of {panel.name}, or use Forecaster.test with its future."
        )
    # Where an actual is missing, so is one of these, and the row is not scored.
    positions = ends[:, None] + np.arange(1 - total, 1)
    skips = (counts == total) & (lengths > total) & has_value[offsets + ends]
    among_seen = seen[offsets + firsts][skips, None] + np.arange(total)
    positions[skips] = np.flatnonzero(has_value)[among_seen] - offsets[skips, None]
    return positions


def _positions(panel: Panel, series: np.ndarray, column: pd.Series) -> np.ndarray:
    """Return the place in its series of each time in a column of the forecasts."""
    times, clock = pd.Index(column), panel.clock
    try:
        if clock.dated and not isinstance(times, pd.DatetimeIndex):
            times = pd.to_datetime(times, utc=clock.zone is not None)
        given = times.dropna()
        ticks = clock.ticks_of(given) if clock.dated else np.asarray(given, np.int64)
    except (ValueError, TypeError) as error:
        kind = "dates" if clock.dated else "whole numbers"
        raise InputError(
            f"The forecasts' column {column.name!r} must hold {kind}, as {panel.name} does: {error}"
        ) from error
    if times.hasnans:
        row = column.index[times.isna().argmax()]
        raise InputError(f"The forecasts' column {column.name!r} is empty in row {row}.")
    positions = clock.locate(series, ticks)
    on_grid = clock.times(series, positions)
    off = (clock.ticks_of(on_grid) if clock.dated else on_grid.to_numpy()) != ticks
    if not clock.dated:
        off |= np.asarray(times, float) % 1 != 0
    if column.name == "ds" and off.any():  # A cutoff may fall anywhere.
        raise InputError(
            f"The forecasts' row {column.index[off.argmax()]} is for {times[off.argmax()]}, which "
            f"is between two steps of {panel.name}. Give the times as the data has them."
        )
    return positions


def _numbers(columns: pd.DataFrame) -> np.ndarray:
    try:
        return columns.to_numpy(float)
    except (ValueError, TypeError) as error:
        raise InputError(f"The forecasts and their quantiles must be numbers: {error}") from error
