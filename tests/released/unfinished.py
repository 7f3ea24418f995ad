"""Runs that a release was stopped in, in the middle of their second epoch.

`python tests/released/unfinished.py NAME` writes the folder NAME beside this file, with the history
that each run has if it is not stopped. Never write an old one again.
"""

import contextlib
import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import optax
import regression

import jaxtrain as jt


def table():
    """Whole numbers, so that every machine has the same bits."""
    x = (np.arange(144).reshape(48, 3) * 7 % 11 - 5).astype(np.float32)
    return {"x": x / 4, "y": x.sum(axis=1) / 8}


def distil(**options):
    """With a loader, dropout, batch statistics, a frozen part and another model."""
    model, teacher = regression.mlp(dropout=0.2), regression.linear("teacher", seed=1)
    model.freeze("head/bias")
    batches = [{name: x[at : at + 12] for name, x in table().items()} for at in range(0, 48, 12)]

    def objective(net, batch):
        return jt.Loss((net(batch["x"]) - teacher(batch["x"])) ** 2)

    return regression.fit(model, objective, batches, optimizer=optax.adam(0.05), **options)


def scott(**options):
    return regression.fit(
        regression.linear(),
        train=jt.data.arrays(table(), batch_size=12),
        optimizer=jt.optim.named("adam", lr=0.05, schedule="cosine"),
        stopper=jt.EarlyStopping("loss"),
        ema=0.5,
        gradient="scott",
        strata="time:2",
        **options,
    )


def ensemble(**options):
    return jt.fit_ensemble(
        lambda seed: regression.linear(seed=seed),
        regression.squared_error,
        jt.data.arrays(table(), batch_size=12),
        learning_rates=[0.01, 0.1],
        optimizer=optax.adam(0.05),
        progress=False,
        **options,
    ).run


RUNS = {run.__name__: run for run in (distil, scott, ensemble)}
OPTIONS = {"epochs": 3, "devices": 1}


def interrupt(record):
    if record["step"] == 6:
        raise KeyboardInterrupt


def main():
    folder = Path(__file__).resolve().with_name(sys.argv[1])
    socket.gethostname = lambda: "host"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name, run in RUNS.items():
            with contextlib.suppress(KeyboardInterrupt):
                run(workdir=name, on_step=interrupt, **OPTIONS)
        shutil.copytree(scratch, folder)
        for note in folder.rglob("commit_success.txt"):
            note.write_text(note.read_text().replace(f"{scratch}/", ""))
    histories = {name: run(**OPTIONS).history for name, run in RUNS.items()}
    (folder / "unbroken.json").write_text(json.dumps(histories, indent=1) + "\n")


if __name__ == "__main__":
    main()
