import numpy as np
import pytest

import jaxtrain as jt
from jaxtrain import JaxtrainError
from jaxtrain.forecast._io._read import read_panel
from jaxtrain.forecast._predict._plots import choose_series


def test_series_are_chosen_by_name_or_by_a_numeric_id():
    panel = read_panel({"5": [1, 2], "12": [3, 4]})
    assert [list(choose_series(panel, x)) for x in (12, "12", [12, 5])] == [[1], [1], [1, 0]]
    with pytest.raises(JaxtrainError, match="series is empty"):
        choose_series(panel, [])


def test_an_outlier_does_not_flatten_the_plot():
    sales = np.tile([10.0, 20.0, 30.0, 40.0], 16)
    options = {"season": 4, "model": "seasonal-naive", "epochs": 1, "progress": False}
    forecaster = jt.forecast.train(sales, horizon=4, **options)
    sales[-6] = 4006381
    assert 40 < forecaster.plot(sales).axes[0].get_ylim()[1] < 100
