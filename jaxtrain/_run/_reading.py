"""Reading checkpoints: only the arrays that are wanted, each straight to its place, and checked."""

import collections
import dataclasses
import json
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from jax.sharding import Sharding

from jaxtrain._base import LOG, HostError, StorageError
from jaxtrain._model import Arrays
from jaxtrain._parallel import put
from jaxtrain._run import _orbax, _storage
from jaxtrain._run._orbax import Stored
from jaxtrain._run._series import FROZEN, files_in, numbers_in
from jaxtrain._run._shards import checksum_of, splits
from jaxtrain._run._storage import exists
from jaxtrain._run._team import ALONE, Team
from jaxtrain.data import checksum

_SECONDS_BEFORE_RETRIES = (0.1, 0.5)
# What wrong or missing bytes raise, unless TensorStore's text shows that it could not get at them.
_DAMAGE = (ValueError, LookupError, TypeError, FileNotFoundError, NotADirectoryError)
_NO_ACCESS = re.compile(
    r"UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|PERMISSION_DENIED|UNAUTHENTICATED|ABORTED"
    r"|OS error (?!2:)\d"
)

T = TypeVar("T")
Shardings = Mapping[str, Sharding | None]
"""Where to put the arrays of these names. One that is not to be split comes as a NumPy array."""

Load = Callable[[Stored], Stored]
"""Takes a checkpoint whose arrays are still `OnDisk`, and calls `load` for those that it wants."""


class DamagedError(StorageError):
    """A checkpoint's files can be read, but what they hold is wrong."""


class _ElsewhereError(Exception):
    """Another process could not read its part."""


@dataclasses.dataclass(frozen=True, eq=False)
class OnDisk:
    """An array of a checkpoint that has not been read."""

    step: Path
    key: str  # Orbax's name for it.
    dtype: np.dtype
    shape: tuple[int, ...]
    checksum: int
    was_split: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_latest(series: Path, loader: Load, team: Team = ALONE) -> tuple[Stored, list[int]]:
    """Return the newest whole checkpoint, and the numbers of the damaged ones after it."""
    failures: dict[int, Exception] = {}
    # A run that is still training may replace every checkpoint while it is being read.
    while untried := [x for x in team.once(lambda: numbers_in(series)) if x not in failures]:
        try:
            stored = loader(open_checkpoint(series / str(untried[-1]), team))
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


def open_checkpoint(step: Path, team: Team = ALONE) -> Stored:
    """Return a checkpoint's notes, and its arrays as `OnDisk`."""
    team.check_all_see(step)
    return _carefully([step], team, lambda: _in_all(team, lambda: _listing(step)))


def load(arrays: Arrays, shardings: Shardings, team: Team = ALONE) -> Arrays:
    """Return the arrays that `shardings` names, read and checked. Each device reads its shard."""
    wanted = {name: sharding if splits(sharding) else None for name, sharding in shardings.items()}
    by_step: dict[Path, dict[OnDisk, Sharding | None]] = collections.defaultdict(dict)
    for name in sorted(wanted):
        if isinstance(arrays[name], OnDisk):
            by_step[arrays[name].step][arrays[name]] = wanted[name]

    def read() -> dict[OnDisk, Any]:
        return {x: y for step, own in by_step.items() for x, y in _read(step, own, team).items()}

    found = _carefully(list(by_step), team, read)
    loaded, placed = {}, {}  # Two names for one frozen array get one array again.
    for name, sharding in wanted.items():
        array = found[arrays[name]] if isinstance(arrays[name], OnDisk) else arrays[name]
        if (id(array), sharding) not in placed:
            placed[id(array), sharding] = put(array, sharding) if sharding else array
        loaded[name] = placed[id(array), sharding]
    return loaded


def load_all(stored: Stored) -> Stored:
    """Read all of a checkpoint to the host."""
    return stored._replace(arrays=load(stored.arrays, dict.fromkeys(stored.arrays)))


