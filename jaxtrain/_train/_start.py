"""Finding the state that a run starts from, and giving every process the same."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.numpy

from jaxtrain._base import InputError, differences, some
from jaxtrain._model import Arrays, Model, assign
from jaxtrain._parallel import from_leader, gather, host_count, on_leader
from jaxtrain._run import Ledger, RunFolder, Snapshot, read_snapshot
from jaxtrain.data import checksum

Info = dict[str, Any]


@contextlib.contextmanager
def starting(
    folder: RunFolder | None, info: Info, *, resume: bool, overwrite: bool
) -> Iterator[tuple[Snapshot | None, Info]]:
    """Claim the folder. Gives any snapshot to resume, and `info` as its first start fixed it."""
    found: list[Snapshot] = []
    with contextlib.ExitStack() as stack:

        def claim() -> tuple[Info, bool]:
            if folder is None:
                return info, False
            stack.enter_context(folder.claim())
            # Again, now that no other trainer can slip in.
            folder.check_free(resume=resume, overwrite=overwrite)
            if resume and folder.holds_run():
                found.extend(
                    filter(None, [read_snapshot(folder.checkpoints, set_aside_damaged=True)])
                )
            return (_as_first_started(folder, info) if found else info), bool(found)

        settled, resumes = on_leader(claim)
        yield _shared(next(iter(found), None)) if resumes else None, settled


def _as_first_started(folder: RunFolder, info: Info) -> Info:
    recorded = folder.read_info()
    fixed = [{"kind": x["kind"], **x["config"], "epochs": None} for x in (recorded, info)]
    if changes := differences(*fixed):
        listing = some(changes, 12, "\n  ")
        raise InputError(
            f"{folder.name} can't be resumed, because its configuration differs:\n  {listing}\n"
            "Use the earlier settings, or start afresh in another folder or with overwrite."
        )
    return info | {"schedule_steps": recorded["schedule_steps"]}


def check_hosts_agree(config: dict[str, Any]) -> None:
    first, *others = gather(config)
    for number, other in enumerate(others, start=1):
        if changes := differences(first, other):
            listing = some(changes, 12, "\n  ").replace(", and is now ", " there, and is ")
            raise InputError(
                f"Process {number} differs from process 0:\n  {listing}\n"
                "Give every process the same settings and all of the data."
            )


def share_parameters(model: Model) -> None:
    """Give every process's model the variables of process 0's."""
    if host_count() > 1:
        arrays = {name: np.asarray(x) for name, x in model.get_parameters(False).items()}
        if len(set(gather(checksum(arrays)))) > 1:
            assign(model, _arrays_from_leader(arrays))


def _shared(snapshot: Any) -> Snapshot:
    """Only process 0 reads the folder, so the others need not be able to."""
    if host_count() == 1:
        return snapshot
    ledger = json.loads(from_leader(lambda: json.dumps(snapshot.ledger.as_data()).encode()))
    groups = (getattr(snapshot, name, {}) for name in ("latest", "best", "trainer"))
    return Snapshot(Ledger.from_data(ledger), *map(_arrays_from_leader, groups))


def _arrays_from_leader(arrays: Arrays) -> Arrays:
    kinds = on_leader(lambda: {name: (x.dtype.name, x.shape) for name, x in arrays.items()})
    raw = {name: np.frombuffer(x.tobytes(), np.uint8) for name, x in arrays.items()}
    raw = safetensors.numpy.load(from_leader(lambda: safetensors.numpy.save(raw)))
    return {name: raw[name].view(dtype).reshape(shape) for name, (dtype, shape) in kinds.items()}
