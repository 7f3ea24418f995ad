"""Synthetic series."""

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jaxtrain as jt


def draw(source, seed=0, rows=8, length=200):
    return source.draw(np.random.default_rng(seed), rows, length)


@pytest.mark.parametrize("count", [None, 40])
def test_a_draw_depends_on_both_seeds_and_on_nothing_else(count):
    source = jt.forecast.synthetic(count, seed=1)
    first = draw(source)
    np.testing.assert_array_equal(draw(source), first)
    for other in draw(source, seed=1), draw(jt.forecast.synthetic(count, seed=2)):
        assert not np.allclose(other, first, equal_nan=True)


@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize(("rows", "length"), [(1, 1), (2, 7), (37, 5000)])
def test_a_draw_of_any_size_has_values_and_no_infinities(count, rows, length):
    values = draw(jt.forecast.synthetic(count), rows=rows, length=length)
    assert values.shape == (rows, length)
    assert np.isfinite(values).any()
    assert not np.isinf(values).any()


def test_with_a_count_draws_are_stretches_of_the_listed_series():
    source = jt.forecast.synthetic(35)
    series = source.to_dict()
    assert len(series) == len(jt.forecast.read(series)) == 35
    stretches = np.concatenate([sliding_window_view(x, 20) for x in series.values()])
    stretches = np.nan_to_num(stretches, nan=-1)
    for row in np.nan_to_num(draw(source, rows=40, length=20), nan=-1):
        assert (stretches == row).all(1).any()


def test_the_series_are_of_many_kinds():
    series = pd.DataFrame(draw(jt.forecast.synthetic(), rows=1000, length=500).T)
    changes = series.diff()
    yearly = changes.corrwith(changes.shift(12))
    is_whole = (series.fillna(0) % 1 == 0).all()
    kinds = {
        "trends": series.corrwith(series.index.to_series()).abs() > 0.95,
        "seasons of 12": (yearly > 0.7) & (changes.corrwith(changes.shift(6)) < 0),
        "smooth": changes.corrwith(changes.shift()) > 0.8,
        "noisy": series.corrwith(series.shift()) < 0.2,
        "steps or spikes": changes.abs().max() > 8 * changes.std(),
        "counts": is_whole & (series.median() > 5),
        "sparse counts": is_whole & (series.median() == 0),
        "running totals": (changes.min() >= 0) & (changes.max() > 0),
        "negative": series.min() < 0,
        "late starts": series[:50].isna().all(),
        "gaps": (series.isna() & series.ffill().notna()).any(),
    }
    assert [name for name, found in kinds.items() if not 0.015 < found.mean() < 0.5] == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jt.forecast.synthetic(0), "count must be a whole number of at least 1"),
        (lambda: jt.forecast.synthetic(seed=-1), "seed must be"),
        (lambda: jt.forecast.synthetic().to_dict(), "Give a count"),
        (lambda: draw(jt.forecast.synthetic(), length=0), "length must be"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(jt.InputError, match=message):
        call()
