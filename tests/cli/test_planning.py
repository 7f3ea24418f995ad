import io

import pandas as pd
import pytest
from series import split, weekly_sales

QUICK = "--epochs 2 --steps-per-epoch 5 --devices 1 --no-progress"


def table(outcome):
    assert outcome.status == 0, outcome.err
    return pd.read_csv(io.StringIO(outcome.out))


def test_a_planners_week(jaxtrain):
    sales = weekly_sales()
    sales.loc[100, "y"] = 99_999
    history, actuals = split(sales, 7)
    for name, frame in {"all": sales, "sales": history, "week": actuals}.items():
        frame.to_csv(f"{name}.csv", index=False)
    settings = f"--horizon 7 --model series:Linear --context 14 --holidays US {QUICK}"
    trained = jaxtrain(f"forecast train sales.csv --out run {settings}")
    assert trained.status == 0 and "99999 in 'a' at 2024-04-10" in trained.err

    totals = table(jaxtrain("forecast predict run sales.csv --total 7 --mean"))
    scores = jaxtrain("forecast test run sales.csv week.csv --total 7 --json").json
    assert scores["bias"] == pytest.approx(totals["mean"].sum() / actuals["y"].sum() - 1, abs=1e-5)

    assert jaxtrain(f"forecast train all.csv --load run --out run --overwrite {QUICK}").status == 0
    assert table(jaxtrain("forecast predict run all.csv --total 7"))["ds"][0] == "2024-05-06"
    refused = jaxtrain("forecast train all.csv --load run --out other --horizon 8")
    assert refused.status == 2 and "horizon is 8" in refused.err

    line = f"forecast backtest all.csv --load run --windows 2 --total 7 --mean {QUICK}"
    assert "has learnt from the steps to be scored" in jaxtrain(line).err
    frame = table(jaxtrain(f"{line} --allow-learnt"))
    assert len(frame) == 6 and "mean" in frame


def test_a_backtest_of_an_update_is_scored_on_the_runs_column_and_season(jaxtrain):
    weekly_sales().rename(columns={"y": "sold"}).assign(value=1e6).to_csv("sales.csv", index=False)
    settings = f"--horizon 7 --model series:Linear --context 14 --target sold --season 4 {QUICK}"
    jaxtrain(f"forecast train sales.csv --out run {settings}")
    line = f"forecast backtest sales.csv --load run --windows 1 --allow-learnt --json {QUICK}"
    scores = jaxtrain(line).json
    assert scores["season"] == 4 and scores["mae"] < 100
