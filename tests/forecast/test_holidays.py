"""What `--holidays` takes for a holiday, and the effects that it measures."""

import functools
import json

import holidays
import numpy as np
import pandas as pd
import pytest
from dateutil.easter import easter
from series import QUICK

import jaxtrain as jt
from jaxtrain._base import describe_part, restore_part
from jaxtrain._migrations._forecasters import forecaster_to_format_7
from jaxtrain.forecast._series._weeks import find_first_day, with_first_day
from jaxtrain.forecast._transforms._holidays import (
    HolidayCovariate,
    HolidayEffects,
    holiday_names,
    without_holidays,
)

NAIVE = QUICK | {"model": "seasonal-naive", "epochs": 1}
EASTERS = pd.to_datetime([easter(year) for year in range(2000, 2030)])


def shop(shut, until, years=4):
    """Sells about 100 a day, and nothing on the days that it is shut."""
    days = pd.date_range(end=until, periods=365 * years)
    sales = np.random.default_rng(0).normal(100, 2, len(days))
    return pd.Series(np.where(days.isin(pd.to_datetime(list(shut))), 0, sales), days)


def read(sales, code):
    panel = jt.forecast.read(sales)
    return with_first_day(panel, find_first_day(panel, code))


def ahead(effects, panel, steps):
    """Return what the effects make of a forecast of 100, by its dates."""
    origins = jt.forecast.Origins(np.array([0]), panel.lengths)
    _, undo = effects.apply(panel.extended(steps), origins)
    times = panel.clock.times(np.zeros(steps, int), panel.lengths[0] + np.arange(steps))
    return pd.Series(undo(np.full((1, steps, 1), 100.0)).ravel(), times)


def learnt_ahead(sales, code, steps):
    panel = read(sales, code)
    return ahead(HolidayEffects(code).fit(panel), panel, steps)


def test_a_forecast_without_holidays_is_that_of_ordinary_days():
    days = pd.date_range("2021-01-01", "2024-07-01")
    sales = pd.Series(np.where((days.month == 7) & (days.day == 4), 0.0, 100), days)
    predictor = jt.forecast.train(sales, horizon=7, holidays="US", **NAIVE).predictor
    origins = jt.forecast.Origins(np.array([0]), np.array([len(days)]))
    panel = jt.forecast.read(sales).extended(7)
    usual, without = (
        predictor.quantiles(x, origins, [0.5]).ravel()
        for x in (panel, without_holidays(panel, origins, "US"))
    )
    np.testing.assert_allclose(usual, [100, 100, 0, 100, 100, 100, 100], atol=0.1)
    np.testing.assert_allclose(without, 100, atol=0.1)
    assert holiday_names(panel, "US")[-7:].tolist() == ["", "", "Independence Day", "", "", "", ""]


def test_a_feast_keeps_its_effect_when_its_date_is_estimated():
    names = holidays.TR(years=range(2020, 2060), language="en_US")
    shut = sorted(names.get_named("Eid al-Adha"))
    feast = pd.Timestamp(next(day for day in shut if "estimated" in names[day]))
    assert learnt_ahead(shop(shut, feast - pd.Timedelta(days=4)), "TR", 7)[feast] < 2


@pytest.mark.parametrize("until", ["2008-04-28", "2011-04-28"], ids=["ahead", "in the history"])
def test_two_holidays_on_one_day_keep_their_own_effects(until):
    ascension = EASTERS + pd.Timedelta(days=39)  # In 2008 it was also 1 May.
    forecast = learnt_ahead(shop(ascension, until), "DE", 40)
    np.testing.assert_allclose(forecast, 100 * ~forecast.index.isin(ascension), atol=5)


def test_an_observed_day_has_the_effect_of_its_holiday():
    sales = shop([f"{year}-07-04" for year in range(2022, 2026)], "2026-06-30")
    assert learnt_ahead(sales, "US", 4)["2026-07-03"] < 2  # The 4th is a Saturday.


def test_a_shop_that_opens_on_an_observed_day_is_shut_only_on_the_holiday():
    sales = shop([f"{year}-07-04" for year in range(2018, 2026)], "2026-06-30", years=8)
    np.testing.assert_allclose(learnt_ahead(sales, "US", 4), [100, 100, 100, 0], atol=5)


