import collections
import itertools

import numpy as np
import pytest

from jaxtrain.layers import frames_needed
from jaxtrain.ocr._decoding import beam_search, greedy
from jaxtrain.ocr._ngrams import NGrams


def ranked(chances):
    classes = np.argsort(-np.array(chances), axis=1)
    return classes, np.take_along_axis(np.array(chances), classes, axis=1)


def test_greedy_merges_repeats_and_keeps_each_labels_frames_and_peak():
    chances = [[0.9, 0.1], [0.4, 0.6], [0.2, 0.8], [0.7, 0.3], [0.3, 0.7]]
    assert greedy(*ranked(chances)) == [(1, 1, 3, 0.8), (1, 4, 5, 0.7)]
    assert greedy(*ranked(np.zeros((0, 2)))) == []


@pytest.mark.parametrize("seed", range(8))
def test_a_wide_beam_finds_the_likeliest_labels(seed):
    chances, totals = np.random.default_rng(seed).dirichlet([3] * 3, 6), collections.Counter()
    for path in itertools.product(range(3), repeat=6):
        labels = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[labels] += chances[range(6), path].prod()
    found = beam_search(*ranked(chances), width=200)
    assert tuple(mark.label for mark in found) == totals.most_common(1)[0][0]


def test_witten_bell_mixes_each_order_with_the_one_below():
    model = NGrams([[1, 2], [1, 2], [2, 1, 1]], order=2, classes=3)
    unigram = (np.array([0, 4, 3]) + 2 / 3) / (7 + 2)
    after_one = (np.array([0, 1, 2]) + 2 * unigram) / (3 + 2)
    at_the_start = (np.array([0, 2, 1]) + 2 * unigram) / (3 + 2)
    np.testing.assert_allclose(model.probabilities((2, 2, 1)), after_one)
    np.testing.assert_allclose(model.probabilities(()), at_the_start)
    np.testing.assert_allclose(NGrams([[1, 2]], 1, 3).probabilities((1,)).sum(), 1)


def test_the_language_model_settles_a_doubtful_letter():
    frames = ranked([[0, 1, 0, 0], [0, 0, 0.45, 0.55]])
    model = NGrams([[1, 2]] * 9 + [[3]], order=3, classes=4)
    assert [mark.label for mark in beam_search(*frames, 4)] == [1, 3]
    assert [mark.label for mark in beam_search(*frames, 4, model, 0.5)] == [1, 2]


def test_equal_neighbours_need_a_blank_between_them():
    assert frames_needed(np.array([[1, 1, 1, 0], [1, 2, 0, 0]])).tolist() == [5, 2]
