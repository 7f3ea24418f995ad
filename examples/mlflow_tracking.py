"""A run that reports to MLflow through `on_step` and `on_epoch`.

All that MLflow keeps is in runs/mlflow: its SQLite database and the artifacts. Nothing is sent over
the network. This needs `pip install mlflow-skinny alembic`, and the viewer the full `mlflow`.

    python examples/mlflow_tracking.py
    mlflow ui --backend-store-uri sqlite:///runs/mlflow/mlflow.db
"""

import os

# MLflow reads these when it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")

import tempfile
from pathlib import Path

import mlflow
import numpy as np
import optax
from flax import nnx

import jaxtrain as jt

FOLDER, EXPERIMENT = Path("runs/mlflow"), "waves"
SETTINGS = {"width": 32, "learning_rate": 0.02, "epochs": 10}

Points = dict[str, np.ndarray]  # "x" and "y" both have shape (rows, 1).


def wave(rng: np.random.Generator, rows: int) -> Points:
    x = rng.uniform(-3, 3, (rows, 1))
    return {"x": x, "y": rng.normal(np.sin(2 * x), 0.1)}


def squared_error(net: nnx.Module, batch: Points) -> jt.Loss:
    return jt.Loss((net(batch["x"]) - batch["y"]) ** 2)


def log_step(record: dict) -> None:
    mlflow.log_metric("batch_loss", record["loss"], step=record["step"])


def log_epoch(record: dict) -> None:
    """MLflow takes only numbers, and a record may also have lists of them."""
    numbers = {name: x for name, x in record.items() if name != "step" and np.isscalar(x)}
    mlflow.log_metrics(numbers, step=record["step"])


def use_local_folder() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    mlflow.set_tracking_uri(f"sqlite:///{FOLDER / 'mlflow.db'}")
    if mlflow.get_experiment_by_name(EXPERIMENT) is None:
        mlflow.create_experiment(EXPERIMENT, (FOLDER / "artifacts").resolve().as_uri())
    mlflow.set_experiment(EXPERIMENT)


def main(seed: int = 0) -> None:
    rng, rngs, width = np.random.default_rng(seed), nnx.Rngs(seed), SETTINGS["width"]
    train, valid = wave(rng, 2000), wave(rng, 500)
    layers = nnx.Linear(1, width, rngs=rngs), nnx.tanh, nnx.Linear(width, 1, rngs=rngs)
    model = jt.Model("wave", nnx.Sequential(*layers))

    use_local_folder()
    with mlflow.start_run() as tracked:  # An error in the block marks the run as failed.
        mlflow.log_params(SETTINGS | {"seed": seed})
        jt.fit(
            model,
            squared_error,
            jt.data.arrays(train, batch_size=20),
            jt.data.arrays(valid, batch_size=500),
            optimizer=optax.adam(SETTINGS["learning_rate"]),
            epochs=SETTINGS["epochs"],
            seed=seed,
            on_step=log_step,
            on_step_every=50,
            on_epoch=log_epoch,
            progress=False,
        )
        with tempfile.TemporaryDirectory() as folder:
            model.save_parameters(Path(folder) / "wave.safetensors")
            mlflow.log_artifacts(folder)

    losses = mlflow.MlflowClient().get_metric_history(tracked.info.run_id, "val_loss")
    print(f"MLflow has {len(losses)} epochs in {FOLDER}.")
    print(f"Squared error: {losses[-1].value:.3f} (the mean alone {valid['y'].var():.3f})")


if __name__ == "__main__":
    main()
