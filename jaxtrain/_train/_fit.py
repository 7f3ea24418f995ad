"""`jt.fit` and `jt.fit_ensemble`: check the arguments, set the loop up, and run it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxtrain._base import (
    LOG,
    InputError,
    InputTypeError,
    PathLike,
    check_count,
    check_seed,
    is_leader,
    note,
    plain,
)
from jaxtrain._model import Model, describe_model
from jaxtrain._parallel import (
    DeviceChoice,
    announce_devices,
    explaining_device_errors,
    host_count,
    mesh_of,
    on_leader,
    without_outer_mesh,
)
from jaxtrain._run import (
    RESERVED,
    EarlyStopping,
    Progress,
    ProgressBar,
    Record,
    Run,
    RunFolder,
    RunWriter,
    Snapshot,
    check_monitor,
    has_blown_up,
    make_run,
)
from jaxtrain._train import _resume
from jaxtrain._train._calls import Batches
from jaxtrain._train._code import RunCode
from jaxtrain._train._ensemble import (
    EnsembleModel,
    EnsembleStep,
    check_ensemble,
    check_learning_rates,
    members_of,
    side_by_side,
)
from jaxtrain._train._evaluation import FullBatch, Validation, for_evaluation
from jaxtrain._train._fit_step import FitStep
from jaxtrain._train._loop import Loop
from jaxtrain._train._objective import check_model
from jaxtrain._train._plain_step import State
from jaxtrain._train._variance_reduction import label_strata, with_strata
from jaxtrain._train._watching import Watch
from jaxtrain.data import Loader, Source, Stream, as_source, checksum, keeping_position, read_again
from jaxtrain.optim import Estimator, NamedOptimizer, Optimizer, as_estimator, describe_optimizer

_MOST_MEMBERS = 10_000
_USUAL_EPOCHS = 100
_STEPS_TO_PROFILE = 5


@without_outer_mesh
def fit(
    model: Model,
    objective: Callable,
    train: Any,
    valid: Any = None,
    *,
    optimizer: Optimizer | str = "adam",
    epochs: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    stopper: EarlyStopping | None = None,
    workdir: PathLike | None = None,
    resume: bool | Literal["force"] = False,
    overwrite: bool = False,
    keep_every: int | None = None,
    devices: DeviceChoice = None,
    shard: bool | None = None,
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
    evaluate_first: bool = False,
    on_step: Callable[[Record], object] | None = None,
    on_step_every: int = 1,
    on_epoch: Callable[[Record], object] | None = None,
    progress: bool = True,
    profile: bool = False,
    watch: bool = False,
    config: Mapping[str, Any] | None = None,
    kind: str = "custom",
) -> Run:
    """Train `model` in place, and return the run's history and best epoch.

    Args:
        model: Is current, and in evaluation mode, inside callbacks and however the run ends.
        objective: `objective(net, batch)` returns a `jt.Loss`. `net` is the Flax module, in
            training or evaluation mode, and `batch` has some or all of a batch's rows. It may also
            take the keyword `context`.
        train: `jt.data.arrays(...)`, or any iterable of batches, each a pytree of arrays of shape
            (rows, ...). An iterator, which has only one pass, needs `steps` or `epochs=1`.
        valid: The same, for the `val_` metrics.
        optimizer: Any Optax optimiser, a `jt.optim.named(...)`, or just a name.
        epochs: The most passes over `train`. By default 100, or as many as `steps` takes.
        steps: The most steps, counted from the start of the run.
        seed: With the step number, decides every shuffle and dropout mask.
        stopper: Chooses the best epoch and ends the run early.
        workdir: The folder for checkpoints and logs, local or `gs://`.
        resume: Continue the run in `workdir`, if there is one. Other settings, data or code are an
            error. `"force"` goes on with an edited objective, network or teacher, and with any
            optimiser that the saved state fits.
        overwrite: Replace the run in `workdir`, if there is one.
        keep_every: Also keep the variables of every Nth epoch.
        devices: A number of devices, or a list of them, in each process. By default all, or on
            resuming as many as before. Or a `Mesh` with a `"data"` axis for the rows, whose other
            axes follow Flax's annotations.
        shard: Split the model's variables and the whole state over the devices. By default a
            model that is split stays so, and False gathers it.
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
        max_nonfinite: Raise after this many non-finite steps in a row, or if more than this many,
            20 and a tenth of all steps were not finite.
        eval_every: Evaluate every N steps rather than every epoch. The stopper then counts
            evaluations.
        evaluate: `evaluate(model)` returns more `val_` metrics, computed on the host. Text, Pillow
            images, Matplotlib figures and arrays other than short vectors go to TensorBoard
            instead. A `(value, weight)` pair is averaged over the processes by its weight.
        evaluate_first: Also evaluate before the first step, as epoch 0. The stopper can then keep a
            pretrained model that training does not improve.
        on_step: Called with a dict of the step's metrics.
        on_step_every: Steps between calls of `on_step`. Fewer calls are faster.
        on_epoch: Called after each evaluation, with its record in the history. Any callback may
            change the model, or raise `jt.Stop`.
        progress: Show progress on standard error.
        profile: Also write a JAX profiler trace of a few steps, to the run's `tensorboard` folder.
        watch: Now and then, log the norms and histograms of each layer's weights, gradients and
            updates to TensorBoard. The run's results stay the same.
        config: Your own settings, to be recorded and, apart from any under `"notes"`, checked on
            resuming.
        kind: A label for the run folder, which `load_run` can check.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(200, 3))
        >>> data = jt.data.arrays({"x": x, "y": x.sum(axis=1)}, batch_size=20)
        >>> def objective(net, batch):
        ...     return jt.Loss((net(batch["x"])[:, 0] - batch["y"]) ** 2)
        >>> model = jt.Model("q", nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
        >>> run = jt.fit(model, objective, data, optimizer=optax.sgd(0.1), epochs=5)
        >>> run.history[-1]["loss"] < 1e-3
        True
    """
    # 1. Check the arguments. Nothing is compiled or written yet.
    if epochs is None and steps is None:
        epochs = _USUAL_EPOCHS
    _check_counts(epochs=epochs, steps=steps, eval_every=eval_every, keep_every=keep_every)
    for name, count in {"max_nonfinite": max_nonfinite, "on_step_every": on_step_every}.items():
        check_count(name, count)
    check_seed(seed)
    if isinstance(resume, str) and resume != "force":
        raise InputError(f'resume must be True, False or "force"; got {resume!r:.60}.')
    if not isinstance(stopper, EarlyStopping | None):
        raise InputTypeError(f"stopper must be a jt.EarlyStopping; got {stopper!r:.60}.")
    needing = {"keep_every": keep_every, "profile": profile, "watch": watch}
    folder = _free_folder(workdir, bool(resume), overwrite, **needing)
    check_model(model)
    if folder and resume and devices is None and mesh_of(model.get_parameters(False)) is None:
        devices = _devices_as_before(folder)

    step_options = {"clip_norm": clip_norm, "accumulate": accumulate, "precision": precision}
    step_options["ema"] = ema
    ensemble = model if isinstance(model, EnsembleModel) else None
    step_type = EnsembleStep if ensemble else FitStep
    step = step_type(model, objective, optimizer, devices=devices, shard=shard, **step_options)
    members, estimator = members_of(model), as_estimator(gradient)
    sources = _as_sources(train, valid, one_pass_will_do=steps is not None or epochs == 1)
    source = sources["train"]
    whole = read_again(source, "full_batch") if full_batch else None
    if ensemble:
        check_ensemble(estimator, source)
    labels = label_strata(source, estimator, strata)
    max_epochs = _max_epochs(model, source, epochs)
    lengths = [_length(source, most, steps) for most in max_epochs]

    # 2. Describe the run. A resume, and every other process, must describe it alike.
    settings = {"epochs": epochs, "seed": seed, "optimizer": describe_optimizer(step.optimizer)}
    settings |= {"stopper": stopper, **step_options, "eval_every": eval_every}
    if steps is not None:
        settings["steps"] = steps
    if evaluate_first:
        settings["evaluate_first"] = True
    if ensemble:
        settings |= {"members": len(members), "learning_rates": ensemble.learning_rates}
    if labels is not None:
        settings["gradient"] = estimator
        settings["strata"] = {"count": labels.max() + 1, "checksum": checksum(labels)}
    if folder or host_count() > 1:
        settings |= {name: {"steps": x.steps, **x.describe()} for name, x in sources.items()}
    settings["model"] = describe_model(members[0])
    if config:
        settings["task"] = config
    info = {
        "kind": kind,
        "devices": step.devices.count,
        "processes": host_count(),
        "schedule_steps": lengths if ensemble else lengths[0],
        "config": plain(settings),
    }
    asked = {"workdir": folder, "evaluate": evaluate, "full_batch": full_batch, "profile": profile}
    asked["watch"] = watch
    _resume.check_hosts_agree(info["config"] | {name: bool(x) for name, x in asked.items()})
    if folder and (checksums := _resume.list_checksums(sources)):  # Hosts may augment them apart.
        info["config"]["batch_lists"] = checksums
    if folder and isinstance(source, Stream) and source.learnt is not None:
        source.learnt.record_in(folder)
        info["has_learnt"] = True

    def will_train(snapshot: Snapshot) -> bool:
        return bool(snapshot.progress.still_training(max_epochs, steps))

    force = resume == "force"
    opening = _resume.opened(
        folder,
        info,
        step.devices,
        resume=bool(resume),
        overwrite=overwrite,
        force=force,
        will_train=will_train,
    )
    with (
        opening as (checkpoints, resumed, info),
        explaining_device_errors(accumulate, step.devices),
    ):
        announce_devices(step.devices, progress)

        # 3. Trace the objective on the data, and make or restore the state.
        if resumed:
            _resume.restore_loader(source, resumed)
        step.set_schedule(info["schedule_steps"])
        training = _for_training(step, source, estimator, labels, len(members))
        with keeping_position(source):
            validation = _validation(step, members, sources.get("valid"), evaluate, training, whole)
        _resume.check_hosts_batches_agree(sources)
        if stopper and evaluate is None:
            _check_monitor(stopper, step, full_batch=full_batch)
        if folder:
            step.tracker.code = RunCode(step)
        if resumed:
            resumed = _resume.restore_model(
                step, resumed, folder, force=force, will_train=will_train(resumed)
            )
            if not resumed.notes.get("program"):
                note(f"{folder} has no record of its code, so that can't be checked.", progress)
        if resumed:
            state = _resume.restored(step, seed, resumed, force=force)
            so_far, best = resumed.progress, resumed.best
            so_far.forgive_divergence(max_nonfinite)
        else:
            state, best = step.init(seed), {}
            so_far = Progress(members=[Progress() for _ in members] if ensemble else [])

        # 4. Train.
        info["status"] = "running"
        place = f"after epoch {so_far.epoch}, step {so_far.step}"
        if not so_far.still_training(max_epochs, steps):
            info["status"] = "finished"
            LOG.warning("%s had already finished %s, so nothing was trained.", folder, place)
        elif resumed:
            note(f"Resuming {folder} {place}.", progress)
        team, writer = _resume.team_of(step.devices), None
        if folder and team.includes_me:
            writer = RunWriter(folder, checkpoints, info, so_far, team)
        if folder and profile:
            _write_profile(step, state, training, str(folder.tensorboard))
        total = None if None in lengths else max(lengths)
        loop = Loop(
            step=step,
            state=state,
            progress=so_far,
            best=best,
            train=training,
            validation=validation,
            writer=writer,
            watch=Watch(step, writer) if watch else None,
            bar=ProgressBar(progress and is_leader(), epochs, total, so_far.step),
            seeds=[(seed + index) % 2**32 for index in range(len(members))],
            max_epochs=max_epochs,
            steps=steps,
            stopper=stopper,
            plateau=_plateau(step.optimizer, stopper, "val_loss" if valid is not None else "loss"),
            plateau_factor=getattr(step.optimizer, "factor", 1.0),
            max_nonfinite=max_nonfinite,
            eval_every=eval_every,
            evaluate_first=evaluate_first,
            keep_every=keep_every,
            on_step=on_step,
            on_step_every=on_step_every,
            on_epoch=on_epoch,
        )
        del resumed, best, state  # They would take up the devices' memory for the whole run.
        snapshot = loop.run()

    run = make_run(info | {"status": "finished"}, snapshot, folder)
    has_run_out = _is_one_pass(source) and not run.stopped_early
    if steps and so_far.step < steps and has_run_out:
        LOG.warning("train ran out of batches after %d of the %d steps.", so_far.step, steps)
    if kind == "custom" and all(has_blown_up(each.history) for each in run.members or [run]):
        LOG.warning("The run diverged: its loss ended far above its best. Lower the learning rate.")
    if stopper is not None:
        _tell_the_best(run, stopper.monitor, "step" if steps else "epoch", progress)
    return run


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Ensemble:
    """What `fit_ensemble` returns.

    Attributes:
        models: The trained members.
        run: The run as a whole. Its history has the means over the members still training.

    Examples:
        >>> ensemble = jt.fit_ensemble(
        ...     lambda seed: jt.Model("q", nnx.Linear(3, 1, rngs=nnx.Rngs(seed))),
        ...     lambda net, x: jt.Loss(net(x) ** 2),
        ...     jt.data.arrays(np.ones((8, 3))),
        ...     members=2,
        ...     epochs=3,
        ... )
        >>> [len(run.history) for run in ensemble.runs]
        [3, 3]
    """

    models: list[Model]
    run: Run

    @property
    def runs(self) -> list[Run]:
        """Each member's own history and best epoch."""
        return self.run.members

    def __repr__(self) -> str:
        return f"Ensemble({len(self.models)} of {self.models[0]}, {self.run})"


def fit_ensemble(
    make_model: Callable[[int], Model],
    objective: Callable,
    train: Any,
    valid: Any = None,
    *,
    members: int | None = None,
    learning_rates: Sequence[float] | None = None,
    seed: int = 0,
    **options: Any,
) -> Ensemble:
    """Train several models side by side, in one program. Each trains as `fit` would train it alone.

    Args:
        make_model: `make_model(seed + i)` builds member i, which also trains with that seed.
        members: How many there are. By default, as many as there are learning rates.
        learning_rates: One for each member, in place of the optimiser's.
        **options: As for `fit`. The data must be on the device. `evaluate` sees each member.

    Examples:
        >>> ensemble = jt.fit_ensemble(
        ...     lambda seed: jt.Model("q", nnx.Linear(3, 1, rngs=nnx.Rngs(seed))),
        ...     lambda net, x: jt.Loss(net(x) ** 2),
        ...     jt.data.arrays(np.ones((8, 3))),
        ...     members=2,
        ...     epochs=3,
        ... )
        >>> np.mean([model(np.ones((5, 3))) for model in ensemble.models], axis=0).shape
        (5, 1)
    """
    if learning_rates is not None:
        learning_rates = check_learning_rates(learning_rates, members)
    members = len(learning_rates) if members is None and learning_rates else members
    check_count("members", members)
    check_seed(seed)
    assert members is not None
    if members > _MOST_MEMBERS:
        raise InputError(f"members can be at most {_MOST_MEMBERS:,}; got {members:,}.")
    if isinstance(make_model, Model) or not callable(make_model):
        raise InputTypeError("make_model must be a function that builds a jt.Model from a seed.")
    models = [make_model(seed + index) for index in range(members)]
    if odd := [model for model in models if not isinstance(model, Model)]:
        raise InputTypeError(f"make_model must return a jt.Model; got {type(odd[0]).__name__}.")
    together = EnsembleModel(models)
    together.learning_rates = learning_rates
    run = fit(together, objective, train, valid, seed=seed, **options)
    return Ensemble([model.eval() for model in models], run)


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None:
            check_count(name, count)


def _free_folder(workdir: Any, resume: bool, overwrite: bool, **needing: Any) -> RunFolder | None:
    if workdir is None:
        for name, given in {"resume": resume, **needing}.items():
            if given:
                raise InputError(f"{name} needs a workdir.")
        return None
    folder = workdir if isinstance(workdir, RunFolder) else RunFolder(workdir)
    on_leader(lambda: folder.check_free(resume=resume, overwrite=overwrite))
    return folder


def _devices_as_before(folder: RunFolder) -> int | None:
    """Return how many devices each process had in the run so far, or as many as it has now."""
    if recorded := on_leader(folder.recorded_devices):
        return min(math.ceil(recorded / host_count()), jax.local_device_count())
    return None


def _as_sources(train: Any, valid: Any, *, one_pass_will_do: bool) -> dict[str, Source]:
    sources = {"train": as_source(train, "train")}
    if valid is train:
        sources["valid"] = read_again(sources["train"], "valid")
    elif valid is not None:
        sources["valid"] = as_source(valid, "valid")
    for name, source in sources.items():
        if _is_one_pass(source) and not (name == "train" and one_pass_will_do):
            raise InputTypeError(
                f"{name} is an iterator, so it would be empty after one epoch. Pass a list of "
                "batches, or an object whose __iter__ starts again. To train, steps=N will also do."
            )
    return sources


def _is_one_pass(source: Source) -> bool:
    return isinstance(source, Loader) and source.one_pass


def _max_epochs(model: Model, source: Source, epochs: int | None) -> list[float]:
    """Return the limit for each member."""
    if isinstance(model, EnsembleModel) and model.epochs:
        return list(model.epochs)
    return [1 if _is_one_pass(source) else epochs or math.inf] * len(members_of(model))


def _length(source: Source, epochs: float, steps: int | None) -> Any:
    """Return the steps of a run, or None if they can't be told."""
    length = min((source.steps or math.inf) * epochs, steps or math.inf)
    return None if length == math.inf else length


def _for_training(
    step: FitStep, source: Source, estimator: Estimator, labels: np.ndarray | None, members: int
) -> Batches:
    """Put the data on the devices, with as many steps in a call as the objective's cost allows."""
    batches, platform = Batches.of(source, step.devices, step.accumulate), step.devices.platform
    trace = step.trace(batches.example(), training=True)
    passes = step.accumulate * members
    sample = None
    if labels is not None:
        rows = trace.rows_at_once()
        batches, sample = with_strata(batches, step.objective, estimator, labels, rows)
    if sample is not None:
        step.set_anchor_sample(sample)
        passes *= 2 + sample.batches // estimator.refresh_every
        if not trace.may_loop(platform):
            LOG.warning("Anchors are slow on a CPU for a network with convolutions.")
    return batches.with_capacity(trace.steps_per_call(platform) // passes)


def _validation(
    step: FitStep,
    members: list[Model],
    valid: Source | None,
    evaluate: Any,
    train: Batches,
    whole: Source | None,
) -> Validation:
    batches, full_batch = None, None
    if valid is not None:
        batches = for_evaluation(step, Batches.of(valid, step.devices), len(members))
    if whole is not None:
        rows = step.trace(train.example(), training=True).rows_at_once()
        if isinstance(whole, Loader):
            train = dataclasses.replace(train, source=whole)
        full_batch = FullBatch(step, train, rows)
    return Validation(step, members, batches, evaluate, full_batch)


def _check_monitor(stopper: EarlyStopping, step: FitStep, *, full_batch: bool) -> None:
    """Raise before any time is spent, or a run is replaced."""
    metrics: dict[str, Any] = {}
    for (training, _), trace in step.tracker.traces.items():
        prefix = "" if training else "val_"
        metrics |= {prefix + name: np.zeros(shape) for name, shape in trace.metrics.items()}
    if stopper.monitor.startswith("full_") and stopper.monitor in RESERVED and not full_batch:
        raise InputError(f"To monitor {stopper.monitor}, pass full_batch=True.")
    if stopper.monitor not in RESERVED:
        check_monitor(stopper.monitor, metrics)


def _plateau(optimizer: Optimizer, stopper: EarlyStopping | None, loss: str) -> Any:
    """Return the judge of `reduce-on-plateau`, which follows the stopper's metric or the loss."""
    if not isinstance(optimizer, NamedOptimizer) or optimizer.schedule != "reduce-on-plateau":
        return None
    # It keeps `start_after`, so that the rate is not cut before the model has begun to learn.
    judge = stopper or EarlyStopping(loss)
    return dataclasses.replace(judge, patience=optimizer.patience, baseline=None, min_epochs=0)


def _write_profile(step: FitStep, state: State, train: Batches, folder: str) -> None:
    """Trace a few compiled steps. They train a copy of the state, so the run is not changed."""
    call = dataclasses.replace(train.example(), count=np.int32(1))
    if isinstance(step, EnsembleStep):
        members = range(len(state.step))
        call = next(side_by_side([iter([call]) for _ in members], lambda: members))
    state, _ = jax.block_until_ready(step.train_call(step.devices.place(state), call))
    with jax.profiler.trace(folder) if is_leader() else contextlib.nullcontext():
        for number in range(_STEPS_TO_PROFILE):
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                state, _ = jax.block_until_ready(step.train_call(state, call))


def _tell_the_best(run: Run, monitor: str, unit: str, progress: bool) -> None:
    if run.best is not None:
        ending = "Stopped early" if run.stopped_early else "Finished"
        note(
            f"{ending} after {unit} {run.history[-1][unit]}. The best was {unit} "
            f"{run.best[unit]}, with {monitor} {run.best_value:.4g}.",
            progress,
        )
    elif monitor in run.history[0] and not any(member.best for member in run.members):
        LOG.warning("%s was never finite, so the stopper chose no best %s.", monitor, unit)
