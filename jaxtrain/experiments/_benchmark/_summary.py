"""Means over tasks, with their spread over seeds, beside published models."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtrain.experiments._benchmark._boards import BOARDS
from jaxtrain.experiments._benchmark._long_horizon import LongHorizonTask
from jaxtrain.experiments._benchmark._tasks import BenchmarkTask

METRICS = {
    "forecasting": ("mase", "wql"),
    "long-horizon": ("mse", "mae"),
    "recognition": ("cer", "wer"),
}
NAMES = {"mase": "MASE", "wql": "wQL", "mse": "MSE", "mae": "MAE", "cer": "CER", "wer": "WER"}


class Mean(NamedTuple):
    """Over the seeds. All are NaN for a model that lacks a task."""

    value: float
    lowest: float
    highest: float

    @property
    def spread(self) -> float:
        return self.highest - self.lowest


@dataclasses.dataclass(frozen=True, kw_only=True)
class Standing:
    """One model on a set of tasks. A published model has only its `means`."""

    model: str
    means: dict[str, Mean]
    is_published: bool = False
    failed: int = 0  # Tasks.
    coverage: float = np.nan
    seconds: float = np.nan  # Of all the tasks, for one seed.
    parameters: float = np.nan  # The median over the tasks.


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Models on the same tasks, the best first."""

    title: str
    kind: str
    tasks: list[str]
    standings: list[Standing]
    left_out: dict[str, list[str]]  # The tasks that each metric's means are without.

    def close_calls(self) -> Iterator[str]:
        """Say which differences are no larger than the range of either model's seeds."""
        for place, own in enumerate(self.standings):
            # Each pair of trained models is named once.
            others = [x for i, x in enumerate(self.standings) if x.is_published or i > place]
            for metric, mean in () if own.is_published else own.means.items():
                close = [x.model for x in others if _is_close(mean, x.means[metric])]
                if close:
                    yield (
                        f"In {NAMES[metric]}, {own.model} differs from {', '.join(close)} by no "
                        "more than the spread over seeds."
                    )


def _is_close(first: Mean, second: Mean) -> bool:
    spread = max(first.spread, second.spread)
    return spread > 0 and abs(first.value - second.value) <= spread


def comparisons(
    tasks: Sequence[BenchmarkTask], results: pd.DataFrame, published: pd.DataFrame
) -> list[Comparison]:
    """Return one for each board or table, and then one over all the tasks of each kind."""
    found = []
    for kind in METRICS:
        own = [task for task in tasks if task.kind == kind]
        groups: dict[str, list[BenchmarkTask]]
        groups = {f"{name} ": [x for x in own if x.board == key] for key, name in BOARDS.items()}
        for task in own:
            if isinstance(task, LongHorizonTask):
                groups.setdefault(f"{task.table} ", []).append(task)
        groups = {name: group for name, group in groups.items() if group}
        if own and own not in groups.values():
            groups[f"{kind} "] = own
        for name, group in groups.items():
            title = f"{len(group)} {name}{'task' if len(group) == 1 else 'tasks'}"
            names = [task.name for task in group]
            rows = results[results["task"].isin(names)]
            ratios = METRICS[kind] if kind == "forecasting" else ()
            left_out = {metric: _without_ratio(metric, rows) for metric in ratios}
            ranked = standings(kind, names, rows, published)
            found.append(Comparison(title, kind, names, ranked, left_out))
    return found


def standings(
    kind: str, tasks: Sequence[str], results: pd.DataFrame, published: pd.DataFrame
) -> list[Standing]:
    """A published model is shown only if it has a result for each of these tasks."""
    results, metrics = results[results["task"].isin(tasks)], METRICS[kind]
    found = [
        Standing(
            model=str(model),
            means={metric: _mean(rows, metric, results) for metric in metrics},
            failed=rows.loc[rows["error"].notna(), "task"].nunique(),
            coverage=rows["coverage"].mean(skipna=False) if kind == "forecasting" else np.nan,
            seconds=rows.groupby("task")["seconds"].mean().sum(),
            parameters=rows["parameters"].median(),
        )
        for model, rows in results.groupby("model", sort=False)
    ]
    published = published[published["task"].isin(tasks)].assign(seed=0, error=None)
    for model, rows in published.groupby("model", sort=False):
        means = {metric: _mean(rows, metric, results) for metric in metrics}
        if len(rows) == len(tasks) and not all(np.isnan(mean.value) for mean in means.values()):
            found.append(Standing(model=str(model), means=means, is_published=True))
    return sorted(found, key=lambda x: np.nan_to_num(x.means[metrics[0]].value, nan=np.inf))


def _mean(rows: pd.DataFrame, metric: str, results: pd.DataFrame) -> Mean:
    """Take the geometric mean of scores relative to seasonal naive, and the mean of others."""
    if rows["error"].notna().any():
        return Mean(np.nan, np.nan, np.nan)
    if metric not in METRICS["forecasting"]:
        means = _by_seed(rows[metric], rows["seed"])
    else:
        rows = rows[~rows["task"].isin(_without_ratio(metric, results))]
        with np.errstate(divide="ignore"):
            means = np.exp(_by_seed(np.log(relative(rows, metric, results)), rows["seed"]))
    return Mean(means.mean(), means.min(), means.max())


def _without_ratio(metric: str, results: pd.DataFrame) -> list[str]:
    """Return the tasks where seasonal naive's score is 0 or undefined, as on constant series."""
    lacking = results["error"].isna() & ~(results[f"naive_{metric}"] > 0)
    return list(results.loc[lacking, "task"].unique())


def relative(rows: pd.DataFrame, metric: str, results: pd.DataFrame) -> pd.Series:
    """Divide scores by seasonal naive's, which each row of `results` has."""
    naive = results.groupby("task")[f"naive_{metric}"].first()
    return rows[metric].astype(float) / rows["task"].map(naive).astype(float)


def _by_seed(values: pd.Series, seeds: pd.Series) -> pd.Series:
    return values.astype(float).groupby(seeds).agg(lambda x: x.mean(skipna=False))
