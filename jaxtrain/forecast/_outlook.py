"""The columns of a forecast: quantiles and the mean, of each step or of sums of steps."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from jaxtrain._base import LOG, InputError, check_count
from jaxtrain.forecast._frames import check_levels
from jaxtrain.forecast._future import Ahead
from jaxtrain.forecast._totals import GRID, Errors, kinds_of


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `predict` that say what is returned."""

    shown: Sequence[float]
    mean: bool = False
    total: int = 1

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


@dataclasses.dataclass(frozen=True)
class Outlook:
    """Forecasts with shape (windows, rows), where a row is a step or a sum of them."""

    steps: np.ndarray  # Each row's last, or -1 where there is no row.
    actuals: np.ndarray
    quantiles: np.ndarray  # With the request's levels on a third axis.
    mean: np.ndarray | None


def outlook_of(
    ahead: Ahead,
    request: Request,
    forecast: Callable[[Sequence[float]], np.ndarray],
    errors: Callable[[str], Errors],
    seed: int,
) -> Outlook:
    """`forecast(levels)` gives the steps' quantiles, and `errors(kind)` what validation showed."""
    steps, actuals, total = ahead.steps, ahead.actuals(), request.total
    if not request.mean and total == 1:
        return Outlook(steps, actuals, forecast(request.levels), None)
    if (steps[:, total - 1] < 0).all():
        raise InputError(f"The future has too few rows for a total of {total}. Give it more.")
    levels = sorted({*request.levels, *GRID})
    values = forecast(levels)
    quantiles, grid = (values[..., np.searchsorted(levels, x)] for x in (request.levels, GRID))
    mean = np.empty(steps.shape)
    sums = np.empty((len(steps), steps.shape[1] // total, len(request.levels)))
    kinds = kinds_of(ahead.panel, ahead.origins)
    for kind in np.unique(kinds):
        rows = kinds == kind
        # Only an intermittent series' mean is corrected, and learning may take a backtest.
        own = errors(kind) if total > 1 or kind == "intermittent" else Errors()
        mean[rows] = own.mean(grid[rows])
        if total > 1:
            sums[rows] = own.totals(grid[rows], total, request.levels, seed)
    if total > 1:
        steps, quantiles = steps[:, total - 1 :: total], sums
        actuals, mean = summed(actuals, total), summed(mean, total)
    return Outlook(steps, actuals, quantiles, mean if request.mean else None)


def summed(values: np.ndarray, total: int) -> np.ndarray:
    """Add up each `total` steps of (windows, horizon, ...), and drop any that are left over."""
    count = values.shape[1] // total
    return values[:, : count * total].reshape(len(values), count, total, *values.shape[2:]).sum(2)


def paths_of(
    ahead: Ahead, grid: np.ndarray, errors: Callable[[str], Errors], paths: int, seed: int
) -> np.ndarray:
    """Draw (windows, horizon, paths) from quantiles at `GRID`. Other series don't affect a draw."""
    kinds = kinds_of(ahead.panel, ahead.origins)
    found: Mapping[str, Errors] = {kind: errors(kind) for kind in np.unique(kinds)}
    each = zip(grid, kinds, generators(ahead, seed), strict=True)
    return np.array([found[kind].paths(own, rng, paths).T for own, kind, rng in each])


def generators(
    ahead: Ahead, seed: int, rows: np.ndarray | slice = slice(None)
) -> Iterable[np.random.Generator]:
    for series in ahead.origins.series[rows]:
        yield np.random.default_rng(
            [seed, zlib.crc32(ahead.panel.ids[series].encode(errors="replace"))]
        )
