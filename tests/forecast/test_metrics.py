import numpy as np
import pandas as pd
import pytest
from scipy import stats
from series import DECILES

import jaxtrain as jt


def forecasts(name, first, values, **columns):
    steps = range(first, first + len(values))
    return pd.DataFrame({"unique_id": name, "ds": steps, "forecast": values, **columns})


def test_point_metrics_match_a_hand_calculation():
    # The history changes by 2 a step. The errors are 1 and 4.
    scores = jt.forecast.score(forecasts("a", 4, [9, 6]), {"a": [2, 4, 6, 8, 10]})
    assert scores["mae"] == 2.5
    assert scores["mse"] == 8.5
    assert scores["rmse"] == pytest.approx(8.5**0.5)
    assert scores["mase"] == 1.25
    assert scores["nd"] == pytest.approx(5 / 18)
    assert scores["smape"] == pytest.approx(100 * (1 / 17 + 4 / 16))
    assert scores["pearson"] == pytest.approx(-1)
    assert scores["seasonal_naive"]["mae"] == 3
    assert np.isnan([scores["wql"], scores["msis"], scores["coverage"]]).all()


def test_quantile_metrics_match_a_hand_calculation():
    bands = {name: 6 + level for level, name in enumerate(DECILES)} | {"q0.025": 5, "q0.975": 15}
    scores = jt.forecast.score(forecasts("a", 3, [10, 10], **bands), {"a": [0, 2, 10, 20]})
    inside = 2 * (0.1 * 4 + 0.2 * 3 + 0.3 * 2 + 0.4 * 1)
    above = sum(level / 10 * (15 - level) for level in range(1, 10))
    assert scores["wql"] == pytest.approx(2 * (inside + above) / 9 / 30)
    assert scores["coverage"] == 0.5
    assert scores["msis"] == pytest.approx((10 + 10 + 40 * 5) / 2 / 2)


def test_a_forecast_between_two_steps_is_refused():
    days = pd.date_range("2024-03-01", periods=20)
    data = pd.DataFrame({"unique_id": "a", "ds": days, "y": np.arange(20.0)})
    noon = pd.DataFrame({"unique_id": "a", "ds": days[-2:] + pd.Timedelta("12h"), "forecast": 1})
    with pytest.raises(jt.JaxtrainError, match=r"2024-03-19 12:00:00, which is between two steps"):
        jt.forecast.score(noon, data)
    with pytest.raises(jt.JaxtrainError, match=r"3\.5, which is between two steps"):
        jt.forecast.score(forecasts("a", 3, [1]).assign(ds=3.5), {"a": [1, 2, 3, 4]})


def test_missing_actuals_are_left_out():
    y, guess = np.array([3, np.nan, 8, 4, np.nan, 7]), np.array([2.0, 99, 6, 5, -99, 9])
    scores = jt.forecast.score(forecasts("a", 3, guess), {"a": [1, 2, *y]})
    seen = ~np.isnan(y)
    assert scores["points"] == 4
    assert scores["mae"] == 1.5
    assert scores["pearson"] == pytest.approx(stats.pearsonr(y[seen], guess[seen]).statistic)


def test_series_without_a_mase_are_left_out_and_counted():
    frame = pd.concat([forecasts("flat", 4, [0, 0]), forecasts("rising", 4, [3, 3])])
    scores = jt.forecast.score(frame, {"flat": [0] * 5, "rising": [1, 2, 3, 4, 5]})
    assert (scores["mase"], scores["mase_undefined"], scores["series"]) == (1.5, 1, 2)
    assert list(scores.per_series["smape"]) == pytest.approx([0, 100 * (1 / 7 + 2 / 8)])
    assert "leave out 1 series" in repr(scores)


def test_seasonal_naive_reaches_back_past_a_gap():
    history = [1, 5, 2, 6, 3, np.nan]
    scores = jt.forecast.score(forecasts("a", 7, [0] * 3), {"a": [*history, 3, 6, 3]}, season=2)
    assert scores["seasonal_naive"]["mae"] == 0


def test_each_cutoff_has_the_mase_unit_of_its_own_history():
    frame = pd.concat([forecasts("a", 3, [0], cutoff=2), forecasts("a", 4, [0], cutoff=3)])
    assert jt.forecast.score(frame, {"a": [0, 1, 4, 8]})["mase"] == (4 / 1 + 8 / 2) / 2


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (forecasts("a", 3, []), "no rows"),
        (pd.concat([forecasts("a", 3, [0, 1]), forecasts("a", 4, [2])]), "two forecasts for 4"),
        (forecasts("a", 3, [0, 1]).assign(ds=[3, np.nan]), "'ds' is empty in row 1"),
        (forecasts("a", 3, [0, 1], cutoff=[np.nan, 2]), "'cutoff' is empty in row 0"),
        (forecasts("a", 3, [0, 1]).assign(ds=["3", "soon"]), "must hold whole numbers.*soon"),
        (forecasts("a", 3, [0, "many"]), "must be numbers.*many"),
    ],
)
def test_forecasts_that_cannot_be_scored_are_refused(frame, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        jt.forecast.score(frame, {"a": [0, 1, 4, 8]})


def test_a_forecast_far_past_the_data_is_left_out():
    frame = forecasts("a", 3, [1, 1]).assign(ds=[3, 10**15])
    scores = jt.forecast.score(frame, {"a": [0, 1, 4, 8]})
    assert (scores["points"], scores["mae"]) == (1, 3)


def test_seasonal_naive_has_its_published_scores_on_m4_hourly(real_data):
    train, test = (
        pd.read_csv(real_data / f"series/m4_hourly/Hourly-{part}.csv", index_col=0)
        for part in ("train", "test")
    )
    histories = {name: row.dropna().to_numpy() for name, row in train.iterrows()}
    frame = pd.concat(forecasts(n, len(x) + 1, np.tile(x[-24:], 2)) for n, x in histories.items())
    whole = {name: np.append(x, test.loc[name]) for name, x in histories.items()}
    scores = jt.forecast.score(frame, whole, season=24)
    for each in (scores, scores["seasonal_naive"]):
        assert round(each["smape"], 3) == 13.912
        assert round(each["mase"], 3) == 1.193
        assert round(each["nd"], 6) == 0.048309


def test_seasonal_naive_has_its_published_score_on_exchange_rates(real_data):
    rates = np.loadtxt(real_data / "series/exchange_rate/exchange_rate.txt.gz", delimiter=",")
    frame = pd.concat(
        forecasts(str(series), cutoff + 1, [0] * 30, cutoff=cutoff)
        for series in range(8)
        for cutoff in range(6071, 6221, 30)
    )
    assert round(jt.forecast.score(frame, rates, season=5)["seasonal_naive"]["nd"], 6) == 0.01075
