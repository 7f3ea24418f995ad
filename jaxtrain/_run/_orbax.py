"""What one checkpoint holds, and the calls of Orbax that write it and get its arrays back."""

import contextlib
import json
import logging
import math
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils.epath import Path
from jax.sharding import Sharding

from jaxtrain._base import JaxtrainError, StorageError
from jaxtrain._model import Arrays
from jaxtrain._parallel import from_all_hosts, host_count
from jaxtrain._run import _storage
from jaxtrain._run._series import TRASH
from jaxtrain._run._shards import checksum_of, goes_by_shards
from jaxtrain._run._team import ALONE, Team

FILLER = "%%"  # Orbax refuses an empty tree.
_GB_ON_THE_HOST = 1  # Of shards on their way between the devices and the disk.
_BYTES_IN_A_CHUNK = 2**25  # To read a shard is to read each chunk that it touches.


class Stored(NamedTuple):
    """A checkpoint as it is on disk. `Checkpoints` saves and returns one of these unchanged."""

    arrays: Arrays
    notes: Any  # JSON data, or None where there is no checkpoint.
    # In saving: the arrays that later checkpoints are likely to have too, each with a name under
    # which it is stored only once. Two may have the same.
    constant: Mapping[str, str] = {}


class _FailedElsewhereError(Exception):
    """Another process could not write its part."""


@contextlib.contextmanager
def open_manager(series: Path, to_keep: Callable, team: Team) -> Iterator[Any]:
    """Give Orbax's writer. After each save it deletes all but the numbers in `to_keep(numbers)`."""

    def should_preserve(checkpoints: Any, *, context: Any) -> list[bool]:
        kept = to_keep([each.step for each in checkpoints])
        return [each.step in kept for each in checkpoints]

    with _importing_orbax() as ocp:
        # Deleting in place can leave a half-deleted step that still looks whole.
        settings: dict[str, Any] = {"todelete_subdir": TRASH}
        if _storage.is_bucket(series):
            in_place = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE)
            settings = {"atomicity_options": in_place}
        processes = _processes(ocp, team)
        manager_type, background = ocp.CheckpointManager, ocp.AsyncOptions()
        if team.all_hosts:
            manager_type, background = _failing_together(ocp, processes.barrier_sync_key_prefix)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=types.SimpleNamespace(should_preserve=should_preserve),
            cleanup_tmp_directories=True,
            create=False,
            multiprocessing_options=processes,
            async_options=background,
            **settings,
        )
        # Orbax finds the parts of its OCDBT format by `glob`, and would lose them under `lr[3]/`.
        handlers = _handlers(
            ocp,
            processes,
            use_ocdbt="[" not in str(series),
            save_device_host_concurrent_gb=_GB_ON_THE_HOST,
            type_handler_registry=_fetching_later(ocp),
        )
        with manager_type(series, options=options, handler_registry=handlers) as manager:
            yield manager


def write(
    manager: Any, number: int, stored: Stored, best: int | None, apart: dict[str, Any]
) -> None:
    """Start a save. Its split arrays are fetched in the background, so must never be donated.

    `apart` has the number and the name, in the frozen series, of each array that is there.
    """
    import orbax.checkpoint as ocp

    # Orbax confuses names with dots, and refuses empty arrays.
    named = {
        name.replace("%", "%25").replace(".", "%2E") or "%": x
        if goes_by_shards(x)
        else np.asarray(x)
        for name, x in stored.arrays.items()
        if name not in apart
    }
    arrays = {name: x for name, x in sorted(named.items()) if x.size} or {FILLER: np.zeros(1)}
    notes = {
        # As text, since Orbax would serialise the live history later, and sort its keys.
        "json": json.dumps(stored.notes),
        "empty": {name: [x.dtype.name, x.shape] for name, x in named.items() if not x.size},
        # Orbax has no checksum of its own over an array's values.
        "arrays": {
            name: [x.dtype.name, x.shape, checksum_of(x), goes_by_shards(x)]
            for name, x in arrays.items()
        },
        "best": best,
    } | ({"apart": apart} if apart else {})
    chunks = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_BYTES_IN_A_CHUNK))
    items = ocp.args.Composite(
        arrays=ocp.args.PyTreeSave(arrays, save_args=chunks), notes=ocp.args.JsonSave(notes)
    )
    if not manager.save(number, args=items, force=True):
        raise OSError(f"Orbax declined to save {number}")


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


