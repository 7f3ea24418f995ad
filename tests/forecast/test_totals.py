"""Means, totals, sample paths and new items' bands."""

from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest
from series import LINEAR, split, weekly_sales

import jaxtrain as jt
from jaxtrain.forecast._predict._errors import learn_errors
from jaxtrain.forecast._predict._totals import GRID, ErrorModel, kinds_of
from jaxtrain.forecast._transforms._support import Support

HISTORY, ACTUALS = split(weekly_sales(), 7)
SCORES = np.array([NormalDist().inv_cdf(level) for level in GRID])
Z = NormalDist().inv_cdf(0.9)


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory):
    return jt.forecast.train(HISTORY, workdir=tmp_path_factory.mktemp("run"), **LINEAR)


def test_the_mean_of_a_skewed_forecast_is_not_its_median():
    assert ErrorModel().mean(np.exp(SCORES / 2)) == pytest.approx(np.exp(1 / 8), rel=0.01)


@pytest.mark.parametrize(
    ("errors", "deviations", "of_the_sum"),
    [
        pytest.param(lambda x: x, np.ones(8), 8**0.5, id="independent"),
        pytest.param(lambda x: x.cumsum(1), np.arange(1, 9) ** 0.5, 204**0.5, id="a random walk"),
        pytest.param(lambda x: x[:, :1].repeat(8, 1), np.ones(8), 8, id="all alike"),
    ],
)
def test_a_totals_band_follows_how_errors_went_together(errors, deviations, of_the_sum):
    actuals = 100 + errors(np.random.default_rng(0).normal(size=(2000, 8)))
    forecasts = np.broadcast_to(100 + deviations[:, None] * SCORES, (2000, 8, len(GRID)))
    learnt = learn_errors(forecasts, actuals, 2000, "other")
    band = learnt.totals(forecasts[:1], 8, [0.1, 0.5, 0.9], seed=0)[0, 0] - 800
    np.testing.assert_allclose(band, [-Z * of_the_sum, 0, Z * of_the_sum], rtol=0.07, atol=0.1)
    paths = learnt.paths(forecasts[0], np.random.default_rng(1), 4000)
    assert paths.sum(1).std() == pytest.approx(of_the_sum, rel=0.1)


def test_a_forecast_of_small_fractions_becomes_rare_sales_with_the_same_mean():
    forecasts = np.broadcast_to(0.6 + 0.1 * SCORES, (1, 7, len(GRID)))
    errors = ErrorModel(shares=(1, 0, 0, 0, 0, 0), stretches=(1, 0.8))
    paths = errors.paths(forecasts[0], np.random.default_rng(0), 4000, smallest=6)
    assert set(paths.ravel()) == {0, 6} and paths.mean() == pytest.approx(0.6, rel=0.05)
    assert (paths.sum(1) == 0).mean() == pytest.approx(0.9**7, abs=0.03)
    assert errors.totals(forecasts, 7, [0.1, 0.6], 0, smallest=6).tolist() == [[[0, 6]]]


@pytest.mark.parametrize(("spread", "expected"), [(0, [0, 3, 5]), (1, [0, 2, 7])])
def test_slow_sellers_totals_are_wider_if_their_rates_are_in_doubt(spread, expected):
    """Sums of 14 days at 0.2 are Poisson counts, or geometric ones if the rate is exponential."""
    rng = np.random.default_rng(0)
    actuals = rng.poisson(0.2 * rng.exponential(size=(1000, 1)) ** spread, (1000, 14)) * 1.0
    forecasts = np.broadcast_to(np.quantile(actuals, GRID), (1000, 14, len(GRID)))
    learnt = learn_errors(forecasts, actuals, 1000, "intermittent", np.ones(1000))
    found = learnt.totals(forecasts[:1], 14, [0.03, 0.5, 0.9], 0, smallest=1)[0, 0]
    np.testing.assert_allclose(found, expected, rtol=0.2)


def test_means_and_totals_of_intermittent_demand_are_right_though_its_median_is_zero():
    rng = np.random.default_rng(0)
    demand = (rng.random((134, 300)) < 0.2) * (1 + rng.poisson(2, (134, 300)))
    history, actuals = demand[:-14], demand[-14:]
    options = LINEAR | {"horizon": 14, "epochs": 10, "steps_per_epoch": 30, "batch_size": 64}
    trained = jt.forecast.train(history, **options | {"lr": 0.01})
    steps = trained.predict(history, mean=True)
    assert steps["forecast"].mean() < 0.2 and steps["mean"].mean() == pytest.approx(0.6, rel=0.1)
    scores = trained.test(history, actuals, total=14)
    assert scores["bias"] == pytest.approx(steps["mean"].sum() / actuals.sum() - 1)
    assert 0.72 < scores["coverage"] < 0.88 and scores["points"] == 300


def test_a_total_is_dated_by_its_last_step_and_its_mean_is_the_sum(forecaster, caplog):
    steps, totals = (forecaster.predict(HISTORY, mean=True, total=n) for n in (None, 3))
    assert list(totals.columns) == list(steps.columns)
    assert totals["ds"].dt.strftime("%m-%d").tolist() == ["04-25", "04-28"] * 3
    sums = steps["mean"].to_numpy().reshape(3, 7)[:, :6].reshape(6, 3).sum(1)
    np.testing.assert_allclose(totals["mean"], sums)
    assert "The last 1 of the 7 steps" in caplog.text


