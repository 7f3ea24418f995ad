"""From a run's state to a snapshot and back, and checking that a resumed run is the same run."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain._base import InputError, JaxtrainError, differences, plain, some
from jaxtrain._model import (
    Arrays,
    as_left_out,
    assign,
    constant_names,
    describe_model,
    frozen_names,
    left_out,
    mismatches,
)
from jaxtrain._parallel import Devices, from_all_hosts, host_count, on_leader, to_host
from jaxtrain._run import (
    LEFT_OUT,
    Checkpoints,
    Progress,
    RunFolder,
    Snapshot,
    Team,
    cant_resume,
    latest_snapshot,
    named_arrays,
    with_arrays,
)
from jaxtrain._train._ensemble import EnsembleStep, members_of
from jaxtrain._train._fit_step import FitStep
from jaxtrain._train._fixed_weights import check_fixed_weights
from jaxtrain._train._plain_step import State
from jaxtrain.data import Loader, Source, as_batch, checksum
from jaxtrain.optim import has_evaluation_point, injected_settings

Info = dict[str, Any]
"""What run.json holds."""

_FORCEABLE = ("optimizer", "learning_rates", "model.settings.", "train.code.", "task.code.")
_INDEX = re.compile(r"\[(\d+)\]")


@contextlib.contextmanager
def opened(
    folder: RunFolder | None,
    info: Info,
    devices: Devices,
    *,
    resume: bool,
    overwrite: bool,
    force: bool,
    will_train: Callable[[Snapshot], bool],
) -> Iterator[tuple[Any, Snapshot | None, Info]]:
    """Claim the folder. Gives its checkpoints, any snapshot to resume, and the run's `info`."""
    if folder is None:
        yield None, None, info
        return
    with contextlib.ExitStack() as stack:

        def claim() -> bool:
            stack.enter_context(folder.claim())
            folder.check_free(resume=resume, overwrite=overwrite)  # No other trainer can slip in.
            return resume and folder.holds_run()

        def resumed() -> tuple[Snapshot | None, Info]:
            may_resume, team = on_leader(claim), team_of(devices)
            team.check_all_share(folder.path)
            snapshot = latest_snapshot(checkpoints, devices, team) if may_resume else None
            if snapshot is None:
                if resume:
                    on_leader(lambda: _check_nothing_is_lost(folder, info))
                return None, info
            options = {"force": force, "trains": will_train(snapshot)}
            return snapshot, on_leader(lambda: _to_resume(folder, info, snapshot, **options))

        checkpoints = Checkpoints(folder.checkpoints, keep=2)
        yield checkpoints, *resumed()  # No name here may keep the snapshot on the devices.


def team_of(devices: Devices) -> Team:
    """Return the processes that it takes to save a run: all of them, if each has only shards."""
    return Team(all_hosts=devices.is_sharded and host_count() > 1)


def list_checksums(sources: dict[str, Source]) -> dict[str, str]:
    """Return a checksum of each list's batches, in any order. Other loaders can't be read ahead."""
    checksums = {}
    for name, source in sources.items():
        if isinstance(source, Loader) and isinstance(source.iterable, list | tuple):
            with contextlib.suppress(JaxtrainError):  # A bad batch is reported when it is drawn.
                each = sorted(checksum(as_batch(batch, name)) for batch in source.iterable)
                checksums[name] = checksum(np.array(each))
    return checksums


def take_snapshot(
    step: FitStep, state: State, progress: Progress, best: Arrays, source: Source
) -> Snapshot:
    latest = step.host_variables(state)
    notes: dict[str, Any] = {"frozen": frozen_names(step.model)}
    if step.tracker.code is not None:
        notes["program"] = step.tracker.code.as_data()
        described = plain(describe_model(members_of(step.model)[0]))
        notes["model"] = {part: described[part] for part in ("frozen", "settings")}
    if isinstance(source, Loader):
        notes["loader"] = source.position()
    if checksums := left_out(step.model, latest):
        notes[LEFT_OUT] = checksums
    others = {x: dict.fromkeys(constant_names(y), 0) for x, y in step.objective.pure.others.items()}
    constant = {*constant_names(step.model), *named_arrays(_Trainer({}, companions=others))}
    return Snapshot(progress, latest, best, named_arrays(_trainer(step, state)), notes, constant)


