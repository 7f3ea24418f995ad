"""The files of checkpoints. A series is a folder of them, each under its number."""

import contextlib
import json
import logging
import os
import re
import time
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import jax
import numpy as np
from etils.epath import Path

from jaxtrain._base import LOG, JaxtrainError, StorageError
from jaxtrain._model import Arrays
from jaxtrain._parallel import host_count
from jaxtrain._run import _storage
from jaxtrain._run._storage import children, exists
from jaxtrain.data import checksum

FROZEN = "frozen"  # The series that holds what the checkpoints of those beside it have in common.
_TRASH = "deleted"
_COMMIT = "commit_success.txt"  # In a bucket, Orbax writes a step in place, and then this file.
_OWN_FOLDER = re.compile(rf"(damaged-|{_TRASH}-)?\d+(\.orbax-checkpoint-tmp.*)?|{_TRASH}")
# Its own metadata, and TensorStore's in the OCDBT and Zarr formats.
_ORBAX_FILE = re.compile(
    r"(_[A-Z_]*METADATA|_sharding|_strings\.json|metadata|process_\d+|commit_success\.txt"
    r"|manifest\.(ocdbt|[0-9a-f]+)|[0-9a-f]{32}|\.zarray|zarr\.json|[\d.]+)(\.__lock)?"
)
_SECONDS_BEFORE_RETRIES = (0.1, 0.5)
# What wrong or missing bytes raise, unless TensorStore's text shows that it could not get at them.
_DAMAGE = (ValueError, LookupError, TypeError, FileNotFoundError, NotADirectoryError)
_NO_ACCESS = re.compile(
    r"UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|PERMISSION_DENIED|UNAUTHENTICATED|ABORTED"
    r"|OS error (?!2:)\d"
)


class Stored(NamedTuple):
    """A checkpoint as it is on disk. `Checkpoints` saves and returns one of these unchanged."""

    arrays: Arrays
    notes: Any  # JSON data, or None where there is no checkpoint.
    # In saving: the arrays that later checkpoints are likely to have too, each with a name under
    # which it is stored only once. Two may have the same.
    constant: Mapping[str, str] = {}


class DamagedError(StorageError):
    """A checkpoint's files can be read, but what they hold is wrong."""


def numbers_in(series: Path) -> list[int]:
    return sorted(int(x.name) for x in children(series) if x.name.isdigit() and _is_committed(x))


def read_latest(series: Path) -> tuple[Stored, list[int]]:
    """Return the newest whole checkpoint, and the numbers of the damaged ones after it."""
    failures: dict[int, Exception] = {}
    # A run that is still training may replace every checkpoint while it is being read.
    while untried := [number for number in numbers_in(series) if number not in failures]:
        try:
            stored = read(series / str(untried[-1]))
        except DamagedError as error:
            failures[untried[-1]] = error
            continue
        damaged = [number for number in failures if exists(series / str(number))]
        for number in damaged:
            LOG.warning("%s is damaged, so an earlier checkpoint is used.", series / str(number))
        return stored, damaged
    if failures:
        raise StorageError(
            f"{failures[max(failures)]} No checkpoint can be read. Copy the folder again, or train "
            "afresh in another folder or with overwrite."
        )
    return Stored({}, None), []


def read(step: Path) -> Stored:
    """Read one checkpoint. A passing fault is tried again, and is never called damage."""
    for seconds in _SECONDS_BEFORE_RETRIES:
        with contextlib.suppress(Exception):
            return _restore(step)
        time.sleep(seconds)
    try:
        return _restore(step)
    except Exception as error:  # Orbax and TensorStore raise many types.
        if _is_damage(error, step):
            raise DamagedError(f"{step} is damaged ({error!s:.300}).") from error
        raise StorageError(
            f"{step} can't be read just now ({error!r:.300}). Nothing was changed, so try again. "
            "If this lasts, move that folder away, and the checkpoint before it is used."
        ) from error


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


