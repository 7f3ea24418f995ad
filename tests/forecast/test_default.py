"""What the default forecaster works out for itself: seasons, profiles, zeros and falling back."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from series import DECILES, LINEAR, QUICK, Linear, split, weekly_sales

import jaxtrain as jt
from jaxtrain.forecast import read_panel
from jaxtrain.forecast._features._profiles import profile_of, useful_profile
from jaxtrain.forecast._features._season import find_season
from jaxtrain.zoo._blend import Blend

NOISE = np.random.default_rng(0).normal(size=3000)
STEPS = np.arange(len(NOISE))
BRIEFLY = QUICK | {"epochs": 1, "refit": False, "model_options": {"width": 8}}


def wave(period):
    return 5 * np.sin(2 * np.pi * STEPS / period)


def dated(values, freq="D", start="2016-01-01"):
    return pd.Series(values, pd.date_range(start, periods=len(values), freq=freq))


@pytest.mark.parametrize(
    ("values", "usual", "expected"),
    [
        (NOISE + 9 * (STEPS % 360 < 60), 8640, 360),
        (NOISE + wave(11), 1, 11),
        (NOISE + 20 * (STEPS % 30 == 0) + STEPS / 1000, 7, 30),
        (np.where(STEPS % 7 < 2, np.nan, NOISE + wave(50)), 1, 50),
        (NOISE + wave(24) + wave(168), 24, 24),
        (NOISE + wave(12), 24, 24),
        (NOISE + wave(364), 7, 7),
        (NOISE, 1, 1),
        (NOISE.cumsum(), 12, 12),
        (np.ones(100), 7, 7),
        (wave(4)[:30], 1, 1),
    ],
)
def test_a_season_is_found_only_where_the_values_clearly_show_another(values, usual, expected):
    assert find_season(read_panel(values), usual) == expected


@pytest.mark.parametrize("length", [60, 100])
def test_noise_with_many_gaps_has_no_season(length):
    rng = np.random.default_rng(0)
    series = np.where(rng.random((20, length)) < 0.5, np.nan, rng.normal(size=(20, length)))
    assert {find_season(read_panel(values), 1) for values in series} == {1}


def test_a_cycle_that_the_frequency_does_not_suggest_is_forecast(tmp_path):
    series = dated((50 + NOISE / 5 + 20 * (STEPS % 90 < 30))[:900], "10s")
    forecaster = jt.forecast.train(series[:-90], horizon=45, workdir=tmp_path, **BRIEFLY)
    forecast = jt.forecast.load(tmp_path).predict(series[:-90])["forecast"]
    np.testing.assert_allclose(forecast, series[-90:-45], atol=1.5)
    assert forecaster.season == 8640  # Scores keep the frequency's.


def test_a_daily_profile_has_earlier_years_holidays_and_nothing_recent():
    series = dated(np.full(5 * 365, 100.0))
    days = series.index
    is_thanksgiving = (days.month == 11) & (days.day_of_week == 3) & ((days.day - 1) // 7 == 3)
    series -= 45 * ((days.month == 7) & (days.day == 4)) + 18 * is_thanksgiving
    profile = pd.DataFrame(profile_of(read_panel(series), "daily"), days)
    assert profile.loc["2020-07-04", 0] == pytest.approx(-45 * 4 / 4.5)
    assert profile.loc["2020-11-26", 1] == pytest.approx(-18 * 4 / 4.5)
    assert not profile.loc[:"2016-12-29"].to_numpy().any()

    assert useful_profile(read_panel(series), 340) == "daily"
    assert useful_profile(read_panel(series), 341) is None
    spoilt = series.mask(days > days[1200], 1e6)
    later = profile_of(read_panel(spoilt), "daily")
    np.testing.assert_array_equal(later[: 1200 + 341], profile[: 1200 + 341])


def test_a_monthly_profile_counts_days_and_working_days():
    panel = read_panel(dated(np.arange(30.0), "MS", "2024-01-01"))
    assert useful_profile(panel, 6) == "monthly"
    february = 3 * profile_of(panel, "monthly")[1]
    np.testing.assert_allclose(february, [29 - 30.4375, 21 - 29 * 5 / 7], rtol=1e-5)


def untrained_forecast(history, known, **sizes):
    rows, context = history.shape
    spec = jt.zoo.ForecastSpec(context=context, known=known.shape[-1], outputs=11, **sizes)
    window = jt.zoo.Window(
        target=history,
        observed=jnp.ones_like(history),
        zero=jnp.full(rows, -9.0),
        known=known,
        calendar=known[..., :0],
        past=jnp.zeros((rows, context, 0)),
        static=jnp.zeros((rows, 0)),
    )
    net = Blend(spec, width=8, rngs=nnx.Rngs(0))
    net.eval()
    return jax.jit(lambda window: net(window))(window)


def test_untrained_it_finds_each_series_own_response_to_a_covariate():
    promo = (NOISE[:110] > 1) * 1.0
    promo[103] = 1
    values = np.outer([2, -1], promo) + NOISE[200:310] / 50
    known = np.tile(promo[:, None], (2, 1, 1))
    forecast = untrained_forecast(jnp.array(values[:, :100]), jnp.array(known), horizon=10)
    lifts = forecast.loc[:, 3] - forecast.loc[:, promo[100:].argmin()]
    np.testing.assert_allclose(
        lifts, [2 * 0.73, -0.73], rtol=0.1
    )  # Training then raises the trust.


def test_untrained_its_bands_are_narrow_at_the_quiet_steps_of_a_cycle():
    is_day = STEPS[:480] % 24 >= 12
    history = jnp.array([is_day * (2 + NOISE[:480] / 2)])
    scale = untrained_forecast(history, jnp.zeros((1, 504, 0)), horizon=24, season=24).scale[0]
    assert scale[6:12].mean() < 0.5 * scale[12:18].mean()


def test_an_item_that_rarely_sells_has_forecasts_of_exactly_zero():
    sales = (NOISE[:600] > 1.2) * 3.0
    forecast = jt.forecast.train(sales, horizon=5, **BRIEFLY).predict(sales)[DECILES].to_numpy()
    assert ((forecast == 0) | (forecast >= 1.5)).all() and not forecast[:, :4].any()


class Guarded(Linear):
    falls_back = True


def test_validation_falls_back_to_seasonal_naive_where_it_is_better_and_says_so(tmp_path, caplog):
    history, _ = split(weekly_sales(), 7)
    options = LINEAR | {"model": Guarded, "lr": 1e-6}
    jt.forecast.train(history, workdir=tmp_path, **options)
    assert "Seasonal naive did better" in caplog.text and "100%" in caplog.text
    forecast = jt.forecast.load(tmp_path).predict(history)
    np.testing.assert_allclose(forecast["forecast"], split(history, 7)[1]["y"], rtol=1e-6)


def test_the_default_does_not_fall_back_where_it_is_better(caplog):
    jt.forecast.train(weekly_sales(), horizon=7, **BRIEFLY)
    assert caplog.messages == []


def test_a_cycle_of_discounts_is_not_taken_for_a_season_when_the_plan_changes(caplog):
    discount = np.append(STEPS[:56] * 3 % 11 * 2.5, [11, 13.5, 24])
    frame = pd.DataFrame({"ds": dated(discount).index, "y": 100 + 2 * discount, "off": discount})
    options = {"known": "off", "refit": False, "devices": 1, "progress": False}
    forecaster = jt.forecast.train(frame[:56], horizon=3, **options)
    forecast = forecaster.predict(frame[:56], future=frame[56:][["ds", "off"]])["forecast"]
    np.testing.assert_allclose(forecast, [122, 127, 148], atol=2)
    assert caplog.messages == []
