"""Finding out whether known covariates multiply the target or add to it, and in what shape."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._transforms._effects._regression import Fit, Regression, fit
from jaxtrain.forecast._transforms._effects._terms import (
    Term,
    blocks_of,
    products,
    standardised,
    terms_of,
)
from jaxtrain.forecast._transforms._holidays import COLUMN as HOLIDAY

_RETURNS = 0.05  # With so few negative values, the target may still be demand.
_RATES = (0.03, 0.5)  # Besides the usual one.
_CLEARLY = 3  # A cost must be so much lower, not to be chance.
_TIE = 0.03  # Additive effects must leave errors that are smaller by this share.
_MOST_IN_PRODUCTS, _WEAKEST_IN_A_PRODUCT = 4, 10
_SERIES_TO_CHOOSE_ON, _POINTS_TO_CHOOSE_ON = 150, 20_000
_SERIES_TO_FIT_TO, _POINTS_TO_FIT_TO = 1000, 200_000


def choose(panel: Panel, horizon: int, season: int, *, may_add: bool) -> Regression | None:
    """Return the regression that forecasts best, or None if it is no use.

    A price that has had two values fits both kinds alike, so a tie goes to proportional effects.
    """
    may_multiply = (panel.values < 0).sum() <= _RETURNS * (panel.values > 0).sum()
    if not (may_add or may_multiply):
        return None
    panel = _sample(panel, _SERIES_TO_CHOOSE_ON, _POINTS_TO_CHOOSE_ON)
    search = _Search(panel, horizon, season)
    margin = max(_CLEARLY, _TIE * (~np.isnan(panel.values)).sum())
    best = search.best(proportional=False)
    if may_multiply:
        multiplied = search.best(proportional=True)
        if multiplied.cost < best.cost + margin:
            best = multiplied
    if not (may_add or best.regression.proportional):
        return None
    without = search.smoothed(dataclasses.replace(best.regression, terms=()))
    return best.regression if best.cost < without.cost else None


def refitted(regression: Regression, panel: Panel) -> Regression:
    """Return it with the prior that these series show."""
    panel = _sample(panel, _SERIES_TO_FIT_TO, _POINTS_TO_FIT_TO)
    return fit(regression, list(blocks_of(panel, regression.terms, panel.lengths))).regression


class _Search:
    """Makes one choice after another, and keeps each that is clearly better."""

    def __init__(self, panel: Panel, horizon: int, season: int) -> None:
        self._panel, length = panel, np.median(panel.observed_lengths())
        self._lead, cycles = int(np.clip(horizon / 2, 1, max(length / 8, 1))), {season}
        if panel.clock.seconds is not None and panel.clock.seconds <= 86_400:
            cycles.add(round(7 * 86_400 / panel.clock.seconds))
        self._seasons = sorted(cycle for cycle in cycles if 1 < cycle <= length / 3)

    def best(self, *, proportional: bool) -> Fit:
        names = sorted(self._panel.known.keys() - {HOLIDAY})
        ways = {name: terms_of(self._panel, name, proportional=proportional) for name in names}
        terms = standardised(self._panel, [term for way, *_ in ways.values() for term in way])
        best = self.smoothed(Regression(terms=terms, proportional=proportional))
        for name, (_, *others) in ways.items():
            kept = [term for term in best.regression.terms if term.name != name]
            best = self._with(best, ([*kept, *standardised(self._panel, x)] for x in others))
        terms, strongest = best.regression.terms, np.argsort(-best.strengths)[:_MOST_IN_PRODUCTS]
        strongest = strongest[best.strengths[strongest] > _WEAKEST_IN_A_PRODUCT]
        pairs = products(terms, strongest.tolist())
        return self._with(best, [[*terms, *pairs]] if pairs else [])

    def smoothed(self, regression: Regression) -> Fit:
        """Return it with the season, and then the rate, that suit it."""
        seasons = (dataclasses.replace(regression, season=x) for x in (1, *self._seasons))
        best = min(map(self._fit, seasons), key=lambda each: each.cost)
        rates = (dataclasses.replace(best.regression, rate=rate) for rate in _RATES)
        return min([best, *map(self._fit, rates)], key=lambda each: each.cost)

    def _with(self, best: Fit, alternatives: Iterable[Sequence[Term]]) -> Fit:
        for terms in alternatives:
            other = self._fit(dataclasses.replace(best.regression, terms=tuple(terms)))
            if other.cost < best.cost - _CLEARLY:
                best = other
        return best

    def _fit(self, regression: Regression) -> Fit:
        blocks = list(blocks_of(self._panel, regression.terms, self._panel.lengths))
        return fit(regression, blocks, self._lead, skip=max(self._seasons, default=0))


def _sample(panel: Panel, most_series: int, most_points: int) -> Panel:
    """Return the ends of some series, whatever their order. Those whose plans vary come first."""
    varies = np.zeros(len(panel), bool)
    starts, lengths = panel.offsets[:-1].clip(max=len(panel.values) - 1), panel.observed_lengths()
    for name, column in panel.known.items():
        lowest, highest = (x.reduceat(column.values, starts) for x in (np.fmin, np.fmax))
        varies |= (lowest < highest) & (lengths > 0) & (name != HOLIDAY)
    order = np.argsort(panel.ids)
    if varies.any():
        order = order[varies[order]]
    count = np.clip(most_points // max(lengths[order].mean(), 1), most_series // 15, most_series)
    chosen = order[np.unique(np.linspace(0, len(order) - 1, int(count)).astype(int))]
    longest = most_points // min(len(chosen), 4)
    return panel.take(chosen).head(lengths[chosen], np.maximum(lengths[chosen] - longest, 0))
