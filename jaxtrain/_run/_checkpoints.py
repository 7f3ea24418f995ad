"""Orbax checkpoints.

`checkpoints/state/N` is a whole snapshot: the state to resume from and the best epoch's variables
as they stood then. One commit writes both, so no checkpoint can name a best epoch that is not on
disk. The last two are kept. `checkpoints/epochs/E` holds the variables of an epoch kept on request.
"""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import jax
import numpy as np
from etils.epath import Path

from jaxtrain._base import MissingFileError, StorageError, some
from jaxtrain._model import Arrays
from jaxtrain._parallel import host_count
from jaxtrain._run import _storage
from jaxtrain._run._ledger import Ledger
from jaxtrain._run._storage import children
from jaxtrain.data import checksum

_LOG = logging.getLogger("jaxtrain")
_SERIES = ("state", "epochs")
_TRASH = "deleted"
_COMMIT = "commit_success.txt"  # In a bucket, Orbax writes a step in place, and then this file.


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A run at one moment, on the host."""

    ledger: Ledger
    latest: Arrays  # The model's variables.
    best: Arrays  # The same at the stopper's best epoch, or empty.
    trainer: Arrays  # The optimiser's state and the rest of the step's.


class CheckpointWriter:
    """Writes a run's checkpoints in the background."""

    def __init__(self, folder: Path, resumed: Ledger) -> None:
        self._folder = folder
        self._managers: dict[str, Any] = {}
        self._handlers = list(logging.root.handlers)
        # Orbax would take a stray empty folder for a step, and would trip over an unfinished one.
        for path in (path for series in _SERIES for path in children(folder / series)):
            if path.name.isdigit() and path.is_dir() and not _is_committed(path):
                path.rmtree()
        # These epochs ran on past the last snapshot, and will be run again.
        for epoch in _numbers(folder / "epochs"):
            if epoch > resumed.epoch:
                _remove(folder / "epochs" / str(epoch))
        self._serial = max(_numbers(folder / "state"), default=0)

    def busy(self) -> bool:
        """Say whether a write is under way. Raises if an earlier one failed."""
        with self._writing():
            if any(manager.is_saving_in_progress() for manager in self._managers.values()):
                return True
            self._wait()
        return False

    def save(self, snapshot: Snapshot) -> None:
        groups = {name: getattr(snapshot, name) for name in ("latest", "best", "trainer")}
        self._serial += 1
        self._save("state", self._serial, groups, {"ledger": snapshot.ledger.as_data()}, keep=2)

    def keep_epoch(self, epoch: int, variables: Arrays) -> None:
        self._save("epochs", epoch, {"latest": variables}, {}, keep=None)

    def close(self) -> None:
        """Wait until everything is on disk. Raises if a write failed."""
        try:
            with self._writing(), contextlib.ExitStack() as stack:
                for manager in self._managers.values():
                    stack.callback(manager.close)
                self._wait()
        finally:
            _drop_new_log_handlers(self._handlers)

    def _save(
        self, series: str, number: int, groups: dict[str, Arrays], notes: dict, keep: int | None
    ) -> None:
        import orbax.checkpoint as ocp

        arrays, empty = _encode(groups)
        with self._writing():
            self._wait()
            if series not in self._managers:
                self._managers[series] = _manager(self._folder / series, keep)
            items = ocp.args.Composite(
                arrays=ocp.args.PyTreeSave(arrays),
                # As text, since Orbax would serialise the live history later, and sort its keys.
                notes=ocp.args.JsonSave(
                    {"json": json.dumps(notes), "empty": empty, "checksum": checksum(arrays)}
                ),
            )
            if not self._managers[series].save(number, args=items, force=True):
                raise OSError(f"Orbax declined to save {series}/{number}")

    def _wait(self) -> None:
        for series, manager in self._managers.items():
            manager.wait_until_finished()
            with contextlib.suppress(OSError):
                (self._folder / series / _TRASH).rmtree()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types for a failed write.
            raise StorageError(
                f"{self._folder}: a checkpoint could not be written ({error!s:.300}). Earlier "
                "checkpoints are untouched. Check the free space and permissions, then resume."
            ) from error


def _manager(folder: Path, keep: int | None) -> Any:
    import orbax.checkpoint as ocp

    folder.mkdir(parents=True, exist_ok=True)
    # Deleting in place can leave a half-deleted step that still looks whole.
    settings: dict[str, Any] = {"todelete_subdir": _TRASH}
    if _storage.is_bucket(folder):
        settings = {"atomicity_options": _in_place()}
    options = ocp.CheckpointManagerOptions(
        max_to_keep=keep,
        cleanup_tmp_directories=True,
        create=False,
        multiprocessing_options=_alone(),
        **settings,
    )
    # Orbax finds the parts of its OCDBT format by `glob`, and so would lose them under `lr[3]/`.
    handlers = _handlers(use_ocdbt="[" not in str(folder))
    return ocp.CheckpointManager(folder, options=options, handler_registry=handlers)


def _in_place() -> Any:
    from orbax.checkpoint import options

    return options.AtomicityOptions(options.AtomicityMode.COMMIT_FILE)


def _alone() -> Any:
    """Every process holds the whole state, so one reads and writes without waiting for the rest."""
    from orbax.checkpoint.options import MultiprocessingOptions

    if host_count() == 1:
        return MultiprocessingOptions()
    me = jax.process_index()
    return MultiprocessingOptions(me, {me}, barrier_sync_key_prefix=f"jaxtrain{me}")


