"""A series is a folder of checkpoints, each under its number. This lists and deletes them."""

import contextlib
import json
import os
import re
import time
from collections.abc import Collection, Iterator
from typing import Any

from etils.epath import Path

from jaxtrain._base import LOG
from jaxtrain._run import _storage
from jaxtrain._run._storage import children, exists

FROZEN = "frozen"  # The series that holds what the checkpoints of those beside it have in common.
TRASH = "deleted"
_COMMIT = "commit_success.txt"  # In a bucket, Orbax writes a step in place, and then this file.
_OWN_FOLDER = re.compile(rf"(damaged-|{TRASH}-)?\d+(\.orbax-checkpoint-tmp.*)?|{TRASH}")
# Its own metadata, and TensorStore's in the OCDBT and Zarr formats.
_ORBAX_FILE = re.compile(
    r"(_[A-Z_]*METADATA|_sharding|_strings\.json|metadata|process_\d+|commit_success\.txt"
    r"|manifest\.(ocdbt|[0-9a-f]+)|[0-9a-f]{32}|\.zarray|zarr\.json|[\d.]+)(\.__lock)?"
)


def numbers_in(series: Path) -> list[int]:
    return sorted(int(x.name) for x in children(series) if x.name.isdigit() and _is_committed(x))


def best_number(series: Path, damaged: Collection[int]) -> int | None:
    """Each checkpoint names the best so far, so one commit covers both."""
    for number in reversed(numbers_in(series)):
        if number not in damaged and (notes := _notes_of(series / str(number))):
            return notes.get("best")
    return None


def frozen_in(series: Path) -> dict[str, tuple[int, str]]:
    """Return the number and the checksum of each array in a series of frozen ones."""
    notes = {number: _notes_of(series / str(number)) for number in numbers_in(series)}
    return {
        name: (number, digest)
        for number, own in notes.items()
        for name, digest in json.loads(own.get("json", "{}")).items()
    }


def _notes_of(step: Path) -> dict[str, Any]:
    file = step / "notes" / "metadata"
    with contextlib.suppress(ValueError):
        return json.loads(_storage.read_file(file)) if exists(file) else {}
    return {}


def make_ready(series: Path, damaged: Collection[int]) -> None:
    """Take out of a series what Orbax must not find there when it saves."""
    for step in (series / str(number) for number in damaged):
        _set_aside(step)
    # Orbax would take a stray empty folder for a step, and would trip over an unfinished one.
    for path in children(series):
        if path.name.isdigit() and path.is_dir() and not _is_committed(path):
            remove(path)


def empty_trash(series: Path) -> None:
    if not _storage.is_bucket(series):
        with contextlib.suppress(OSError):
            (series / TRASH).rmtree()


def own_folders(series: Path) -> list[Path]:
    """Return the folders whose names are those of checkpoints, whole or not."""
    return [x for x in children(series) if _OWN_FOLDER.fullmatch(x.name) and not _is_leaf(x)]


def own_files(series: Path) -> list[Path]:
    """Return the files of a series' whole checkpoints, without any that a user has added."""
    steps = (series / str(number) for number in numbers_in(series))
    return [file for step in steps for file in files_in(step) if _ORBAX_FILE.fullmatch(file.name)]


def clear(series: Path) -> None:
    """Delete a series' checkpoints, and its folder too unless something else is in it."""
    for folder in own_folders(series):
        remove(folder)
    _storage.remove_if_empty(series)


def remove(step: Path) -> None:
    """Delete Orbax's files of a checkpoint, so that a kill midway leaves no part under its name."""
    name = step.name
    if _storage.is_bucket(step):
        (step / _COMMIT).unlink(missing_ok=True)
    else:
        step = step.rename(step.parent / f"{TRASH}-{time.time_ns()}")
    _remove_own(step)
    if exists(step):
        kept = step.parent / f"kept-from-{name}-{time.time_ns()}"
        _move(step, kept)
        LOG.warning(
            "%s had files that jaxtrain did not write. They are now in %s.",
            step.parent / name,
            kept,
        )


def _remove_own(folder: Path) -> None:
    for path in children(folder):
        if not _is_leaf(path):
            _remove_own(path)
        elif _ORBAX_FILE.fullmatch(path.name):
            path.unlink()
    _storage.remove_if_empty(folder)


def _move(source: Path, target: Path) -> None:
    if not _storage.is_bucket(source):
        source.rename(target)
        return
    for file in files_in(source):
        _storage.copy_file(file, target / file.relative_to(source))
    (source / _COMMIT).unlink(missing_ok=True)
    source.rmtree(missing_ok=True)


def _set_aside(step: Path) -> None:
    """A damaged checkpoint is kept, out of Orbax's sight."""
    kept = step.parent / f"damaged-{step.name}"
    if exists(step):
        kept.rmtree(missing_ok=True)
        _move(step, kept)


def files_in(folder: Path) -> Iterator[Path]:
    for path in children(folder):
        yield from [path] if _is_leaf(path) else files_in(path)


def _is_leaf(path: Path) -> bool:
    return os.path.islink(path) or not path.is_dir()  # noqa: PTH114 - epath can't tell


def _is_committed(step: Path) -> bool:
    return exists(step / _COMMIT) if _storage.is_bucket(step) else bool(children(step))
