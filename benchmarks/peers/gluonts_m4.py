"""Train a GluonTS estimator with its defaults on M4 Hourly. Runs in GluonTS's own environment.

Usage: gluonts_m4.py TRAIN.csv deepar|feedforward SEED OUT.csv
"""

import sys
import time

import lightning
import numpy as np
import pandas as pd
from gluonts.dataset.common import ListDataset
from gluonts.torch import DeepAREstimator, SimpleFeedForwardEstimator

HORIZON = 48
LEVELS = (0.025, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.975)


def main(data: str, model: str, seed: str, out: str) -> None:
    lightning.seed_everything(int(seed))
    series = {
        name: row.dropna().to_numpy() for name, row in pd.read_csv(data, index_col=0).iterrows()
    }
    dataset = ListDataset([{"start": "2000-01-01", "target": x} for x in series.values()], "h")
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    if model == "deepar":
        estimator = DeepAREstimator("h", HORIZON, trainer_kwargs=quiet)
    else:
        estimator = SimpleFeedForwardEstimator(HORIZON, trainer_kwargs=quiet)
    start = time.perf_counter()
    predictor = estimator.train(dataset, cache_data=True)
    seconds = time.perf_counter() - start
    frames = [
        pd.DataFrame(
            {"unique_id": name, "ds": len(x) + 1 + np.arange(HORIZON), "seconds": seconds}
            | {"forecast": forecast.quantile(0.5)}
            | {f"q{level}": forecast.quantile(level) for level in LEVELS}
        )
        for (name, x), forecast in zip(series.items(), predictor.predict(dataset), strict=True)
    ]
    pd.concat(frames).to_csv(out, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
