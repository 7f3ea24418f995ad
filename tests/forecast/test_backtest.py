import numpy as np
import pandas as pd
import pytest
from series import DECILES, LINEAR, weekly_sales, with_promotions

import jaxtrain as jt

DATA = with_promotions(weekly_sales())
OPTIONS = LINEAR | {"known": "promo", "past": "visits", "static": "region", "refit": True}


def test_windows_count_back_from_the_end():
    frame = jt.forecast.backtest(DATA, windows=3, step=2, **OPTIONS)
    assert list(frame.columns) == ["unique_id", "ds", "cutoff", "y", "forecast", *DECILES]
    assert list(frame["cutoff"].unique()) == list(
        pd.date_range(end="2024-04-22", periods=3, freq="2D")
    )
    assert list((frame["ds"] - frame["cutoff"]).dt.days) == [*range(1, 8)] * 9
    joined = frame.merge(DATA, on=["unique_id", "ds"])
    assert len(joined) == 63 and (joined["y_x"] == joined["y_y"]).all()
    scores = jt.forecast.score(frame, DATA)
    assert scores["mae"] == pytest.approx((frame["y"] - frame["forecast"]).abs().mean())


@pytest.mark.parametrize("retrain", [False, True])
@pytest.mark.parametrize("window", [0, 1])
def test_values_after_a_cutoff_do_not_change_its_forecast(retrain, window):
    # One series ends sooner, and must not learn from what the others did after its cutoff.
    data = DATA[(DATA["unique_id"] != "b") | (DATA["ds"] < "2024-04-26")]
    before = jt.forecast.backtest(data, windows=2, retrain=retrain, **OPTIONS)
    cutoff = before["cutoff"].unique()[window]
    changed = data.copy()
    changed.loc[data["ds"] > cutoff, ["y", "visits"]] *= -1000
    after = jt.forecast.backtest(changed, windows=2, retrain=retrain, **OPTIONS)
    settled = before["cutoff"] <= cutoff
    np.testing.assert_array_equal(before[settled][DECILES], after[settled][DECILES])
    assert (before[~settled]["forecast"] != after[~settled]["forecast"]).all()


def test_undated_series_count_back_from_their_own_ends():
    data = {"long": np.arange(60.0) % 7, "short": np.arange(40.0) % 7}
    frame = jt.forecast.backtest(data, windows=1, **LINEAR)
    assert frame.groupby("unique_id")["cutoff"].first().to_dict() == {"long": 53, "short": 33}


def test_a_trained_model_backtests_as_it_predicts():
    forecaster = jt.forecast.train(DATA[DATA["ds"] <= "2024-04-15"], **OPTIONS)
    frame = forecaster.backtest(DATA, windows=2)
    last = forecaster.predict(DATA[DATA["ds"] <= "2024-04-22"], future=DATA)
    np.testing.assert_allclose(frame[frame["cutoff"] == "2024-04-22"][DECILES], last[DECILES], 1e-6)


def test_too_many_windows_are_refused():
    with pytest.raises(jt.JaxtrainError, match="20 windows take up 140 points"):
        jt.forecast.backtest(DATA, windows=20, **LINEAR)


def test_cutoffs_that_fall_between_the_series_are_skipped_or_refused():
    name, day = DATA["unique_id"], DATA["ds"]
    data = DATA[(name == "a") & (day <= "2024-04-20") | (name == "b") & (day > "2024-04-25")]
    frame = jt.forecast.backtest(data, windows=2, retrain=True, **OPTIONS)
    assert list(frame["cutoff"]) == [pd.Timestamp("2024-04-15")] * 7
    with pytest.raises(jt.JaxtrainError, match=r"no series has values both.*--cutoffs own"):
        jt.forecast.backtest(data, windows=1, **OPTIONS)
