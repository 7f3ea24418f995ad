"""The record of pretraining knows a changed copy of its series, and no other series."""

import numpy as np
import pandas as pd
import pytest

import jaxtrain as jt
from jaxtrain._run import Learnt
from jaxtrain.forecast._series import _orders
from jaxtrain.forecast._series._learnt import CorpusRecord, learnt_lengths

DAYS = pd.date_range("2020-01-01", periods=300)


def walks(seed):
    steps = np.random.default_rng(seed).normal(size=(len(DAYS), 20))
    return pd.DataFrame(100 + steps.cumsum(0), DAYS).add_prefix("item ")


def record_of(*frames):
    record = CorpusRecord()
    for frame in frames:
        record.add(jt.forecast.read(frame))
    return Learnt.from_data(record.learnt().as_data())


def found_in(frame, record):
    return set(learnt_lengths(record, jt.forecast.read(frame)).tolist())


SEEN = walks(0)
RECORD = record_of(SEEN[:250])
CHANGES = {
    "in other units": lambda x: 1.8 * x + 32,
    "rounded": lambda x: x.round(1),
    "with gaps": lambda x: x.mask(np.random.default_rng(1).random(x.shape) < 0.1),
}


def renamed(frame):
    return frame.add_prefix("other ").shift(freq="1000D")


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_copy_is_learnt_as_far_as_its_original_under_any_id(name):
    copy = CHANGES[name](SEEN)
    copy.iloc[0] = copy.iloc[0].fillna(SEEN.iloc[0])  # So that each starts on the first day.
    assert found_in(copy, RECORD) == found_in(renamed(copy), RECORD) == {250}


def test_under_its_own_id_and_dates_a_copy_may_be_coarse_and_full_of_gaps():
    copy = (SEEN / 2).round().mask(np.random.default_rng(1).random(SEEN.shape) < 0.3)
    copy.iloc[0] = (SEEN.iloc[0] / 2).round()
    assert found_in(copy, RECORD) == {250}


def test_a_short_excerpt_is_learnt():
    noise = walks(0).diff()[1:]
    assert found_in(3 * noise[100:124], record_of(noise)) == {24}


@pytest.mark.parametrize(
    "shape",
    [
        lambda x: x,
        lambda x: x.diff().abs().cumsum(),
        lambda x: x.diff().abs().floordiv(1).cumsum(),
        lambda x: (x.diff() > 1.5) * 1.0 * x.round(),
        lambda x: x.diff().add(np.resize([0, 90, 30, 60, 150, 120, 10], len(x)), axis=0),
        lambda x: x.diff().add(500 * np.sin(np.arange(len(x)) * np.pi / 12), axis=0),
    ],
    ids=["walks", "totals", "totals of counts", "intermittent", "one season", "one smooth season"],
)
def test_other_series_of_the_same_kind_ids_and_dates_are_not_learnt(shape):
    assert found_in(shape(walks(1)), record_of(shape(SEEN))) == {0}


def test_a_large_corpus_keeps_the_order_of_each_series_end(monkeypatch):
    monkeypatch.setattr(_orders, "_MOST_STEPS", 5000)
    record = record_of(*map(walks, range(3)))
    assert sum(len(entry.split()[-1]) for entry in record.orders) <= 5000
    assert found_in(2 * SEEN, record) == {300}
