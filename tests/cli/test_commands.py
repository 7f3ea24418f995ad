import io
from pathlib import Path

import pandas as pd
import pytest
from series import DECILES, split, weekly_sales, with_promotions

import jaxtrain as jt
from jaxtrain._cli._main import run

QUICK = "--horizon 7 --model series:Linear --context 14 --epochs 2 --no-refit --devices 1"
NAMED = "--id shop --time day --target sales"


@pytest.fixture
def files(jaxtrain):
    parts = split(with_promotions(weekly_sales(["007", "7"])), 7)
    for name, part in zip(("history.csv", "actuals.csv"), parts, strict=True):
        part = part.rename(columns={"unique_id": "shop", "ds": "day", "y": "sales"})
        part.to_csv(name, index=False)


def test_a_forecaster_is_trained_used_and_tested(jaxtrain, files):
    trained = jaxtrain(f"forecast train history.csv --out run {QUICK} {NAMED} --known promo --json")
    assert trained.json["epochs"] == 2
    assert "2 series of 113 points, frequency D" in trained.err

    printed = jaxtrain("forecast predict run history.csv --future actuals.csv --plot plot.svg").out
    frame = pd.read_csv(io.StringIO(printed), dtype={"unique_id": str})
    assert list(frame.columns) == ["unique_id", "ds", "forecast", *DECILES]
    assert list(frame.iloc[0, :2]) == ["007", "2024-04-23"]
    assert "<svg" in Path("plot.svg").read_text()

    scores = jaxtrain("forecast test run history.csv actuals.csv --json --per-series each.csv").json
    errors = frame["forecast"] - pd.read_csv("actuals.csv")["sales"]
    assert scores["mae"] == pytest.approx(errors.abs().mean())
    assert {"mase", "smape", "wql", "mse"} <= scores.keys() & scores["seasonal_naive"].keys()
    assert len(pd.read_csv("each.csv")) == 2
    assert "seasonal naive" in jaxtrain("forecast test run history.csv actuals.csv").out

    for name, read in (("f.xlsx", pd.read_excel), ("f.parquet", pd.read_parquet)):
        assert not jaxtrain(
            f"forecast predict run history.csv --future actuals.csv --out {name}"
        ).out
        assert list(read(name)["forecast"]) == pytest.approx(list(frame["forecast"]))

    described = jaxtrain("info run --json --plot curves.svg").json
    assert "<svg" in Path("curves.svg").read_text()
    assert (described["kind"], described["status"]) == ("forecast", "finished")
    assert "--resume" in jaxtrain(f"forecast train history.csv --out run {QUICK} {NAMED}").err


def test_a_backtest_prints_forecasts_or_scores(jaxtrain, files):
    command = f"forecast backtest history.csv --windows 2 {QUICK} {NAMED}"
    frame = pd.read_csv(io.StringIO(jaxtrain(command).out))
    assert list(frame.columns) == ["unique_id", "ds", "cutoff", "y", "forecast", *DECILES]
    assert sorted(set(frame["cutoff"])) == ["2024-04-08", "2024-04-15"]
    errors = frame["forecast"] - frame["y"]
    assert jaxtrain(f"{command} --json").json["mae"] == pytest.approx(errors.abs().mean())


