"""From a run's state to a snapshot and back, and checking that a resumed run is the same run."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain._base import LOG, InputError, differences, some
from jaxtrain._model import Arrays, assign, frozen_names, mismatches, set_frozen
from jaxtrain._parallel import gather, on_leader, to_host
from jaxtrain._run import (
    Checkpoints,
    Progress,
    RunFolder,
    Snapshot,
    Stored,
    named_arrays,
    with_arrays,
)
from jaxtrain._train._plain_step import State
from jaxtrain._train._step import Step
from jaxtrain._train._tracing import Trace, trace
from jaxtrain.data import Loader, Source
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
        yield checkpoints, snapshot, info


def take_snapshot(
    step: Step, state: State, progress: Progress, best: Arrays, source: Source
) -> Snapshot:
    latest = step._outward(to_host(step._shown(state)))
    notes = {"frozen": frozen_names(step._live.model), "code": _code(step)}
    if isinstance(source, Loader):
        notes["loader"] = source.position()
    return Snapshot(progress, latest, best, named_arrays(_trainer(step, state)), notes)


def prepare_to_resume(step: Step, source: Source, snapshot: Snapshot) -> None:
    """Before any batch is drawn: put the loader back, and freeze what callbacks had frozen."""
    if isinstance(source, Loader):
        place = snapshot.progress.epoch + 1, snapshot.progress.position
        source.restore(snapshot.notes.get("loader", {}), *place)
    if "frozen" in snapshot.notes:
        set_frozen(step._live.model, snapshot.notes["frozen"])


def restored(step: Step, fresh: State, snapshot: Snapshot) -> State:
    """Return the saved state, and give the other models that the objective calls theirs."""
    shown = step._inward(snapshot.latest)
    params, variables = ({name: shown[name] for name in x} for x in fresh[:2])
    expected = _trainer(step, fresh)
    # Where the trained parameters were not saved apart, they are the model's.
    own = named_arrays(expected._replace(params=params)) if expected.params else {}
    saved = {name: x for name, x in own.items() if name.startswith(".params")} | snapshot.trainer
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

    for label, other in step._objective.pure.others.items():
        arrays = to_host(trainer.companions[label])
        assign(other, jax.tree.map(lambda x: x[0], arrays) if fresh.step.ndim else arrays)
    extras = {"average": params, "anchor": trainer.anchor}
    state = State(
        params=trainer.params or params,
        variables=variables,
        optimizer=trainer.optimizer,
        step=np.full(fresh.step.shape, snapshot.progress.step, np.int32),  # type: ignore[arg-type]
        updates=trainer.updates,
        rate_scale=trainer.rate_scale,
        seed=trainer.seed,
        extras={name: extras[name] for name in fresh.extras},
    )
    return step._devices.replicate(state)


def warn_of_edited_code(step: Step, snapshot: Snapshot, folder: Any) -> None:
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
                step._objective, jax.tree.unflatten(tree, old), saved["devices"], training=True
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
    first, *others = gather(config)
    for number, other in enumerate(others, start=1):
        if changes := differences(first, other):
            listing = some(changes, 12, "\n  ").replace(", and is now ", " there, and is ")
            raise InputError(
                f"Process {number} differs from process 0:\n  {listing}\n"
                "Give every process the same settings and all of the data."
            )


class _Trainer(NamedTuple):
    """All but the model's own variables. Checkpoints name each array by its path in here."""

    params: Arrays  # Empty, unless the model is given others.
    companions: dict[str, Arrays]  # The other models that the objective calls.
    optimizer: Any
    updates: Any
    rate_scale: Any
    seed: Any
    anchor: Any


def _trainer(step: Step, state: State) -> _Trainer:
    differ = "average" in state.extras or has_evaluation_point(state.optimizer)
    others = step._live.others()
    for members in state.step.shape:  # An ensemble stores a copy for each member.
        others = jax.tree.map(lambda x, count=members: np.stack([x] * count), others)
    numbers = state.updates, state.rate_scale, state.seed
    params = state.params if differ else {}
    return _Trainer(params, others, state.optimizer, *numbers, state.extras.get("anchor"))


def _code(step: Step) -> dict[str, Any]:
    found = _training_trace(step)
    return {
        "objective": found.digest,
        "optimizer": step._live.optimizer_digest,
        "shapes": [list(x.shape) for x in jax.tree.leaves(found.batch)],
        "devices": step._devices.total,
    }


def _training_trace(step: Step) -> Trace:
    return next(found for (training, _), found in step._live.traces.items() if training)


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