@contextlib.contextmanager
def open_manager(series: Path, damaged: Collection[int], to_keep: Callable) -> Iterator[Any]:
    """Give Orbax's writer. After each save it deletes all but the numbers in `to_keep(numbers)`."""
    for step in (series / str(number) for number in damaged):
        _set_aside(step)
    # Orbax would take a stray empty folder for a step, and would trip over an unfinished one.
    for path in children(series):
        if path.name.isdigit() and path.is_dir() and not _is_committed(path):
            remove(path)

    def should_preserve(checkpoints: Any, *, context: Any) -> list[bool]:
        kept = to_keep([each.step for each in checkpoints])
        return [each.step in kept for each in checkpoints]

    with _importing_orbax() as ocp:
        # Deleting in place can leave a half-deleted step that still looks whole.
        settings: dict[str, Any] = {"todelete_subdir": _TRASH}
        if _storage.is_bucket(series):
            in_place = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE)
            settings = {"atomicity_options": in_place}
        options = ocp.CheckpointManagerOptions(
            preservation_policy=types.SimpleNamespace(should_preserve=should_preserve),
            cleanup_tmp_directories=True,
            create=False,
            multiprocessing_options=_alone(ocp),
            **settings,
        )
        # Orbax finds the parts of its OCDBT format by `glob`, and would lose them under `lr[3]/`.
        handlers = _handlers(ocp, use_ocdbt="[" not in str(series))
        with ocp.CheckpointManager(series, options=options, handler_registry=handlers) as manager:
            yield manager


def write(
    manager: Any, number: int, stored: Stored, best: int | None, apart: dict[str, Any]
) -> None:
    """`apart` has the number and the name, in the frozen series, of each array that is there."""
    import orbax.checkpoint as ocp

    # Orbax confuses names with dots, and refuses empty arrays and an empty tree.
    named = {
        x.replace("%", "%25").replace(".", "%2E"): y
        for x, y in stored.arrays.items()
        if x not in apart
    }
    named = {name or "%": np.asarray(array) for name, array in named.items()}
    arrays = {name: x for name, x in named.items() if x.size} or {"%%": np.zeros(1)}
    notes = {
        # As text, since Orbax would serialise the live history later, and sort its keys.
        "json": json.dumps(stored.notes),
        "empty": {name: [x.dtype.name, x.shape] for name, x in named.items() if not x.size},
        "checksum": checksum(arrays),
        "best": best,
    } | ({"apart": apart} if apart else {})
    items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), notes=ocp.args.JsonSave(notes))
    if not manager.save(number, args=items, force=True):
        raise OSError(f"Orbax declined to save {number}")


def wait(manager: Any, series: Path) -> None:
    manager.wait_until_finished()
    if not _storage.is_bucket(series):
        with contextlib.suppress(OSError):
            (series / _TRASH).rmtree()


@contextlib.contextmanager
def saving(series: Path) -> Iterator[None]:
    """Explain a failed write."""
    try:
        yield
    except JaxtrainError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise StorageError(
            f"{series.parent}: a checkpoint could not be written ({error!s:.300}). Earlier "
            "checkpoints are untouched. Check the free space and permissions, then resume."
        ) from error


def own_folders(series: Path) -> list[Path]:
    """Return the folders whose names are those of checkpoints, whole or not."""
    return [x for x in children(series) if _OWN_FOLDER.fullmatch(x.name) and not _is_leaf(x)]


def own_files(series: Path) -> list[Path]:
    """Return the files of a series' whole checkpoints, without any that a user has added."""
    steps = (series / str(number) for number in numbers_in(series))
    return [file for step in steps for file in _files_in(step) if _ORBAX_FILE.fullmatch(file.name)]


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
        step = step.rename(step.parent / f"{_TRASH}-{time.time_ns()}")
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
    for file in _files_in(source):
        _storage.copy_file(file, target / file.relative_to(source))
    (source / _COMMIT).unlink(missing_ok=True)
    source.rmtree(missing_ok=True)


