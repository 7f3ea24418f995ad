"""Rolling-origin evaluation."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, PathLike, note
from jaxtrain._run import run_path
from jaxtrain.forecast._evaluate._metrics import DECILES
from jaxtrain.forecast._evaluate._scores import Scores, score_frame
from jaxtrain.forecast._predict._forecast import Request
from jaxtrain.forecast._series import _cutoffs
from jaxtrain.forecast._series._learnt import unlearnt
from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._train._options import ForecastOptions
from jaxtrain.forecast._train._train import (
    check_options,
    is_multivariate,
    learnt_before,
    read_for_training,
    train_on,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rolling:
    """The arguments of `backtest` that choose its windows, and what is forecast of them."""

    windows: int
    step: int | None = None
    retrain: bool = False
    cutoffs: str | None = None
    quantiles: Iterable[float] = DECILES
    mean: bool = False
    total: int | None = None

    def request(self, horizon: int) -> Request:
        return Request.of(self.quantiles, self.mean, self.total, horizon)


class Backtest(NamedTuple):
    frame: pd.DataFrame
    score: Callable[[pd.DataFrame], Scores]  # Scores any of its rows, on the data as it was read.


def backtest(
    data: Any,
    *,
    horizon: int | None = None,
    windows: int,
    step: int | None = None,
    retrain: bool = False,
    cutoffs: str | None = None,
    quantiles: Iterable[float] = DECILES,
    mean: bool = False,
    total: int | None = None,
    workdir: PathLike | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Train on the data up to a cutoff, forecast, move the cutoff on, and repeat.

    No forecast depends on a target or a past covariate after its cutoff. So windows whose steps
    the run to start from has learnt are left out, unless `allow_learnt=True`.

    Args:
        data: As for `train`.
        horizon: Steps in each window.
        windows: The number of cutoffs. The last window ends with the data.
        step: Steps between cutoffs. By default, the horizon.
        retrain: Train afresh at each cutoff, rather than once at the first.
        cutoffs: `"shared"` cuts all series at the same times, and `"own"` counts back from the end
            of each. The default is shared for dated series, and for a multivariate network.
        quantiles: The levels to return.
        mean: Add a `mean` column.
        total: Give one row for the sum of each so many steps.
        workdir: Keeps each run, in `window-1`, `window-2` and so on.
        **options: As for `train`.

    Returns:
        The columns of `predict`, with `cutoff` (the last time seen) and the actual `y`.

    Examples:
        >>> sales = np.tile([10.0, 20.0, 30.0, 40.0], 18)
        >>> options = dict(season=4, model="seasonal-naive", epochs=1, progress=False)
        >>> frame = jt.forecast.backtest(sales, horizon=4, windows=2, quantiles=[0.9], **options)
        >>> list(frame.columns)
        ['unique_id', 'ds', 'cutoff', 'y', 'forecast', 'q0.9']
        >>> frame["cutoff"].tolist()
        [64, 64, 64, 64, 68, 68, 68, 68]
    """
    rolling = Rolling(
        windows=windows,
        step=step,
        retrain=retrain,
        cutoffs=cutoffs,
        quantiles=quantiles,
        mean=mean,
        total=total,
    )
    return run_backtest(data, rolling, options | {"horizon": horizon}, workdir).frame


def run_backtest(
    data: Any, rolling: Rolling, options: dict[str, Any], workdir: PathLike | None
) -> Backtest:
    """Return the frame of `backtest`, with a function that scores it."""
    chosen = checked_options(options, workdir)
    request = rolling.request(chosen.horizon)
    panel = read_for_training(data, chosen, run_folder(workdir, 1))
    return backtest_on(panel, rolling, request, chosen, workdir)


def checked_options(options: dict[str, Any], workdir: PathLike | None) -> ForecastOptions:
    chosen = check_options(options, run_folder(workdir, 1))
    if chosen.valid is not None:
        raise InputError("A backtest validates on the steps before each cutoff. Leave out --valid.")
    return chosen


def run_folder(workdir: PathLike | None, window: int) -> Path | None:
    return None if workdir is None else run_path(workdir) / f"window-{window}"


def backtest_on(
    panel: Panel,
    rolling: Rolling,
    request: Request,
    chosen: ForecastOptions,
    workdir: PathLike | None,
) -> Backtest:
    """Like `run_backtest`, for series that have been read and options that have been checked."""
    horizon, cutoffs, retrain = chosen.horizon, rolling.cutoffs, rolling.retrain
    if cutoffs is None and is_multivariate(chosen):  # Its series share a clock, even without dates.
        cutoffs = "shared"
    lengths = _cutoffs.rolling_lengths(panel, horizon, rolling.windows, rolling.step, cutoffs)
    every = _cutoffs.origins_of(panel, lengths)
    _cutoffs.warn_of_absent(panel, every.series)
    learnt = learnt_before(chosen, panel, every)
    if learnt.any():
        unlearnt(panel, every, learnt)  # It warns of what is left out below, or raises.
        while not len(_windows_after(learnt, panel, lengths[:1]).series):
            lengths = lengths[1:]
    frames, series = [], []
    for number, group in enumerate(np.split(lengths, len(lengths) if retrain else 1), start=1):
        note(f"Window {number} of {len(lengths)}.", chosen.progress and retrain)
        origins = _windows_after(learnt, panel, group)
        if not len(origins.series):
            continue
        forecaster = train_on(panel.head(group[0]), chosen, run_folder(workdir, number))
        frames.append(forecaster.predict_at(panel, origins, request))
        series.append(np.repeat(origins.series, horizon // request.total))
    order = np.argsort(np.concatenate(series), kind="stable")
    frame = pd.concat(frames).iloc[order].reset_index(drop=True)
    score = functools.partial(
        score_frame, panel=panel, season=forecaster.season, total=request.total
    )
    return Backtest(frame, score)


def _windows_after(learnt: np.ndarray, panel: Panel, lengths: np.ndarray) -> Origins:
    """Return the windows at these cutoffs that start after each series' `learnt` points."""
    origins = _cutoffs.origins_of(panel, lengths)
    return origins.take(origins.positions >= learnt[origins.series])
