"""Can a planner use the forecasts? Measures prices, totals, outliers, holidays and updates."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import harness
import numpy as np
import pandas as pd

import jaxtrain as jt

Rows = Iterator[dict[str, Any]]
SERIES, DAYS = 200, 365


def task(flags: argparse.Namespace, name: str) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return a task of the suite, and the options to train on it with."""
    folder = harness.data(flags, f"series/suite/{name}")
    about = json.loads((folder / "task.json").read_text())
    options = {"horizon": about["horizon"]}
    if about["season"] > 1:
        options["season"] = about["season"]
    return pd.read_parquet(folder / "series.parquet"), options


def daily(values: np.ndarray) -> tuple[pd.DataFrame, dict[str, Any]]:
    return pd.DataFrame(values, pd.date_range("2023-01-02", periods=DAYS)), {"horizon": 14}


def intermittent(rng: np.random.Generator) -> np.ndarray:
    """Each item sells on 5% to 40% of the days, and a few at a time."""
    sells = rng.random((DAYS, SERIES)) < rng.uniform(0.05, 0.4, SERIES)
    return sells * (1 + rng.poisson(rng.uniform(0, 4, SERIES), (DAYS, SERIES)))


def trending(rng: np.random.Generator) -> np.ndarray:
    """The level and the slope both wander, under some noise."""
    slopes = rng.normal(0.5, 0.3, SERIES) + rng.normal(0, 0.03, (DAYS, SERIES)).cumsum(0)
    levels = 500 + (slopes + rng.normal(0, 1, (DAYS, SERIES))).cumsum(0)
    return levels + rng.normal(0, 2, (DAYS, SERIES))


def train_options(flags: argparse.Namespace, options: dict[str, Any]) -> dict[str, Any]:
    return options | {"model": flags.model, "seed": flags.seed, "progress": False}


def prices(flags: argparse.Namespace) -> Rows:
    """Supermarket sales, as a task of `jaxtrain benchmark`, beside least squares on logarithms."""
    sales = pd.read_csv(harness.data(flags, "series/orange_juice/sales.csv"))
    sales = sales[(sales["ds"] >= 144).groupby(sales["unique_id"]).transform("sum") == 17]
    yield {"data": "orange_juice, least squares", "wql": least_squares(sales)}
    beer = pd.read_parquet(harness.data(flags, "series/stallion/stallion.parquet"))
    juice = {"horizon": 4, "windows": 4, "season": 52, "known": ["price", "deal", "feat"]}
    stallion = {"horizon": 6, "id": ["agency", "sku"], "time": "date", "target": "volume"}
    stallion["known"] = ["price_regular", "discount_in_percent"]
    for name, data, options in (("orange_juice", sales, juice), ("stallion", beer, stallion)):
        with tempfile.TemporaryDirectory() as folder:
            made = jt.experiments.make_task(data, f"{folder}/{name}", **options)
            models = [flags.model, f"{flags.model} effects=false"]
            results = jt.experiments.benchmark(
                made, models, workdir=f"{folder}/runs", progress=False
            )
        for row in results.itertuples():
            yield {"data": f"{name}, {row.model}", "wql": row.wql, "coverage": row.coverage}


def least_squares(sales: pd.DataFrame) -> float:
    """Return the wQL of a regression for each series and cutoff, with its residuals' deciles."""
    levels, loss = np.arange(1, 10) / 10, 0.0
    for _, own in sales.groupby("unique_id"):
        x = np.column_stack([np.ones(len(own)), np.log(own["price"]), own["deal"], own["feat"]])
        y, weeks = own["y"].to_numpy(), own["ds"].to_numpy()
        for cutoff in range(144, 160, 4):
            seen, ahead = weeks <= cutoff, (cutoff < weeks) & (weeks <= cutoff + 4)
            fitted = x @ np.linalg.lstsq(x[seen], np.log(y[seen]))[0]
            deciles = np.quantile((np.log(y) - fitted)[seen], levels)
            errors = y[ahead, None] - np.exp(fitted[ahead, None] + deciles)
            loss += 2 * (errors * (levels - (errors < 0))).mean(1).sum()
    return loss / sales.loc[sales["ds"] > 144, "y"].sum()


