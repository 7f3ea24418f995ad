"""How accurate are jaxtrain's forecasters on held-out data, beside GluonTS and seasonal naive?"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pandas as pd

import jaxtrain as jt

Results = Iterator[tuple[str, jt.forecast.Scores, float]]
"""A model's name, its scores, and the seconds that it took, compilation included."""

METRICS = ("mase", "wql", "mse", "coverage")
GLUONTS_STEPS = {"epochs": 100, "steps_per_epoch": 50, "batch_size": 32, "quit": "fixed"}
ETT_SPLIT = (8640, 2880, 2880)
STALLION = {"id": ["agency", "sku"], "time": "date", "target": "volume"}
STALLION_COVARIATES = {
    "known": """price_regular price_actual discount_in_percent easter_day good_friday new_year
        christmas labor_day independence_day revolution_day_memorial regional_games beer_capital
        music_fest""".split(),  # noqa: SIM905
    "past": ["industry_volume", "soda_volume", "avg_max_temp"],
    "static": ["agency", "sku", "avg_population_2017", "avg_yearly_household_income_2017"],
}


def timed_training(data: Any, **options: Any) -> tuple[jt.forecast.Forecaster, float]:
    start = time.perf_counter()
    forecaster = jt.forecast.train(data, progress=False, **options)
    return forecaster, time.perf_counter() - start


def m4_files(flags: argparse.Namespace) -> list[Path]:
    return [
        harness.data(flags, f"series/m4_hourly/Hourly-{part}.csv") for part in ("train", "test")
    ]


def m4(flags: argparse.Namespace, seed: int) -> Results:
    train, test = m4_files(flags)
    forecaster, seconds = timed_training(train, horizon=48, season=24, seed=seed)
    yield "default", forecaster.test(train, test), seconds


def m4_beside_gluonts(flags: argparse.Namespace, seed: int) -> Results:
    """Both libraries take 5,000 steps of 32 windows."""
    train, test = m4_files(flags)
    for model in ("deepar", "feedforward"):
        options = GLUONTS_STEPS | {"horizon": 48, "season": 24, "model": model, "seed": seed}
        forecaster, seconds = timed_training(train, **options)
        yield model, forecaster.test(train, test), seconds
        if not flags.no_peer:
            forecasts = gluonts_forecasts(flags, model, seed)
            history, actuals = (pd.read_csv(file, index_col=0) for file in (train, test))
            whole = {key: np.append(x.dropna(), actuals.loc[key]) for key, x in history.iterrows()}
            scores = jt.forecast.score(forecasts, whole, season=24)
            yield f"GluonTS {model}", scores, forecasts["seconds"][0]


def gluonts_forecasts(flags: argparse.Namespace, model: str, seed: int) -> pd.DataFrame:
    python = harness.peer_environment(flags, "gluonts") / "python"
    script, data = harness.HERE / "peers/gluonts_m4.py", m4_files(flags)[0].resolve()
    with tempfile.TemporaryDirectory() as folder:
        command = [python, script, data, model, str(GLUONTS_STEPS["epochs"]), str(seed), "out.csv"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"GluonTS failed:\n{done.stderr[-2000:]}")
        return pd.read_csv(Path(folder, "out.csv"))


def ett(flags: argparse.Namespace, seed: int, models: tuple[str, ...] = ("default",)) -> Results:
    """The usual split and z-scores. Every test window counts, and no model trains on validation."""
    train, valid, test = ETT_SPLIT
    frame = pd.read_csv(harness.data(flags, "series/ett/ETTh1.csv"), index_col=0)[: sum(ETT_SPLIT)]
    frame = ((frame - frame[:train].mean()) / frame[:train].std(ddof=0)).reset_index()
    for model in models:
        options = {} if model == "default" else {"model": model, "context": 336}
        forecaster, seconds = timed_training(
            frame[:-test], horizon=96, validation=valid, refit=False, seed=seed, **options
        )
        forecasts = forecaster.backtest(frame, windows=test - 95, step=1)
        yield model, jt.forecast.score(forecasts, frame), seconds


def ett_zoo(flags: argparse.Namespace, seed: int) -> Results:
    return ett(flags, seed, ("dlinear", "patchtst"))


def with_and_without(
    data: Path, columns: dict[str, Any], covariates: dict[str, Any], **options: Any
) -> Results:
    for name, more in (("default", {}), ("default, covariates", covariates)):
        start = time.perf_counter()
        forecasts = jt.forecast.backtest(data, progress=False, **columns, **more, **options)
        seconds = time.perf_counter() - start
        yield name, jt.forecast.score(forecasts, data, **columns), seconds


def stallion(flags: argparse.Namespace, seed: int) -> Results:
    """The last six months."""
    data = harness.data(flags, "series/stallion/stallion.parquet")
    return with_and_without(data, STALLION, STALLION_COVARIATES, horizon=6, windows=1, seed=seed)


def vic(flags: argparse.Namespace, seed: int) -> Results:
    """Each day of the last 16 weeks, a day ahead. The true temperature stands in for a forecast."""
    data = harness.data(flags, "series/vic_electricity/vic_electricity.csv")
    columns, covariates = (
        {"time": "Time", "target": "Demand"},
        {"known": ["Temperature", "Holiday"]},
    )
    return with_and_without(data, columns, covariates, horizon=48, windows=112, seed=seed)


PARTS = {
    "m4": ("M4 Hourly", m4),
    "m4-gluonts": ("M4 Hourly", m4_beside_gluonts),
    "ett": ("ETTh1", ett),
    "ett-zoo": ("ETTh1", ett_zoo),
    "stallion": ("stallion", stallion),
    "vic": ("vic_electricity", vic),
}


def main() -> None:
    parser = harness.parser(__doc__, list(PARTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags = parser.parse_args()
    rows = []
    for data, part in (PARTS[name] for name in flags.only):
        for seed in flags.seeds:
            for model, scores, seconds in part(flags, seed):
                measured = {name: scores[name] for name in METRICS}
                rows.append(
                    {"data": data, "model": model, "seed": seed, **measured, "seconds": seconds}
                )
                print(rows[-1], file=sys.stderr, flush=True)
        naive = {name: scores["seasonal_naive"][name] for name in METRICS}
        rows.append({"data": data, "model": "seasonal naive", **naive})
    harness.report(rows, ["data", "model"], flags.json)


if __name__ == "__main__":
    main()
