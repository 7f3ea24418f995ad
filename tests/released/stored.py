"""Writes what users store, and reads results back from it.

`python tests/released/stored.py NAME` writes the folder NAME beside this file. Add one for each new
format, and never write an old one again: each stands for what users of that release have on disk.
After `NAME`, the names of some of `NEWER` write those alone, which is all that a format changed.
"""

import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import regression
from flax import nnx
from lines import QUICK, glyph_lines, write_lines
from pages import write_page
from pretrained import write_model
from series import Bins, split, weekly_sales, with_promotions

import jaxtrain as jt
from jaxtrain._base._configuration import plain
from jaxtrain.experiments._builtin._cross_section import CrossSection

COVARIATES = {"known": "promo", "past": "visits", "static": "region"}
FORECASTERS = {
    "blend": {"model_options": {"width": 4}, **COVARIATES},
    "deepar": {"model_options": {"width": 4}, "known": "promo", "head": "normal"},
    "dlinear": {"ensemble": 2},
    "feedforward": {"model_options": {"hidden": [4, 4]}},
    "nbeats": {"model_options": {"blocks": 1, "width": 4}},
    "nbeats-interpretable": {"model_options": {"blocks": 1, "trend_width": 4, "season_width": 4}},
    "nhits": {"model_options": {"width": 4}, **COVARIATES},
    "patchtst": {"model_options": {"patch": 4, "stride": 2, "width": 4, "hidden": 4, "layers": 1}},
    "seasonal-naive": {},
    "tide": {"model_options": {"width": 4, "temporal_width": 4}, **COVARIATES},
}
SPEC = "[1,24,0,1 Cr3,3,4 Mp2,2 Gn2 S1(1x0)1,3 (Lbx4 Gfx4)]"
RANKING = {
    "model": {"class": "ranker", "kwargs": {"hidden": [2], "epochs": 1}},
    "dataset": {
        "class": "released.stored:Stocks",
        "kwargs": {"data": "stocks.csv", "segments": {"train": [1, 6], "test": [7, 10]}},
    },
    "record": ["predictions", "signal"],
}
WAITING = {"model": {"class": "toys:Mean", "kwargs": {"shift": 5}}, "dataset": "toys:Numbers"}


class Stocks(CrossSection):
    """A task makes a built-in dataset's path absolute, which no other machine would have."""


def rows(name, **options):
    """They are stored, since a resume needs the same bits, which other hardware may not compute."""
    return jt.data.arrays(dict(np.load(f"{name}.npz")), **options)


def train_custom(epochs):
    """With a named optimiser, an average, an anchor and kept epochs, so that all are stored."""
    model = regression.mlp()
    run = regression.fit(
        model,
        train=rows("train", batch_size=16),
        valid=rows("valid"),
        optimizer=jt.optim.named("adam", lr=0.05),
        stopper=jt.EarlyStopping(),
        ema=0.5,
        gradient="scott",
        strata="time:2",
        keep_every=1,
        epochs=epochs,
        devices=1,
        workdir="custom",
        resume=True,
    )
    return model, run


def train_ensemble(epochs):
    return jt.fit_ensemble(
        lambda seed: regression.linear(seed=seed),
        regression.squared_error,
        rows("train", batch_size=16),
        members=2,
        optimizer=optax.adam(0.05),
        epochs=epochs,
        devices=1,
        workdir="ensemble",
        resume=True,
        progress=False,
    )


def pool():
    return jt.experiments.PoolTrainer("study", "experiments", progress=False)


def write():
    write_rows()
    train_custom(2)[0].save_parameters("parameters.safetensors")
    train_ensemble(1)

    history, actuals = split(
        with_promotions(weekly_sales("ab", days=45)).round({"y": 1, "visits": 1}), 3
    )
    history.to_csv("history.csv", index=False)
    actuals.to_csv("actuals.csv", index=False)
    for name, options in FORECASTERS.items():
        shared = {"horizon": 3, "context": 14, "epochs": 1, "steps_per_epoch": 4, "lr": 0.05}
        where = {"workdir": f"forecast/{name}", "refit": name == "blend", "progress": False}
        jt.forecast.train("history.csv", model=name, **shared, **where, **options)

    write_lines(Path("lines"), glyph_lines(2, seed=1))
    options = QUICK | {"spec": SPEC, "devices": 1, "dewarp": True, "epochs": 1}
    jt.ocr.train(glyph_lines(600), workdir="ocr", **options)

    write_experiments()
    for writer in NEWER.values():
        writer()


def write_days():
    """Long enough for a profile, with a season that is not the week, and with zeros."""
    frame = with_promotions(weekly_sales("ab", days=500))
    frame["y"] = (frame["y"] / 9 + 30 * (frame.index % 10) - 60).clip(lower=0).round()
    history, actuals = split(frame[["unique_id", "ds", "y", "promo"]], 3)
    history.to_parquet("days.parquet")
    actuals.to_parquet("next-days.parquet")
    options = {"model_options": {"width": 4}, "epochs": 1, "steps_per_epoch": 8, "lr": 0.05}
    jt.forecast.train(
        "days.parquet", horizon=3, known="promo", workdir="forecast/days", progress=False, **options
    )


