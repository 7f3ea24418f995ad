"""The built-in models, datasets and records."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toys
from lines import QUICK, glyph_lines, write_lines
from series import LINEAR, weekly_sales

import jaxtrain as jt
from jaxtrain.experiments import LocalTrainer, join_predictions, read_tasks, rolling
from jaxtrain.experiments._builtin._cross_section import CrossSection
from jaxtrain.experiments._builtin._records import Portfolio, Signal
from jaxtrain.experiments._builtin._reweighters import ByValue

EXAMPLES = Path(__file__).parents[2] / "examples"
DAYS = pd.bdate_range("2024-01-01", periods=120)
SEGMENTS = {"train": [None, DAYS[59]], "valid": [DAYS[60], DAYS[79]], "test": [DAYS[80], None]}


def spec(name, **kwargs):
    return {"class": name, "kwargs": kwargs}


def trained(tasks, root):
    recorders = LocalTrainer(root=root, progress=False)(tasks)
    assert [recorder.error for recorder in recorders] == [None] * len(recorders)
    return recorders


def market():
    """The label follows `x` for half of the stocks, and opposes it for the others."""
    index = pd.MultiIndex.from_product([DAYS, list("ABCDEFGHIJ")], names=["Date", "Ticker"])
    rng, frame = np.random.default_rng(0), index.to_frame(index=False)
    x, trend = rng.normal(size=len(frame)), np.arange(len(frame)) // 10
    label = 0.01 * x * np.where(frame["Ticker"] < "F", 1, -1)
    return frame.assign(x=x, trend=trend, label=label, price=100 * rng.lognormal(0, 0.1, len(x)))


def test_a_rolling_ranker_follows_its_reweighter_and_refits_its_scaler(tmp_path):
    market().to_csv(tmp_path / "market.csv", sep=";", decimal=",", index=False)
    task = {
        "model": spec("ranker", hidden=[], epochs=8, lr=0.1, devices=1, monitor="loss"),
        "dataset": spec("cross-section", data=tmp_path / "market.csv", segments=SEGMENTS),
        "reweighter": spec("by-value", column="instrument", weights=dict.fromkeys("FGHIJ", 0)),
        "record": ["predictions", "signal", spec("portfolio", top=2, drop=1)],
    }
    recorders = trained(rolling(task, step=25), tmp_path)
    models = [recorder.load_model() for recorder in recorders]
    assert [model.run.config["task"]["centre"][1] for model in models] == [29.5, 54.5]
    joined = join_predictions(recorders)
    assert list(joined["date"].unique()) == list(DAYS[80:]) and len(joined) == 400
    assert jt.experiments.signal_analysis(joined[joined["instrument"] < "F"]).metrics["ic"] > 0.9
    again = models[0].predict(recorders[0].load_dataset())
    pd.testing.assert_frame_equal(again, recorders[0].load_artifact("predictions"))
    assert {"val_loss", "rank_icir", "max_drawdown"} <= set(recorders[0].metrics)
    assert recorders[0].load_artifact("portfolio-plot").startswith(b"\x89PNG")


def test_prices_give_features_from_the_past_and_labels_from_after_the_trade():
    frame = market()[["Date", "Ticker", "price", "trend"]]
    later = frame.assign(price=frame["price"] * np.where(frame["Date"] >= DAYS[60], 3, 1))
    train, changed = (
        CrossSection(x, SEGMENTS, price="price", volume="trend", horizon=2).segment("train")
        for x in (frame, later)
    )
    pd.testing.assert_frame_equal(train, changed)
    assert train["date"].max() == DAYS[56]
    price, row = frame["price"][::10].to_numpy(), train.iloc[100]
    expected = [price[10] / price[5], price[13] / price[11], price[12] / price[11]]
    assert list(1 + row[["return_5", "label", "next_return"]]) == pytest.approx(expected)


def test_a_move_during_a_halt_is_earned_by_the_row_before_it():
    frame = market()[["Date", "Ticker"]].assign(
        price=lambda x: np.where(x["Date"] < DAYS[12], 2, 1)
    )
    halted = (frame["Ticker"] == "A") & frame["Date"].isin(DAYS[10:12])
    rows = CrossSection(frame[~halted], SEGMENTS, price="price").segment("train")
    assert set(rows.groupby("instrument")["next_return"].sum()) == {-0.5}


def scored_by(scores, dataset, record, tmp_path):
    """Return a record's metrics for a function of the test rows."""
    (recorder,) = LocalTrainer(root=tmp_path, delay=True).train(toys.task())
    rows = dataset.segment("test")
    pred = rows[["date", "instrument"]].assign(score=scores(rows))
    return record.generate(recorder, pred, dataset)


