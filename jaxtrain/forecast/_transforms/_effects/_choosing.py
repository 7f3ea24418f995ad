"""Finding out whether known covariates multiply the target or add to it, and in what shape."""

import dataclasses

import numpy as np

from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._series._statistics import is_like_demand
from jaxtrain.forecast._transforms._effects._regression import Regression, deviances, fit
from jaxtrain.forecast._transforms._effects._terms import (
    blocks_of,
    products,
    standardised,
    terms_of,
    without,
)
from jaxtrain.forecast._transforms._holidays import COLUMN as HOLIDAY

_HELD_OUT = 0.3  # Of each series, on which the terms must do no harm.
_SMALLEST_ERROR = 4e-5
_CLEARLY = 3  # A cost must be so much lower, not to be chance.
_TIE = 0.03  # Additive effects must leave errors that are smaller by this share.
_MOST_COVARIATES = 10
_MOST_IN_PRODUCTS, _WEAKEST_IN_A_PRODUCT = 4, 10
_SERIES_TO_CHOOSE_ON, _POINTS_TO_CHOOSE_ON = 150, 20_000
_SERIES_TO_FIT_TO, _POINTS_TO_FIT_TO = 1000, 200_000


def choose(
    panel: Panel, horizon: int, season: int, *, may_add: bool, ties_add: bool
) -> Regression | None:
    """Return the regression that forecasts best, or None if it is no use.

    A price that has had two values fits both kinds alike, so a tie goes to proportional effects.
    Without a price, an effect that bends, as the weather's on a load does, is taken to add.
    """
    may_multiply = is_like_demand(panel)
    if not (may_add or may_multiply):
        return None
    panel = _sample(panel, _SERIES_TO_CHOOSE_ON, _POINTS_TO_CHOOSE_ON)
    search = _Search(panel, horizon, season)
    best = search.best(proportional=False)
    if may_multiply:
        multiplied = search.best(proportional=True)
        shapes = {term.shape for term in multiplied.terms}
        ties_add = ties_add or ("distance" in shapes and "log" not in shapes)
        tie = -search.tie if ties_add else search.tie
        if search.cost(multiplied) < search.cost(best) + tie:
            best = multiplied
    if not (may_add or best.proportional):
        return None
    if search.cost(best) >= search.cost(dataclasses.replace(best, terms=())):
        return None
    best = search.pruned(search.with_products(best))
    return best if best.terms else None


def refitted(regression: Regression, panel: Panel) -> Regression:
    """Return it with the prior that these series show."""
    panel = _sample(panel, _SERIES_TO_FIT_TO, _POINTS_TO_FIT_TO)
    return fit(regression, list(blocks_of(panel, regression.terms, panel.lengths))).regression