def write_combination():
    write_model(Path("chronos"))
    weekly_sales("ab", days=60).round({"y": 1}).to_csv("sales.csv", index=False)
    options = {"epochs": 1, "steps_per_epoch": 30, "batch_size": 8, "lr": 0.01, "refit": False}
    jt.forecast.train(
        "sales.csv",
        horizon=3,
        model="dlinear+chronos-2",
        model_options={"repository": "chronos"},
        workdir="forecast/combination",
        progress=False,
        **options,
    )
    shutil.rmtree("forecast/combination/checkpoints/members/1/tensorboard")  # It has our path.


def write_update():
    """With opening hours, a holiday, and a category that the first run did not have."""
    times = pd.date_range("2024-06-03", "2024-07-04", freq="h", inclusive="left")
    times = times[(times.day_of_week < 5) & np.isin(times.hour, [9, 10, 11])]
    y = np.random.default_rng(0).poisson(5 * times.hour * (times.normalize() != "2024-06-19"))
    hours = pd.DataFrame({"ds": times, "y": y})
    hours = pd.concat([hours.assign(unique_id=name, kind=name) for name in "ab"])
    hours.to_csv("hours.csv", index=False)
    options = {"epochs": 1, "steps_per_epoch": 4, "lr": 0.05, "refit": False, "progress": False}
    options["workdir"] = "forecast/update"
    first = {"horizon": 6, "holidays": "US", "static": "kind", "model_options": {"width": 4}}
    jt.forecast.train(hours[hours["kind"] == "a"], **first, **options)
    jt.forecast.train("hours.csv", load="forecast/update", overwrite=True, **options)


def write_parts():
    """A multivariate network in groups, with a head and a transform that are stored as parts."""
    frame = with_promotions(weekly_sales("abc", days=60)).round({"y": 1})
    frame[["unique_id", "ds", "y", "region"]].to_csv("regions.csv", index=False)
    jt.forecast.train(
        "regions.csv",
        horizon=3,
        context=14,
        target="y",
        model="tsmixer",
        together="region",
        head=Bins(np.array([-1.0, 0.0, 1.0])),
        transforms=[jt.forecast.BoxCox()],
        epochs=1,
        steps_per_epoch=4,
        workdir="forecast/parts",
        progress=False,
    )


def write_till():
    """A till's export, with effects of prices and holidays, and a slow seller."""
    rng, days = np.random.default_rng(0), pd.date_range("2024-04-01", periods=93)
    rates = {"bread": 60, "capers": 0.5, "mace": 0.3}
    till = pd.DataFrame([(x, day) for x in rates for day in days], columns=["unique_id", "ds"])
    till["price"] = rng.choice([2, 2, 2, 1.5], len(till))
    till["y"] = rng.poisson(till["unique_id"].map(rates) * (till["price"] / 2) ** -3)
    history, actuals = split(till, 3)
    history[history["y"] > 0].to_csv("till.csv", index=False)
    actuals.to_csv("next-till.csv", index=False)
    options = {"model_options": {"width": 4}, "epochs": 1, "steps_per_epoch": 4, "refit": False}
    options |= {"known": "price", "holidays": "US", "absent": "zero", "progress": False}
    jt.forecast.train("till.csv", horizon=3, context=14, workdir="forecast/till", **options)


def write_pretrained():
    weekly_sales("ab", days=60).round({"y": 1}).to_csv("weeks.csv", index=False)
    options = {"horizon": 3, "context": 14, "steps": 20, "batch_size": 8, "progress": False}
    jt.forecast.pretrain("weeks.csv", model="dlinear", lr=0.05, workdir="pretrained", **options)


def read_pretrained():
    forecaster = jt.forecast.train("weeks.csv", horizon=5, model="./pretrained", progress=False)
    panel = forecaster.read("weeks.csv")
    learnt = forecaster.learnt_lengths(panel, jt.forecast.Origins(np.arange(2), panel.lengths))
    return {"forecast": forecaster.predict("weeks.csv")["q0.9"], "learnt": learnt}


def train_frozen(epochs):
    """Its frozen parameters are large enough to be stored apart."""
    model = regression.linear()
    model.module.table = nnx.Param(jnp.arange(2**14, dtype=jnp.float32) % 8)
    model.freeze("table")
    data = {"train": rows("train", batch_size=16), "valid": rows("valid")}
    return regression.fit(model, **data, epochs=epochs, devices=1, workdir="frozen", resume=True)


def train_sharded(epochs, **options):
    data = {"train": rows("train", batch_size=16), "valid": rows("valid")}
    options |= {"optimizer": optax.adam(0.05), "workdir": "sharded"}
    return regression.fit(regression.mlp(width=8), **data, epochs=epochs, **options)