def restore(
    step: Path, shardings: Mapping[str, Sharding | None] | None, largest: int = 0
) -> Arrays:
    """Return this process's shards of some arrays. It waits for no other process.

    Args:
        step: The checkpoint's folder.
        shardings: Where to put each array, with None for the host. Or None, for all arrays.
        largest: The bytes of the largest one.
    """
    with _importing_orbax() as ocp:
        wanted = ocp.args.PyTreeRestore()
        if shardings is not None:
            on_host = ocp.RestoreArgs(restore_type=np.ndarray)
            ways = {
                name: ocp.ArrayRestoreArgs(sharding=sharding) if sharding else on_host
                for name, sharding in shardings.items()
            }
            wanted = ocp.args.PyTreeRestore(dict.fromkeys(ways, 0), ways, partial_restore=True)
        alone = _processes(ocp, ALONE)
        # Orbax refuses a shard whose chunks are more than the limit.
        limit = max(_GB_ON_THE_HOST, math.ceil(2 * largest / 1e9))
        handler = ocp.CompositeCheckpointHandler(
            composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
            handler_registry=_handlers(ocp, alone, restore_concurrent_gb=limit),
        )
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            return dict(
                checkpointer.restore(step, args=ocp.args.Composite(arrays=wanted))["arrays"]
            )


def _processes(ocp: Any, team: Team) -> Any:
    """Told which processes take part, Orbax has them meet without the use of their devices."""
    if host_count() == 1:
        return ocp.options.MultiprocessingOptions()
    members = set(range(host_count())) if team.all_hosts else {jax.process_index()}
    prefix = team.once(lambda: f"jaxtrain-{uuid.uuid4().hex}")  # Two series may save at once.
    return ocp.options.MultiprocessingOptions(min(members), members, prefix)


def _failing_together(ocp: Any, channel: str) -> tuple[type, Any]:
    """Return a kind of manager, and its options, whose save fails in all processes if in one.

    In Orbax a process whose write fails stays away from the next barrier, where the others wait for
    twenty minutes. Here it comes, and tells them.
    """

    def barrier(**_: Any) -> None:
        for number, problem in enumerate(from_all_hosts(None, channel)):
            if problem is not None:
                raise _FailedElsewhereError(f"in process {number}: {problem}")

    class Manager(ocp.CheckpointManager):
        def _wait_for_checkpointers(self) -> None:
            try:
                super()._wait_for_checkpointers()
            except _FailedElsewhereError:
                raise
            except Exception as error:
                from_all_hosts(f"{error!s:.200}", channel)
                raise

    # To make folders in the background, Orbax needs all processes to have made as many saves.
    options = ocp.AsyncOptions(barrier_sync_fn=barrier, create_directories_asynchronously=False)
    return Manager, options


def _fetching_later(ocp: Any) -> Any:
    """Return handlers that fetch shards in the background. Only then does Orbax keep to a limit."""
    options, handlers = ocp.v1.options, ocp.type_handlers

    class Later(options.SerializationStatusCallback):  # type: ignore[name-defined]
        def key_priority(self, _: Any) -> Any:
            return options.TransferPriority.ASYNCHRONOUS_DEPRIORITIZED

    return handlers.create_type_handler_registry(
        (np.ndarray, handlers.NumpyHandler()), (jax.Array, handlers.ArrayHandler(callback=Later()))
    )


def _handlers(ocp: Any, processes: Any, **options: Any) -> Any:
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    arrays = ocp.PyTreeCheckpointHandler(multiprocessing_options=processes, **options)
    notes = ocp.JsonCheckpointHandler(multiprocessing_options=processes)
    for kind in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
        registry.add("arrays", kind, arrays)
    for kind in (ocp.args.JsonSave, ocp.args.JsonRestore):
        registry.add("notes", kind, notes)
    return registry


def _is_news(record: logging.LogRecord) -> bool:
    """At each save, Orbax would warn of two settings that were chosen on purpose."""
    return not any(text in str(record.msg) for text in ("No prioritized params", "Skipping merge"))


@contextlib.contextmanager
def _importing_orbax() -> Iterator[Any]:
    """Orbax logs through absl, which gives a bare root logger a handler. Take it away again."""
    was_bare = not logging.root.handlers
    try:
        import orbax.checkpoint as ocp

        logging.getLogger("absl").addFilter(_is_news)
        yield ocp
    finally:
        for handler in list(logging.root.handlers):
            is_default = getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT
            if was_bare and is_default and logging.root.level == logging.WARNING:
                logging.root.removeHandler(handler)