def _restore(step: Path) -> Stored:
    with _importing_orbax() as ocp:
        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), notes=ocp.args.JsonRestore())
        options = ocp.CompositeOptions(multiprocessing_options=_alone(ocp))
        handler = ocp.CompositeCheckpointHandler(
            composite_options=options, handler_registry=_handlers(ocp)
        )
        with ocp.Checkpointer(handler, multiprocessing_options=_alone(ocp)) as checkpointer:
            restored = checkpointer.restore(step, args=items)
    notes, arrays = restored["notes"], dict(restored["arrays"])
    # Orbax has no checksum of its own over an array's values.
    if notes.get("checksum") not in (None, checksum(arrays)):
        raise ValueError("its arrays do not match their checksum")
    arrays |= {name: np.zeros(shape, dtype) for name, (dtype, shape) in notes["empty"].items()}
    arrays.pop("%%", None)
    named = {unquote(name.removesuffix("%")): np.asarray(x) for name, x in arrays.items()}
    apart = notes.get("apart", {})
    for number in {number for number, _ in apart.values()}:
        frozen = _restore(step.parent.parent / FROZEN / str(number)).arrays
        named |= {key: frozen[name] for key, (place, name) in apart.items() if place == number}
    return Stored(named, json.loads(notes["json"]))


def _is_damage(error: BaseException, step: Path) -> bool:
    while not _NO_ACCESS.search(str(error)):
        if error.__cause__ is None:
            break
        error = error.__cause__
    if _NO_ACCESS.search(str(error)) or not isinstance(error, _DAMAGE):
        return False
    try:  # Orbax passes over some files that it can't open, and then misses what they hold.
        with _storage.as_os_errors(step):
            for file in _files_in(step):
                file.read_bytes()
    except OSError as fault:
        return isinstance(fault, FileNotFoundError)
    return True


def _set_aside(step: Path) -> None:
    """A damaged checkpoint is kept, out of Orbax's sight."""
    kept = step.parent / f"damaged-{step.name}"
    if exists(step):
        kept.rmtree(missing_ok=True)
        _move(step, kept)


def _files_in(folder: Path) -> Iterator[Path]:
    for path in children(folder):
        yield from [path] if _is_leaf(path) else _files_in(path)


def _is_leaf(path: Path) -> bool:
    return os.path.islink(path) or not path.is_dir()  # noqa: PTH114 - epath can't tell


def _is_committed(step: Path) -> bool:
    return exists(step / _COMMIT) if _storage.is_bucket(step) else bool(children(step))


def _alone(ocp: Any) -> Any:
    """Every process holds the whole state, so one reads and writes without waiting for the rest."""
    if host_count() == 1:
        return ocp.options.MultiprocessingOptions()
    me = jax.process_index()
    return ocp.options.MultiprocessingOptions(me, {me}, barrier_sync_key_prefix=f"jaxtrain{me}")


def _handlers(ocp: Any, *, use_ocdbt: bool = True) -> Any:
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    arrays = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, multiprocessing_options=_alone(ocp))
    notes = ocp.JsonCheckpointHandler(multiprocessing_options=_alone(ocp))
    for kind in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
        registry.add("arrays", kind, arrays)
    for kind in (ocp.args.JsonSave, ocp.args.JsonRestore):
        registry.add("notes", kind, notes)
    return registry


@contextlib.contextmanager
def _importing_orbax() -> Iterator[Any]:
    """Orbax logs through absl, which gives a bare root logger a handler. Take it away again."""
    was_bare = not logging.root.handlers
    try:
        import orbax.checkpoint as ocp

        yield ocp
    finally:
        for handler in list(logging.root.handlers):
            is_default = getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT
            if was_bare and is_default and logging.root.level == logging.WARNING:
                logging.root.removeHandler(handler)
