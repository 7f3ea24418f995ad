import shutil

import numpy as np
import pandas as pd
import pytest
from series import DECILES, LINEAR, QUICK, split, weekly_sales, with_promotions

import jaxtrain as jt

HISTORY, ACTUALS = split(weekly_sales(), 7)
PROMOTED, PROMOTED_ACTUALS = split(with_promotions(weekly_sales()), 7)
COVARIATES = {"known": "promo", "past": "visits", "static": "region"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return jt.forecast.train(HISTORY, horizon=7, workdir=tmp_path_factory.mktemp("run"), **QUICK)


@pytest.fixture(scope="module")
def promoted():
    options = QUICK | COVARIATES | {"epochs": 8, "steps_per_epoch": 30}
    return jt.forecast.train(PROMOTED, horizon=7, **options)


def test_the_default_beats_seasonal_naive_with_hardly_any_training(plain):
    scores = plain.test(HISTORY, ACTUALS)
    assert scores["mae"] < scores["seasonal_naive"]["mae"] < 1
    assert list(scores.per_series["unique_id"]) == ["a", "b", "c"]


def test_a_forecast_has_a_row_a_step_and_ordered_deciles(plain):
    frame = plain.predict(HISTORY)
    assert list(frame.columns) == ["unique_id", "ds", "forecast", *DECILES]
    assert list(frame["unique_id"]) == list(ACTUALS["unique_id"])
    assert list(frame["ds"]) == list(ACTUALS["ds"])
    assert (frame["forecast"] == frame["q0.5"]).all()
    assert (np.diff(frame[DECILES]) > 0).all()


def test_any_quantiles_can_be_asked_for(plain):
    frame, deciles = plain.predict(HISTORY, quantiles=[0.995, 0.15]), plain.predict(HISTORY)
    assert list(frame.columns[2:]) == ["forecast", "q0.15", "q0.995"]
    assert frame["q0.15"].between(deciles["q0.1"], deciles["q0.2"]).all()
    with pytest.raises(ValueError, match="between 0 and 1"):
        plain.predict(HISTORY, quantiles=[90])


def test_a_moved_run_gives_the_same_forecast_on_other_devices(plain, tmp_path):
    loaded = jt.forecast.load(shutil.copytree(plain.run.workdir, tmp_path / "moved"))
    pd.testing.assert_frame_equal(loaded.predict(HISTORY), plain.predict(HISTORY), rtol=1e-5)
    assert loaded.refit_run.history == plain.refit_run.history


def test_a_forecast_does_not_depend_on_the_order_of_rows_or_on_other_series(plain):
    alone = plain.predict(HISTORY[HISTORY["unique_id"] == "b"].sample(frac=1, random_state=0))
    np.testing.assert_allclose(alone[DECILES], plain.predict(HISTORY)[DECILES][7:14], rtol=1e-6)


@pytest.mark.parametrize(("shift", "factor"), [(1e9, 1), (1e12, 1), (0, 1e25), (0, 1e-25)])
def test_values_of_any_size_keep_their_precision(shift, factor):
    history, actuals = (x.assign(y=shift + factor * x["y"]) for x in (HISTORY, ACTUALS))
    scores = jt.forecast.train(history, horizon=7, **QUICK).test(history, actuals)
    assert scores["mae"] < 0.6 * factor


def test_unseen_short_constant_and_gappy_series_are_forecast(plain, caplog):
    new = weekly_sales(
        ["gappy", "short", "one", "flat", "zero", "stale", "empty"], days=100, seed=1
    )
    name, day = new["unique_id"], new.groupby("unique_id").cumcount()
    new.loc[name == "flat", "y"], new.loc[name == "zero", "y"] = 7.25, 0
    new.loc[(name == "empty") | ((name == "stale") & (day > 9)), "y"] = np.nan
    gone = (name == "gappy") & (day % 5 == 2) | (name == "short") & (day > 2)
    frame = plain.predict(new[~(gone | (name == "one") & (day > 0))]).set_index("unique_id")
    assert (frame.loc["flat", DECILES] == 7.25).all(axis=None)
    assert (frame.loc["zero", DECILES] == 0).all(axis=None)
    assert frame.loc[["short", "one", "stale"], "forecast"].between(20, 130).all()
    last_week = new[name == "gappy"]["y"][-7:]
    np.testing.assert_allclose(frame.loc["gappy", "forecast"], last_week, atol=3)
    assert frame.loc["empty", "forecast"].between(7, 130).all()
    assert "no history: empty" in caplog.text


@pytest.mark.parametrize("value", [0.0, 5.0])
def test_data_that_never_changes_trains(value):
    data = HISTORY.assign(y=value)
    assert (jt.forecast.train(data, **LINEAR).predict(data)[DECILES] == value).all(axis=None)


def test_data_that_is_never_negative_gets_no_negative_forecast(plain):
    sparse = HISTORY.assign(y=np.random.default_rng(0).poisson(0.3, len(HISTORY)))
    assert plain.predict(sparse, quantiles=[0.001])["q0.001"].min() == 0
    assert plain.predict(sparse.assign(y=sparse["y"] - 1))["forecast"].max() < 0


def test_known_covariates_are_learnt(promoted):
    scores = promoted.test(PROMOTED, PROMOTED_ACTUALS)
    assert scores["mae"] < scores["seasonal_naive"]["mae"] / 3


def test_future_covariates_come_from_a_frame_or_from_rows_without_a_target(promoted):
    given = promoted.predict(PROMOTED, future=PROMOTED_ACTUALS[["unique_id", "ds", "promo"]])
    appended = pd.concat([PROMOTED, PROMOTED_ACTUALS.assign(y=np.nan, visits=np.nan)])
    pd.testing.assert_frame_equal(promoted.predict(appended), given)


def test_missing_future_covariates_are_named(promoted):
    with pytest.raises(jt.JaxtrainError, match=r"promo.*--future"):
        promoted.predict(PROMOTED)
    with pytest.raises(jt.JaxtrainError, match=r"series 'c'.*'promo' for 2024-04-29"):
        promoted.predict(PROMOTED, future=PROMOTED_ACTUALS[:-1])


def test_category_codes_are_those_of_training_and_unseen_ones_are_reported(promoted, caplog):
    whole = promoted.predict(PROMOTED, future=PROMOTED_ACTUALS)
    south = PROMOTED[PROMOTED["unique_id"] == "c"]
    alone = promoted.predict(south, future=PROMOTED_ACTUALS[-7:])
    np.testing.assert_allclose(alone["forecast"], whole["forecast"][-7:], rtol=1e-6)
    assert "unseen" not in caplog.text
    moved = promoted.predict(south.assign(region="east"), future=PROMOTED_ACTUALS[-7:])
    assert np.isfinite(moved["forecast"]).all()
    assert "region='east'" in caplog.text


def test_a_plot_shows_history_bands_median_and_actuals(plain, tmp_path):
    figure = plain.plot(HISTORY, ACTUALS, series=["c"], file=tmp_path / "plots/c.png")
    (axes,) = figure.axes
    lines = {line.get_label(): line.get_ydata() for line in axes.lines}
    np.testing.assert_allclose(lines["actual"], ACTUALS["y"][-7:])
    np.testing.assert_allclose(lines["median"], plain.predict(HISTORY)["forecast"][-7:], rtol=1e-6)
    assert (lines["history"][-1], len(axes.collections)) == (HISTORY["y"].iloc[-1], 3)
    assert (tmp_path / "plots/c.png").read_bytes().startswith(b"\x89PNG")