@pytest.mark.parametrize("has_rows", [True, False])
@pytest.mark.parametrize(("first", "last", "earned"), [(89, 98, 0), (85, 88, 0.5)])
def test_nothing_is_bought_or_sold_during_a_halt(has_rows, first, last, earned, tmp_path):
    """A has no price on days 90 to 99, and B doubles on day 95."""
    prices = pd.DataFrame(100.0, DAYS.rename("date"), list("ABC"))
    prices.iloc[90:100, 0], prices.iloc[100:, 0], prices.iloc[95:, 1] = np.nan, 150, 200
    frame = prices.reset_index().melt("date", var_name="instrument", value_name="price")
    dataset = CrossSection(frame if has_rows else frame.dropna(), SEGMENTS, price="price")

    def scores(rows):
        is_a_wanted = rows["date"].between(DAYS[first], DAYS[last])
        is_b_wanted = (rows["date"] > DAYS[last]) & (earned > 0)
        wanted = np.select([is_a_wanted, is_b_wanted], ["A", "B"], "C")
        return (rows["instrument"] == wanted) + 0.5 * (rows["instrument"] == "C")

    record = Portfolio(top=1, drop=1, buy_cost=0, sell_cost=0, periods_per_year=38)
    assert scored_by(scores, dataset, record, tmp_path)["annual_return"] == pytest.approx(earned)
    labels = dataset.segment("test").set_index(["instrument", "date"])["label"]
    assert labels["A"].max() == 0


@pytest.mark.parametrize("given", [{}, {"periods_per_year": 252}, {"periods_per_year": 50.4}])
def test_a_label_of_five_days_counts_once_in_five_days(given, tmp_path):
    frame = market().assign(label=lambda x: 0.05 * (x["Ticker"] < "C"))
    dataset = CrossSection(frame, SEGMENTS, label="label", horizon=5)
    run = partial(scored_by, lambda rows: rows["label"], dataset, tmp_path=tmp_path)
    assert run(Signal(**given))["long_short_annual"] == pytest.approx(2.52)
    assert run(Portfolio(top=2, buy_cost=0, **given))["annual_return"] == pytest.approx(2.52)


def test_a_label_that_looks_ahead_stays_out_of_the_next_segment():
    assert CrossSection(market(), SEGMENTS, horizon=5).segment("train")["date"].max() == DAYS[54]


def test_bare_scores_get_their_labels_and_a_last_window_may_have_none(tmp_path):
    market().to_csv(tmp_path / "market.csv", index=False)
    task = {
        "model": "toys:Momentum",
        "dataset": spec(
            "cross-section", data=tmp_path / "market.csv", segments=SEGMENTS, price="price"
        ),
        "record": [
            spec("predictions", model="<MODEL>", dataset="<DATASET>"),
            "signal",
            "portfolio",
        ],
    }
    first, last = trained(rolling(task, step=38), tmp_path)
    assert first.load_artifact("predictions")["label"].notna().all()
    assert "ic" in first.metrics and not last.metrics


def test_weights_by_value_match_numbers_as_numbers():
    weights = ByValue("size", {"1": 5}).reweight(pd.DataFrame({"size": [1.0, 2.0]}))
    assert weights.tolist() == [5, 1]
    with pytest.raises(ValueError, match=r"would change nothing.* have 1\.0, 2\.0"):
        ByValue("size", {"3": 5}).reweight(pd.DataFrame({"size": [1.0, 2.0]}))


