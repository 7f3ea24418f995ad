import numpy as np
import pandas as pd
import pytest
from series import LINEAR, split, weekly_sales

import jaxtrain as jt
from jaxtrain.forecast import read_panel
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._transforms._outliers import Outliers

SALES = weekly_sales()
NOISE = np.random.default_rng(0).normal(100, 3, 800)


@pytest.fixture(scope="module")
def forecaster():
    return jt.forecast.train(SALES, **LINEAR | {"epochs": 10, "lr": 0.03})


def with_values(values, changes):
    values = np.array(values, float)
    values[list(changes)] = list(changes.values())
    return values


def masked(values, **known):
    frame = pd.DataFrame({"ds": pd.date_range("2020-01-01", periods=len(values)), "y": values})
    panel = read_panel(frame.assign(**known), DataOptions(known=tuple(known)))
    return np.flatnonzero(np.isnan(Outliers(7).apply(panel)[0].values) & ~np.isnan(values)).tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {797: 1e6},
        {799: 1000},
        {0: -9999},
        {5: 1e4, 333: 99_999, 790: -999},
        {400: 5e3, 401: 5e3},
        dict.fromkeys([3, 40, 41, 155, 230, 301, 418, 477, 529, 590, 666, 702, 751, 795], 999_999),
        dict.fromkeys(range(780, 790), 9999),
    ],
)
def test_outliers_are_found_wherever_they_are(changes):
    assert masked(with_values(NOISE, changes)) == list(changes)


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(with_values(NOISE, {797: 2000, 798: 2010, 799: 1990}), id="a new level"),
        pytest.param(with_values(NOISE, {358: 2000, 724: 2200}), id="a yearly peak"),
        pytest.param(NOISE + 3000 * 0.6 ** np.abs(np.arange(800) - 500.0), id="a flood"),
        pytest.param(with_values(np.zeros(800), {30: 1, 410: 2, 795: 40}), id="a rare sale"),
        pytest.param(with_values(NOISE, {358: 0, 724: 0}), id="shut at Christmas"),
        pytest.param(
            with_values(NOISE, {796: 2e3, 797: 2e3, 798: np.nan, 799: 2e3}), id="with a gap"
        ),
        pytest.param(with_values(NOISE, dict.fromkeys(range(9, 800, 30), 1e6)), id="payroll"),
        pytest.param(1.02 ** np.arange(800), id="growth"),
    ],
)
def test_what_really_happens_is_no_outlier(values):
    assert masked(values) == []


@pytest.mark.parametrize("lag", [7, 30, 91])
def test_two_errors_are_no_pattern_in_a_long_history_but_three_peaks_are(lag):
    assert masked(with_values(NOISE, {790 - lag: 2000, 790: 2000})) == [790 - lag, 790]
    assert masked(with_values(NOISE, {790 - n * lag: 2000 for n in (0, 1, 3, 4)})) == []


def test_early_errors_in_a_growing_series_do_not_hide_a_late_one():
    growing = NOISE[:100] * 1.04 ** np.arange(100)
    assert masked(with_values(growing, {x: 100 * growing[x] for x in (9, 55, 97)})) == [9, 55, 97]
    assert masked(growing * np.where(np.arange(100) < 97, 1, 100)) == []


def test_a_peak_that_a_known_covariate_explains_is_no_outlier():
    values = with_values(NOISE, {300: 2000})
    assert masked(values, promo=1.0 * (np.arange(800) == 300)) == []
    assert masked(values, promo=1.0 * (np.arange(800) == 200)) == [300]


def test_a_covariate_that_usually_does_nothing_explains_nothing():
    values, steps = with_values(NOISE, {300: 9999}), np.arange(800)
    assert masked(values, month=steps // 30 % 12, weekday=np.array(list("mtwTfsS"))[steps % 7]) == [
        300
    ]


def test_a_code_is_an_outlier_in_a_series_that_is_zero_every_night():
    sun = np.maximum(500 * np.sin(np.arange(800) * np.pi / 12), 0).round()
    assert masked(with_values(sun, {701: -9999})) == [701]


def test_scores_take_their_unit_and_baseline_from_the_clean_history(forecaster):
    dirty = SALES.assign(y=with_values(SALES["y"], {20: 1e6}))
    one, other = (forecaster.test(*split(data, 7), allow_learnt=True) for data in (dirty, SALES))
    assert one["mase"] == pytest.approx(other["mase"], rel=0.03)
    assert one["seasonal_naive"]["wql"] == pytest.approx(other["seasonal_naive"]["wql"], rel=0.03)


def test_a_late_typing_error_is_named_and_hardly_moves_the_forecast(forecaster, caplog):
    dirty = SALES.assign(y=with_values(SALES["y"], {117: 1e6}))
    found = forecaster.predict(dirty)["forecast"]
    assert "1000000 in 'a' at 2024-04-27" in caplog.text
    np.testing.assert_allclose(found, forecaster.predict(SALES)["forecast"], rtol=0.01)
    assert forecaster.predict(dirty, outliers="keep")["forecast"].abs().max() > 1000


def test_training_reads_an_outlier_as_missing(caplog):
    dirty, gap = (SALES.assign(y=with_values(SALES["y"], {20: x})) for x in (1e6, np.nan))
    one, other = (jt.forecast.train(data, **LINEAR) for data in (dirty, gap))
    assert caplog.text.count("1 outlier is") == 1
    pd.testing.assert_frame_equal(one.predict(SALES), other.predict(SALES))


def test_a_backtest_judges_a_value_only_by_what_came_before_the_cutoff(forecaster):
    """The first high value looks wrong, until the next ones show that the level has changed."""
    spike = SALES.assign(y=with_values(SALES["y"], {112: 5000}))
    level = SALES.assign(y=with_values(SALES["y"], dict.fromkeys(range(112, 120), 5000)))
    one, other = (
        forecaster.backtest(data, windows=1, allow_learnt=True) for data in (spike, level)
    )
    pd.testing.assert_series_equal(one["forecast"], other["forecast"])
    assert other["y"][0] == 5000
