"""Splitting a forecast into a baseline, and a part for each known covariate and for the holidays.

The whole predictor forecasts again with some of these causes taken out of the steps ahead, so any
network is explained alike. A cause's part is its Shapley value: what it adds to the forecast, on
average over the orders in which the causes can be put back.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from jaxtrain._base import without_warnings
from jaxtrain.forecast._predict._forecast import Forecast, Request
from jaxtrain.forecast._series._panel import Covariate
from jaxtrain.forecast._series._targets import Targets
from jaxtrain.forecast._series._usual import usual_values
from jaxtrain.forecast._transforms._holidays import COLUMN, without_holidays

_OWN_COLUMNS = ("unique_id", "ds", "cutoff", "forecast", "mean", "baseline")
_HOLIDAYS = "holidays"
_MOST_CAUSES_IN_ALL_ORDERS = 4  # They take 16 forecasts. More take 4 forecasts each.

Removal = Callable[[Targets], Targets]
"""Takes one cause out of the steps ahead."""


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Arrays of shape (windows, rows), where a row is a step or a sum of them.

    Attributes:
        steps: Each row's last, or -1 where there is no row.
        name: Says what was explained: `forecast`, which is the median, or `mean`.
        values: Those of that column, which the baseline and the parts add up to.
        parts: By the names of their columns.
    """

    steps: np.ndarray
    name: str
    values: np.ndarray
    baseline: np.ndarray
    parts: dict[str, np.ndarray]

    @property
    def columns(self) -> dict[str, np.ndarray]:
        return {self.name: self.values, "baseline": self.baseline} | self.parts


def explanation_of(
    forecast: Callable[[Targets], Forecast],
    targets: Targets,
    request: Request,
    holidays: str | None,
) -> Explanation:
    """Explain the means that `forecast` gives for this request, or else the medians.

    `targets` has one window for each series.
    """
    whole, removals = forecast(targets), _removals(targets, holidays)
    effective = frozenset(name for name, removal in removals.items() if removal is not None)

    @functools.cache
    def without(causes: frozenset[str]) -> np.ndarray:
        if not causes:
            return _explained(whole, request)
        changed = targets
        for name, removal in removals.items():
            if removal is not None and name in causes:
                changed = removal(changed)
        with without_warnings():
            return _explained(forecast(changed), request)

    orders = _orders(sorted(removals))
    parts = {name: np.zeros(whole.steps.shape) for name in removals}
    for order in orders:
        for place, name in enumerate(order):
            absent = effective.intersection(order[place:])
            parts[name] += (without(absent - {name}) - without(absent)) / len(orders)
    name = "forecast" if whole.mean is None else "mean"
    return Explanation(whole.steps, name, without(frozenset()), without(effective), parts)


def _explained(forecast: Forecast, request: Request) -> np.ndarray:
    if forecast.mean is not None:
        return forecast.mean
    return forecast.quantiles[..., request.levels.index(0.5)].copy()


def _orders(causes: list[str]) -> Sequence[Sequence[str]]:
    """An order and its reverse share what any two causes do together as all orders would."""
    if len(causes) <= _MOST_CAUSES_IN_ALL_ORDERS:
        return list(itertools.permutations(causes))
    other = causes[1::2] + causes[::2]
    return [causes, causes[::-1], other, other[::-1]]


def _removals(targets: Targets, holidays: str | None) -> dict[str, Removal | None]:
    """Return each cause's removal by the name of its column, or None if it would change nothing."""
    panel, origins, _ = targets
    series, positions = panel.points()
    is_ahead = positions >= origins.positions[series]
    taken = {*_OWN_COLUMNS, _HOLIDAYS} if holidays else set(_OWN_COLUMNS)
    removals: dict[str, Removal | None] = {}
    for name, usual in usual_values(panel, origins).items():
        column, own = panel.known[name], usual.take(series)
        differs = is_ahead & ~column.is_missing & ~own.is_missing & (column.values != own.values)
        column = Covariate(np.where(differs, own.values, column.values), column.categories)
        label = _unused(name, taken | (panel.known.keys() - {name}))
        removals[label] = functools.partial(_with_column, name, column) if differs.any() else None
    if holidays:
        removals[_HOLIDAYS] = functools.partial(_without_holidays, holidays)
    return removals


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_part"
    return name


def _with_column(name: str, column: Covariate, targets: Targets) -> Targets:
    known = targets.panel.known | {name: column}
    return targets._replace(panel=dataclasses.replace(targets.panel, known=known))


def _without_holidays(code: str, targets: Targets) -> Targets:
    column = without_holidays(targets.panel, targets.origins, code).known[COLUMN]
    # A new item without a plan must go on taking those of its peers.
    has_no_plan = targets.are_new() & ~targets.have_plans()
    return _with_column(COLUMN, column.blanked(has_no_plan.repeat(targets.panel.lengths)), targets)
