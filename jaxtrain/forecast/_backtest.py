"""Rolling-origin evaluation."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxtrain._base import LOG, DivergedError, InputError, PathLike, note, warning_once
from jaxtrain._run import run_path
from jaxtrain.forecast._evaluate._metrics import DECILES
from jaxtrain.forecast._evaluate._scores import Scores, score_frame
from jaxtrain.forecast._io._options import COVARIATE_ROLES, DataOptions
from jaxtrain.forecast._predict._forecast import Request
from jaxtrain.forecast._series import _cutoffs
from jaxtrain.forecast._series._learnt import unlearnt
from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._train._configuring import unusable_roles
from jaxtrain.forecast._train._options import ForecastOptions
from jaxtrain.forecast._train._train import (
    check_options,
    is_multivariate,
    learnt_before,
    read_for_training,
    train_on,
)
from jaxtrain.zoo import find_network, networks_in

_SAME_FOR_ALL = ("horizon", *vars(DataOptions()))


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
    chosen = _checked(options, workdir)
    request = Request.of(rolling.quantiles, rolling.mean, rolling.total, chosen.horizon)
    panel = read_for_training(data, chosen, _run_folder(workdir, 1))
    return _backtest_on(panel, rolling, request, chosen, workdir)


def compare_backtests(
    data: Any,
    rolling: Rolling,
    models: Mapping[str, dict[str, Any]],
    workdirs: Mapping[str, PathLike],
) -> dict[str, Scores | None]:
    """Score several models on the same windows. Each reads the covariates that it can use.

    Args:
        data: As for `train`.
        rolling: The windows.
        models: Each one's options of `train`, by its label.
        workdirs: The folders of those whose runs are kept.

    Returns:
        Each model's scores with the `seconds` that it took, or None if it diverged.
    """
    for name in _SAME_FOR_ALL:
        if len({str(options.get(name)) for options in models.values()}) > 1:
            flag = name.replace("_", "-")
            raise InputError(f"The models must have the same {name}. Give it once, as --{flag}.")
    checked = {}
    for label, options in models.items():
        try:
            checked[label] = _checked(_without_unread(options), workdirs.get(label))
        except InputError as error:
            raise InputError(f"The model {label!r}: {error}") from error
    horizon = max(chosen.horizon for chosen in checked.values())
    if any(chosen.horizon != horizon for chosen in checked.values()):
        raise InputError("The runs to start from differ in their horizons. Give --horizon.")
    request = Request.of(rolling.quantiles, rolling.mean, rolling.total, horizon)
    if rolling.cutoffs is None and any(map(is_multivariate, checked.values())):
        rolling = dataclasses.replace(rolling, cutoffs="shared")

    finished, seconds = {}, {}
    with warning_once():
        for label, chosen in checked.items():
            note(f"Backtesting {label}.", chosen.progress)
            start, workdir = time.perf_counter(), workdirs.get(label)
            panel = _read_beside_others(data, models[label], chosen, workdir)
            try:
                finished[label] = _backtest_on(panel, rolling, request, chosen, workdir)
            except DivergedError as error:
                LOG.warning("%s has no scores. %s", label, error)
            seconds[label] = time.perf_counter() - start
    scores = _scores_on_shared_windows(finished)
    for label, own in scores.items():
        own["seconds"] = seconds[label]
    return {label: scores.get(label) for label in models}


def _checked(options: dict[str, Any], workdir: PathLike | None) -> ForecastOptions:
    chosen = check_options(options, _run_folder(workdir, 1))
    if chosen.valid is not None:
        raise InputError("A backtest validates on the steps before each cutoff. Leave out --valid.")
    return chosen


def _without_unread(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options without the covariates that none of their networks reads."""
    networks = map(find_network, networks_in(options.get("model", ForecastOptions.model)))
    settings = ForecastOptions(horizon=1, effects=options.get("effects", True))
    unread = set(COVARIATE_ROLES).intersection(*(unusable_roles(x, settings) for x in networks))
    return {name: value for name, value in options.items() if name not in unread}


def _read_beside_others(
    data: Any, given: dict[str, Any], chosen: ForecastOptions, workdir: PathLike | None
) -> Panel:
    """Covariates that a model can't use are read too, or they might be taken for targets or ids."""
    unread = {x: given[x] for x in COVARIATE_ROLES if given.get(x) and not getattr(chosen, x)}
    for role in unread:
        note(f"It does not use --{role}.", chosen.progress)
    panel = read_for_training(data, dataclasses.replace(chosen, **unread), _run_folder(workdir, 1))
    dropped: dict[str, Any] = {role: {} for role in unread}
    kept = {name for role in set(COVARIATE_ROLES) - set(unread) for name in panel.schema[role]}
    categorical = [name for name in panel.schema["categorical"] if name in kept]
    schema = panel.schema | {role: [] for role in unread} | {"categorical": categorical}
    return dataclasses.replace(panel, schema=schema, groups=panel.static | panel.groups, **dropped)


def _scores_on_shared_windows(backtests: Mapping[str, Backtest]) -> dict[str, Scores]:
    """A model that starts from a run lacks the windows that it has learnt."""
    if not backtests:
        raise DivergedError("Every model diverged. Give a lower --lr.")
    windows = {
        label: pd.MultiIndex.from_frame(each.frame[["unique_id", "cutoff"]])
        for label, each in backtests.items()
    }
    shared = functools.reduce(pd.Index.intersection, windows.values())
    if shared.empty:
        raise InputError("Each window has been learnt by one of the models. Use fewer models.")
    score = next(iter(backtests.values())).score  # So that all have one season, and MASE one unit.
    return {x: score(each.frame[windows[x].isin(shared)]) for x, each in backtests.items()}


def _run_folder(workdir: PathLike | None, window: int) -> Path | None:
    return None if workdir is None else run_path(workdir) / f"window-{window}"


def _backtest_on(
    panel: Panel,
    rolling: Rolling,
    request: Request,
    chosen: ForecastOptions,
    workdir: PathLike | None,
) -> Backtest:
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
        forecaster = train_on(panel.head(group[0]), chosen, _run_folder(workdir, number))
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
