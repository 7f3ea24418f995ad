"""Forecasts split into a baseline, and the parts due to known covariates and holidays."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from series import LINEAR, MIXER, split, weekly_sales, with_promotions

import jaxtrain as jt
from jaxtrain.forecast._predict._assembling import combination_of
from jaxtrain.forecast._series._usual import usual_values

DAYS = pd.date_range("2024-01-01", periods=120)
HISTORY, PLAN = split(with_promotions(weekly_sales(days=54)), 7)  # The plan has Presidents' Day.


class Formula:
    """Stands for a network whose forecast is a known function of each step's covariates."""

    horizon, has_samples = 7, False

    def __init__(self, function):
        self.function, self.calls = function, 0

    def quantiles(self, panel, origins, levels, paths=0, seed=0):
        self.calls += 1
        places = (panel.offsets[origins.series] + origins.positions)[:, None] + np.arange(7)
        values = self.function(**{name: x.values[places] for name, x in panel.known.items()})
        return np.repeat(values[..., None], len(levels), axis=-1)


@pytest.fixture(scope="module")
def naive():
    return jt.forecast.train(weekly_sales(), **LINEAR | {"model": "seasonal-naive", "epochs": 1})


@pytest.fixture
def shop(naive):
    """Gives a forecaster with a formula, a history and a plan, for these covariates' values."""

    def make(function, **known):
        history = pd.DataFrame({"unique_id": "a", "ds": DAYS[:-7], "y": DAYS[:-7].day})
        plan = pd.DataFrame({"unique_id": "a", "ds": DAYS[-7:]})
        for name, (before, ahead) in known.items():
            history[name], plan[name] = np.resize(before, len(history)), np.resize(ahead, 7)
        schema = naive.config.schema | {"known": list(known)}
        config = dataclasses.replace(naive.config, schema=schema)
        return dataclasses.replace(naive, predictor=Formula(function), config=config), history, plan

    return make


def test_effects_that_add_come_back_and_those_that_multiply_share_their_product(shop):
    forecaster, history, plan = shop(
        lambda price, promo, heat: 100 * (2 / price) * 1.5**promo + 3 * heat,
        price=([2, 2, 2, 1.5], [2, 1, 2, 1, 4]),
        promo=([0, 0, 1], [0, 0, 1, 1, 0]),
        heat=([10], [10, 12, 10, 10, 5]),
    )
    parts = forecaster.explain(history, future=plan)
    assert list(parts) == ["unique_id", "ds", "forecast", "baseline", "price", "promo", "heat"]
    expected = [[130, 0, 0, 0], [130, 100, 0, 6], [130, 0, 50, 0], [130, 125, 75, 0]]
    np.testing.assert_allclose(parts.iloc[:5, 3:], [*expected, [130, -50, 0, -15]])


@pytest.mark.parametrize("multiplies", [True, False])
def test_true_effects_come_back_to_within_a_tenth(multiplies):
    rng, sales = np.random.default_rng(0), weekly_sales(noise=1)
    base, price = sales["y"], rng.choice([2, 2, 2, 1.8, 1.5], len(sales))
    effect = base * ((price / 2) ** -2 - 1) if multiplies else 400 * (price - 2)
    history, plan = split(sales.assign(y=base + effect, price=price), 7)
    options = LINEAR | {"model": "seasonal-naive", "epochs": 1}
    parts = jt.forecast.train(history, known="price", **options).explain(history, future=plan)
    np.testing.assert_allclose(parts["price"], effect[plan.index], rtol=0.1)
    np.testing.assert_allclose(parts["baseline"], base[plan.index], rtol=0.1)