def totals(flags: argparse.Namespace) -> Rows:
    """Each total is of a whole horizon."""
    rng = np.random.default_rng(flags.seed)
    sets = {f"simulated {x.__name__}": (*daily(x(rng)), 4) for x in (intermittent, trending)}
    for name in ("car_parts", "hospital", "tourism_quarterly", "m3_yearly", "covid_deaths"):
        sets[name] = (*task(flags, name), 1)
    beer = pd.read_parquet(harness.data(flags, "series/stallion/stallion.parquet"))
    sets["stallion"] = beer, {"horizon": 6, "id": ["agency", "sku"], "target": "volume"}, 1
    for name, (data, options, windows) in sets.items():
        with tempfile.TemporaryDirectory() as runs:
            given = train_options(flags, options) | {"workdir": runs}
            steps = jt.forecast.backtest(data, windows=windows, mean=True, **given).dropna()
            forecaster = jt.forecast.load(f"{runs}/window-1")
            sums = forecaster.backtest(data, windows=windows, total=options["horizon"]).dropna()
        yield {
            "data": name,
            "means / actuals": steps["mean"].sum() / steps["y"].sum(),
            "medians / actuals": steps["forecast"].sum() / steps["y"].sum(),
            "total's 80% band": sums["y"].between(sums["q0.1"], sums["q0.9"]).mean(),
        }


def outliers(flags: argparse.Namespace) -> Rows:
    """Each series gets three values that are 100 times too large, one of them in its last five."""
    rng = np.random.default_rng(flags.seed)
    for name in ("tourism_quarterly", "m4_hourly"):
        clean, options = task(flags, name)
        dirty = clean.astype({"y": float})
        for rows in clean.groupby("unique_id").groups.values():
            dirty.loc[[*rng.choice(rows[:-5], 2), rng.choice(rows[-5:])], "y"] *= 100
        forecaster = jt.forecast.train(clean, **train_options(flags, options))
        right = forecaster.predict(clean).set_index("unique_id")["forecast"]
        for way in ("mask", "keep"):
            found = forecaster.predict(dirty, outliers=way).set_index("unique_id")["forecast"]
            changes = (found - right).abs().groupby(level=0).sum() / right.groupby(level=0).sum()
            yield {
                "data": f"{name}, outliers={way}",
                "median change": changes.median(),
                "95th percentile": changes.quantile(0.95),
            }
    yield from outlier_times(rng)


def outlier_times(rng: np.random.Generator) -> Rows:
    """An hourly meter writes -9999 in one hour of twenty."""
    for hours in (17_520, 70_080):
        values = np.where(rng.random(hours) < 0.05, -9999, rng.normal(20, 3, hours))
        panel = jt.forecast.read(pd.Series(values, pd.date_range("2016", periods=hours, freq="h")))
        seconds = []
        for _ in range(3):
            start = time.process_time()
            jt.forecast.Outliers().apply(panel)
            seconds.append(time.process_time() - start)
        yield {"data": f"{hours:,} hours with codes", "CPU seconds": min(seconds)}


def holidays(flags: argparse.Namespace) -> Rows:
    births, _ = task(flags, "us_births_d")
    demand = pd.read_csv(harness.data(flags, "series/vic_electricity/vic_electricity.csv"))
    local = pd.to_datetime(demand["Time"]).dt.tz_convert("Australia/Melbourne")
    demand = pd.DataFrame({"ds": local, "y": demand["Demand"]})
    sets = {"us_births_d": (births, "US", 30, 20), "vic_electricity": (demand, "AU-VIC", 48, 365)}
    for name, (data, code, horizon, windows) in sets.items():
        for given in (None, code):
            options = train_options(flags, {"horizon": horizon, "holidays": given})
            frame = jt.forecast.backtest(data, windows=windows, **options)
            scores = jt.forecast.score(frame, data)
            yield {"data": f"{name}, holidays={given}", "mae": scores["mae"], "wql": scores["wql"]}


def updates(flags: argparse.Namespace) -> Rows:
    """The first run lacks each series' last steps. The update and the fresh run have them."""
    for name, new in {"hospital": 3, "m_dense_d": 7, "m4_hourly": 24}.items():
        data, options = task(flags, name)
        options = train_options(flags, options)
        earlier = data[data.groupby("unique_id").cumcount(ascending=False) >= new]
        with tempfile.TemporaryDirectory() as run:
            context = jt.forecast.train(earlier, workdir=run, **options).context
            update = jt.forecast.train(data, load=run, refit=False, **options).run
        fresh = jt.forecast.train(data, context=context, refit=False, **options).run
        steps = fresh.history[-1]["step"]
        early = min(x["val_loss"] for x in update.history if x["step"] <= steps / 3)
        yield {
            "data": name,
            "fresh val_loss": fresh.best_value,
            "fresh steps": steps,
            "update's in a third of those": early,
            "update steps": update.history[-1]["step"],
        }


def main() -> None:
    parts = {part.__name__: part for part in (prices, totals, outliers, holidays, updates)}
    parser = harness.parser(__doc__, list(parts), peer=False)
    parser.add_argument("--model", default="blend")
    parser.add_argument("--seed", type=int, default=0)
    flags, rows = parser.parse_args(), []
    for name in flags.only:
        for row in parts[name](flags):
            rows.append({"part": name} | row)
            print(row, file=sys.stderr, flush=True)
    harness.report(rows, ["part", "data"], flags.json)


if __name__ == "__main__":
    main()