class _Search:
    """Makes one choice after another, and keeps each that is clearly better."""

    def __init__(self, panel: Panel, horizon: int, season: int) -> None:
        self._panel, length = panel, np.median(panel.observed_lengths())
        self._lead = int(np.clip(horizon / 2, 1, max(length / 8, 1)))
        cycles = [season]
        if panel.clock.seconds is not None and panel.clock.seconds <= 86_400:
            cycles.append(round(7 * 86_400 / panel.clock.seconds))
        self._season = max((cycle for cycle in cycles if cycle <= length / 3), default=1)
        self.tie = max(_CLEARLY, _TIE * (~np.isnan(panel.values)).sum())
        self._costs: dict[tuple, float] = {}
        self._names = sorted(panel.known.keys() - {HOLIDAY})

    def best(self, *, proportional: bool) -> Regression:
        """Return a regression of this kind, with each covariate in the shape that suits it."""
        ways = {x: terms_of(self._panel, x, proportional=proportional) for x in self._names}

        def of(names: list[str]) -> Regression:
            terms = standardised(self._panel, [term for name in names for term in ways[name][0]])
            return Regression(terms=terms, proportional=proportional, season=self._season)

        names = self._names
        while len(names) > _MOST_COVARIATES:  # A few at a time, so that the time stays linear.
            some, names = names[: 2 * _MOST_COVARIATES], names[2 * _MOST_COVARIATES :]
            names = self._strongest_names(of(some)) + names
        best = of(names)
        for name in names:
            for way in ways[name][1:]:
                terms = (*without(best.terms, name), *standardised(self._panel, way))
                best = self._better(best, dataclasses.replace(best, terms=terms))
        return best

    def with_products(self, regression: Regression) -> Regression:
        """Add those of the strongest terms. The prior draws a needless one to 0."""
        strengths = self._strengths(regression)
        strongest = np.argsort(-strengths)[:_MOST_IN_PRODUCTS]
        pairs = products(regression.terms, strongest[strengths[strongest] > _WEAKEST_IN_A_PRODUCT])
        return dataclasses.replace(regression, terms=(*regression.terms, *pairs))

    def pruned(self, best: Regression) -> Regression:
        """Drop whatever does harm at the series' ends, if it is fitted to the steps before them."""
        alone = tuple(term for term in best.terms if term.times is None)
        best = self._better(best, dataclasses.replace(best, terms=alone), held_out=True)
        for name in sorted({term.name for term in alone}):
            other = dataclasses.replace(best, terms=without(best.terms, name))
            best = self._better(best, other, held_out=True)
        return best

    def _strengths(self, regression: Regression) -> np.ndarray:
        blocks = list(blocks_of(self._panel, regression.terms, self._panel.lengths))
        return fit(regression, blocks).strengths

    def _strongest_names(self, regression: Regression) -> list[str]:
        names = (regression.terms[x].name for x in np.argsort(-self._strengths(regression)))
        return sorted(list(dict.fromkeys(names))[:_MOST_COVARIATES])

    def _better(self, best: Regression, other: Regression, *, held_out: bool = False) -> Regression:
        margin = _CLEARLY if held_out else max(_CLEARLY, self.tie / 3)
        return other if self.cost(other, held_out) < self.cost(best, held_out) - margin else best

    def cost(self, regression: Regression, held_out: bool = False) -> float:
        """Return a negative log likelihood, of held-out steps or else with Akaike's penalty."""
        key = regression.terms, regression.proportional, held_out
        if key not in self._costs:
            self._costs[key] = self._measured(regression, held_out)
        return self._costs[key]

    def _measured(self, regression: Regression, held_out: bool) -> float:
        panel, lengths = self._panel, self._panel.lengths
        seen = np.ceil(lengths * (1 - _HELD_OUT * held_out)).astype(int)
        blocks = list(blocks_of(panel, regression.terms, seen))
        fitted = fit(regression, blocks)
        costs, sizes = [], []
        wholes = blocks_of(panel, (), lengths)  # All regressions are scored on the same steps.
        for block, whole, slopes in zip(blocks, wholes, fitted.slopes, strict=True):
            scored = whole.usable & (np.cumsum(whole.usable, axis=1) > self._lead + self._season)
            if held_out:
                scored &= np.arange(scored.shape[1]) >= seen[block.series, None]
            block = block._replace(usable=whole.usable)
            errors = deviances(fitted.regression, block, slopes, self._lead)
            counts, totals = scored.sum(1), np.where(scored, errors, 0).sum(-1)
            costs.append(counts / 2 * np.log(totals / np.maximum(counts, 1) + _SMALLEST_ERROR))
            sizes.append(np.sqrt(np.nansum(np.abs(block.y), 1) / lengths[block.series]))
        own, weights = np.hstack(costs), np.concatenate(sizes)  # Large series matter more.
        if not held_out:
            own += fitted.parameters + len(regression.terms) / len(weights)
        return float((own @ weights).min() / (weights.mean() or 1))


def _sample(panel: Panel, most_series: int, most_points: int) -> Panel:
    """Return the ends of some series, whatever their order. Each covariate varies in a few."""
    order, lengths = np.argsort(panel.ids), panel.observed_lengths()
    order = order[lengths[order] > 0]
    count = int(np.clip(most_points // lengths[order].mean(), most_series // 15, most_series))
    starts, chosen = panel.offsets[:-1].clip(max=len(panel.values) - 1), order[:0]
    for name in sorted(panel.known.keys() - {HOLIDAY}):
        values = np.where(np.isnan(panel.values), np.nan, panel.known[name].values)
        lowest, highest = (x.reduceat(values, starts) for x in (np.fmin, np.fmax))
        varied = order[(lowest < highest)[order]]
        if np.isin(varied, chosen).sum() < min(len(varied), count // 2):
            chosen = np.append(chosen, varied[:: -(-len(varied) // count)])
    chosen = order[np.isin(order, chosen)] if len(chosen) else order[:1]
    longest = most_points // min(len(chosen), 4)
    return panel.take(chosen).head(lengths[chosen], np.maximum(lengths[chosen] - longest, 0))
