"""From a run's state to a snapshot and back, and checking that a resumed run is the same run."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain._base import LOG, InputError, differences, some
from jaxtrain._model import Arrays, assign, frozen_names, mismatches, set_frozen
from jaxtrain._parallel import from_all_hosts, host_count, on_leader, to_host
from jaxtrain._run import (
    Checkpoints,
    Progress,
    RunFolder,
    Snapshot,
    Stored,
    named_arrays,
    with_arrays,
)
from jaxtrain._train._ensemble import EnsembleStep
from jaxtrain._train._plain_step import State
from jaxtrain._train._step import FitStep
from jaxtrain._train._tracing import Trace, trace
from jaxtrain.data import Loader, Source, checksum
from jaxtrain.optim import has_evaluation_point, injected_settings

Info = dict[str, Any]
"""What run.json holds."""

_MAY_CHANGE = {"epochs": None, "steps": None}  # To extend a run.


@contextlib.contextmanager
def opened(
    folder: RunFolder | None, info: Info, *, resume: bool, overwrite: bool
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

        checkpoints, snapshot = Checkpoints(folder.checkpoints, keep=2), None
        if on_leader(claim):
            snapshot = Snapshot.of(checkpoints.latest(Stored({}, None)))
        if snapshot is not None:
            info = on_leader(lambda: _as_first_started(folder, info))
        elif resume:
            on_leader(lambda: _check_nothing_is_lost(folder))
        yield checkpoints, snapshot, info


def take_snapshot(
    step: FitStep, state: State, progress: Progress, best: Arrays, source: Source
) -> Snapshot:
    latest = step.host_variables(state)
    notes = {"frozen": frozen_names(step.model), "code": _code(step)}
    if isinstance(source, Loader):
        notes["loader"] = source.position()
    return Snapshot(progress, latest, best, named_arrays(_trainer(step, state)), notes)


def prepare_to_resume(step: FitStep, source: Source, snapshot: Snapshot) -> None:
    """Before any batch is drawn: put the loader back, and freeze what callbacks had frozen."""
    if isinstance(source, Loader):
        place = snapshot.progress.epoch + 1, snapshot.progress.position
        source.restore(snapshot.notes.get("loader", {}), *place)
    if "frozen" in snapshot.notes:
        set_frozen(step.model, snapshot.notes["frozen"])


def restored(step: FitStep, fresh: State, snapshot: Snapshot) -> State:
    """Return the saved state, and give the other models that the objective calls theirs."""
    latest = step.from_host(snapshot.latest)
    model_params = {name: latest[name] for name in fresh.params}
    expected, saved = _trainer(step, fresh), snapshot.trainer
    if expected.params:  # Unless they were saved apart, the trained parameters are the model's.
        saved = named_arrays(_Trainer(params=model_params)) | saved
    if problems := mismatches(named_arrays(expected), saved):
        _refuse("its optimiser, or another model that the objective uses, differs", problems)
    trainer = with_arrays(expected, saved)

    settings = zip(*map(injected_settings, (trainer.optimizer, fresh.optimizer)), strict=True)
    if changes := [
        f"{name} was {np.ravel(old)[0]:g}, and is now {np.ravel(new)[0]:g}"
        for (name, old), (_, new) in settings
        if not np.array_equal(old, new)
    ]:
        _refuse("its optimiser differs", changes)

    for label, other in step.objective.pure.others.items():
        arrays = to_host(trainer.companions[label])
        if isinstance(step, EnsembleStep):
            arrays = jax.tree.map(lambda x: x[0], arrays)
        assign(other, arrays)
    extras = {"average": model_params, "anchor": trainer.anchor}
    state = State(
        params=trainer.params or model_params,
        non_trainable={name: latest[name] for name in fresh.non_trainable},
        optimizer=trainer.optimizer,
        step=np.full(fresh.step.shape, snapshot.progress.step, np.int32),  # type: ignore[arg-type]
        updates=trainer.updates,
        rate_scale=trainer.rate_scale,
        seed=trainer.seed,
        extras={name: extras[name] for name in fresh.extras},
    )
    return step.devices.replicate(state)


def warn_of_edited_code(step: FitStep, snapshot: Snapshot, folder: Any) -> None:
    """Settings are compared by name. Code can only be compared as a whole."""
    if (saved := snapshot.notes.get("code")) is None:
        return
    now = _code(step)
    if (saved["shapes"], saved["devices"]) != (now["shapes"], now["devices"]):
        leaves, tree = jax.tree.flatten(_training_trace(step).batch)
        with contextlib.suppress(Exception):  # An objective that can't take them differs anyway.
            old = [
                jax.ShapeDtypeStruct(x, y.dtype)
                for x, y in zip(saved["shapes"], leaves, strict=True)
            ]
            again = trace(
                step.objective, jax.tree.unflatten(tree, old), saved["devices"], training=True
            )
            now["objective"] = again.digest
    parts = {
        "objective": "The objective or the network",
        "optimizer": "The optimiser or its schedule",
    }
    for key, part in parts.items():
        if saved[key] != now[key]:
            LOG.warning(
                "%s is not what %s was last trained with: its code, a value that it reads or a "
                "library has changed. Any further steps use the new one. To train with it from the "
                "start, use overwrite or another folder.",
                part,
                folder,
            )


def check_hosts_agree(config: dict[str, Any]) -> None:
    first, *others = from_all_hosts(config)
    for number, other in enumerate(others, start=1):
        if changes := differences(first, other):
            listing = some(changes, 12, "\n  ").replace(", and is now ", " there, and is ")
            raise InputError(
                f"Process {number} differs from process 0:\n  {listing}\n"
                "Give every process the same settings and all of the data."
            )


def warn_if_hosts_batches_differ(sources: dict[str, Source]) -> None:
    """Only a warning, since random augmentation may differ between processes without harm."""
    for name, source in sources.items():
        if isinstance(source, Loader) and host_count() > 1:
            batch = source.example()
            if len(set(from_all_hosts(checksum(batch.take(np.arange(batch.rows)))))) > 1:
                LOG.warning(
                    "The processes' first batches of %s differ. Each process trains on its own "
                    "share of a batch and drops the rest, so give all the same, unsharded batches.",
                    name,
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


def _code(step: FitStep) -> dict[str, Any]:
    found = _training_trace(step)
    return {
        "objective": found.digest,
        "optimizer": step.tracker.optimizer_digest,
        "shapes": [list(x.shape) for x in jax.tree.leaves(found.batch)],
        "devices": step.devices.total,
    }


def _training_trace(step: FitStep) -> Trace:
    return next(found for (training, _), found in step.tracker.traces.items() if training)


def _check_nothing_is_lost(folder: RunFolder) -> None:
    """A run without a checkpoint starts afresh, which is right only if it never had one."""
    if folder.holds_run() and folder.has_had_a_checkpoint():
        raise InputError(
            f"{folder} can't be resumed, because its checkpoints are missing from "
            f"{folder.snapshots}. Copy them back, or start afresh with overwrite."
        )


def _as_first_started(folder: RunFolder, info: Info) -> Info:
    recorded = folder.read_info()
    fixed = [{"kind": x["kind"], **x["config"], **_MAY_CHANGE} for x in (recorded, info)]
    if changes := differences(*fixed):
        _refuse("its configuration differs", changes, folder.name)
    return info | {"schedule_steps": recorded["schedule_steps"]}


def _refuse(reason: str, changes: list[str], run: str = "The run") -> None:
    listing = some(changes, 12, "\n  ")
    raise InputError(
        f"{run} can't be resumed, because {reason}:\n  {listing}\n"
        "Use the earlier settings, or start afresh in another folder or with overwrite."
    )