def _listing(step: Path) -> Stored:
    notes = json.loads(_read_notes(step))
    if "arrays" in notes:
        arrays: Arrays = {
            key: OnDisk(step, key, jnp.dtype(dtype), tuple(shape), *rest)
            for key, (dtype, shape, *rest) in notes["arrays"].items()
        }
    else:  # It has one checksum for all arrays, which were saved from one host.
        arrays = {key: np.asarray(x) for key, x in _orbax.restore(step, None).items()}
        if notes.get("checksum") not in (None, checksum(arrays)):
            raise ValueError("its arrays do not match their checksum")
    arrays |= {key: np.zeros(shape, dtype) for key, (dtype, shape) in notes["empty"].items()}
    arrays.pop(_orbax.FILLER, None)
    named = {unquote(key.removesuffix("%")): x for key, x in arrays.items()}
    apart = notes.get("apart", {})
    for number in sorted({number for number, _ in apart.values()}):
        frozen = _listing(step.parent.parent / FROZEN / str(number)).arrays
        named |= {key: frozen[name] for key, (place, name) in apart.items() if place == number}
    return Stored(named, json.loads(notes["json"]))


def _read_notes(step: Path) -> bytes:
    file = step / "notes" / "metadata"
    with _storage.as_os_errors(file):
        return file.read_bytes()


def _read(step: Path, shardings: dict[OnDisk, Sharding | None], team: Team) -> dict[OnDisk, Any]:
    def restore() -> dict[OnDisk, Any]:
        by_key = {saved.key: sharding for saved, sharding in shardings.items()}
        found = _orbax.restore(step, by_key, max(saved.nbytes for saved in shardings))
        for saved in shardings:
            if (found[saved.key].dtype, found[saved.key].shape) != (saved.dtype, saved.shape):
                raise ValueError(f"{unquote(saved.key)} does not match its description")
        return {saved: found[saved.key] for saved in shardings}

    def check() -> None:
        if changed := [x.key for x, array in arrays.items() if checksum_of(array) != x.checksum]:
            raise ValueError(f"{unquote(changed[0])} does not match its checksum")

    arrays = _in_all(team, restore)  # No process may begin a checksum that another won't join.
    _in_all(team, check)
    return arrays


def _in_all(team: Team, action: Callable[[], T]) -> T:
    """Return `action()`. If it raises in one process, all of them raise."""
    try:
        result = action()
    except Exception:
        team.gather(False)
        raise
    if not all(team.gather(True)):
        raise _ElsewhereError
    return result


def _carefully(steps: list[Path], team: Team, read: Callable[[], T]) -> T:
    """Return `read()`. A passing fault is tried again, and is never called damage."""
    for seconds in _SECONDS_BEFORE_RETRIES:
        try:
            return read()
        except HostError:
            raise
        except Exception:  # Orbax and TensorStore raise many types.
            time.sleep(seconds)
    try:
        return read()
    except HostError:
        raise
    except Exception as error:
        raise _explained(error, steps, team) from error


def _explained(error: Exception, steps: list[Path], team: Team) -> StorageError:
    """Return the same error in all processes. It is damage only if all that failed say so."""
    own = None
    if not isinstance(error, _ElsewhereError):
        is_damage = all(_is_damage(error, step) for step in steps)
        own = is_damage, f"{error!s:.300}" if is_damage else f"{error!r:.300}"
    is_damage, text = min(tuple(each) for each in team.gather(own) if each)
    place = " or ".join(map(str, steps))
    if is_damage:
        return DamagedError(f"{place} is damaged ({text}).")
    return StorageError(
        f"{place} can't be read just now ({text}). Nothing was changed, so try again. "
        "If this lasts, move that folder away, and the checkpoint before it is used."
    )


def _is_damage(error: BaseException, step: Path) -> bool:
    while not _NO_ACCESS.search(str(error)):
        if error.__cause__ is None:
            break
        error = error.__cause__
    if _NO_ACCESS.search(str(error)) or not isinstance(error, _DAMAGE):
        return False
    try:  # Orbax passes over some files that it can't open, and then misses what they hold.
        with _storage.as_os_errors(step):
            for file in files_in(step):
                file.read_bytes()
    except OSError as fault:
        return isinstance(fault, FileNotFoundError)
    return True