def test_a_loaded_run_gives_the_same_totals(forecaster):
    loaded = jt.forecast.load(forecaster.run.workdir)
    pd.testing.assert_frame_equal(*(x.predict(HISTORY, total=7) for x in (loaded, forecaster)))


@pytest.mark.parametrize(("total", "message"), [(8, "horizon is only 7"), (0, "total")])
def test_a_total_must_fit_in_the_horizon(forecaster, total, message):
    with pytest.raises(ValueError, match=message):
        forecaster.predict(HISTORY, total=total)


def test_a_backtests_totals_have_the_actual_sums(forecaster):
    sales = pd.concat([HISTORY, ACTUALS])
    frame = forecaster.backtest(sales, windows=1, total=7, mean=True)
    np.testing.assert_allclose(frame["y"], ACTUALS.groupby("unique_id")["y"].sum())
    tested = forecaster.test(HISTORY, ACTUALS, total=7)
    scores = jt.forecast.score(frame, sales, total=7)
    assert (scores["wql"], scores["bias"]) == pytest.approx((tested["wql"], tested["bias"]))


def test_the_quantile_heads_paths_have_its_quantiles(forecaster):
    paths = forecaster.sample(HISTORY, 2000).filter(like="path").to_numpy()
    bands = forecaster.predict(HISTORY)
    for column, share in {"q0.1": 0.1, "forecast": 0.5, "q0.9": 0.9}.items():
        assert (paths < bands[[column]].to_numpy()).mean() == pytest.approx(share, abs=0.02)


def test_new_items_borrow_a_band_and_a_long_constant_does_not(forecaster):
    new = {"one": [70.0], "equal": [70.0] * 5, "unsold": [0.0] * 5, "constant": [70.0] * 100}
    frames = [
        pd.DataFrame(
            {"unique_id": name, "ds": pd.date_range(end="2024-04-22", periods=len(y)), "y": y}
        )
        for name, y in new.items()
    ]
    first = forecaster.predict(pd.concat(frames)).groupby("unique_id").first()
    widths = first["q0.9"] - first["q0.1"]
    change = HISTORY.groupby("unique_id")["y"].diff().abs().mean()
    assert 6 * change > widths["one"] > widths["equal"] > change
    assert first.loc["unsold", "q0.1"] == 0 < widths["unsold"] < widths["equal"]
    assert widths["constant"] == 0 and first.loc["one", "forecast"] == 70


SMALL = {"deepar": {"width": 4}, "blend": {"width": 4}}


@pytest.mark.parametrize("model", ["blend", "deepar", "chronos-2", "series:Linear+seasonal-naive"])
def test_each_kind_of_network_has_means_totals_holidays_and_updates(model, tiny_chronos, tmp_path):
    options = LINEAR | {"model": model, "model_options": SMALL.get(model, {}), "holidays": "US"}
    if model == "chronos-2":
        options = tiny_chronos | {"horizon": 7, "holidays": "US"}
    jt.forecast.train(HISTORY, workdir=tmp_path, **options)
    sales = pd.concat([HISTORY, ACTUALS])
    quick = {x: options[x] for x in ("devices", "steps_per_epoch", "refit") if x in options}
    frame = jt.forecast.backtest(
        sales, load=tmp_path, windows=1, mean=True, total=7, progress=False, **quick
    )
    assert len(frame) == 3 and (frame["q0.1"] < frame["q0.9"]).all()
    np.testing.assert_allclose(frame["mean"], frame["y"], rtol=0.5)


def test_intermittent_means_are_scaled_for_the_refitted_model(tmp_path):
    """Demand halves in the validation steps, which only the refit learns from."""
    rng = np.random.default_rng(0)
    demand = 3.0 * (rng.random((84, 300)) < np.where(np.arange(84) < 70, 0.4, 0.2)[:, None])
    options = LINEAR | {"epochs": 6, "steps_per_epoch": 30, "lr": 0.02, "refit": True}
    jt.forecast.train(demand, validation=7, workdir=tmp_path, **options)
    frame = jt.forecast.load(tmp_path).backtest(demand, windows=1, mean=True, allow_learnt=True)
    assert frame["mean"].sum() == pytest.approx(frame["y"].sum(), rel=0.05)


def test_a_refund_leaves_the_shut_days_of_every_shop_at_zero():
    shop = np.tile([50.0, 60, 55, 70, 80, 90, 0], 20)
    frost = np.append([-1, 0], np.arange(1.0, 139))
    panel = jt.forecast.read({"shop": shop, "refunded": np.append(-20, shop), "frost": frost})
    origins = jt.forecast.Origins(np.arange(3), panel.lengths)
    undo = Support(exact_zeros=True).fit(panel).apply_to_windows(panel, origins, None).undo
    assert undo(np.tile([-2.0, 3], (3, 1, 1)))[:, 0].tolist() == [[0, 0], [0, 0], [-2, 3]]


def test_a_slow_seller_with_a_return_is_still_one():
    sales = np.tile([0.0, 0, 1, 0, 2], 20)
    returned, flows = np.append(-1, sales), np.tile([0.0, 0, 1, -1, 2], 20)
    panel = jt.forecast.read({"sales": sales, "returned": returned, "flows": flows})
    origins = jt.forecast.Origins(np.arange(3), panel.lengths)
    assert kinds_of(panel, origins).tolist() == ["intermittent", "intermittent", "other"]
    undo = Support(exact_zeros=True).fit(panel).apply_to_windows(panel, origins, None).undo
    assert undo(np.tile([-0.1, 0.1], (3, 1, 1)))[:, 0].tolist() == [[0, 0], [0, 0], [-0.1, 0.1]]
