"""`jt.fit`: check the arguments, find the state to start from, and run the loop."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxtrain._base import InputError, InputTypeError, PathLike, note
from jaxtrain._model import Model
from jaxtrain._parallel import DeviceChoice, Devices, host_count, on_leader
from jaxtrain._run import EarlyStopping, Record, Run, RunFolder, make_run
from jaxtrain._train._diagnosis import explained
from jaxtrain._train._job import Job
from jaxtrain._train._optimizers import Optimizer, as_optimizer
from jaxtrain._train._settings import Settings
from jaxtrain._train._start import check_hosts_agree, starting
from jaxtrain._train._step import Objective
from jaxtrain.optim import Estimator, as_estimator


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
    settings = Settings(
        optimizer=as_optimizer(optimizer),
        gradient=as_estimator(gradient),
        epochs=epochs,
        seed=seed,
        stopper=stopper,
        keep_every=keep_every,
        clip_norm=clip_norm,
        accumulate=accumulate,
        precision=precision,
        ema=ema,
        strata=strata,
        full_batch=full_batch,
        max_nonfinite=max_nonfinite,
        eval_every=eval_every,
        evaluate=evaluate,
        on_step=on_step,
        on_step_every=on_step_every,
        on_epoch=on_epoch,
        progress=progress,
        profile=profile,
    )
    for name, given in {"resume": resume, "keep_every": keep_every, "profile": profile}.items():
        if given and workdir is None:
            raise InputError(f"{name} needs a workdir.")
    folder = workdir if workdir is None or isinstance(workdir, RunFolder) else RunFolder(workdir)
    if folder is not None:
        on_leader(lambda: folder.check_free(resume=resume, overwrite=overwrite))
        if devices is None and resume and (recorded := on_leader(folder.recorded_devices)):
            devices = min(-(-recorded // host_count()), jax.local_device_count())

    job = Job(model, train, valid, settings, Devices(devices, all_hosts=True), folder)
    info = job.info(kind, config)
    asked = {"workdir": folder, "evaluate": evaluate, "full_batch": full_batch, "profile": profile}
    check_hosts_agree(info["config"] | {name: bool(given) for name, given in asked.items()})
    start = starting(folder, info, resume=resume, overwrite=overwrite)
    with start as (resumed, info), explained(accumulate):
        snapshot = job.loop(objective, info, resumed).run()

    run = make_run(info, snapshot, folder)
    if stopper is not None and run.best is not None:
        ending = "Stopped early" if run.stopped_early else "Finished"
        note(
            f"{ending} after epoch {run.history[-1]['epoch']}. The best was epoch "
            f"{run.best_epoch}, with {stopper.monitor} {run.best_value:.4g}.",
            progress,
        )
    return run
