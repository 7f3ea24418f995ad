"""Tables without a row for a time without a sale, and tables with other gaps."""

import numpy as np
import pandas as pd
import pytest
from series import QUICK

import jaxtrain as jt
from jaxtrain.forecast import DataOptions, SlowSellers, long_frame, read_panel
from jaxtrain.forecast._io import _streaming
from jaxtrain.forecast._io._following import read_following
from jaxtrain.forecast._io._read import describe
from jaxtrain.forecast._predict._totals import GRID, ErrorModel
from jaxtrain.zoo import normal_scores

NAIVE = QUICK | {"model": "seasonal-naive", "epochs": 1, "horizon": 7, "refit": False}
DAYS = pd.date_range("2024-01-01", periods=140)
RNG = np.random.default_rng(0)


def sales(seed=0, **rates):
    """Every day of every item. Each sells on the first, so that its export starts there too."""
    rng, frames = np.random.default_rng(seed), []
    for name, rate in rates.items():
        sold = np.append(1.0 + int(rate), rng.poisson(rate, len(DAYS) - 1))
        frames.append(pd.DataFrame({"unique_id": name, "ds": DAYS, "y": sold}))
    return pd.concat(frames, ignore_index=True)


def export(frame):
    return frame[frame["y"] != 0]


def with_holes(frame, share=0.2):
    return frame[np.random.default_rng(1).random(len(frame)) > share]


SHOP = sales(milk=12, capers=0.3, saffron=0.05, tea=1.5)
HISTORY, ACTUALS = SHOP[SHOP["ds"] < DAYS[-7]], SHOP[SHOP["ds"] >= DAYS[-7]]
RETURNS = SHOP.assign(y=np.where(SHOP.index % 61 == 60, -1, SHOP["y"]))
WEIGHED = SHOP.assign(y=SHOP["y"] * np.where(SHOP["unique_id"] == "tea", RNG.random(len(SHOP)), 1))
SHUT = SHOP.assign(y=SHOP["y"] * ~SHOP["ds"].isin(DAYS[[30, 31, 90]]))
STARS = np.repeat([1.5, 2, 3, 4.5], len(DAYS))
RATINGS = SHOP.assign(y=np.random.default_rng(3).normal(STARS, 1.2).round().clip(1, 5))


@pytest.mark.parametrize("whole", [SHOP, RETURNS, WEIGHED, SHUT, sales(a=0.4, b=0.5, c=0.6)])
def test_a_tills_export_is_read_as_the_table_with_its_zeros(whole):
    panel = read_panel(export(whole))
    np.testing.assert_array_equal(panel.values, whole["y"])
    assert "--absent zero" in describe(panel)


@pytest.mark.parametrize(
    "whole",
    [
        SHOP,
        sales(a=500, b=40),
        SHOP.assign(y=RNG.gamma(1, 2, len(SHOP))),
        SHOP.assign(y=RNG.choice([-2, -1, 1, 2], len(SHOP))),
        SHOP.assign(y=1),
    ],
    ids=["zeros", "high", "fractions", "negative", "constant"],
)
def test_other_tables_gaps_are_missing(whole):
    rows = with_holes(whole)
    values = read_panel(rows).values
    assert np.isnan(values).any() and (~np.isnan(values)).sum() == len(rows)


@pytest.mark.parametrize(
    "rows",
    [
        export(sales(a=0.3)),
        export(sales(a=0.3)).drop(columns="unique_id"),
        export(SHOP).assign(y=lambda x: 2.49 * x["y"]),
        with_holes(SHOP.assign(y=RNG.integers(1, 6, len(SHOP)))),
        RATINGS[np.random.default_rng(2).random(len(SHOP)) < STARS / 5],
    ],
    ids=["one item", "no id", "takings", "ratings", "ratings that are rarer if low"],
)
def test_a_table_that_may_be_either_is_refused_until_the_flag_settles_it(rows):
    with pytest.raises(jt.JaxtrainError, match=r"row \d+.*--absent zero.*--absent missing"):
        jt.forecast.read(rows)
    zeros, gaps = (jt.forecast.read(rows, absent=x).values for x in ("zero", "missing"))
    assert (zeros != 0).sum() == (~np.isnan(gaps)).sum() == len(rows) < len(gaps)
    assert not np.isnan(zeros).any()


def test_zeros_run_from_an_items_first_sale_to_the_last_date_and_leave_empty_cells():
    rows = pd.DataFrame({"unique_id": [*"aaab"], "ds": DAYS[[0, 1, 4, 2]], "y": [3, None, 5, 1]})
    panel = jt.forecast.read(rows, absent="zero")
    np.testing.assert_array_equal(panel.series(0), [3, np.nan, 0, 0, 5])
    np.testing.assert_array_equal(panel.series(1), [1, 0, 0])


def test_a_slow_items_dates_are_days_though_most_often_a_week_apart():
    days = DAYS[np.cumsum([0, 7, 7, 7, 3, 12, 5, 9, 20, 2])]
    rows = pd.DataFrame({"ds": days, "y": 1})
    assert read_panel(rows, DataOptions(absent="zero")).clock.freq == "D"
    assert read_panel(rows, remembered=read_panel(export(SHOP)).schema).clock.freq == "D"


