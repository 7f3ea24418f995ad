"""Rolling-origin evaluation, and scoring any frame of forecasts."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._core._errors import InputError, InputTypeError, check_count, some
from jaxtrain._core._files import PathLike, local_path
from jaxtrain._core._progress import note
from jaxtrain.forecast import _cutoffs
from jaxtrain.forecast._frames import check_levels, levels_in
from jaxtrain.forecast._input._options import DataOptions
from jaxtrain.forecast._input._read import read_panel
from jaxtrain.forecast._metrics import DECILES
from jaxtrain.forecast._panel import Origins
from jaxtrain.forecast._scores import Scores, score_windows
from jaxtrain.forecast._train import check_options, read_for_training, train_on


def backtest(
    data: Any,
    *,
    horizon: int,
    windows: int,
    step: int | None = None,
    retrain: bool = False,
    cutoffs: str | None = None,
    quantiles: Iterable[float] = DECILES,
    workdir: PathLike | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Train on the data up to a cutoff, forecast, move the cutoff on, and repeat.

    No forecast depends on a target or a past covariate after its cutoff.

    Args:
        data: As for `train`.
        horizon: Steps in each window.
        windows: The number of cutoffs. The last window ends with the data.
        step: Steps between cutoffs. By default, the horizon.
        retrain: Train afresh at each cutoff, rather than once at the first.
        cutoffs: `"shared"` cuts all series at the same times, and `"own"` counts back from the end
            of each. The default is shared for dated series.
        quantiles: The levels to return.
        workdir: Keeps each run, in `window-1`, `window-2` and so on.
        **options: As for `train`.

    Returns:
        The columns of `predict`, with `cutoff` (the last time seen) and the actual `y`.
    """
    root = None if workdir is None else local_path(workdir)
    chosen = check_options(options | {"horizon": horizon}, root and root / "window-1")
    shown = check_levels(quantiles)
    panel = read_for_training(data, chosen)
    lengths = _cutoffs.rolling_lengths(panel, horizon, windows, step, cutoffs)
    _cutoffs.warn_of_absent(panel, _cutoffs.origins_of(panel, lengths).series)
    frames, series = [], []
    for number, group in enumerate(np.split(lengths, windows if retrain else 1), start=1):
        note(f"Window {number} of {windows}.", chosen.progress and retrain)
        origins = _cutoffs.origins_of(panel, group)
        forecaster = train_on(panel.head(group[0]), chosen, root and root / f"window-{number}")
        frames.append(forecaster._rolling(panel, origins, shown))
        series.append(np.repeat(origins.series, horizon))
    order = np.argsort(np.concatenate(series), kind="stable")
    return pd.concat(frames).iloc[order].reset_index(drop=True)


def score(
    forecasts: pd.DataFrame, data: Any, *, season: int | None = None, **columns: Any
) -> Scores:
    """Score a frame like those of `predict` and `backtest`, whatever made it.

    Args:
        forecasts: `unique_id`, `ds` and `forecast`, and optionally `cutoff` and `q0.1` and so on.
            MSIS needs `q0.025` and `q0.975`.
        data: The whole series, with the history and the actuals.
        season: For MASE and the baseline. By default, from the frequency.
        **columns: How to read `data`, as for `train`.
    """
    if not isinstance(forecasts, pd.DataFrame):
        raise InputTypeError(f"forecasts must be a frame; got {type(forecasts).__name__}.")
    if missing := {"unique_id", "ds", "forecast"} - set(forecasts.columns):
        raise InputError(f"The forecasts have no column {some(sorted(missing))}.")
    if season is not None:
        check_count("season", season)
    panel = read_panel(data, DataOptions.from_keywords(columns))
    names = forecasts["unique_id"].astype(str)
    series = pd.Index(panel.ids).get_indexer(names)
    if (series < 0).any():
        raise InputError(f"{panel.name} has no series {some(names[series < 0].unique())}.")

    def positions(column: str) -> np.ndarray:
        times = pd.Index(forecasts[column])
        is_text = panel.clock.dated and not isinstance(times, pd.DatetimeIndex)
        zoned = is_text and panel.clock.times(series[:1], series[:1]).tz is not None
        return panel.clock.positions(series, pd.to_datetime(times, utc=zoned) if is_text else times)

    places = positions("ds")
    if "cutoff" in forecasts:
        starts = positions("cutoff") + 1
    else:
        starts = pd.Series(places).groupby(series).transform("min").to_numpy()
    if ((places < starts) | (starts < 1) | (starts > panel.lengths[series])).any():
        raise InputError(f"Each forecast must start after a point of its series in {panel.name}.")
    rows, windows = pd.MultiIndex.from_arrays([series, starts]).factorize()
    levels = levels_in(forecasts)
    values = np.full((len(windows), (places - starts).max() + 1, len(levels)), np.nan)
    values[rows, places - starts] = forecasts[list(levels.values())].to_numpy(float)
    origins = Origins(*(windows.get_level_values(level).to_numpy() for level in (0, 1)))
    return score_windows(panel, origins, values, list(levels), season or panel.clock.season)
