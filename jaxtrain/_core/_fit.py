"""`jt.fit`: check the arguments, build the step, find the state to start from, and run the loop."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain._core._configuration import plain
from jaxtrain._core._devices import DeviceChoice, Devices
from jaxtrain._core._diagnosis import explained, write_profile
from jaxtrain._core._errors import (
    InputError,
    InputTypeError,
    check_choice,
    check_count,
    check_number,
)
from jaxtrain._core._evaluation import Evaluator
from jaxtrain._core._feed import Feed
from jaxtrain._core._files import PathLike
from jaxtrain._core._hosts import host_count, on_leader
from jaxtrain._core._journal import Journal
from jaxtrain._core._ledger import Ledger, Record, check_monitor
from jaxtrain._core._live_state import LiveState
from jaxtrain._core._loop import Loop, Rules
from jaxtrain._core._loss import RESERVED
from jaxtrain._core._model import Model
from jaxtrain._core._model_summary import describe_model
from jaxtrain._core._network import Network
from jaxtrain._core._notes import is_leader, note
from jaxtrain._core._optimizers import (
    Optimizer,
    as_optimizer,
    describe_optimizer,
    plateau_of,
    rates_of,
    scales_of,
)
from jaxtrain._core._phases import check_ensemble, label_strata, prepare
from jaxtrain._core._progress import Progress
from jaxtrain._core._referee import Referee
from jaxtrain._core._run import Run, make_run
from jaxtrain._core._run_folder import RunFolder
from jaxtrain._core._start import check_hosts_agree, share_parameters, starting
from jaxtrain._core._step import Objective, Step
from jaxtrain._core._stopper import EarlyStopping
from jaxtrain._core._team import Team, members_of
from jaxtrain.data._batches import checksum
from jaxtrain.data._iterables import as_source
from jaxtrain.optim._estimators import Estimator, as_estimator

PRECISIONS = {"float32": None, "bfloat16": jnp.bfloat16}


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
    profile: bool = False,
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
        workdir: The folder for checkpoints and logs, local or `gs://`.
        resume: Continue the run in `workdir`, if there is one.
        overwrite: Replace the run in `workdir`, if there is one.
        keep_every: Also keep the variables of every Nth epoch.
        devices: A number of devices, or a list of them, in each process. By default all, or on
            resuming as many as before.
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
            or Pillow image among them goes to TensorBoard. A `(value, weight)` pair is averaged
            over the processes by its weight.
        on_step: Called with a dict of the step's metrics.
        on_step_every: Steps between calls of `on_step`. Fewer calls are faster.
        on_epoch: Called after each evaluation, with its line of the history.
        progress: Show progress on standard error.
        profile: Also write a JAX profiler trace of a few steps, to the run's `tensorboard` folder.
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
    for name, given in {"resume": resume, "keep_every": keep_every, "profile": profile}.items():
        if given and workdir is None:
            raise InputError(f"{name} needs a workdir.")
    optimizer, estimator = as_optimizer(optimizer), as_estimator(gradient)
    folder = workdir if workdir is None or isinstance(workdir, RunFolder) else RunFolder(workdir)
    if folder is not None:
        on_leader(lambda: folder.check_free(resume=resume, overwrite=overwrite))
        if devices is None and resume and (recorded := on_leader(folder.recorded_devices)):
            devices = min(-(-recorded // host_count()), jax.local_device_count())
    chosen = Devices(devices, all_hosts=True)
    feeds = {
        name: Feed(as_source(given, name), name, chosen.total, chosen.share, parts)
        for name, given, parts in [("train", train, accumulate), ("valid", valid, 1)]
        if given is not None or name == "train"
    }
    source, models = feeds["train"].source, members_of(model)
    team = model if isinstance(model, Team) else None
    if team:
        check_ensemble(estimator, source)
    labels = label_strata(source, estimator, strata)
    seeds = [(seed + index) % 2**32 for index in range(len(models))]
    limits = list(team.epochs) if team and team.epochs else [epochs] * len(models)
    own_rates = team.learning_rates if team else None
    lengths = [source.steps and source.steps * limit for limit in limits]

    settings: dict[str, Any] = {
        "epochs": epochs,
        "seed": seed,
        "optimizer": describe_optimizer(optimizer),
        "stopper": stopper,
        "clip_norm": clip_norm,
        "accumulate": accumulate,
        "precision": precision,
        "ema": ema,
        "eval_every": eval_every,
    }
    if team:
        settings |= {"members": len(models), "learning_rates": own_rates}
    if labels is not None:
        settings["gradient"] = estimator
        settings["strata"] = {"count": labels.max() + 1, "checksum": checksum(labels)}
    if folder is not None or host_count() > 1:
        settings |= {
            x: {"steps": feeds[x].source.steps, **feeds[x].source.describe()} for x in feeds
        }
        settings["model"] = describe_model(models[0])
    info: dict[str, Any] = {
        "kind": kind,
        "status": "finished",
        "devices": chosen.total,
        "processes": host_count(),
        "schedule_steps": lengths if team else lengths[0],
        "config": plain(settings | ({"task": config} if config else {})),
    }

    asked = {"workdir": folder, "evaluate": evaluate, "full_batch": full_batch, "profile": profile}
    check_hosts_agree(info["config"] | {x: bool(asked[x]) for x in asked})
    start = starting(folder, info, resume=resume, overwrite=overwrite)
    with start as (resumed, info), explained(accumulate):
        step = Step(
            network=Network(models[0]),
            objective=objective,
            optimizer=optimizer,
            devices=chosen,
            clip_norm=clip_norm,
            dtype=PRECISIONS[precision],
            ema=ema,
            estimator=estimator,
            members=len(models) if team else 0,
        )
        rates = rates_of(optimizer, info["schedule_steps"], own_rates)
        training, metrics = prepare(step, feeds["train"], training=True, labels=labels, rates=rates)
        validation = None
        if "valid" in feeds:
            validation, more = prepare(step, feeds["valid"], training=False)
            metrics |= {f"val_{name}": value for name, value in more.items()}
        if stopper is not None and evaluate is None and stopper.monitor not in RESERVED:
            check_monitor(stopper.monitor, metrics)  # Before any time is spent, or a run replaced.

        for each in (model, *step.network.companions.values()):
            share_parameters(each)
        state = LiveState(step, model, seeds, scales_of(optimizer, len(models), own_rates), resumed)
        ledger = (
            resumed.ledger if resumed else Ledger(members=[Ledger() for _ in range(step.members)])
        )
        referee = Referee(
            ledger=ledger,
            best=resumed.best if resumed else {},
            state=state,
            stopper=stopper,
            plateau=plateau_of(optimizer, stopper, "val_loss" if validation else "loss"),
            plateau_factor=getattr(optimizer, "factor", 1.0),
            max_nonfinite=max_nonfinite,
            epochs=limits,
        )
        if resumed is not None:
            note(f"Resuming {workdir} after epoch {ledger.epoch}, step {ledger.step}.", progress)
        journal = None
        if folder and is_leader():
            journal = Journal(folder, info, ledger, "running" if referee.active else "finished")
        if folder and profile:
            write_profile(step, training, state.value, str(folder.tensorboard))
        snapshot = Loop(
            model=model,
            train=training,
            rules=Rules(
                seeds=seeds,
                eval_every=eval_every,
                keep_every=keep_every,
                on_step=on_step,
                on_step_every=on_step_every,
                on_epoch=on_epoch,
            ),
            referee=referee,
            evaluator=Evaluator(
                models, validation, evaluate, training.sweep if full_batch else None
            ),
            journal=journal,
            progress=Progress(progress and is_leader(), max(limits), source.steps, ledger.step),
        ).run()

    run = make_run(info, snapshot, folder)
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
