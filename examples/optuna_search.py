"""An Optuna search that prunes its poor trials by raising `jt.Stop`.

Each trial trains a classifier on two spirals, and reports its validation loss after every epoch.
When the pruner gives up on a trial, `jt.Stop` ends the run cleanly, and `jt.fit` returns as usual.

    python examples/optuna_search.py
"""

import numpy as np
import optax
import optuna
from flax import nnx

import jaxtrain as jt

TRIALS, EPOCHS = 8, 20

Points = dict[str, np.ndarray]  # "x" has shape (rows, 2), and "label" (rows,).


def spirals(rng: np.random.Generator, rows: int) -> Points:
    label = rng.integers(2, size=rows)
    radius = rng.uniform(0.3, 3.0, rows)
    angle = np.pi * (radius + label)
    x = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=-1)
    return {"x": rng.normal(x, 0.1).astype(np.float32), "label": label}


def cross_entropy(net: nnx.Module, batch: Points) -> jt.Loss:
    logits = net(batch["x"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return jt.Loss(losses, metrics={"accuracy": logits.argmax(axis=-1) == batch["label"]})


def run_trial(trial: optuna.Trial, train: Points, valid: Points, seed: int) -> float:
    learning_rate = trial.suggest_float("learning_rate", 1e-3, 1e-1, log=True)
    width = trial.suggest_categorical("width", [32, 64])
    rngs = nnx.Rngs(seed)
    network = nnx.Sequential(
        nnx.Linear(2, width, rngs=rngs),
        nnx.relu,
        nnx.Linear(width, width, rngs=rngs),
        nnx.relu,
        nnx.Linear(width, 2, rngs=rngs),
    )

    def report_and_prune(record: dict) -> None:
        trial.report(record["val_loss"], record["epoch"])
        if trial.should_prune():
            raise jt.Stop

    run = jt.fit(
        jt.Model("classifier", network),
        cross_entropy,
        jt.data.arrays(train, batch_size=50),
        jt.data.arrays(valid, batch_size=500),
        optimizer=optax.adam(learning_rate),
        epochs=EPOCHS,
        seed=seed,
        on_epoch=report_and_prune,
        progress=False,
    )

    last = run.history[-1]
    outcome = "pruned" if run.stopped_early else "finished"
    print(
        f"trial {trial.number}: {outcome} after epoch {last['epoch']}, "
        f"loss {last['val_loss']:.3f} with learning rate {learning_rate:.2g} and width {width}"
    )
    if run.stopped_early:
        raise optuna.TrialPruned
    trial.set_user_attr("accuracy", last["val_accuracy"])
    return last["val_loss"]


def main(seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    train, valid = spirals(rng, 1000), spirals(rng, 500)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        direction="minimize",
        sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=seed),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=3),
    )
    study.optimize(lambda trial: run_trial(trial, train, valid, seed), n_trials=TRIALS)

    best = study.best_trial
    print(f"Accuracy: {best.user_attrs['accuracy']:.1%} in trial {best.number} (chance 50%)")


if __name__ == "__main__":
    main()
