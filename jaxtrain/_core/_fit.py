"""`jt.fit`: check the arguments, build the step, find the state to start from, and run the loop."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxtrain._core._configuration import plain
from jaxtrain._core._devices import DeviceChoice, Devices
from jaxtrain._core._errors import (
    InputError,
    InputTypeError,
    check_choice,
    check_count,
    check_number,
)
from jaxtrain._core._feed import Feed
from jaxtrain._core._files import PathLike
from jaxtrain._core._journal import Journal, find_resumable
from jaxtrain._core._ledger import Ledger, Record, check_monitor
from jaxtrain._core._live_state import LiveState
from jaxtrain._core._loop import Loop, Rules
from jaxtrain._core._loss import RESERVED
from jaxtrain._core._model import Model
from jaxtrain._core._model_summary import describe_model
from jaxtrain._core._network import Network
from jaxtrain._core._notes import note
from jaxtrain._core._phases import label_strata, prepare
from jaxtrain._core._progress import Progress
from jaxtrain._core._run import Run, make_run
from jaxtrain._core._run_folder import RunFolder
from jaxtrain._core._step import Objective, Step
from jaxtrain._core._stopper import EarlyStopping
from jaxtrain.data._batches import checksum
from jaxtrain.data._iterables import as_source
from jaxtrain.optim import _inspect
from jaxtrain.optim._estimators import Estimator, as_estimator
from jaxtrain.optim._named import NamedOptimizer, named

PRECISIONS = {"float32": None, "bfloat16": jnp.bfloat16}

Optimizer: TypeAlias = optax.GradientTransformation | NamedOptimizer


def fit(
    model: Model,
    objective: Objective,
    train: Any,
    valid: Any = None,
    *,
    optimizer: Optimizer | str = "adam",
    epochs: int = 100,
    seed: int = 0,
    stopper: EarlyStopping | None = None,
    workdir: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    keep_every: int | None = None,
    devices: DeviceChoice = None,
    clip_norm: float | None = None,
    accumulate: int = 1,
    precision: str = "float32",
    ema: float | None = None,
    gradient: Estimator | str = "plain",
    strata: Any = None,
    full_batch: bool = False,
    max_nonfinite: int = 20,
    eval_every: int | None = None,
    evaluate: Callable[[Model], Mapping[str, Any]] | None = None,
    on_step: Callable[[Record], object] | None = None,
    on_step_every: int = 1,
    on_epoch: Callable[[Record], object] | None = None,
    progress: bool = True,
    config: Mapping[str, Any] | None = None,
    kind: str = "custom",
) -> Run:
    """Train `model` in place, and return the run's history and best epoch.

    Args:
        model: Is current inside callbacks, at the end, and after an interruption.
        objective: `objective(net, batch)` returns a `jt.Loss`. `net` is the Flax module, in
            training or evaluation mode, and `batch` is one device's share of the rows.
        train: `jt.data.arrays(...)`, or any re-iterable of NumPy batches.
        valid: The same, for the `val_` metrics.
        optimizer: Any Optax optimiser, a `jt.optim.named(...)`, or just a name.
        epochs: The most passes over `train`.
        seed: With the step number, decides every shuffle and dropout mask.
        stopper: Chooses the best epoch and ends the run early.
        workdir: The folder for checkpoints and logs.
        resume: Continue the run in `workdir`, if there is one.
        overwrite: Replace the run in `workdir`, if there is one.
        keep_every: Also keep the variables of every Nth epoch.
        devices: A number of devices, or a list of them. By default all, or on resuming as many
            as before.
        clip_norm: Scale a gradient down to this global norm.
        accumulate: Work through each batch in this many parts, to save memory.
        precision: `"bfloat16"` trains in that dtype, while parameters stay float32.
        ema: Keep a moving average of the parameters with this decay, such as 0.99. The average is
            then what is evaluated, saved and left in `model`.
        gradient: `"stratified"`, `"scsg"` or `"scott"` cut the gradient's noise, for data on the
            device. A `jt.optim.Estimator` also sets when anchors are refreshed.
        strata: For those: a policy such as `"cluster:16"` (the default) or an array's name, a
            label for each row, or a function of the arrays that gives them.
        full_batch: Add the exact `full_loss` and `full_grad_norm` over `train` to the history.
        max_nonfinite: Raise after this many non-finite steps in a row.
        eval_every: Evaluate every N steps rather than every epoch. The stopper then counts
            evaluations.
        evaluate: `evaluate(model)` returns more `val_` metrics, computed on the host. Any text
            or Pillow image among them goes to TensorBoard.
        on_step: Called with a dict of the step's metrics.
        on_step_every: Steps between calls of `on_step`. Fewer calls are faster.
        on_epoch: Called after each evaluation, with its line of the history.
        progress: Show progress on standard error.
        config: Your own settings, to be recorded and, apart from any under `"notes"`, checked on
            resuming.
        kind: A label for the run folder, which `load_run` can check.
    """
    if not isinstance(model, Model):
        raise InputTypeError(
            f'model must be a jt.Model; got {type(model).__name__}. Use jt.Model("name", module).'
        )
    if not model.get_parameters():
        raise InputError(f"Model {model.scope_name!r} has no trainable parameters. Unfreeze some.")
    if stopper is not None and not isinstance(stopper, EarlyStopping):
        raise InputTypeError(f"stopper must be a jt.EarlyStopping; got {stopper!r:.60}.")
    _check_counts(epochs=epochs, accumulate=accumulate, max_nonfinite=max_nonfinite)
    _check_counts(on_step_every=on_step_every)
    _check_counts(optional=True, eval_every=eval_every, keep_every=keep_every)
    check_seed(seed)
    check_choice("precision", precision, PRECISIONS)
    if clip_norm is not None:
        check_number("clip_norm", clip_norm, 0, strict=True)
    if ema is not None:
        check_number("ema", ema, 0, 1, strict=True)
    if workdir is None and (resume or keep_every):
        raise InputError(f"{'resume' if resume else 'keep_every'} needs a workdir.")
    recipe = _as_optimizer(optimizer)
    folder = None if workdir is None else RunFolder(workdir)
    if devices is None and resume and folder and (recorded := folder.recorded_devices()):
        devices = min(recorded, jax.local_device_count())
    chosen = Devices(devices)
    train_feed = Feed(as_source(train, "train"), "train", len(chosen), accumulate)
    valid_feed = None if valid is None else Feed(as_source(valid, "valid"), "valid", len(chosen))

    estimator = as_estimator(gradient)
    labels = label_strata(train_feed.source, estimator, strata)

    steps = train_feed.source.steps
    settings: dict[str, Any] = {
        "epochs": epochs,
        "seed": seed,
        "optimizer": recipe if isinstance(recipe, NamedOptimizer) else _inspect.settings(recipe),
        "stopper": stopper,
        "clip_norm": clip_norm,
        "accumulate": accumulate,
        "precision": precision,
        "ema": ema,
        "eval_every": eval_every,
    }
    if labels is not None:
        settings["gradient"] = estimator
        settings["strata"] = {"count": labels.max() + 1, "checksum": checksum(labels)}
    if folder is not None:
        folder.check_free(resume=resume, overwrite=overwrite)
        for feed in filter(None, (train_feed, valid_feed)):
            settings[feed.name] = {"steps": feed.source.steps, **feed.source.describe()}
        settings["model"] = describe_model(model)
    info: dict[str, Any] = {
        "kind": kind,
        "status": "finished",
        "devices": len(chosen),
        "processes": 1,
        "schedule_steps": steps and steps * epochs,
        "config": plain(settings | ({"task": config} if config else {})),
    }

    with folder.claim() if folder else contextlib.nullcontext():
        resumed = None
        if folder is not None:
            # Again, now that no other trainer can slip in.
            folder.check_free(resume=resume, overwrite=overwrite)
            if resume:
                resumed, info = find_resumable(folder, info)
        ledger = resumed.ledger if resumed else Ledger()
        built = (
            recipe.build(info["schedule_steps"]) if isinstance(recipe, NamedOptimizer) else recipe
        )
        dtype = PRECISIONS[precision]
        step = Step(Network(model), objective, built, chosen, clip_norm, dtype, ema, estimator)
        train_phase, metrics = prepare(step, train_feed, training=True, labels=labels)
        valid_phase = None
        if valid_feed is not None:
            valid_phase, more = prepare(step, valid_feed, training=False)
            metrics |= {f"val_{name}": value for name, value in more.items()}
        if stopper is not None and evaluate is None and stopper.monitor not in RESERVED:
            check_monitor(stopper.monitor, metrics)  # Before any time is spent, or a run replaced.

        rules = Rules(
            epochs=epochs,
            seed=seed,
            eval_every=eval_every,
            keep_every=keep_every,
            max_nonfinite=max_nonfinite,
            stopper=stopper,
            plateau=_plateau(recipe, stopper, "val_loss" if valid_feed else "loss"),
            plateau_factor=recipe.factor if isinstance(recipe, NamedOptimizer) else 1.0,
            evaluate=evaluate,
            on_step=on_step,
            on_step_every=on_step_every,
            on_epoch=on_epoch,
        )
        if resumed is not None:
            note(f"Resuming {workdir} after epoch {ledger.epoch}, step {ledger.step}.", progress)
        snapshot = Loop(
            model=model,
            train=train_phase,
            valid=valid_phase,
            full_batch=train_phase.sweep.full_batch if full_batch else None,
            rules=rules,
            state=LiveState(step, seed, resumed),
            ledger=ledger,
            best=resumed.best if resumed else {},
            journal=Journal(folder, info, ledger) if folder else None,
            progress=Progress(progress, epochs, steps, ledger.step),
        ).run()

    run = make_run(info, snapshot, folder.path if folder else None)
    if stopper is not None and run.best is not None:
        ending = "Stopped early" if run.stopped_early else "Finished"
        note(
            f"{ending} after epoch {run.history[-1]['epoch']}. The best was epoch "
            f"{run.best_epoch}, with {stopper.monitor} {run.best_value:.4g}.",
            progress,
        )
    return run


def check_seed(seed: int) -> None:
    check_count("seed", seed, 0)
    if seed >= 2**32:
        raise InputError(f"seed must be below 2**32; got {seed}.")


def _check_counts(*, optional: bool = False, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None or not optional:
            check_count(name, count)


def _as_optimizer(optimizer: Any) -> Optimizer:
    if isinstance(optimizer, str):
        return named(optimizer)
    if isinstance(optimizer, optax.MultiSteps):
        return optimizer.gradient_transformation()
    if not isinstance(optimizer, NamedOptimizer | optax.GradientTransformation):
        raise InputTypeError(
            "optimizer must be an Optax optimiser such as optax.adam(1e-3), a jt.optim.named(...) "
            f"or a name; got {optimizer!r:.60}."
        )
    return optimizer


def _plateau(recipe: Optimizer, stopper: EarlyStopping | None, loss: str) -> EarlyStopping | None:
    """Return the judge of `reduce-on-plateau`, which follows the stopper's metric or the loss."""
    if not isinstance(recipe, NamedOptimizer) or recipe.schedule != "reduce-on-plateau":
        return None
    judge = stopper or EarlyStopping(loss)
    return dataclasses.replace(judge, patience=recipe.patience, baseline=None, min_epochs=0)
