"""The columns of a forecast: quantiles and the mean, of each step or of sums of steps."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from jaxtrain._base import LOG, InputError, check_count, without_warnings
from jaxtrain.forecast._io._frames import check_levels, quantile_columns, step_frame
from jaxtrain.forecast._predict._adapting import without_adapting
from jaxtrain.forecast._predict._paths import PATHS
from jaxtrain.forecast._predict._predictors import Predictor, generators
from jaxtrain.forecast._predict._totals import GRID, ErrorModel, kinds_of, smallest_sales
from jaxtrain.forecast._series._targets import Targets, summed

ErrorsOf = Callable[[str], ErrorModel]
"""Gives what validation showed of the errors, for a kind of series."""


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `predict` that say what is returned."""

    shown: Sequence[float]
    mean: bool = False
    total: int = 1
    paths: int = PATHS
    seed: int = 0

    @classmethod
    def of(
        cls, quantiles: Iterable[float], mean: bool, total: int | None, horizon: int
    ) -> "Request":
        check_count("total", 1 if total is None else total)
        if total is not None and total > horizon:
            raise InputError(
                f"total is {total}, but the horizon is only {horizon}. Give a smaller --total, or "
                "train with a longer --horizon."
            )
        if total is not None and horizon % total:
            LOG.warning(
                f"The last {horizon % total} of the {horizon} steps don't make a total of {total}, "
                "and are left out."
            )
        return cls(check_levels(quantiles), bool(mean), total or 1)

    @property
    def levels(self) -> list[float]:
        return sorted({*self.shown, 0.5})

    def needs_cutoff(self, targets: Targets) -> bool:
        """Whether a total's last step does not say where it starts, since steps are skipped."""
        return self.total > 1 and targets.skips


@dataclasses.dataclass(frozen=True)
class Forecast:
    """Arrays of shape (windows, rows), where a row is a step or a sum of them."""

    steps: np.ndarray  # Each row's last, or -1 where there is no row.
    actuals: np.ndarray
    quantiles: np.ndarray  # With the request's levels on a third axis.
    mean: np.ndarray | None = None

    def frame(self, targets: Targets, request: Request, *, actuals: bool = False) -> pd.DataFrame:
        """With `actuals`, it has a backtest's columns `cutoff` and `y`."""
        columns = {"y": self.actuals} if actuals else {}
        columns |= quantile_columns(self.quantiles, request.levels, request.shown)
        if self.mean is not None:
            columns["mean"] = self.mean
        cutoff = actuals or request.needs_cutoff(targets)
        return step_frame(targets.panel, targets.origins, self.steps, columns, cutoff=cutoff)


def forecast_of(
    predictor: Predictor, targets: Targets, request: Request, errors: ErrorsOf, *, counts: bool
) -> Forecast:
    steps, actuals, total = targets.steps, targets.actuals(), request.total
    if not request.mean and total == 1:
        quantiles = _at_steps(predictor, targets, request.levels, request)
        return Forecast(steps, actuals, quantiles.round() if counts else quantiles)
    levels = sorted({*request.levels, *GRID})
    values = _at_steps(predictor, targets, levels, request)
    quantiles, grid = (values[..., np.searchsorted(levels, x)] for x in (request.levels, GRID))
    mean = np.empty(steps.shape)
    sums = np.empty((len(steps), steps.shape[1] // total, len(request.levels)))
    kinds = kinds_of(targets.panel, targets.origins)
    smallest = smallest_sales(targets.panel, targets.origins, kinds)
    for kind in np.unique(kinds):
        rows = kinds == kind
        # Only an intermittent series' mean is corrected, and learning may take a backtest.
        own = errors(kind) if total > 1 or kind == "intermittent" else ErrorModel()
        mean[rows] = own.mean(grid[rows])
        if total > 1:
            sums[rows] = own.totals(grid[rows], total, request.levels, request.seed, smallest[rows])
    if total > 1:
        steps, quantiles = steps[:, total - 1 :: total], sums
        actuals, mean = summed(actuals, total), summed(mean, total)
    if counts:  # Effects leave fractions, which the mean needs.
        quantiles = quantiles.round()
    return Forecast(steps, actuals, quantiles, mean if request.mean else None)


def paths_of(
    predictor: Predictor, targets: Targets, errors: ErrorsOf, paths: int, seed: int, *, counts: bool
) -> np.ndarray:
    """Draw (windows, horizon, paths) from the quantiles, or as the network does.

    A network's own draws don't keep to an intermittent series' mean, nor to what it can sell.
    """
    panel, origins, _ = targets
    kinds = kinds_of(panel, origins)
    are_own = (kinds != "intermittent") & (predictor.has_samples and not targets.skips)
    if are_own.any():
        drawn = predictor.sample(panel, origins, paths, seed)
    else:
        drawn = np.empty((*targets.steps.shape, paths))
    if not are_own.all():
        grid = _at_steps(predictor, targets, GRID, Request(GRID, seed=seed))
        found = {kind: errors(kind) for kind in np.unique(kinds[~are_own])}
        rows, smallest = np.flatnonzero(~are_own), smallest_sales(panel, origins, kinds)
        for row, rng in zip(rows, generators(panel, origins.take(rows), seed), strict=True):
            drawn[row] = found[kinds[row]].paths(grid[row], rng, paths, smallest[row]).T
    if counts:
        for own, rng in zip(drawn, generators(panel, origins, seed), strict=True):
            # Rounding at random keeps the mean. Its numbers must not be those that made the paths.
            own[:] = np.floor(own + rng.spawn(1)[0].random(own.shape))
    return drawn


def _at_steps(
    predictor: Predictor, targets: Targets, levels: Sequence[float], request: Request
) -> np.ndarray:
    """Return the quantiles of the wanted steps.

    For steps beyond the horizon it goes on from the medians, and keeps the intervals' growth.
    """
    panel, origins, steps = targets
    parts = [predictor.quantiles(panel, origins, levels, request.paths, request.seed)]
    if not targets.skips:
        return parts[0]
    horizon, middle = steps.shape[1], list(levels).index(0.5)
    first = parts[0] - parts[0][..., middle, None]
    grown = np.maximum(first[:, -1:] ** 2 - first[:, :1] ** 2, 0)
    plain = without_adapting(predictor)  # Or the medians would count as values that it had hit.
    for passes in range(1, int(steps.max()) // horizon + 1):
        origins = origins._replace(positions=origins.positions + horizon)
        ends, values = panel.offsets[origins.series] + origins.positions, panel.values.copy()
        values[ends[:, None] - np.arange(horizon, 0, -1)] = parts[-1][..., middle]
        panel = panel.with_values(values)
        with without_warnings():
            own = plain.quantiles(panel, origins, levels, request.paths, request.seed)
        median, side = own[..., middle, None], np.sign(np.array(levels) - 0.5)
        wider = np.sort(median + side * np.sqrt((own - median) ** 2 + passes * grown))
        parts.append(np.where(own >= 0, np.maximum(wider, 0), wider))
    return np.take_along_axis(np.concatenate(parts, axis=1), steps[..., None], axis=1)