def test_a_stored_effect_follows_a_holiday_that_the_package_renames(monkeypatch):
    sales = shop([f"{year}-07-04" for year in range(2020, 2025)], "2024-06-30")
    stored = json.dumps(describe_part(HolidayEffects("US").fit(read(sales, "US"))))
    add = holidays.HolidayBase._add_holiday
    swapped = {"Independence Day": "Labor Day", "Labor Day": "Workers' Day"}
    monkeypatch.setattr(
        holidays.HolidayBase,
        "_add_holiday",
        lambda self, name, *date: add(self, swapped.get(name, name), *date),
    )
    assert holidays.US(years=2024)["2024-07-04"] == "Labor Day"
    # The last month shows nothing of the holiday, so only the stored effect can.
    forecast = ahead(restore_part(json.loads(stored)), read(sales[-30:], "US"), 70)
    np.testing.assert_allclose(forecast, 100 * (forecast.index != "2024-07-04"), atol=5)


def test_a_run_of_format_6_keeps_the_effect_that_it_has_for_an_observed_day():
    by_name = {"Independence Day|0.0": -1.0, "Independence Day (observed)|0.0": -0.25}
    fields = {"code": "US", "shared": [{}, {}, by_name, {}, {}], "relative": True}
    part = {"class": "jaxtrain.forecast:HolidayEffects", "fields": fields}
    info = {"kind": "refit", "config": {"task": {"notes": {"transforms": [part]}}}}
    (part,) = forecaster_to_format_7(info)["config"]["task"]["notes"]["transforms"]
    panel = read(shop([], "2026-06-30")[-9:], "US")
    assert ahead(restore_part(part), panel, 4).tolist() == [100, 100, 75, 0]


def test_sundays_are_no_holidays_where_a_release_lists_them(monkeypatch):
    listing = functools.partialmethod(holidays.countries.Sweden.__init__, include_sundays=True)
    monkeypatch.setattr(holidays.countries.Sweden, "__init__", listing)
    assert "2025-02-02" in holidays.SE(years=2025)
    sales = shop([], "2025-12-31", years=1)
    names = pd.Series(holiday_names(jt.forecast.read(sales), "SE"), sales.index)
    assert names["2025-04-20"] == "Påskdagen"
    assert not names["2025-07-01":"2025-10-15"].any()


@pytest.mark.parametrize(("until", "years"), [("2014-12-31", "2012 to 2014"), ("2016-03-01", "")])
def test_a_calendar_that_is_empty_for_the_years_asked_is_refused(until, years):
    with pytest.raises(ValueError, match=f"no holidays for XETR from {years}"):
        jt.forecast.train(shop([], until, years=3), horizon=7, holidays="XETR", **NAIVE)


@pytest.mark.parametrize("label", ["left", "right"])
@pytest.mark.parametrize("first_day", ["MON", "SUN", "SAT", "TUE"])
def test_the_holidays_show_which_end_of_a_week_its_date_is(first_day, label):
    daily = shop(holidays.US(years=range(2019, 2025)), "2024-06-30")
    weekly = daily.resample(f"W-{first_day}", closed="left", label="left").sum()[1:-1]
    first = weekly.index[0]
    weekly.index += pd.Timedelta(days=6 * (label == "right"))
    assert find_first_day(jt.forecast.read(weekly), "US") == f"{first:%Y-%m-%d}"


def test_a_sunday_ends_its_week_if_the_holidays_show_nothing():
    weekly = shop([], "2024-06-30").resample("W").sum()[1:]
    first = weekly.index[0] - pd.Timedelta(days=6)
    assert find_first_day(jt.forecast.read(weekly), "US") == f"{first:%Y-%m-%d}"


def test_a_network_without_covariates_follows_easter_from_week_to_week():
    daily = shop([], "2024-05-26", years=6)
    daily[daily.index.isin(EASTERS - pd.Timedelta(days=3))] += 350
    weekly = daily.resample("W").sum()[1:]
    forecast = jt.forecast.backtest(weekly, horizon=12, windows=1, holidays="DE", **NAIVE)
    assert forecast["y"].max() > 1000
    np.testing.assert_allclose(forecast["forecast"], forecast["y"], rtol=0.04)