def restore_loader(source: Source, snapshot: Snapshot) -> None:
    """Put a loader back where it was. Call this before any batch is drawn."""
    if isinstance(source, Loader):
        place = snapshot.progress.epoch + 1, snapshot.progress.position
        source.restore(snapshot.notes.get("loader", {}), *place)


def restore_model(
    step: FitStep, snapshot: Snapshot, run: RunFolder | None, *, force: bool, will_train: bool
) -> Snapshot:
    """Check that the code and fixed weights are the run's, and give the model its frozen ones.

    The snapshot that is returned shares those with the model. The other arguments are those of
    `RunCode.resume`.
    """
    if step.devices.is_sharded:  # This splits the model, so that it takes its values as shards.
        step.tracker.start(moves=True)
    frozen = snapshot.notes.get("frozen", frozen_names(step.model))
    saved = snapshot.notes.get("program")
    step.tracker.code.resume(saved, frozen, run, force=force, will_train=will_train)
    snapshot = check_fixed_weights(step, snapshot, step.tracker.code.weights, run, force=force)
    loaded = as_left_out(step.model, snapshot.left_out, run)
    latest, best = loaded | snapshot.latest, snapshot.best and loaded | snapshot.best
    if names := constant_names(step.model):
        assign(
            step.model, step.model.get_parameters(False) | {name: latest[name] for name in names}
        )
        own = step.model.get_parameters(grad_only=False)
        best |= {name: own[name] for name in names if name in best and best[name] is latest[name]}
        latest |= {name: own[name] for name in names}
    return dataclasses.replace(snapshot, latest=latest, best=best)


def restored(step: FitStep, seed: int, snapshot: Snapshot, *, force: bool) -> State:
    """Return the saved state, and give the other models that the objective calls theirs.

    With `force`, the optimiser keeps the settings that it has now.
    """
    fresh, latest = step.init(seed), step.from_host(snapshot.latest)
    model_params = {name: latest[name] for name in fresh.params}
    expected, saved = _trainer(step, fresh), snapshot.trainer
    if expected.params:  # Unless they were saved apart, the trained parameters are the model's.
        saved = named_arrays(_Trainer(params=model_params)) | saved
    if force:
        saved = _renumbered(saved, named_arrays(expected))
    if problems := mismatches(named_arrays(expected), saved, "the new state"):
        reason = "its optimiser, or another model that the objective uses, differs"
        raise cant_resume(f"{reason}, and the saved state does not fit it", problems)
    trainer = with_arrays(expected, saved)

    settings = zip(*map(injected_settings, (trainer.optimizer, fresh.optimizer)), strict=True)
    changes = {
        id(new): f"{name} was {np.ravel(old)[0]:g}, and is now {np.ravel(new)[0]:g}"
        for (name, old), (_, new) in settings
        if not np.array_equal(old, new)
    }
    if changes and not force:
        raise cant_resume("its optimiser differs", list(changes.values()), forceable=True)
    optimizer = jax.tree.map(
        lambda old, new: new if id(new) in changes else old, trainer.optimizer, fresh.optimizer
    )

    for label, other in step.objective.pure.others.items():
        arrays = trainer.companions[label]
        if not step.devices.is_sharded:
            arrays = to_host(arrays)
        if isinstance(step, EnsembleStep):
            arrays = jax.tree.map(lambda x: x[0], arrays)
        assign(other, arrays)
    extras = {"average": model_params, "anchor": trainer.anchor}
    state = State(
        params=trainer.params or model_params,
        non_trainable={name: latest[name] for name in fresh.non_trainable},
        optimizer=optimizer,
        step=np.full(fresh.step.shape, snapshot.progress.step, np.int32),  # type: ignore[arg-type]
        updates=trainer.updates,
        rate_scale=trainer.rate_scale,
        seed=trainer.seed,
        extras={name: extras.get(name, x) for name, x in fresh.extras.items()},
    )
    del expected
    fresh = fresh._replace(params={}, optimizer=None, extras={})  # Make room on the devices.
    return step.placed(state, fresh)


def check_hosts_agree(config: dict[str, Any]) -> None:
    first, *others = from_all_hosts(config)
    for number, other in enumerate(others, start=1):
        if changes := differences(first, other):
            listing = some(changes, 12, "\n  ").replace(", and is now ", " there, and is ")
            raise InputError(
                f"Process {number} differs from process 0:\n  {listing}\n"
                "Give every process the same settings and all of the data."
            )


