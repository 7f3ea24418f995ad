import numpy as np
import pandas as pd
import pytest
from series import LINEAR, split, weekly_sales

import jaxtrain as jt
from jaxtrain.forecast import Origins, Outliers
from jaxtrain.forecast._transforms import _outlier_rule
from jaxtrain.forecast._transforms._cleaning import cleaned

SALES = weekly_sales()
NOISE = np.random.default_rng(0).normal(100, 3, 800)
SLOW = 1.0 * (NOISE > 103)
DAYS = pd.date_range("2020-01-01", periods=800)


@pytest.fixture(scope="module")
def forecaster():
    return jt.forecast.train(SALES, **LINEAR | {"epochs": 10, "lr": 0.03})


def with_values(values, changes):
    values = np.array(values, float)
    values[list(changes)] = list(changes.values())
    return values


def panel_of(values, freq="D", **known):
    times = pd.date_range("2020-01-01", periods=len(values), freq=freq)
    return jt.forecast.read(pd.DataFrame({"ds": times, "y": values, **known}), known=list(known))


def masked(values, freq="D", **known):
    """Return the outliers' positions, which no change of units may move."""
    panel, found = panel_of(values, freq, **known), []
    for unit in (1, 1000, 0.001):
        clean, _ = Outliers().apply(panel.with_values(unit * panel.values))
        found.append(np.flatnonzero(np.isnan(clean.values) & ~np.isnan(values)).tolist())
    assert found[0] == found[1] == found[2]
    return found[0]