def test_easter_keeps_its_effect_as_it_moves_between_months():
    months = pd.date_range("2004-01-01", "2023-12-01", freq="MS")
    fridays = (EASTERS - pd.Timedelta(days=2)).to_period("M")
    season = 1 + 0.3 * np.sin(months.month) + np.random.default_rng(0).normal(0, 0.005, len(months))
    usual = 1.005 ** np.arange(len(months)) * season
    sales = pd.Series(usual * np.where(months.to_period("M").isin(fridays), 1.2, 1), months)
    np.testing.assert_allclose(learnt_ahead(sales, "NYSE", 5), [100, 100, 120, 100, 100], atol=2.5)


@pytest.mark.parametrize("freq", ["QS", "QE", "BQE", "BME"])
def test_a_quarter_or_a_month_has_its_own_holidays_whichever_day_dates_it(freq):
    dates = pd.date_range("2023-01-01", "2024-12-31", freq=freq)
    panel = jt.forecast.read(pd.Series(np.arange(len(dates)) + 5.0, dates))
    names = holiday_names(with_first_day(panel, find_first_day(panel, "NYSE")), "NYSE")
    periods = dates[["Good Friday" in each for each in names]].to_period(freq.lstrip("B")[0])
    assert list(map(str, periods)) in (["2023Q2", "2024Q1"], ["2023-04", "2024-03"])


def test_a_peak_before_one_holiday_leaves_the_eve_of_another_as_it_is():
    sales = shop([], "2024-12-18", years=2)["2023-03":]
    sales["2023-12-24"] = 400  # New Year's Eve was a Sunday too.
    forecast = learnt_ahead(sales, "US", 14)
    np.testing.assert_allclose(forecast, 100 + 300 * (forecast.index == "2024-12-24"), rtol=0.02)


@pytest.mark.parametrize("until", ["2023-12-03", "2024-12-01"], ids=["one week", "two weeks"])
def test_a_rush_before_christmas_counts_in_the_weeks_that_its_days_fall_in(until):
    daily = shop([], "2025-02-02", years=8)
    daily[(daily.index.month == 12) & daily.index.day.isin([22, 23, 24])] += 300
    weekly = daily.resample("W").sum()[1:]
    panel = read(weekly[:until], "US")
    assert pd.Timestamp(find_first_day(panel, "US")).day_name() == "Monday"
    effects = HolidayEffects("US").fit(panel)
    forecast = 7 * ahead(effects, panel, 8)
    np.testing.assert_allclose(forecast, weekly[forecast.index], rtol=0.04)
    np.testing.assert_allclose(effects.apply(panel)[0].values, 700, rtol=0.08)


def test_noise_gives_the_days_beside_a_holiday_no_effect():
    days_off = pd.to_datetime(list(holidays.US(years=range(2020, 2025))))
    sales = shop([], "2023-12-31")
    sales *= np.random.default_rng(1).lognormal(0, 0.1, len(sales))
    sales[sales.index.isin(days_off)] *= 2
    forecast = learnt_ahead(sales, "US", 365)
    is_off = forecast.index.isin(days_off)
    np.testing.assert_allclose(forecast[is_off], 200, rtol=0.05)
    np.testing.assert_allclose(forecast[~is_off], 100, rtol=0.01)


def test_good_friday_keeps_its_whole_effect_in_a_month_without_easter_monday():
    months = pd.date_range("2012-01-01", "2024-01-01", freq="MS")
    fridays = (EASTERS - pd.Timedelta(days=2)).to_period("M")
    usual = np.random.default_rng(0).normal(100, 0.5, len(months))
    sales = pd.Series(usual * np.where(months.to_period("M").isin(fridays), 1.3, 1), months)
    np.testing.assert_allclose(learnt_ahead(sales, "DE", 5), [100, 130, 100, 100, 100], atol=3)


def test_a_week_with_only_an_eve_is_ordinary_in_a_forecast_without_holidays():
    daily = shop([], "2023-12-17", years=7)
    daily[(daily.index.month == 12) & (daily.index.day == 24)] += 700
    panel = read(daily.resample("W").sum()[1:], "US")
    effects = HolidayEffects("US").fit(panel)
    origins = jt.forecast.Origins(np.array([0]), panel.lengths)
    marked = HolidayCovariate("US").apply(panel.extended(1))[0]
    factors = [
        effects.apply(each, origins)[1](np.ones((1, 1, 1))).item()
        for each in (marked, without_holidays(marked, origins, "US"))
    ]
    np.testing.assert_allclose(factors, [2, 1], rtol=0.02)