def test_many_covariates_take_few_forecasts_and_one_as_usual_has_no_part(shop):
    flags = {f"x{index}": ([0, 0, 1], [1]) for index in range(9)} | {"idle": ([0, 0, 1], [0])}
    forecaster, history, plan = shop(lambda **x: sum(x.values()) + 6 * x["x2"] * x["x7"], **flags)
    parts = forecaster.explain(history, future=plan).iloc[0]
    assert parts[list(flags)].tolist() == [1, 1, 4, 1, 1, 1, 1, 4, 1, 0]
    assert forecaster.predictor.calls <= 4 * 9


def test_a_covariate_named_like_a_column_gets_a_name_of_its_own(shop):
    known = {"forecast": ([0], [1]), "baseline": ([0], [2]), "baseline_part": ([0], [3])}
    forecaster, history, plan = shop(lambda **x: 10.0 + sum(x.values()), **known)
    parts = forecaster.explain(history, future=plan).iloc[0, 2:].to_dict()
    expected = {"forecast_part": 1, "baseline_part_part": 2, "baseline_part": 3}
    assert parts == pytest.approx({"forecast": 16, "baseline": 10} | expected)


def test_the_total_of_a_plan_that_skips_a_day_is_explained(shop):
    forecaster, history, plan = shop(
        lambda promo: 10 + 5 * np.nan_to_num(promo), promo=([0, 1], [1, 0])
    )
    plan.loc[2:, "ds"] += pd.Timedelta(days=1)
    days = forecaster.explain(history, future=plan)
    assert days["ds"].tolist() == plan["ds"].tolist()
    np.testing.assert_allclose(days["promo"], 5 * plan["promo"])
    (week,) = forecaster.explain(history, future=plan, total=7, mean=True).to_dict("records")
    assert [week[name] for name in ("mean", "baseline", "promo")] == pytest.approx([90, 70, 20])


def test_an_item_that_is_launched_with_a_promotion_has_its_peers_response(shop):
    forecaster, history, plan = shop(lambda promo: 10.0 + 5 * promo, promo=([0, 1], [0]))
    plan = pd.concat([plan, plan.assign(unique_id="new", promo=1)])
    parts = forecaster.explain(history, future=plan)
    np.testing.assert_allclose(
        parts["forecast"], forecaster.predict(history, future=plan)["forecast"]
    )
    np.testing.assert_allclose(parts[["baseline", "promo"]], [[10, 0]] * 7 + [[10, 5]] * 7)
    (axes,) = forecaster.plot_explanation(history, future=plan, series="new").axes
    assert axes.get_title("right") == "baseline: promo 0"


@pytest.mark.parametrize(
    ("values", "usual"),
    [
        ([1, 1, 1, 0], 0),  # A promotion on most days.
        (["yes", "yes", "no"], "no"),
        ([0.1, 0.2, 0.2, 0], 0),  # A discount.
        ([3.0, 2.0, 3.0, 2.4, 2.7], 3.0),  # A price that is cut on most days.
        ([3.0] * 80 + [3.3] * 40, 3.3),  # A new list price.
        ([3.0] * 110 + [2.0] * 10, 3.0),
        (["rain", "sun", "sun", "fog"], "sun"),
        (np.arange(120.0) - 40, 34),  # A temperature, of which the last 91 count.
    ],
)
def test_the_usual_value_is_off_or_else_the_regular_recent_one(values, usual):
    frame = pd.DataFrame({"ds": DAYS, "y": 5.0, "x": np.resize(values, 120)})
    assert usual_of(frame) == {"x": usual}


def test_a_shop_is_usually_open_and_its_price_is_that_without_a_promotion():
    is_open, promo = DAYS.day_of_week < 5, DAYS.day % 3 > 0
    frame = pd.DataFrame({"ds": DAYS, "y": 5.0 * is_open, "open": is_open, "promo": promo})
    assert usual_of(frame.assign(price=3 - promo)) == {"open": 1, "promo": 0, "price": 3}


def usual_of(frame):
    panel = jt.forecast.read(frame, known=list(frame.columns[2:]))
    found = usual_values(panel, jt.forecast.Origins(np.arange(1), panel.lengths))
    return {k: x.categories[x.values[0]] if x.categories else x.values[0] for k, x in found.items()}


