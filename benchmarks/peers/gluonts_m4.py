"""Train a GluonTS estimator with its defaults on M4 Hourly. Runs in GluonTS's own environment.

Usage: gluonts_m4.py TRAIN.csv deepar|deepar-alike|feedforward EPOCHS SEED

`deepar-alike` has jaxtrain's lags and no calendar, as jaxtrain has on these undated series.
The timings go to `probe.json`.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import gluonts
import lightning
import pandas as pd
import torch
from gluonts.dataset.common import ListDataset
from gluonts.torch import DeepAREstimator, SimpleFeedForwardEstimator
from usage import gigabytes

HORIZON = 48
LAGS = [*range(1, 8), *(24 * day + near for day in range(1, 8) for near in (-1, 0, 1))]


class Clock(lightning.Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_epoch_end(self, *_: Any) -> None:
        self.ends.append(time.time())


def main(data: str, model: str, epochs: str, seed: str) -> None:
    lightning.seed_everything(int(seed))
    series = {
        name: row.dropna().to_numpy() for name, row in pd.read_csv(data, index_col=0).iterrows()
    }
    dataset = ListDataset([{"start": "2000-01-01", "target": x} for x in series.values()], "h")
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    clock = Clock()
    options = {"trainer_kwargs": quiet | {"callbacks": [clock], "max_epochs": int(epochs)}}
    if model == "deepar-alike":
        options |= {"lags_seq": LAGS, "time_features": []}
    if model == "feedforward":
        estimator = SimpleFeedForwardEstimator(HORIZON, **options)
    else:
        estimator = DeepAREstimator("h", HORIZON, **options)
    start = time.time()
    predictor = estimator.train(dataset, cache_data=True)
    trained, peak = time.time(), gigabytes()
    predictor.batch_size = 96  # Quicker than its default.
    list(predictor.predict(dataset))
    seen = {
        "train s": trained - start,
        "after training s": time.time() - trained,
        "series a second": len(series) / (time.time() - trained),
        "peak GB": peak,
        "peak GB with sampling": gigabytes(),
        "epoch_ends": clock.ends,
        "versions": {"gluonts": gluonts.__version__, "GluonTS's torch": torch.__version__},
    }
    Path("probe.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
