"""Backtests of several models on the same windows, and the table of their scores."""

import dataclasses
import functools
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import LOG, DivergedError, InputError, PathLike, note, warning_once
from jaxtrain._text import in_columns
from jaxtrain.forecast._backtest import Backtest, Rolling, backtest_on, checked_options, run_folder
from jaxtrain.forecast._evaluate._scores import Scores
from jaxtrain.forecast._io._options import COVARIATE_ROLES, DataOptions
from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._train._configuring import unusable_roles
from jaxtrain.forecast._train._options import ForecastOptions
from jaxtrain.forecast._train._train import (
    is_multivariate,
    read_for_training,
)
from jaxtrain.zoo import find_network, networks_in

_SAME_FOR_ALL = ("horizon", *vars(DataOptions()))
_COMPARED = {  # Each column's heading, and its format.
    "mase": ("MASE", ".3f"),
    "wql": ("wQL", ".4f"),
    "mae": ("MAE", ".5g"),
    "coverage": ("Coverage", ".0%"),
    "bias": ("Bias", "+.1%"),
    "seconds": ("Seconds", ",.0f"),
}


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
            checked[label] = checked_options(_without_unread(options), workdirs.get(label))
        except InputError as error:
            raise InputError(f"The model {label!r}: {error}") from error
    horizon = max(chosen.horizon for chosen in checked.values())
    if any(chosen.horizon != horizon for chosen in checked.values()):
        raise InputError("The runs to start from differ in their horizons. Give --horizon.")
    request = rolling.request(horizon)
    if rolling.cutoffs is None and any(map(is_multivariate, checked.values())):
        rolling = dataclasses.replace(rolling, cutoffs="shared")

    finished, seconds = {}, {}
    with warning_once():
        for label, chosen in checked.items():
            note(f"Backtesting {label}.", chosen.progress)
            start, workdir = time.perf_counter(), workdirs.get(label)
            panel = _read_beside_others(data, models[label], chosen, workdir)
            try:
                finished[label] = backtest_on(panel, rolling, request, chosen, workdir)
            except DivergedError as error:
                LOG.warning("%s has no scores. %s", label, error)
            seconds[label] = time.perf_counter() - start
    scores = _scores_on_shared_windows(finished)
    for label, own in scores.items():
        own["seconds"] = seconds[label]
    return {label: scores.get(label) for label in models}


def comparison_table(scores: Mapping[str, Scores | None]) -> str:
    """Return a row for each model, best first, and one for the baseline. None has diverged."""
    found = {label: own for label, own in scores.items() if own is not None}
    ranked = sorted(found.items(), key=lambda pair: np.nan_to_num(pair[1]["wql"], nan=np.inf))
    best = ranked[0][1]
    rows = [["Model", *(heading for heading, _ in _COMPARED.values())]]
    for label, own in [*ranked, ("(seasonal naive)", best["seasonal_naive"])]:
        cells = [format(own[x], form) if x in own else "" for x, (_, form) in _COMPARED.items()]
        rows.append([label, *cells])
    rows += [[x, "diverged", *[""] * (len(_COMPARED) - 1)] for x in scores if x not in found]
    size = f"{best['points']} points of {best['series']} series, season {best['season']}."
    return f"{in_columns(rows)}\n{size}"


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
    panel = read_for_training(data, dataclasses.replace(chosen, **unread), run_folder(workdir, 1))
    dropped: dict[str, Any] = {role: {} for role in unread}
    kept = {name for role in set(COVARIATE_ROLES) - set(unread) for name in panel.schema[role]}
    categorical = [name for name in panel.schema["categorical"] if name in kept]
    schema: dict[str, Any] = (
        panel.schema | {role: [] for role in unread} | {"categorical": categorical}
    )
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
