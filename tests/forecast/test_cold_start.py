"""Items that are in the plan and have no history, and plans that would leave an item out."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from series import MIXER, QUICK, split, weekly_sales

import jaxtrain as jt

LEVELS = {"tea": 10, "milk": 1000}
DAYS = pd.date_range("2024-01-01", periods=67)


def shop(items, seed=0):
    """Items of two kinds, whose own levels lie around that of their kind."""
    rng, frames = np.random.default_rng(seed), []
    for name in items:
        kind = name.rstrip("0123456789")
        y = LEVELS[kind] * rng.lognormal(0, 0.3) * rng.lognormal(0, 0.03, len(DAYS))
        frames.append(pd.DataFrame({"unique_id": name, "ds": DAYS, "y": y, "kind": kind}))
    return pd.concat(frames, ignore_index=True)


def names(numbers):
    return [f"{kind}{number}" for kind in LEVELS for number in numbers]


HISTORY, AHEAD = split(shop(names(range(12))), 7)
_, NEW = split(shop(names(range(100, 130)), seed=1), 7)
PLAN = pd.concat([AHEAD, NEW]).drop(columns="y")


class Demand:
    """A predictor whose series sell as they last did, over the price ahead."""

    horizon, has_samples = 7, False

    def quantiles(self, panel, origins, levels, paths=1, seed=0):
        prices = panel.with_values(panel.known["price"].values).ahead(origins, 7)
        values = panel.last_values(origins)[:, None] / prices
        return np.repeat(values[..., None], len(levels), axis=2)


@pytest.fixture(scope="module")
def naive():
    options = QUICK | {"model": "seasonal-naive", "epochs": 1, "refit": False}
    return jt.forecast.train(HISTORY, horizon=7, **options)


def of_new(frame):
    return frame[frame["unique_id"].isin(NEW["unique_id"])].reset_index(drop=True)


@pytest.mark.parametrize("total", [1, 7])
def test_new_items_are_forecast_like_their_kind_with_honest_intervals(naive, total, caplog):
    frame = naive.predict(HISTORY, future=PLAN, static="kind", total=total)
    new, y = of_new(frame), NEW["y"].to_numpy().reshape(-1, total).sum(1)
    assert new["ds"].tolist() == NEW["ds"][total - 1 :: total].tolist()
    np.testing.assert_allclose(new["forecast"], total * NEW["kind"].map(LEVELS)[::total], rtol=0.25)
    assert 0.65 < ((new["q0.1"] < y) & (y < new["q0.9"])).mean() < 0.95
    pd.testing.assert_frame_equal(frame[: -len(new)], naive.predict(HISTORY, total=total))
    assert "60 series have no history" in caplog.text


def test_without_static_columns_a_new_item_may_be_like_any(naive):
    new = of_new(naive.predict(HISTORY, future=PLAN))
    assert (new["q0.2"] < 20).all() and (new["q0.8"] > 500).all()


def test_a_row_with_an_empty_target_describes_a_new_item(naive):
    row = pd.DataFrame({"unique_id": ["milk100"], "ds": DAYS[3], "kind": "milk"})
    from_row = of_new(naive.predict(pd.concat([HISTORY, row]), static="kind"))
    from_plan = of_new(naive.predict(HISTORY, future=PLAN, static="kind"))
    own = from_plan[from_plan["unique_id"] == "milk100"].reset_index(drop=True)
    pd.testing.assert_frame_equal(from_row, own)


def test_a_number_finds_the_nearest_items(naive):
    history, plan = (x.assign(size=x["kind"].map(LEVELS)) for x in (HISTORY, PLAN))
    new = of_new(naive.predict(history, future=plan, static="size"))
    np.testing.assert_allclose(new["forecast"], NEW["kind"].map(LEVELS), rtol=0.25)


def test_a_new_item_has_paths_scores_and_a_plot(naive):
    given = {"future": PLAN[: len(AHEAD) + 7], "static": "kind"}
    frame = of_new(naive.predict(HISTORY, mean=True, **given))
    paths = of_new(naive.sample(HISTORY, 500, **given)).iloc[:, 2:]
    np.testing.assert_allclose(paths.mean(axis=1), frame["mean"], rtol=0.05)
    scores = naive.test(HISTORY, pd.concat([AHEAD, NEW[:7]]), **given).per_series.iloc[-1]
    assert scores["mae"] == pytest.approx(abs(frame["forecast"] - NEW["y"][:7].values).mean())
    (axes,) = naive.plot(HISTORY, series="tea100", **given).axes
    (median,) = (line for line in axes.lines if line.get_label() == "median")
    np.testing.assert_allclose(median.get_ydata(), frame["forecast"])


def test_a_new_items_price_counts_relative_to_its_own_list_price(naive):
    priced = dataclasses.replace(naive, predictor=Demand())
    plan = PLAN[: len(AHEAD) + 7].assign(price=[1] * len(AHEAD) + [5, 4, 6.25, 5, 5, 5, 10])
    frame = priced.predict(HISTORY.assign(price=1), future=plan, static="kind", known="price")
    forecast = of_new(frame)["forecast"]
    np.testing.assert_allclose(forecast[0] / forecast, [1, 0.8, 1.25, 1, 1, 1, 2])
    unpriced = naive.predict(HISTORY.assign(price=1), future=plan, static="kind", known="price")
    assert forecast[0] == pytest.approx(of_new(unpriced)["forecast"][0], rel=0.3)


def test_a_multivariate_network_forecasts_a_new_item_that_has_no_slot():
    history, ahead = split(weekly_sales("abcd"), 7)
    history = history[history["unique_id"] != "d"]
    frame = jt.forecast.train(history, **MIXER).predict(history, future=ahead.drop(columns="y"))
    old, new = frame["forecast"][:21].to_numpy().reshape(3, 7), frame["forecast"][21:]
    assert ((old.min(0) < new) & (new < old.max(0))).all()


def test_a_total_that_a_plan_lacks_a_step_of_is_an_error_that_names_the_item(naive):
    with pytest.raises(jt.JaxtrainError, match="needs 7, but 'tea0' has 6"):
        naive.predict(HISTORY, future=PLAN.reset_index(drop=True).drop(2), total=7)


def test_an_item_without_actuals_is_named(naive, caplog):
    assert naive.test(HISTORY, AHEAD[7:])["series"] == 23
    assert "not scored: tea0" in caplog.text
