"""The folder of a run that takes no steps of its own: a pretrained model, or a combination."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxtrain._base import InputError, is_leader
from jaxtrain._parallel import host_count, on_leader
from jaxtrain._run._folder import RunFolder
from jaxtrain._run._run import Run, make_run


@contextlib.contextmanager
def recording_run(
    folder: RunFolder | None, kind: str, config: dict[str, Any], *, resume: bool, overwrite: bool
) -> Iterator[Callable[..., Run]]:
    """Start a run in a folder that is claimed, under the rules of `fit`.

    Gives `finish(members, **outcome)`, which adds the outcome to run.json and returns the run.
    """
    info: dict[str, Any] = {"kind": kind, "devices": jax.device_count(), "processes": host_count()}
    info |= {"config": config, "status": "running"}

    def start() -> dict[str, Any]:
        assert folder is not None
        folder.check_free(resume=resume, overwrite=overwrite)
        if resume and folder.holds_run():
            resumed = folder.info_to_resume(info) | {"config": config}  # With any outcome so far.
            folder.start(resumed)
            return resumed
        folder.make_room(kind)
        folder.start(info)
        folder.start_history([]).close()
        return info

    def write(**changes: Any) -> None:
        info.update(changes)
        if folder is not None:
            on_leader(lambda: folder.write_info(info))

    def finish(members: Sequence[Run] = (), **outcome: Any) -> Run:
        write(status="finished", **outcome)
        return dataclasses.replace(make_run(info, None, folder), members=list(members))

    if folder is not None:
        info.update(on_leader(start))
    if (before := info["status"]) not in ("running", "finished"):
        write(status="running")
    try:
        yield finish
    except BaseException as error:
        if folder is not None and is_leader() and info["status"] != "finished":
            status = "failed" if isinstance(error, Exception) else "interrupted"
            if isinstance(error, InputError) and before != "running":  # The resume was refused.
                status = before
            with contextlib.suppress(OSError):
                folder.write_info(info | {"status": status})
        raise
