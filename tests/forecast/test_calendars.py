"""Opening hours, futures that skip a day, and holidays."""

import numpy as np
import pandas as pd
import pytest
from dateutil.easter import easter
from series import LINEAR, QUICK, split, weekly_sales, with_promotions

import jaxtrain as jt
from jaxtrain.forecast import read_panel

NAIVE = QUICK | {"model": "seasonal-naive", "epochs": 1}


def open_at(freq, keep, weeks=4):
    """A frame that ends on a Sunday, whose values tell the time of day."""
    times = pd.date_range(
        pd.Timestamp("2024-04-01") - pd.Timedelta(weeks=weeks), "2024-04-01", freq=freq
    )
    times = times[:-1][keep(times[:-1])]
    return pd.DataFrame({"ds": times, "y": 100 + times.hour + times.minute / 100})


def office(t):
    return (t.day_of_week < 5) & (t.hour >= 8) & (t.hour <= 17) & (t.hour != 12)


def exchange(t):
    return (t.day_of_week < 5) & (t.hour + t.minute / 60 >= 9.5) & (t.hour < 16)


def shop(t):
    return (t.hour >= 10) & (t.hour < np.array([18] * 5 + [13, 0])[t.day_of_week])


@pytest.mark.parametrize(
    ("freq", "keep", "name", "season"),
    [
        ("h", office, "h Mon-Fri 08:00-11:00 13:00-17:00", 9),
        ("30min", exchange, "30min Mon-Fri 09:30-15:30", 13),
        ("h", shop, "h Mon-Fri 10:00-17:00, Sat 10:00-12:00", 43),
        ("h", lambda t: t.hour >= 6, "h Mon-Sun 06:00-23:00", 18),
        ("D", lambda t: t.day_of_week < 6, "D Mon-Sat", 6),
    ],
)
def test_times_that_the_data_never_has_are_not_steps(freq, keep, name, season):
    frame = open_at(freq, keep)
    panel = read_panel(frame)
    assert (panel.clock.freq, panel.clock.season) == (name, season)
    assert len(panel.values) == len(frame)


def test_random_gaps_are_not_closing_times():
    rng = np.random.default_rng(0)
    assert read_panel(open_at("h", lambda t: rng.random(len(t)) < 0.5)).clock.freq == "h"


def test_a_forecast_goes_on_at_the_next_opening_even_from_one_day(tmp_path):
    frame = open_at("30min", exchange)
    jt.forecast.train(frame, horizon=2, workdir=tmp_path, **NAIVE)
    forecast = jt.forecast.load(tmp_path).predict(frame[-13:])
    assert forecast["ds"].astype(str).tolist() == ["2024-04-01 09:30:00", "2024-04-01 10:00:00"]
    np.testing.assert_allclose(forecast["forecast"], [109.3, 110], rtol=1e-5)


@pytest.mark.parametrize("freq", [None, "D"])
def test_a_rare_sunday_opening_is_left_out_with_a_warning(freq, caplog):
    frame = open_at("D", lambda t: t.day_of_week >= 0).assign(
        y=lambda x: 10.0 * x["ds"].dt.day_of_week
    )
    forecaster = jt.forecast.train(frame[frame["y"] < 60], horizon=2, **NAIVE)
    forecast = forecaster.predict(frame[(frame["y"] < 60) | (frame.index == 20)], freq=freq)
    np.testing.assert_allclose(forecast["forecast"], [0, 10], atol=1e-3)
    assert "2024-03-24 is outside the opening hours (D Mon-Sat)" in caplog.text


@pytest.mark.parametrize(
    ("freq", "before", "after", "name"),
    [
        ("D", lambda t: t.day_of_week < 5, lambda t: t.day_of_week < 6, "D Mon-Sat"),
        ("D", lambda t: t.day_of_week < 7, lambda t: t.day_of_week > 0, "D Tue-Sun"),
        (
            "h",
            office,
            lambda t: office(t - pd.Timedelta("1h")),
            "h Mon-Fri 09:00-12:00 14:00-18:00",
        ),
        ("h", office, office, "h Mon-Fri 08:00-11:00 13:00-17:00"),
    ],
)
def test_the_last_weeks_show_the_current_opening_hours(freq, before, after, name):
    schema = read_panel(open_at(freq, before)).schema
    frame = open_at(freq, lambda t: np.where(t < "2024-02-26", before(t), after(t)), weeks=10)
    assert read_panel(frame, remembered=schema, learns_hours=True).clock.freq == name


def test_an_update_learns_that_a_shop_now_opens_on_sundays(tmp_path, caplog):
    frame = open_at("D", lambda t: (t.day_of_week < 6) | (t > "2024-02-26"), weeks=10)
    frame["y"] = 10.0 * frame["ds"].dt.day_of_week
    jt.forecast.train(frame[frame["ds"] < "2024-02-26"], horizon=7, workdir=tmp_path, **NAIVE)
    jt.forecast.train(frame, load=tmp_path, workdir=tmp_path, overwrite=True, **QUICK)
    forecast = jt.forecast.load(tmp_path).predict(frame)
    np.testing.assert_allclose(forecast["forecast"], 10 * np.arange(7), atol=1e-3)
    assert "changed from D Mon-Sat to D" in caplog.text


