"""Reading any frame of forecasts as windows of a panel."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, InputTypeError, some
from jaxtrain._tables import unescaped
from jaxtrain.forecast._io._frames import levels_in
from jaxtrain.forecast._series._panel import Origins, Panel


class ReadForecasts(NamedTuple):
    origins: Origins
    quantiles: np.ndarray  # (windows, rows, levels), NaN where the frame has no row.
    levels: list[float]
    mean: np.ndarray  # (windows, rows). It is the median if the frame has no mean.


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
    if ((places - starts + 1) % total).any():
        raise InputError(
            f"With total={total}, each row must end a sum of {total} steps from its cutoff."
        )
    rows, windows = pd.MultiIndex.from_arrays([series, starts]).factorize()
    levels = levels_in(forecasts)
    # Steps after the data can't be scored, and a mistyped year would take all the memory.
    inside = places < panel.lengths[series]
    steps = (places - starts)[inside] // total
    names = [*levels.values(), "mean" if "mean" in forecasts else "forecast"]
    values = np.full((len(windows), steps.max(initial=0) + 1, len(names)), np.nan)
    values[rows[inside], steps] = _numbers(forecasts[names])[inside]
    origins = Origins(*(windows.get_level_values(level).to_numpy() for level in (0, 1)))
    return ReadForecasts(origins, values[..., :-1], list(levels), values[..., -1])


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