@pytest.fixture(scope="module")
def forecasters(tiny_chronos):
    def train(options):
        return jt.forecast.train(HISTORY, known="promo", holidays="US", **options)

    tiny = {"model": "deepar", "model_options": {"width": 4, "layers": 1}}
    found = {
        "autoregressive": train(LINEAR | tiny | {"epochs": 1}),
        "multivariate": train(MIXER | {"epochs": 1}),
        "pretrained": train(tiny_chronos | {"horizon": 7}),
    }
    members = [found["autoregressive"], found["pretrained"]]
    return found | {"combination": combination_of(members, [0.5, 0.5], run=None)}


@pytest.mark.parametrize("name", ["autoregressive", "multivariate", "pretrained", "combination"])
def test_the_parts_add_up_to_the_forecast_of_any_network(name, forecasters):
    forecaster, history = forecasters[name], HISTORY
    plan = PLAN.assign(promo=np.where(PLAN["unique_id"] == "a", "off", "on"))
    parts = forecaster.explain(history, future=plan)
    expected = forecaster.predict(history, future=plan)
    pd.testing.assert_frame_equal(parts.iloc[:, :3], expected.iloc[:, :3])
    np.testing.assert_allclose(parts.iloc[:, 3:].sum(axis=1), expected["forecast"], rtol=1e-12)
    assert list(parts)[3:] == ["baseline", "promo", "holidays"]
    assert parts["holidays"].any() and parts["promo"][7:].all()
    assert parts["promo"][:7].any() == (name == "multivariate")
    unpromoted = forecaster.explain(history, future=plan.assign(promo="off"))
    np.testing.assert_allclose(unpromoted["baseline"], parts["baseline"])


def test_the_picture_stacks_the_parts_on_the_baseline_and_keeps_names_as_text(shop, tmp_path):
    known = {"_deal": ([0, 0, 1], [1]), r"$\cut$": ([0], [2]), "rain": ([0], [1])}
    forecaster, history, plan = shop(lambda rain, **x: 10.0 + sum(x.values()) - 4 * rain, **known)
    figure = forecaster.plot_explanation(history, future=plan, file=tmp_path / "why.png")
    bars = [(x[0].get_y(), x[0].get_height()) for x in figure.axes[0].containers]
    np.testing.assert_allclose(bars, [(10, 1), (11, 2), (10, -4)])
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["history", "baseline", "forecast", *known]


def test_a_plot_marks_promotions_and_holidays_on_the_days_of_the_plan(shop):
    from matplotlib.dates import date2num

    heat = np.random.default_rng(0).normal(size=113)
    forecaster, history, plan = shop(
        lambda promo, heat: 10 + np.nan_to_num(promo),
        promo=(np.arange(113) == 100, [0, 0, 0, 1, 1, 0, 0]),
        heat=(heat, heat),
    )
    config = dataclasses.replace(forecaster.config, holidays="NL")
    plan.loc[2:, "ds"] += pd.Timedelta(days=1)
    figure = dataclasses.replace(forecaster, config=config).plot(history, future=plan)
    (axes,) = figure.axes
    (median,) = (line for line in axes.lines if line.get_label() == "median")
    assert list(median.get_xdata()) == list(plan["ds"].to_numpy())
    np.testing.assert_allclose(median.get_ydata(), 10 + plan["promo"])
    marks = [path.get_extents().intervalx for path in axes.collections[-1].get_paths()]
    noons = ["2024-04-09", "2024-04-10", "2024-04-26", "2024-04-28"]
    np.testing.assert_array_equal(np.ravel(marks), date2num(pd.to_datetime(noons)) + 0.5)
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels[-3:] == ["median", "promo", "public holiday"]
    assert axes.texts[-1].get_position()[0] == date2num(pd.Timestamp("2024-04-26 12:00"))
