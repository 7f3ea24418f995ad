import numpy as np
import pytest

import jaxtrain as jt


def test_an_epoch_uses_every_row_once_and_pads_with_real_rows():
    source = jt.data.arrays({"x": np.arange(10)}, batch_size=4)
    indices, weights = source.plan(np.random.default_rng(0))
    assert sorted(indices[weights == 1]) == list(range(10))
    assert weights[-1].tolist() == [1, 1, 0, 0]
    assert indices[-1, 2:].tolist() == indices[-1, :2].tolist()
    assert indices.tolist() != source.plan(np.random.default_rng(1))[0].tolist()
    assert source.plan(None)[0].ravel()[:10].tolist() == list(range(10))


def test_streamed_arrays_give_the_same_batches():
    indices, weights = jt.data.arrays(np.arange(10), 4).plan(np.random.default_rng(0))
    streamed = jt.data.arrays(np.arange(10), 4, resident=False).batches(np.random.default_rng(0))
    assert [batch.take(np.arange(batch.rows)).tolist() for batch in streamed] == [
        row[real > 0].tolist() for row, real in zip(indices, weights, strict=True)
    ]


def test_lists_of_numbers_are_arrays():
    assert jt.data.arrays({"x": [[1, 2], [3, 4], [5, 6]], "y": [1, 2, 3]}, 2).steps == 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": np.ones(3), "y": np.ones(4)}, r"\['x'\] has 3, \['y'\] has 4"),
        ({"x": np.ones((0, 2))}, "no rows"),
        ({"x": np.array(["a"])}, "only numbers"),
        ({"x": 1.0}, "scalar"),
        ({"x": np.array([2**40])}, "wrap"),
    ],
)
def test_bad_arrays_are_named(data, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        jt.data.arrays(data, 2)