def _handlers(*, use_ocdbt: bool = True) -> Any:
    import orbax.checkpoint as ocp

    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    arrays = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, multiprocessing_options=_alone())
    notes = ocp.JsonCheckpointHandler(multiprocessing_options=_alone())
    for kind in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
        registry.add("arrays", kind, arrays)
    for kind in (ocp.args.JsonSave, ocp.args.JsonRestore):
        registry.add("notes", kind, notes)
    return registry


def read_snapshot(folder: Path, *, set_aside_damaged: bool = False) -> Snapshot | None:
    """Return the newest snapshot that is whole, or None if none was ever written."""
    failures: dict[int, Exception] = {}
    # A run that is still training may replace both snapshots while they are being read.
    while untried := [n for n in _numbers(folder / "state") if n not in failures]:
        try:
            groups, notes = _read(folder / "state" / str(untried[-1]))
            snapshot = Snapshot(
                Ledger.from_data(notes["ledger"]),
                *(groups.get(g, {}) for g in ("latest", "best", "trainer")),
            )
        except (MemoryError, PermissionError, TimeoutError, ConnectionError) as error:
            raise StorageError(f"{folder} can't be read just now ({error!r:.300}).") from error
        except Exception as error:  # As many types as there are ways to damage a file.
            failures[untried[-1]] = error
            continue
        for damaged in (folder / "state" / str(number) for number in failures):
            if damaged.exists():
                _LOG.warning("%s is damaged, so an earlier checkpoint is used.", damaged)
                if set_aside_damaged:
                    _set_aside(damaged)
        return snapshot
    if failures:
        raise StorageError(
            f"{folder}: no checkpoint can be read ({failures[max(failures)]!s:.300}). "
            "Copy the run folder again, or train afresh with overwrite."
        )
    return None


def read_epoch(folder: Path, epoch: int) -> Arrays:
    """Return the variables of an epoch that was kept on request."""
    kept = _numbers(folder / "epochs")
    if epoch not in kept:
        advice = f"It has {some(kept, 20)}." if kept else "Train with keep_every=N to keep epochs."
        raise MissingFileError(f"{folder} does not have epoch {epoch}. {advice}")
    try:
        return _read(folder / "epochs" / str(epoch))[0]["latest"]
    except Exception as error:
        raise StorageError(f"{folder}: epoch {epoch} is damaged ({error!s:.300}).") from error


def remove_all(folder: Path) -> None:
    """Delete every checkpoint, and nothing else."""
    for series in _SERIES:
        _remove(folder / series)


def _remove(path: Path) -> None:
    """Delete a folder so that a kill midway leaves no part of it under its name."""
    if _storage.is_bucket(path):
        for step in (path, *(x for x in children(path) if x.name.isdigit())):
            (step / _COMMIT).unlink(missing_ok=True)
        path.rmtree(missing_ok=True)
        return
    doomed = path.parent / f"{_TRASH}-{path.name}"
    doomed.rmtree(missing_ok=True)
    if path.exists():
        path.rename(doomed).rmtree()


def _set_aside(step: Path) -> None:
    """Keep it where that is possible, since the fault may have been a passing one."""
    if _storage.is_bucket(step):
        return _remove(step)
    (kept := step.parent / f"damaged-{step.name}").rmtree(missing_ok=True)
    step.rename(kept)
    return None


def _numbers(series: Path) -> list[int]:
    return sorted(int(x.name) for x in children(series) if x.name.isdigit() and _is_committed(x))


def _is_committed(step: Path) -> bool:
    return (step / _COMMIT).exists() if _storage.is_bucket(step) else bool(children(step))


def _encode(groups: dict[str, Arrays]) -> tuple[Arrays, dict[str, Any]]:
    """Flatten to names that Orbax can't confuse, and set apart the empty arrays that it refuses."""
    flat = {
        f"{group}/{name}".replace("%", "%25").replace(".", "%2E"): np.asarray(array)
        for group, arrays in groups.items()
        for name, array in arrays.items()
    }
    empty = {name: [x.dtype.name, x.shape] for name, x in flat.items() if not x.size}
    return {name: x for name, x in flat.items() if x.size}, empty


def _read(path: Path) -> tuple[dict[str, Arrays], dict[str, Any]]:
    handlers = list(logging.root.handlers)
    try:
        import orbax.checkpoint as ocp

        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), notes=ocp.args.JsonRestore())
        options = ocp.CompositeOptions(multiprocessing_options=_alone())
        handler = ocp.CompositeCheckpointHandler(
            composite_options=options, handler_registry=_handlers()
        )
        with ocp.Checkpointer(handler, multiprocessing_options=_alone()) as checkpointer:
            restored = checkpointer.restore(path, args=items)
    finally:
        _drop_new_log_handlers(handlers)
    notes = restored["notes"]
    # Orbax has no checksum of its own over an array's values.
    if notes.get("checksum") not in (None, checksum(dict(restored["arrays"]))):
        raise ValueError("its arrays do not match their checksum")
    empty = {name: np.zeros(shape, dtype) for name, (dtype, shape) in notes["empty"].items()}
    groups: dict[str, Arrays] = {}
    for key, array in (restored["arrays"] | empty).items():
        group, _, name = unquote(key).partition("/")
        groups.setdefault(group, {})[name] = np.asarray(array)
    return groups, json.loads(notes["json"])


def _drop_new_log_handlers(before: list[logging.Handler]) -> None:
    """Orbax logs through absl, which gives a bare root logger a handler. Take it away again."""
    if not before:
        for handler in list(logging.root.handlers):
            if type(handler) is logging.StreamHandler:
                logging.root.removeHandler(handler)
