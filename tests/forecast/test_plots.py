import pytest

from jaxtrain import JaxtrainError
from jaxtrain.forecast._io._read import read_panel
from jaxtrain.forecast._predict._plots import choose_series


def test_series_are_chosen_by_name_or_by_a_numeric_id():
    panel = read_panel({"5": [1, 2], "12": [3, 4]})
    assert [list(choose_series(panel, x)) for x in (12, "12", [12, 5])] == [[1], [1], [1, 0]]
    with pytest.raises(JaxtrainError, match="series is empty"):
        choose_series(panel, [])
