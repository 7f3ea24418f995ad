import numpy as np
import pandas as pd
import pytest

import jaxtrain as jt
from jaxtrain.forecast import CovariateEffects, Origins
from jaxtrain.forecast._series._smoothing import reverting_level

QUICK = {"model": "seasonal-naive", "epochs": 1, "progress": False}


def shop(sell, items=8, days=210, seed=0):
    """`sell(frame, item)` gives the expected sales. The list price is 2."""
    rng, frames = np.random.default_rng(seed), []
    for item in range(items):
        frame = pd.DataFrame({"unique_id": f"i{item}", "ds": pd.date_range("2024", periods=days)})
        frame["price"] = rng.choice([2, 1.8, 1.6], days, p=[0.7, 0.15, 0.15])
        frame["advert"] = rng.random(days) < 0.15
        frames.append(frame.assign(y=rng.poisson(sell(frame, item))))
    return pd.concat(frames, ignore_index=True)


def responses(sales, plan, effects=None, **options):
    """Return what each item's baseline of 1 becomes under the plan's rows."""
    last = sales.groupby("unique_id")["ds"].max()
    ahead = [
        pd.DataFrame(plan).assign(
            unique_id=name, ds=lambda x, day=day: day + x.index * pd.Timedelta("1D")
        )
        for name, day in (last + pd.Timedelta("1D")).items()
    ]
    panel = jt.forecast.read(pd.concat([sales, *ahead]), known=list(plan))
    effects = effects or CovariateEffects(season=7, **options).fit(panel)
    _, undo = effects.apply(panel, Origins(np.arange(len(panel)), panel.observed_lengths()))
    return undo(np.ones((len(panel), len(ahead[0]), 1)))[..., 0]


def test_each_item_has_its_own_elasticity_also_past_the_prices_that_it_has_had():
    elasticities = np.linspace(-1, -4, 8)
    sales = shop(lambda x, i: 200 * (1 + i) * (x.price / 2) ** elasticities[i])
    found = responses(sales, {"price": [2, 1.6, 2.6]})
    np.testing.assert_allclose(found, np.array([1, 0.8, 1.3]) ** elasticities[:, None], rtol=0.05)


def test_an_item_that_was_never_advertised_responds_as_the_others_do():
    def sell(frame, item):
        frame["advert"] &= item > 0
        return 50 * 3.0**frame.advert

    assert responses(shop(sell), {"advert": [True]})[0, 0] == pytest.approx(3, rel=0.05)


def test_items_that_rarely_sell_show_their_response_in_full():
    sales = shop(lambda x, _: 0.3 * 3.0**x.advert, items=30)
    assert np.median(responses(sales, {"advert": [True]})) == pytest.approx(3, rel=0.1)