def check_hosts_batches_agree(sources: dict[str, Source]) -> None:
    """Raise if the processes' first batches have other examples.

    Random augmentation may differ without harm, so it is enough that one array, such as the
    labels, is the same everywhere. One whose rows are all alike, such as a mask, tells nothing.
    """
    for name, source in sources.items():
        if not isinstance(source, Loader) or host_count() == 1:
            continue
        batch = source.example()
        arrays = [np.asarray(x) for x in jax.tree.leaves(batch.take(np.arange(batch.rows)))]
        everywhere = from_all_hosts([checksum(array) for array in arrays])
        agree = [len(set(each)) == 1 for each in zip(*everywhere, strict=True)]
        shared = list(itertools.compress(arrays, agree))
        if not all(agree) and not any((array != array[:1]).any() for array in shared):
            raise InputError(
                f"The processes' first batches of {name} differ. Each process uses its own share "
                "of a batch and drops the rest, so give all of them the same, unsharded batches, "
                "with the same seed for any shuffling and augmentation."
            )


class _Trainer(NamedTuple):
    """The state, but for the model's own variables. Its field names are part of the format."""

    params: Arrays  # Empty, unless the model is given other ones, such as their average.
    companions: Any = None  # The other models that the objective calls.
    optimizer: Any = None
    updates: Any = None
    rate_scale: Any = None
    seed: Any = None
    anchor: Any = None


def _trainer(step: FitStep, state: State) -> _Trainer:
    model_has_others = "average" in state.extras or has_evaluation_point(state.optimizer)
    companions = step.tracker.others()
    if isinstance(step, EnsembleStep):  # The format has a copy for each member.
        companions = jax.tree.map(lambda x: np.stack([x] * len(state.step)), companions)
    return _Trainer(
        params=state.params if model_has_others else {},
        companions=companions,
        optimizer=state.optimizer,
        updates=state.updates,
        rate_scale=state.rate_scale,
        seed=state.seed,
        anchor=state.extras.get("anchor"),
    )


def _check_nothing_is_lost(folder: RunFolder, info: Info) -> None:
    """A run without a checkpoint starts afresh, which is right only if it never had one."""
    if folder.holds_run() and folder.members:  # Theirs are its checkpoints.
        folder.info_to_resume(info)
    if folder.holds_run() and folder.has_had_a_checkpoint():
        raise InputError(
            f"{folder} can't be resumed, because its checkpoints are missing from "
            f"{folder.snapshots}. Copy them back, or start afresh with overwrite."
        )


def _to_resume(
    folder: RunFolder, info: Info, snapshot: Snapshot, *, force: bool, trains: bool
) -> Info:
    """Check `info` against the run's, and return what to record from now on.

    In a notebook, the model and the lists are as callbacks have left them. That is no change, and
    the run stays described as it began, so that a script resumes it too.
    """
    recorded, config = folder.read_info(), dict(info["config"])
    first = recorded["config"]
    for part, last in snapshot.notes.get("model", {}).items():
        if config["model"][part] == last:
            config["model"] = config["model"] | {part: first["model"].get(part, last)}
    lists = config.get("batch_lists", {})
    other_lists = {name: x for name, x in lists.items() if name != "train"}
    compared = config
    if snapshot.notes.get("loader", {}).get("reshuffles") and "batch_lists" in first:
        config["batch_lists"] = first["batch_lists"] | other_lists
    elif recorded["status"] == "failed" and any(x.skipped for x in snapshot.progress.each):
        compared = config | {"batch_lists": other_lists}  # It diverged, so its data may be mended.
    folder.info_to_resume(info | {"config": compared}, forceable=_FORCEABLE, force=force)
    if force and not trains and differences(first, config):  # New settings have had no effect.
        config = first
    return info | {"config": config, "schedule_steps": recorded["schedule_steps"]}


def _renumbered(saved: Arrays, expected: Arrays) -> Arrays:
    """Follow the links of an optimiser's chain, which a new one such as a weight decay moves."""

    def without_numbers(name: str) -> str:
        return _INDEX.sub("", name)

    def in_order(arrays: Arrays) -> list[str]:
        names = [name for name in arrays if name.startswith(".optimizer")]
        return sorted(names, key=lambda x: (without_numbers(x), [*map(int, _INDEX.findall(x))]))

    old, new = in_order(saved), in_order(expected)
    if list(map(without_numbers, old)) != list(map(without_numbers, new)):
        return saved
    new_names = dict(zip(old, new, strict=True))
    return {new_names.get(name, name): array for name, array in saved.items()}