def write_sharded():
    """This needs JAX_NUM_CPU_DEVICES=4. It is resumed on one device."""
    write_rows()
    train_sharded(1, devices=4, shard=True)


def write_frozen():
    write_rows()
    train_frozen(1)


def write_bands():
    """A recogniser that cuts pages as bands, and was trained with Muon."""
    page = write_page("page", ["ab c", "ca b", "bb ac"], folder=Path("page"), baselines=True)
    options = QUICK | {"devices": 1, "optimizer": "muon", "epochs": 60, "quit": "fixed"}
    jt.ocr.train(page, valid=page, workdir="bands", allow_learnt=True, **options)


def write_rows():
    np.savez("train.npz", **regression.table())
    np.savez("valid.npz", **regression.table(seed=1))


def write_experiments():
    x, noise = np.random.default_rng(0).normal(size=(2, 40)).round(2)
    keys = {"date": np.arange(40) // 4 + 1, "instrument": list("abcd") * 10}
    pd.DataFrame(keys | {"x": x, "label": (x + noise).round(2)}).to_csv("stocks.csv", index=False)
    trainer = pool()
    trainer(RANKING)
    trainer.add(WAITING)
    trainer._pool.database.close()


def read_custom():
    run, model, x = jt.load_run("custom"), regression.mlp(seed=9), np.load("train.npz")["x"][:3]
    model.module.eval()
    found = {"history": run.history, "best epoch": run.best_epoch}
    for epoch in ("best", "latest", 1):
        run.restore(model, epoch)
        found[f"epoch {epoch}"] = model(x)
    model.load_parameters("parameters.safetensors")
    return found | {"parameters": model(x), "resumed": train_custom(3)[1].history}


def read_ensemble():
    return [run.history for run in train_ensemble(2).runs]


def read_forecaster(name):
    future = "actuals.csv" if "known" in FORECASTERS[name] else None
    return forecast_of(name, "history.csv", future)


def forecast_of(name, history, future):
    frame = jt.forecast.load(f"forecast/{name}").predict(history, future=future)
    return frame.astype({"ds": str})[["unique_id", "ds", "forecast", "q0.1", "q0.9"]].to_dict(
        "list"
    )


def plans_of(name, history):
    forecaster = jt.forecast.load(f"forecast/{name}")
    totals = forecaster.predict(history, mean=True, total=3)[["mean", "q0.9"]]
    return forecast_of(name, history, None) | {"totals": totals.to_dict("list")}


def read_recognizer():
    recognizer = jt.ocr.load("ocr")
    return [recognizer.predict("lines", ngram=order) for order in (0, 3)]


def read_experiments():
    trainer = pool()
    found = {"before": trainer.status(), "attempts": trainer.worker()}
    ranking, waiting = trainer.add([RANKING, WAITING])
    return found | {
        "after": trainer.status(),
        "recorders": [recorder.id for recorder in trainer.experiment.recorders()],
        "params": ranking.params,
        "metrics": ranking.metrics,
        "stored": ranking.load_artifact("predictions")["score"],
        "predicted": ranking.load_model().predict(ranking.load_dataset())["score"],
        "finished": waiting.load_model().mean,
    }


NEWER = {
    "forecast/days": write_days,
    "forecast/combination": write_combination,
    "forecast/update": write_update,
    "forecast/parts": write_parts,
    "forecast/till": write_till,
    "pretrained": write_pretrained,
    "frozen": write_frozen,
    "bands": write_bands,
    "sharded": write_sharded,
}
READERS = {
    "custom": read_custom,
    "ensemble": read_ensemble,
    "ocr": read_recognizer,
    "experiments": read_experiments,
    "forecast/days": lambda: forecast_of("days", "days.parquet", "next-days.parquet"),
    "forecast/combination": lambda: plans_of("combination", "sales.csv"),
    "forecast/update": lambda: plans_of("update", "hours.csv"),
    "forecast/parts": lambda: plans_of("parts", "regions.csv"),
    "forecast/till": lambda: forecast_of("till", "till.csv", "next-till.csv"),
    "pretrained": read_pretrained,
    "frozen": lambda: train_frozen(2).history,
    # Under another Python, the run's code can't be compared.
    "sharded": lambda: train_sharded(2, devices=1, resume="force").history,
    "bands": lambda: jt.ocr.load("bands").predict("page"),
} | {f"forecast/{name}": lambda name=name: read_forecaster(name) for name in FORECASTERS}


def main():
    (folder := Path(__file__).resolve().with_name(sys.argv[1])).mkdir()
    socket.gethostname = lambda: "host"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        chosen = sys.argv[2:]
        for writer in [NEWER[name] for name in chosen] or [write]:
            writer()
        shutil.copytree(scratch, folder, dirs_exist_ok=True)  # Reading also resumes.
        for note in (*folder.rglob("commit_success.txt"), *folder.rglob("run.json")):
            note.write_text(note.read_text().replace(f"{scratch}/", ""))
        results = {name: plain(READERS[name]()) for name in chosen or READERS}
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in results.items())
    (folder / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