def test_a_backtest_of_several_models_scores_each_as_it_would_alone(jaxtrain, files):
    command = f"forecast backtest history.csv --windows 2 {QUICK} {NAMED} --static region"
    several = f"{command} --model seasonal-naive --out runs"
    flags = "--json --per-series scores.csv"
    linear, naive = jaxtrain(f"{several} {flags}").json["results"]
    assert (linear["model"], naive["model"]) == ("series:Linear", "seasonal-naive")
    assert linear["wql"] == pytest.approx(jaxtrain(f"{command} --json").json["wql"])
    assert naive["mae"] == pytest.approx(naive["seasonal_naive"]["mae"], rel=1e-4)
    assert pd.read_csv("scores.csv")["model"].value_counts().tolist() == [2, 2]
    assert len(jt.forecast.load("runs/seasonal-naive/window-1").predict("history.csv")) == 14

    rows = [line.split() for line in jaxtrain(f"{several} --resume").out.splitlines()]
    assert rows[0][:3] == ["Model", "MASE", "wQL"]
    for row, own in zip(rows[1:], sorted([linear, naive], key=lambda x: x["wql"]), strict=False):
        assert row[:2] == [own["model"], f"{own['mase']:.3f}"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("series:Linear", "Two models are called"),
        ("dlinear horizon=3", "must have the same horizon"),
        ("dlinear widht=3", "The model 'dlinear widht=3'"),
    ],
)
def test_models_that_cant_be_compared_are_refused_before_any_is_trained(
    files, capsys, model, message
):
    line = f"forecast backtest history.csv --windows 2 --out runs {QUICK} {NAMED} --model"
    assert run([*line.split(), model]) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "lr: 5e-3\nseed: 3\nbatch-size: 8\nknown: [promo]\nid: shop\nrefit: no\n"),
        ("c.json", '{\n\t"lr": 5e-3, "seed": 3, "batch_size": 8, "known": "promo", "id": "shop"}'),
    ],
)
def test_a_config_file_sets_flags_and_flags_override_it(jaxtrain, files, name, text):
    Path(name).write_text(text, encoding="utf-16")
    flags = f"{QUICK} --target sales --config {name} --seed 4"
    assert jaxtrain(f"forecast train history.csv --out run {flags}").status == 0
    config = jt.load_run("run").config
    assert (config["optimizer"]["lr"], config["seed"], config["train"]["batch_size"]) == (
        5e-3,
        4,
        8,
    )
    assert list(config["task"]["recipe"]["encodings"]["known"]) == ["promo"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("forecast train absent.csv --horizon 3 --out run", "absent.csv: no such file"),
        ("forecast train history.csv --out run", "--horizon"),
        ("forecast train history.csv --horizon 3 --out run --optimizer adan", "mean 'adam'"),
        ("forecast train history.csv --horizon 3 --out run --devices 99", "99 devices"),
        ("forecast train history.csv --horizon 3 --out run --config c.yaml", "mean 'epochs'"),
        ("forecast predict run history.csv", "run does not exist"),
        ("forecast predict run history.csv --plot bands.gif", "must end in .png"),
        ("forecast test run history.csv history.csv --per-series each.ods", "written as .csv"),
        ("info run --plot curves", "must end in .png"),
        ("ocr train absent --out run", "absent: no such file"),
        ("ocr train . --out run --batch-size 0", "batch_size must be"),
        ("ocr train . --out run --resize add", "needs --load"),
        ("ocr train . --out run --append 2", "needs --load"),
        ("ocr train . --out run --spec Lbx8", "square brackets"),
        ("ocr train --out run", "at least one INPUT"),
        ("ocr test run .", "run does not exist"),
        ("info run", "run does not exist"),
        ("fit", "No such command"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_nothing(jaxtrain, line, message):
    weekly_sales().to_csv("history.csv", index=False)
    Path("c.yaml").write_text("epoch: 3")
    outcome = jaxtrain(line)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert not Path("run").exists()


def test_the_demo_replaces_only_its_own_files(jaxtrain):
    Path("lines").mkdir()
    outcome = jaxtrain("demo --out .")
    assert outcome.status == 2 and "would replace lines" in outcome.err


def test_an_ensemble_reports_each_member_and_a_refused_call_leaves_no_folder(jaxtrain):
    weekly_sales().to_csv("sales.csv", index=False)
    line = "forecast train sales.csv --horizon 7 --model series:Linear --out run --epochs 2"
    for flags, message in [
        ("--strata serie", "cluster:N"),
        ("--gradient scott --ensemble 2", "can't"),
    ]:
        outcome = jaxtrain(f"{line} {flags}")
        assert outcome.status == 2 and message in outcome.err
        assert not Path("run").exists()
    flags = "--ensemble 2 --member-lr 0.01 --member-lr 0 --no-refit --devices 1 --json"
    assert [x["best_epoch"] for x in jaxtrain(f"{line} {flags}").json["members"]] == [2, 1]
    assert "1: status finished" in jaxtrain("info run").out
