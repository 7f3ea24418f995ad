"""The forecasts that training draws for TensorBoard."""

import numpy as np
import pytest
from events import logged
from series import LINEAR, MIXER, weekly_sales

import jaxtrain as jt
from jaxtrain.forecast._train import _pictures

BLUE, ORANGE, GREY = (65, 105, 225), (255, 140, 0), (105, 105, 105)


def forecasts_in(workdir):
    return {tag: x for tag, x in logged(workdir).items() if tag.startswith("forecast/")}


def test_a_few_forecasts_are_drawn_and_neither_that_nor_watching_changes_the_run(tmp_path):
    options = LINEAR | {"ema": 0.9, "epochs": 5, "steps_per_epoch": 2, "quit": "fixed"}
    plain = jt.forecast.train(weekly_sales(), **options)
    stored = jt.forecast.train(weekly_sales(), workdir=tmp_path, watch=True, **options)
    assert stored.run.history == plain.run.history
    assert stored.predict(weekly_sales()).equals(plain.predict(weekly_sales()))
    drawn = forecasts_in(tmp_path)
    assert [list(steps) for steps in drawn.values()] == [[2, 4, 10]] * 4
    assert {tag.split()[0] for tag in drawn} == {"forecast/a", "forecast/b", "forecast/c"}
    assert any(tag.startswith("update_norm/") for tag in logged(tmp_path))
    assert '"watch"' not in (tmp_path / "run.json").read_text()


def test_a_groups_few_windows_are_drawn_as_when_all_are_forecast(tmp_path):
    sales = weekly_sales(names="abcdef")
    sales["store"] = np.where(sales["unique_id"] < "d", "north", "south")
    sales["item"] = sales["unique_id"].map(dict(zip("abcdef", "xyzxyz", strict=True)))
    options = MIXER | {"static": ["store", "item"], "together": "store", "epochs": 1}
    jt.forecast.train(sales, workdir=tmp_path / "few", **options)
    jt.forecast.train(sales, workdir=tmp_path / "all", monitor="val_mase", **options)
    few, every = forecasts_in(tmp_path / "few"), forecasts_in(tmp_path / "all")
    assert len(few) == 4
    np.testing.assert_equal(few, every)


@pytest.mark.filterwarnings("error")
def test_a_picture_has_the_history_then_the_actuals_and_the_median_even_with_gaps():
    def rows_of(colour, forecast):
        history, actuals = np.array([0, 0, np.nan, 0]), np.array([10, 10.0])
        pixels = np.asarray(_pictures._draw(history, actuals, np.full((2, 3), forecast)))
        return np.nonzero((pixels[:, 60:] == colour).all(-1))[0]

    top, middle, bottom = (rows_of(colour, 5.0).mean() for colour in (ORANGE, BLUE, GREY))
    assert top < bottom and middle == pytest.approx((top + bottom) / 2, abs=1)
    assert not len(rows_of(BLUE, np.nan)) and not len(rows_of(BLUE, 1e300))