def test_a_future_may_skip_a_day_of_many_steps():
    frame = open_at("30min", lambda t: t.hour >= 0)
    forecaster = jt.forecast.train(frame, horizon=6, **NAIVE)
    future = pd.DataFrame({"ds": pd.date_range("2024-04-02", periods=6, freq="30min")})
    forecast = forecaster.predict(frame, future=future)
    assert forecast["ds"].tolist() == future["ds"].tolist()
    np.testing.assert_allclose(forecast["forecast"], frame["y"][:6], rtol=1e-5)


def test_a_total_across_a_skipped_day_is_scored():
    history, ahead = split(weekly_sales(), 8)
    ahead = ahead[ahead["ds"] != "2024-04-25"]
    forecaster, future = jt.forecast.train(history, **LINEAR), ahead[["unique_id", "ds"]]
    totals = forecaster.predict(history, future=future, total=7)
    error = abs(ahead.groupby("unique_id")["y"].sum() - totals["forecast"].to_numpy()).mean()
    tested = forecaster.test(history, ahead, future=future, total=7)
    scored = jt.forecast.score(totals, pd.concat([history, ahead]), total=7)
    assert [tested["mae"], scored["mae"]] == pytest.approx([error, error])
    assert scored["seasonal_naive"] == pytest.approx(tested["seasonal_naive"])


def test_a_total_is_scored_only_if_the_data_shows_which_steps_it_sums():
    data = pd.DataFrame({"unique_id": "a", "ds": range(12), "y": 2.0 ** np.arange(12)})
    totals = pd.DataFrame({"unique_id": "a", "cutoff": 3, "ds": [10, 5, 8], "forecast": 0.0})
    # The second total skips step 7, and the third lacks its actual for step 9.
    scores = jt.forecast.score(totals, data.drop([7, 9]), total=2)
    assert (scores["points"], scores["mae"]) == (2, (16 + 32 + 64 + 256) / 2)
    with pytest.raises(jt.JaxtrainError, match="that of 'a' for 8 does not"):
        jt.forecast.score(totals, data, total=2)


@pytest.mark.parametrize("known", ["promo", None])
def test_a_future_that_skips_a_day_says_which_steps_are_wanted(known):
    history, ahead = split(with_promotions(weekly_sales()), 8)
    forecaster = jt.forecast.train(history, known=known, **LINEAR)
    future = ahead[ahead["ds"] != "2024-04-28"].drop(columns="y")
    forecast = forecaster.predict(history, future=future)
    assert forecast["ds"].tolist() == future["ds"].tolist()
    usual = forecaster.predict(history, future=ahead.drop(columns="y"))
    before = [x[x["ds"] < "2024-04-28"]["forecast"] for x in (forecast, usual)]
    np.testing.assert_allclose(*before, rtol=0.2 if known else 1e-6)
    assert np.isfinite(forecast["q0.9"]).all()


@pytest.mark.parametrize("model", ["seasonal-naive", "series:Linear"])
def test_a_shop_that_shuts_on_ascension_day_is_forecast_as_shut(model, tmp_path):
    days = pd.date_range("2021-01-01", "2024-05-16")
    shut = [pd.Timestamp(easter(year)) + pd.Timedelta(days=39) for year in range(2021, 2025)]
    noise = np.random.default_rng(0).normal(100, 2, len(days))
    sales = pd.DataFrame({"ds": days, "y": np.where(days.isin(shut), 0, noise)})
    sales.loc[5, "y"] = -1  # A return.
    options = LINEAR | {"model": model, "holidays": "de", "workdir": tmp_path}
    jt.forecast.train(sales[:-14], **options)
    forecaster = jt.forecast.load(tmp_path)
    forecast = forecaster.backtest(sales, windows=2).set_index("ds")["forecast"]
    assert abs(forecast.pop("2024-05-09")) < 1
    np.testing.assert_allclose(forecast, 100, rtol=0.15)  # And so is the Thursday after it.


@pytest.mark.parametrize(
    ("data", "code", "message"),
    [
        (weekly_sales(), "Narnia", "no holidays for 'Narnia'"),
        (weekly_sales(), "DE-XX", "DE has no subdivision 'XX'. It has BB, BE"),
        (np.arange(100.0), "US", "has no dates"),
    ],
)
def test_holidays_that_cant_be_had_are_refused(data, code, message):
    with pytest.raises(ValueError, match=message):
        jt.forecast.train(data, holidays=code, **LINEAR)


def test_months_have_their_holidays_as_a_covariate():
    months = pd.date_range("2010-01-01", "2024-12-01", freq="MS")
    has_easter = np.array([easter(x.year).month == x.month for x in months])
    sales = pd.DataFrame({"ds": months, "y": 100.0 + 10 * has_easter})
    forecaster = jt.forecast.train(sales, holidays="NYSE", **LINEAR)
    assert list(forecaster.config.encodings["known"]) == ["(holiday)"]
    assert forecaster.predict(sales)["ds"].iloc[0] == pd.Timestamp("2025-01-01")


def test_an_item_that_began_on_a_holiday_has_a_forecast():
    forecaster = jt.forecast.train(weekly_sales(), holidays="US", **LINEAR)
    new = pd.DataFrame({"unique_id": "new", "ds": pd.date_range("2024-05-26", periods=2), "y": 50})
    np.testing.assert_allclose(forecaster.predict(new)["forecast"], 50, rtol=0.1)