def test_promotions_that_favour_weekends_are_not_credited_with_the_weekend():
    def sell(frame, _):
        is_weekend = frame.ds.dt.day_of_week > 4
        frame["advert"] = frame.advert | (is_weekend & (frame.index // 7 % 3 == 0))
        return 100 * 2.0**is_weekend * 1.5**frame.advert

    np.testing.assert_allclose(responses(shop(sell), {"advert": [True]}), 1.5, rtol=0.05)


def test_a_price_cut_may_do_more_with_an_advert():
    sales = shop(lambda x, _: 300 * (x.price / 2) ** (-1 - 3 * x.advert) * 1.5**x.advert)
    found = responses(sales, {"price": [1.6, 1.6], "advert": [False, True]}).mean(0)
    np.testing.assert_allclose(found, [1.25, 1.5 / 0.8**4], rtol=0.05)


def test_each_category_has_its_effect():
    def sell(frame, _):
        frame["place"] = np.array(["shelf", "shelf", "end", "door"])[frame.index * 7 % 11 % 4]
        return 100 * frame.place.map({"shelf": 1, "end": 2, "door": 4})

    found = responses(shop(sell), {"place": ["shelf", "end", "door", "roof"]})
    np.testing.assert_allclose(found.mean(0), [1, 2, 4, 1], rtol=0.03)


def test_a_stall_that_is_mostly_shut_is_forecast_by_its_open_days():
    sales = shop(lambda x, _: 100 * x.advert, items=2).rename(columns={"advert": "open"})
    found = responses(sales, {"open": [True, False]})
    np.testing.assert_allclose(found, [[1, 0], [1, 0]], atol=0.005)


def test_a_blank_category_is_no_promotion_and_a_blank_flag_is_refused():
    sales = shop(lambda x, _: 100 * 2.0**x.advert, items=2)
    sales["kind"] = sales["advert"].map({True: "tv"})
    np.testing.assert_allclose(
        responses(sales, {"kind": ["tv", "none"]}).mean(0), [2, 1], rtol=0.03
    )
    sales["advert"] = sales["advert"].map({True: 1})
    with pytest.raises(jt.JaxtrainError, match=r"'advert' is never 0, and is blank in 8.% of"):
        jt.forecast.train(sales, horizon=2, known="advert", **QUICK)


def test_returns_typing_errors_and_a_bending_effect_leave_a_price_its_elasticity():
    def sell(frame, item):
        frame["heat"] = np.random.default_rng(item).uniform(-5, 35, len(frame))
        return (200 if item < 4 else 0.3) * (frame.price / 2) ** -2 * 1.03 ** abs(frame.heat - 15)

    sales = shop(sell)
    sales.loc[(sales.index > 840) & (sales.index % 10 == 0), "y"] = -1
    sales.loc[[5, 300], "price"] *= 100
    found = responses(sales, {"price": [2, 2.5], "heat": 15.0})[:4]
    np.testing.assert_allclose(found[:, 1] / found[:, 0], 1 / 1.25**2, rtol=0.1)


def test_a_promotion_that_few_items_have_is_found():
    def sell(frame, item):
        frame["advert"] &= item in (1, 2)
        return 100 * (frame.price / 2) ** -2 * 3.0**frame.advert

    found = responses(shop(sell, 400, 70), {"advert": [True], "price": 2.0})
    assert found[1, 0] == pytest.approx(3, rel=0.1)


def test_a_slow_sellers_mean_follows_a_price_rise():
    sales = shop(lambda x, _: 0.6 * (x.price / 2) ** -2, items=30)
    options = QUICK | {"model": "dlinear", "head": "negative-binomial"}
    forecaster = jt.forecast.train(sales, horizon=1, known="price", refit=False, **options)
    plan = (
        sales.groupby("unique_id")
        .tail(1)
        .drop(columns="y")
        .assign(ds=lambda x: x.ds + pd.Timedelta("1D"))
    )
    usual, dear = (
        forecaster.predict(sales, future=plan.assign(price=x), mean=True) for x in (2, 4)
    )
    assert (dear["q0.9"] % 1 == 0).all()
    assert dear["mean"].sum() / usual["mean"].sum() == pytest.approx(0.25, rel=0.25)


def test_a_level_that_keeps_to_its_mean_is_forecast_there_unless_it_has_a_season():
    rng = np.random.default_rng(0)
    noise = np.exp(rng.normal(0, 0.3, (41, 150)))
    noise[-1] *= np.tile([1, 1, 1, 1, 3], 30)
    panel = jt.forecast.read(dict(enumerate(100 * noise)))
    found = reverting_level(panel, Origins(np.arange(41), panel.lengths), 5, 2, [0.1, 0.5, 0.9])
    truth = 100 * np.exp(0.3 * np.array([-1.2816, 0, 1.2816]))
    np.testing.assert_allclose(found[:-1, 0].mean(0), truth, rtol=0.04)
    assert np.isnan(found[-1]).all()


@pytest.mark.parametrize("level", [100, 0])
def test_an_effect_that_adds_is_left_to_a_network_that_can_read_it(level):
    rng = np.random.default_rng(0)
    load = pd.DataFrame({"unique_id": "a", "ds": pd.date_range("2024", periods=300)})
    load["heat"] = rng.uniform(-15, 15, 300)
    load["y"] = level + 4 * load.heat + rng.normal(0, 1, 300)
    assert CovariateEffects().fit(jt.forecast.read(load, known="heat")).regression is None
    found = responses(load, {"heat": [0, 20]}, may_add=True)
    assert np.diff(found).item() == pytest.approx(80, rel=0.02)


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    sales, run = shop(lambda x, _: 400 * (x.price / 2) ** -3, 3), tmp_path_factory.mktemp("run")
    jt.forecast.train(sales[sales.ds < "2024-06"], horizon=4, known="price", workdir=run, **QUICK)
    return sales, run


def test_a_stored_network_that_reads_no_covariates_follows_a_price_rise(priced):
    sales, run = priced
    days = sales.ds.max() + pd.to_timedelta([1, 2, 3, 4], "D")
    plan = pd.DataFrame({"unique_id": "i0", "ds": days, "price": [2, 2.2, 2.4, 2.6]})
    updated = jt.forecast.train(sales, load=run, progress=False)
    for forecaster in (jt.forecast.load(run), updated):
        found = forecaster.predict(sales[sales.unique_id == "i0"], future=plan)["forecast"]
        np.testing.assert_allclose(found, 400 * (plan.price / 2) ** -3, rtol=0.15)


def test_an_update_finds_a_response_that_only_the_new_steps_show(tmp_path):
    def sell(frame, _):
        frame["advert"] &= frame.ds >= "2024-06"
        return 400 * 3.0**frame.advert

    sales, options = shop(sell, 3), {"workdir": tmp_path, **QUICK}
    jt.forecast.train(sales[sales.ds < "2024-06"], horizon=4, known="advert", **options)
    updated = jt.forecast.train(sales, load=tmp_path, progress=False)
    (effects,) = (x for x in updated.transforms if isinstance(x, CovariateEffects))
    np.testing.assert_allclose(responses(sales, {"advert": [True]}, effects), 3, rtol=0.05)


def test_each_window_of_a_backtest_is_the_forecast_from_its_own_history(priced):
    sales, run = priced
    forecaster = jt.forecast.load(run)
    windows = forecaster.backtest(sales, windows=3, step=9)
    for cutoff, window in windows.groupby("cutoff"):
        plan = sales[sales.ds > cutoff].drop(columns="y").groupby("unique_id").head(4)
        alone = forecaster.predict(sales[sales.ds <= cutoff], future=plan)
        np.testing.assert_allclose(window["q0.9"], alone["q0.9"], rtol=1e-5)