@pytest.mark.parametrize(
    "changes",
    [
        {797: 1e6},
        {799: 1000},
        {0: -9999},
        {5: 1e4, 333: 99_999, 790: -999},
        {400: 5e3, 401: 5e3},
        dict.fromkeys([3, 40, 41, 155, 230, 301, 418, 477, 529, 590, 666, 702, 751, 795], 999_999),
        dict.fromkeys(range(760, 790), 9999),
        {798: -999, 799: -999},
        {798: 9999, 799: 9999},
        dict.fromkeys(range(794, 800), 9999),
        {31: -999, 395: -999},
        {20: 4006381333931, 500: 5012345678900, 640: 1000},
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
        pytest.param(with_values(NOISE, {300: 0, 799: 0}), id="shut without notice"),
        pytest.param(with_values(NOISE, {100: 300, 799: 200}), id="tripled and doubled"),
        pytest.param(with_values(np.full(800, 0.25), {799: 0.5}), id="a rate that doubles"),
        pytest.param(with_values(np.full(800, 0.25), {798: 5, 799: 5}), id="a new rate"),
        pytest.param(with_values(NOISE, {102: 2000, 459: 2200}), id="Easter"),
        pytest.param(NOISE * np.where(DAYS.is_month_end, 30, 1), id="month ends"),
        pytest.param(NOISE * np.where(DAYS.day >= 29, 30, 1), id="a month's last days"),
        pytest.param(NOISE * np.where(DAYS.day_of_week == 5, 30, 1), id="Saturdays"),
        pytest.param(NOISE * np.where(DAYS.day_of_year // 10 == 4, 30, 1), id="a fair"),
        pytest.param(with_values(SLOW, {300: 2, 799: 24}), id="a slow item's larger sales"),
        pytest.param(np.array([9.0, 8, 900, 7, 9, 8, 9]), id="too short to judge"),
        pytest.param(1.02 ** np.arange(800), id="growth"),
    ],
)
def test_what_really_happens_is_no_outlier(values):
    assert masked(values) == []


@pytest.mark.parametrize("lag", [7, 30, 91])
def test_two_errors_are_no_pattern_in_a_long_history_but_three_peaks_are(lag):
    assert masked(with_values(NOISE, {790 - lag: 2000, 790: 2000})) == [790 - lag, 790]
    assert masked(with_values(NOISE, {790 - n * lag: 2000 for n in (0, 1, 3, 4)})) == []


@pytest.mark.parametrize("level", [20, 2000])
@pytest.mark.parametrize(
    ("freq", "steps", "share"),
    [
        ("h", 2160, 0.02),
        ("h", 26_280, 0.003),
        ("D", 3000, 0.1),
        ("D", 1100, 0.05),
        ("W", 300, 0.05),
    ],
)
def test_codes_at_random_times_are_no_season_and_no_covariate_announces_them(
    freq, steps, share, level
):
    rng = np.random.default_rng(0)
    is_code = rng.random(steps) < share
    values = np.where(is_code, -9999, level * rng.normal(1, 0.1, steps))
    found = masked(values, freq, temperature=rng.normal(size=steps))
    assert found == np.flatnonzero(is_code).tolist()


def test_a_fixed_payment_keeps_to_its_dates_and_a_code_does_not():
    assert masked(with_values(NOISE[:91], dict.fromkeys([30, 59, 90], 9999))) == []
    in_pairs = [5, 22, 35, 53]
    assert masked(with_values(NOISE[:91], dict.fromkeys(in_pairs, 9999))) == in_pairs


@pytest.mark.parametrize("lag", [28, 31, 35])
def test_two_equal_codes_in_a_short_history_are_no_monthly_peak(lag):
    assert masked(with_values(NOISE[:90], {20: 999, 20 + lag: 999})) == [20, 20 + lag]
    assert masked(with_values(NOISE[:90], {20: 950, 20 + lag: 999})) == []


@pytest.mark.parametrize(("peak", "error"), [(10, 9999), (20, 99_999)])
def test_an_error_is_found_among_far_smaller_weekly_peaks(peak, error):
    sales = NOISE * np.where(DAYS.day_of_week == 5, peak, 1)
    assert masked(with_values(sales, {797: error})) == [797]


@pytest.mark.parametrize(
    ("freq", "changes", "expected"),
    [
        ("D", {358: 700}, []),
        ("D", {358: 1200, 100: 1000}, [100]),
        ("D", {358: 9999}, [358]),
        ("D", {30: 999, 100: 999, 358: 999}, [30, 100, 358]),
        ("MS", {11: 1000}, [11]),
    ],
)
def test_a_holiday_explains_its_own_peak_but_no_code_and_no_month(freq, changes, expected):
    """Day 358 is Christmas Eve."""
    panel = panel_of(with_values(NOISE[: 500 if freq == "D" else 48], changes), freq)
    values = cleaned(panel, panel.clock.season, "US").values
    assert np.flatnonzero(np.isnan(values)).tolist() == expected


@pytest.mark.parametrize("days_ago", [4, 6, 7, 9, 14, 21])
def test_the_stand_in_for_an_outlier_counts_a_change_of_level_once(days_ago):
    sales = np.resize([100.0, 90, 110, 100, 120, 150, 60], 100)
    sales[98 - days_ago :] += 100
    panel = panel_of(with_values(sales, {98: 99_999}))
    filled, _, _ = Outliers().replaced(panel, Origins(np.array([0]), np.array([100])))
    np.testing.assert_allclose(filled.values, sales)


def test_a_tenfold_error_is_found_though_a_promotion_once_tripled_sales():
    sales = np.random.default_rng(0).poisson(100 + 20 * (DAYS.day_of_week > 4))
    assert masked(with_values(sales, {102: 3 * sales[102], 796: 10 * sales[796]})) == [796]


def test_a_barcode_is_an_outlier_among_slow_sales_on_a_peak_day_and_in_a_promotion():
    assert masked(with_values(SLOW, {30: 4006381})) == [30]
    assert masked(with_values(NOISE * np.where(DAYS.is_month_end, 30, 1), {30: 4006381})) == [30]
    assert masked(with_values(NOISE, {30: 4006381}), promo=1.0 * (np.arange(800) == 30)) == [30]


def test_an_erratic_series_may_have_a_peak_that_would_be_an_error_in_a_steady_one():
    erratic = np.clip(np.random.default_rng(0).lognormal(np.log(100), 0.6, 800), 0, 400)
    assert masked(with_values(erratic, {500: 1500})) == []
    assert masked(with_values(NOISE, {200: 400, 500: 1500})) == [500]


def test_early_errors_in_a_growing_series_do_not_hide_a_late_one():
    growing = NOISE[:100] * 1.04 ** np.arange(100)
    assert masked(with_values(growing, {x: 100 * growing[x] for x in (9, 55, 97)})) == [9, 55, 97]
    assert masked(growing * np.where(np.arange(100) < 97, 1, 100)) == []


def test_a_peak_that_a_known_covariate_explains_is_no_outlier():
    values = with_values(NOISE, {300: 2000})
    assert masked(values, promo=1.0 * (np.arange(800) == 300)) == []
    assert masked(values, promo=1.0 * (np.arange(800) == 200)) == [300]


def test_the_deepest_price_cut_may_sell_far_more_than_the_others():
    price = with_values(np.ones(800), dict.fromkeys(range(5, 800, 47), 0.8) | {600: 0.4})
    assert masked(NOISE * price**-4, price=price) == []
    assert masked(NOISE * price**-4) == [600]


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


def test_each_window_is_cleaned_as_if_its_history_were_all_the_data():
    first = with_values(NOISE[:200], {3: -9999, 60: 1e4, 61: 1e4, 150: -9999, 199: 2000})
    second = with_values(NOISE[200:400], {20: np.nan, 90: 3000}) * np.repeat([1, 40], [180, 20])
    panel = jt.forecast.read({"a": first, "b": second, "c": NOISE[400:600]})
    cuts = [61, 1, 200, 7, 9, 21, 60, 62, 63, 199, 91, 150, 151, 180, 181, 182]
    origins = Origins(np.tile([2, 0, 1], len(cuts)), np.repeat(cuts, 3))
    copies, seen, _ = Outliers(7).replaced(panel, origins)
    assert len(copies) < 12  # Windows that agree share a copy.
    for series, copy, position in zip(origins.series, *seen, strict=True):
        history = panel.take(np.array([series])).head(np.array([position]))
        alone, _, _ = Outliers(7).replaced(history, Origins(np.array([0]), np.array([position])))
        np.testing.assert_array_equal(copies.series(copy)[:position], alone.values)


def test_a_window_at_every_step_takes_work_in_proportion_to_the_length(monkeypatch):
    points, blocks = [], _outlier_rule.blocks

    def counted(starts, lengths):
        points.append(lengths.sum())
        return blocks(starts, lengths)

    monkeypatch.setattr(_outlier_rule, "blocks", counted)
    monkeypatch.delattr(_outlier_rule, "_judge")  # No window of a clean series is judged alone.
    for length in (800, 3200):
        origins = Origins(np.zeros(length, int), np.arange(length))
        Outliers().replaced(panel_of(np.resize(NOISE, length)), origins)
    assert points[1] < 4.5 * points[0]


@pytest.mark.parametrize(("sign", "side"), [(1, "q0.9"), (-1, "q0.1")])
def test_a_masked_last_value_widens_the_interval_towards_it(forecaster, sign, side):
    sales = SALES.assign(y=sign * SALES["y"])
    dirty = sales.assign(y=with_values(sales["y"], {119: sign * 1000}))
    found, clean = (forecaster.predict(x, quantiles=[0.1, 0.9]) for x in (dirty, sales))
    np.testing.assert_allclose((found[side] - clean[side])[:7], sales["y"][119] / 2, rtol=0.05)
    others = [name for name in ("q0.1", "forecast", "q0.9") if name != side]
    np.testing.assert_allclose(found[others], clean[others], rtol=0.05)


@pytest.mark.parametrize(
    "changes", [{119: 9999}, {119: -999}, {10: 999, 47: 999, 119: 999}, {118: 1000}]
)
def test_a_code_or_an_error_that_the_next_value_belies_widens_nothing(forecaster, changes):
    dirty = SALES.assign(y=with_values(SALES["y"], changes))
    found, clean = (
        forecaster.predict(x, quantiles=[0.1, 0.9])[["q0.1", "q0.9"]] for x in (dirty, SALES)
    )
    np.testing.assert_allclose(found, clean, rtol=0.05)


@pytest.mark.parametrize("total", [None, 7])
def test_a_masked_last_value_hardly_moves_means_and_totals(forecaster, total):
    dirty = SALES.assign(y=with_values(SALES["y"], {119: 30 * SALES["y"][119]}))
    found, clean = (forecaster.predict(x, total=total, mean=True) for x in (dirty, SALES))
    np.testing.assert_allclose(found[["forecast", "mean"]], clean[["forecast", "mean"]], rtol=0.1)


def test_a_user_can_place_the_rule_among_their_own_transforms(tmp_path, caplog):
    """Box-Cox refuses negative values, so it shows that the code was gone before it."""
    dirty = SALES.assign(y=with_values(SALES["y"], {20: -9999, 117: -9999}))
    transforms = [Outliers(), jt.forecast.BoxCox(0.0)]
    options = LINEAR | {"model": "seasonal-naive", "epochs": 1, "workdir": tmp_path}
    jt.forecast.train(dirty, outliers="keep", transforms=transforms, **options)
    assert "2 outliers are read as missing" in caplog.text
    loaded = jt.forecast.load(tmp_path)
    assert list(loaded.transforms[-2:]) == transforms
    np.testing.assert_allclose(loaded.predict(dirty)["forecast"][:7], SALES["y"][113:120], 0.05)
