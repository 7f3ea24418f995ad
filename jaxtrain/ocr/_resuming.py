"""What a run records so that a resume needs only its training lines, and reading that back."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrain._base import InputError, is_leader, local_path
from jaxtrain._parallel import DeviceChoice, from_leader, on_leader
from jaxtrain._run import LOADED, NETWORK_FILES, RunFolder, exists, read_file, run_path
from jaxtrain._train import check_given_again, recorded_options
from jaxtrain.ocr._network_files import NetworkFiles
from jaxtrain.ocr._packing import from_bytes
from jaxtrain.ocr._recognizer import Recognizer


@dataclasses.dataclass(frozen=True)
class Request:
    """The keywords of `train`, with `valid` among them.

    Attributes:
        keywords: Those that were given, and for the others those that a resumed run recorded.
        given: The names of those that were given.
        is_resumed: Whether there is a run to go on from.
        held_out: The number of validation lines that a resumed run has.
        files: Its copy of the files that its network is built from.
    """

    keywords: dict[str, Any]
    given: frozenset[str]
    is_resumed: bool = False
    held_out: int | None = None
    files: NetworkFiles | None = None


def with_recorded(given: dict[str, Any], folder: RunFolder | None) -> Request:
    """Complete the `given` keywords with the settings of the run that they resume, if any."""
    named = {name: value for name, value in given.items() if value is not None}
    task = None
    if folder is not None and (given.get("resume") or given.get("force_resume")):
        task = on_leader(lambda: _recorded_task(folder))
    if folder is None or task is None:
        return Request(given, frozenset(named))
    recorded = task["options"] | {"ensemble": task["members"]}
    check_given_again(folder, recorded, named)
    recorded.pop("to_give_again", None)
    if named.get("ensemble", task["members"]) != task["members"]:
        raise InputError(f"{folder} began with --ensemble {task['members']}. Give that, or none.")
    keywords = given | recorded | named
    archive = (folder if task["members"] == 1 else folder.member(0)).path / NETWORK_FILES
    content = _read_for_all_hosts(archive)
    files = None if content is None else NetworkFiles(content, archive)
    if "loaded" in task and not _is_at_hand(named.get("load")):
        placement = given.get("devices"), bool(given.get("shard"))
        keywords["load"] = _read_loaded(folder, files, *placement)
    held_out = task["validation"]["lines"]
    if keywords.get("partition") != recorded.get("partition", keywords.get("partition")):
        held_out = None  # So the split changes, and the resume is refused.
    return Request(keywords, frozenset(named), True, held_out, files)


def _recorded_task(folder: RunFolder) -> dict[str, Any] | None:
    """Return the run's `config.task`, with the number of `members`. An ensemble has its first's."""
    if not folder.has_progress() or folder.read_info()["kind"] != "ocr":
        return None
    task = folder.read_info()["config"]["task"]
    if "members" not in task:
        return task | {"members": 1}
    return folder.member(0).read_info()["config"]["task"] | task


def member_defaults(folder: RunFolder | None, first: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of an ensemble's member: its own once it has begun, else the first's."""
    defaults = dict(first) | recorded_options(folder, "ocr")
    if first:  # A resume may have given the first more epochs, and been stopped.
        defaults["epochs"] = max(defaults["epochs"], first["epochs"])
    return {name: x for name, x in defaults.items() if name not in ("valid", "to_give_again")}


def as_paths(inputs: Any) -> list[str] | None:
    """Return inputs as absolute paths, or None if some are in memory."""
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return None
    return [str(local_path(item).absolute()) for item in items]


def _is_at_hand(model: Any) -> bool:
    if model is None or isinstance(model, Recognizer):
        return model is not None
    return on_leader(lambda: exists(run_path(model)))


def _read_for_all_hosts(file: Any) -> bytes | None:
    """Only the first process need have the run's folder."""
    if not on_leader(lambda: exists(file)):
        return None
    stored = {"file": np.frombuffer(read_file(file), np.uint8)} if is_leader() else {}
    return from_leader(None, stored)[1]["file"].tobytes()


def _read_loaded(
    folder: RunFolder, files: NetworkFiles | None, devices: DeviceChoice, shard: bool
) -> Recognizer:
    file = folder.path / LOADED
    mend = (
        "To resume it, name that model with --load (load=...). If it is gone, go on in a new run, "
        f"with --load {folder}."
    )
    stored = _read_for_all_hosts(file)
    if stored is None:
        raise InputError(f"{folder} has no copy of the model that it started from. {mend}")
    source = f"{file}, the model that the run started from,"
    return from_bytes(stored, source=source, mend=mend, devices=devices, shard=shard, files=files)
