"""The columns of the regression, which are made of known covariates."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtrain._base import InputError
from jaxtrain.forecast._series._panel import Panel, blocks
from jaxtrain.forecast._transforms._holidays import COLUMN as HOLIDAY

_MOST_CATEGORIES = 48  # Of one covariate. Rarer ones have no effect of their own.
_LARGEST_RATIO = 10  # Of a value to the series' usual one, either way, in a logarithm.
_LARGEST_RATIO_OF_A_PRICE, _TYPO = 5, 7.01
_SIDE_OF_A_BEND = 0.2  # The share of the values that each side needs, to have its own slope.


@dataclasses.dataclass(frozen=True)
class Term:
    """A function of one covariate, less its usual value in the series, over `scale`.

    Attributes:
        shape: `linear`; `log`, whose slope is an elasticity; `zero`, which flags the values that
            have no logarithm; `distance`, from the usual value, for an effect that bends; or
            `category`, which flags `label`.
        times: Another term, by its number, that this one is multiplied by.
    """

    name: str
    shape: str
    label: str | None = None
    scale: float = 1.0
    times: int | None = None


class Block(NamedTuple):
    """Some series, padded at their ends to one length."""

    series: np.ndarray
    places: np.ndarray  # In `panel.values`, shape (series, steps). The padding has -1.
    y: np.ndarray  # NaN where missing.
    x: np.ndarray  # Shape (series, steps, terms), and 0 where a covariate is missing.
    usable: np.ndarray  # Where the regression may learn.


def blocks_of(panel: Panel, terms: Sequence[Term], seen: np.ndarray) -> Iterator[Block]:
    """Yield all the series. Usual values and slopes come from their first `seen[i]` points."""
    lengths = panel.lengths
    rounding = 2 ** np.maximum(np.frexp(lengths)[1] - 2, 0)  # So that there are few lengths.
    for series, places in blocks(panel.offsets[:-1], -(-lengths // rounding) * rounding):
        steps = np.arange(places.shape[1])
        places = np.where(steps < lengths[series, None], places, -1)
        is_seen = steps < seen[series, None]
        y = np.where(places >= 0, panel.values[places], np.nan)
        is_usual = is_seen & (np.nan_to_num(y) != 0)  # A shop may be shut most of the time.
        x = np.empty((*places.shape, len(terms)))
        for number, term in enumerate(terms):
            x[..., number] = _column(panel, terms, term, places, is_usual)
            if term.times is not None:
                x[..., number] *= x[..., term.times]
        usable = is_seen & ~np.isnan(y + x.sum(-1))
        if HOLIDAY in panel.known:  # Its effect is measured next, in what is left.
            holidays = panel.known[HOLIDAY].values[places]
            usable &= holidays <= _median(holidays, is_seen)
        yield Block(series, places, y, np.nan_to_num(x), usable)


def terms_of(panel: Panel, name: str, *, proportional: bool) -> list[list[Term]]:
    """Return the ways in which a covariate may enter, with the likeliest first."""
    column = panel.known[name]
    if column.categories is not None:
        labels = pd.Series(np.array(column.categories)[column.values[column.values >= 0]])
        counts = labels.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        # The others are measured against blanks, or else against the commonest.
        others = counts.index[int(len(labels) == len(column.values)) : _MOST_CATEGORIES]
        return [[Term(name, "category", str(label)) for label in others]]
    values, series = pd.Series(column.values), panel.points().series
    sides = np.sign(values - values.groupby(series).transform("median"))
    ways = [[Term(name, "linear")]]
    if min((sides > 0).mean(), (sides < 0).mean()) > _SIDE_OF_A_BEND:
        ways.append([Term(name, "linear"), Term(name, "distance")])
    positive = values.where(values > 0)
    ratios = positive / positive.groupby(series).transform("median")
    is_like_a_price = (
        ratios.quantile(0.01) > 1 / _LARGEST_RATIO_OF_A_PRICE
        and ratios.min() < ratios.max()
        and 2 * positive.count() >= values.count()
    )
    if proportional and is_like_a_price:
        ways.insert(0, [Term(name, "log"), Term(name, "zero")])
    return ways


def standardised(panel: Panel, terms: Sequence[Term]) -> tuple[Term, ...]:
    """Return the terms that vary within a series, with their scales. Products come last."""
    terms = [dataclasses.replace(term, scale=1.0) for term in terms]
    x = np.concatenate([each.x[each.usable] for each in blocks_of(panel, terms, panel.lengths)])
    scales = np.sqrt((x**2).sum(0) / max(len(x), 1))
    pairs = zip(terms, scales.tolist(), strict=True)
    return tuple(dataclasses.replace(term, scale=scale) for term, scale in pairs if scale > 0)


def products(terms: Sequence[Term], numbers: np.ndarray) -> list[Term]:
    """Return a term for each pair of these that has two covariates: a price cut with an advert."""
    pairs = itertools.combinations(sorted(numbers.tolist()), 2)
    return [
        dataclasses.replace(terms[a], times=b) for a, b in pairs if terms[a].name != terms[b].name
    ]


def without(terms: Sequence[Term], name: str) -> tuple[Term, ...]:
    """Return the terms in which this covariate has no part."""
    gone = {number for number, term in enumerate(terms) if term.name == name}
    kept = [number for number, term in enumerate(terms) if not {number, term.times} & gone]
    places: dict[int | None, int] = {number: place for place, number in enumerate(kept)}
    return tuple(dataclasses.replace(terms[x], times=places.get(terms[x].times)) for x in kept)


def _column(
    panel: Panel, terms: Sequence[Term], term: Term, places: np.ndarray, is_usual: np.ndarray
) -> np.ndarray:
    column = panel.known[term.name]
    if (column.categories is None) == (term.shape == "category"):
        kind = "categories" if term.shape == "category" else "numbers"
        raise InputError(f"{panel.name}: column {term.name!r} must hold {kind}, as in training.")
    values = column.values[places]
    if column.categories is not None:
        values = np.array([*(label == term.label for label in column.categories), 0.0])[values]
    elif term.shape == "zero":
        values = np.where(np.isnan(values), np.nan, values <= 0)
    elif term.shape == "log":
        ratios = values / _median(values, is_usual & (values > 0))
        if any(other.name == term.name and other.shape == "zero" for other in terms):
            ratios[values <= 0] = 1
        is_a_typo = is_usual & ((ratios > _TYPO) | (ratios < 1 / _TYPO))
        ratios[is_a_typo] = np.nan  # One such point would outweigh all the rest.
        return np.log(ratios.clip(1 / _LARGEST_RATIO, _LARGEST_RATIO)) / term.scale
    values = (values - _median(values, is_usual)) / term.scale
    return np.abs(values) if term.shape == "distance" else values


def _median(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Return the lower median of each row, which is one of its values, or else NaN."""
    ordered = np.sort(np.where(where, values, np.nan), axis=1)
    counts = (~np.isnan(ordered)).sum(1, keepdims=True)
    return np.take_along_axis(ordered, np.maximum(counts - 1, 0) // 2, axis=1)