def test_a_day_without_a_sale_has_the_last_price_and_that_days_weather():
    day = (SHOP["ds"] - DAYS[0]).dt.days
    whole = SHOP.assign(price=SHOP["unique_id"].str.len() + (day >= 70), heat=np.sin(day))
    frame = long_frame(jt.forecast.read(export(whole), known=["price", "heat"], target="y"))
    np.testing.assert_allclose(frame["heat"], whole["heat"])
    last_seen = whole["price"].where(whole["y"] > 0).ffill()
    np.testing.assert_allclose(frame["price"], last_seen)


def test_the_actuals_of_an_item_that_did_not_sell_have_its_last_covariates():
    rows = pd.DataFrame(
        {"unique_id": [*"abaa"], "ds": DAYS[[0, 0, 1, 3]], "y": 1, "deal": [*"xyxz"]}
    )
    history = jt.forecast.read(rows[:3], known="deal", absent="zero")
    frame = long_frame(read_following(rows[3:], history, want="target"))
    assert (frame["y"].tolist(), frame["deal"].tolist()) == ([0, 1, 0, 0], [*"xzyy"])


@pytest.fixture(scope="module")
def till(tmp_path_factory):
    folder = tmp_path_factory.mktemp("till")
    jt.forecast.train(export(HISTORY), workdir=folder, **NAIVE)
    return jt.forecast.load(folder)


def test_a_run_remembers_the_zeros_where_a_table_could_not_show_them(till):
    few = HISTORY[HISTORY["unique_id"].isin(["milk", "saffron"])]
    forecast = till.predict(export(few))
    pd.testing.assert_frame_equal(forecast, till.predict(few))
    assert forecast["ds"].tolist() == 2 * DAYS[-7:].tolist()


def test_scores_count_the_days_without_a_sale(till):
    forecast = till.predict(HISTORY)
    expected = np.abs(forecast["forecast"].to_numpy() - ACTUALS["y"]).mean()
    for scores in (
        till.test(export(HISTORY), export(ACTUALS)),
        jt.forecast.score(forecast, export(SHOP)),
    ):
        assert (scores["points"], scores["mae"]) == (28, pytest.approx(expected))
    assert till.backtest(export(SHOP), windows=1)["y"].tolist() == ACTUALS["y"].tolist()


def test_a_run_that_saw_no_gaps_judges_the_first_table_that_has_some(caplog):
    schema = read_panel(SHOP).schema
    np.testing.assert_array_equal(read_panel(export(SHOP), remembered=schema).values, SHOP["y"])
    assert "no rows for its zeros" in caplog.text


def test_validation_data_and_an_update_have_their_zeros(till):
    seen = []
    options = NAIVE | {"evaluate": lambda frame: seen.append(frame) or {}}
    jt.forecast.train(export(HISTORY), valid=export(ACTUALS), load=till.run.workdir, **options)
    found, expected = (x.sort_values(["unique_id", "ds"])["y"].tolist() for x in (seen[0], ACTUALS))
    assert found == expected


def test_an_export_that_is_read_in_pieces_has_zeros_up_to_its_last_date(tmp_path, monkeypatch):
    monkeypatch.setattr(_streaming, "_CELLS_IN_A_PIECE", 100)
    export(SHOP).to_parquet(tmp_path / "till.parquet", index=False)
    panels = list(_streaming.read_in_pieces(tmp_path / "till.parquet", DataOptions(absent="zero")))
    found = pd.concat(map(long_frame, panels)).sort_values(["unique_id", "ds"])
    assert len(panels) > 1
    assert found["y"].tolist() == SHOP.sort_values(["unique_id", "ds"])["y"].tolist()


def with_history_of(values):
    """Return the quantiles that a network's forecasts of -1 become."""
    panel = jt.forecast.read({"a": values})
    origins = jt.forecast.Origins(np.array([0]), panel.lengths)
    transform = SlowSellers(season=7, share=1)
    *_, undo = transform.apply_to_windows(panel, origins, lambda _: normal_scores(GRID))
    return undo(np.full((1, 1, len(GRID)), -1.0))


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.4])
def test_a_slow_sellers_mean_is_near_its_rate(rate):
    means = [
        ErrorModel().mean(with_history_of(np.random.default_rng(seed).poisson(rate, 300)))
        for seed in range(20)
    ]
    assert np.mean(means) == pytest.approx(rate, rel=0.15)


@pytest.mark.parametrize(
    "values", [[0] * 6 + [3], [0] * 14 + [5] * 10, [1, 2, 0]], ids=["weekly", "daylight", "quick"]
)
def test_sales_that_have_a_pattern_or_are_frequent_are_left_to_the_network(values):
    assert (with_history_of(np.tile(values, 20)) == -1).all()


def test_the_history_counts_less_as_a_network_has_more_rare_sales_to_learn_from():
    panels = (jt.forecast.read(np.tile([0, 0, 1], count)) for count in (50, 2500, 6000))
    assert [SlowSellers(7).fit(panel).share for panel in panels] == [0.99, 0.5, 0]