def test_a_forecasting_window_trains_on_its_own_segments_alone(tmp_path):
    sales = weekly_sales()
    outside = ~sales["ds"].between("2024-01-15", "2024-03-31")
    segments = {
        "train": ["2024-01-15", "2024-03-15"],
        "valid": ["2024-03-16", "2024-03-31"],
        "test": ["2024-04-03", "2024-04-12"],
    }
    tasks = []
    for name, frame in (("a", sales), ("b", sales.assign(y=sales["y"] + 500 * outside))):
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        tasks.append(
            {
                "model": spec("forecaster", **LINEAR),
                "dataset": spec("series", data=tmp_path / f"{name}.csv", segments=segments),
                "reweighter": spec("recency", half_life=20),
                "record": ["predictions", "forecast-metrics"],
            }
        )
    first, second = trained(tasks, tmp_path)
    assert first.metrics["val_loss"] == second.metrics["val_loss"]
    frame = first.load_artifact("predictions")
    assert list(frame["ds"].unique()) == list(pd.date_range("2024-04-03", "2024-04-12"))
    assert list(frame["cutoff"].dt.day.unique()) == [2, 9]
    assert first.metrics["mae"] == pytest.approx((frame["forecast"] - frame["y"]).abs().mean())
    pd.testing.assert_frame_equal(first.load_model().predict(first.load_dataset()), frame)


def test_no_score_comes_from_steps_that_a_loaded_run_has_learnt(tmp_path, monkeypatch):
    weekly_sales().to_csv(data := tmp_path / "sales.csv", index=False)
    jt.forecast.train(data, workdir=tmp_path / "base", **LINEAR)
    # It has learnt the test week, and the week before is left to validate on.
    options = {"model": "series:Linear", "load": str(tmp_path / "base"), "epochs": 1}
    options |= {"steps_per_epoch": 2, "refit": False}
    del options["model"]  # The run has that, and the horizon.
    models = [options, options | {"allow_learnt": True}]
    tasks = [
        {
            "model": spec("forecaster", **model),
            "dataset": spec("series", data=data),
            "record": "forecast-metrics",
        }
        for model in models
    ]
    trainer = jt.experiments.PoolTrainer(root=tmp_path, progress=False)
    calls = []

    def counted(task, recorder):
        calls.append(recorder.id)
        jt.experiments.run_task(task, recorder)

    (refused,) = trainer(tasks[0], counted)
    (allowed,) = trainer(tasks[1])
    assert "allow_learnt" in refused.error and not list(refused.workdir.glob("*"))
    assert calls == [refused.id]
    assert allowed.metrics["mase"] > 0
    assert trainer(tasks[1]) == [allowed]
    with monkeypatch.context() as patch:
        patch.setattr("series.Linear.edited", True, raising=False)
        assert trainer.add(tasks[1]) != [allowed]

    task = jt.experiments.make_task(data, tmp_path / "task", horizon=7)
    refused, allowed = jt.experiments.benchmark(task, models, progress=False).to_dict("records")
    assert "allow_learnt" in refused["error"] and np.isnan(refused["mase"])
    assert allowed["mase"] > 0


def test_a_recognition_task_reports_its_errors_and_ignores_lines_without_weight(tmp_path):
    right = glyph_lines(48)
    wrong = [(image, "ccccc") for image, _ in right]
    folders = {"train": right + wrong, "valid": glyph_lines(8, seed=1)}
    task = {
        "model": spec("recognizer", **QUICK, epochs=12),
        "dataset": spec("lines", **{x: write_lines(tmp_path / x, folders[x]) for x in folders}),
        "reweighter": spec("by-value", column="text", weights={"ccccc": 0}),
        "record": ["predictions", "ocr-report"],
    }
    (recorder,) = trained(task, tmp_path)
    frame = recorder.load_artifact("predictions")
    assert recorder.metrics["cer"] == frame["errors"].sum() / frame["truth"].str.len().sum() < 0.1
    assert "CER" in recorder.load_artifact("ocr-report.html")
    assert recorder.load_model().predict(tmp_path / "valid")["text"].equals(frame["text"])


def test_the_sweep_example_is_valid():
    assert len(read_tasks(EXAMPLES / "forecast_sweep.yaml")) == 4


def test_the_ranking_example_rolls_to_the_last_trading_day(real_data):
    windows = read_tasks(EXAMPLES / "stock_ranking.yaml")
    assert windows[-1]["dataset"]["kwargs"]["segments"]["test"][1] == "2017-09-01"
