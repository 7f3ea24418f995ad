"""`jt.Checkpoints`: numbered pytrees in a folder."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import jax

from jaxtrain._base import (
    InputError,
    MissingFileError,
    OccupiedError,
    PathLike,
    check_count,
    is_leader,
    locked,
)
from jaxtrain._model import Arrays, digest_of
from jaxtrain._parallel import from_leader, on_leader
from jaxtrain._run import _orbax, _series, _storage, _trees
from jaxtrain._run._orbax import Stored
from jaxtrain._run._reading import Shardings, load, open_checkpoint, read_latest
from jaxtrain._run._shards import copy_of, goes_by_shards
from jaxtrain._run._team import ALONE, Team

_FEWEST_BYTES_APART = 65_536


class Checkpoints:
    """Saves pytrees with Orbax, in the background, and keeps the best and the latest.

    A kill at any moment leaves the last finished save whole. Large arrays that are the very ones of
    the save before, as a state's frozen parameters are, are not written again and again.

    With several processes, all make the same calls. Each writes and reads its own shards of arrays
    that are split among them, so those need a folder that all see. The first writes the rest.

    Args:
        folder: Local or `gs://`. It is made by the first save.
        keep: How many of the latest to keep, beside the best. None keeps all.

    Examples:
        >>> tree = {"epoch": 0, "weights": jnp.zeros(3)}
        >>> with jt.Checkpoints("runs/mine") as saved:
        ...     tree = saved.latest(tree)
        ...     for epoch in range(tree["epoch"] + 1, 4):
        ...         tree = {"epoch": epoch, "weights": tree["weights"] + 1}
        ...         saved.save(epoch, tree, best=epoch == 2)
        ...     saved.best(tree)["epoch"], saved.latest(tree)["weights"].tolist()
        (2, [3.0, 3.0, 3.0])
    """

    _SERIES = "state"  # A folder of our own, since Orbax deletes numbered folders.

    def __init__(self, folder: PathLike, *, keep: int | None = 1) -> None:
        if keep is not None:
            check_count("keep", keep)
        self._series, self._keep = _storage.run_path(folder) / self._SERIES, keep
        self._damaged: list[int] = []
        self._best: int | None = None
        self._manager: Any = None
        self._team = ALONE  # Of the manager.
        self._is_waited_for = True
        self._to_close = contextlib.ExitStack()
        self._last_saved: Any = weakref.WeakValueDictionary()  # The JAX arrays, by name.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(self, number: int, tree: Any, *, best: bool = False) -> None:
        """Start to save `tree`, which may be changed or donated at once.

        Args:
            number: An epoch or a step, higher than any saved so far.
            tree: Any pytree of arrays, random keys, numbers, text and bytes.
            best: Keep this one until another is called the best.

        Raises:
            OSError: An earlier save failed.
        """
        check_count("A checkpoint's number", number, 0)
        stored = tree
        if not isinstance(tree, Stored):
            stored = _trees.flatten(tree)._replace(constant=self._unchanged(tree))
        team = Team.holding(x.sharding for x in stored.arrays.values() if goes_by_shards(x))
        self._open(team)
        if not team.includes_me:
            return
        if (latest := self._manager.latest_step()) is not None and number <= latest:
            raise InputError(
                f"{self._series.parent} already has checkpoint {latest}, so it can't take "
                f"{number}. Go on from saved.latest(tree), or use another folder."
            )
        apart = self._set_apart(stored) if stored.constant else {}
        if stored is not tree:
            copies = {x: copy_of(y) for x, y in stored.arrays.items() if x not in apart}
            stored = stored._replace(arrays=copies)
        self._best = int(number) if best else self._best
        self._is_waited_for = False
        with self._saving():
            _orbax.write(self._manager, int(number), stored, self._best, apart)

    def latest(self, tree: Any) -> Any:
        """Return the latest whole checkpoint, or `tree` itself if nothing is saved yet.

        `tree` gives the structure, shapes, dtypes and devices of the result. In place of an array
        it may have a `jax.ShapeDtypeStruct`. Each device reads only its shard of a split array.
        """
        return self._read_tree(tree, best=False)

    def best(self, tree: Any) -> Any:
        """Like `latest`, for the checkpoint last saved with `best=True`, if there is one.

        Raises:
            FileNotFoundError: Nothing is saved in the folder.
        """
        found = self._read_tree(tree, best=True)
        if found is tree:
            raise MissingFileError(
                f"{self._series.parent} has no checkpoint, so there is no best one. "
                "Check the folder's name, or save one first."
            )
        return found

    def close(self) -> None:
        """Wait until everything is on disk, as leaving `with` does. Raises if a save failed."""
        try:
            with _orbax.saving(self._series), self._to_close:
                self._wait()
        finally:
            self._manager = None

    def _unchanged(self, tree: Any) -> dict[str, str]:
        leaves = _trees.named_leaves(tree)
        same = {name: name for name, x in self._last_saved.items() if leaves.get(name) is x}
        arrays = {name: x for name, x in leaves.items() if isinstance(x, jax.Array)}
        self._last_saved = weakref.WeakValueDictionary(arrays)
        return same

    def _set_apart(self, stored: Stored) -> dict[str, tuple[int, str]]:
        """Write the constant arrays that are new, and return where each one is.

        A name is written only once, so nothing there is ever deleted. An array that has changed
        since stays in its checkpoint.
        """
        frozen = _Frozen(self._series.parent, keep=None)

        def look() -> tuple[dict[str, tuple[int, str]], int]:
            with _orbax.saving(frozen._series):
                numbers = _series.numbers_in(frozen._series)
                return _series.frozen_in(frozen._series), max(numbers, default=0) + 1

        known, number = self._team.once(look)
        new = {
            name: stored.arrays[key] for key, name in stored.constant.items() if name not in known
        }
        if _is_worth_setting_apart(new):
            digests = {name: digest_of(new[name]) for name in sorted(new)}
            with frozen:
                frozen.save(number, Stored(new, digests))
            known |= {name: (number, digest) for name, digest in digests.items()}
        apart = {
            key: (known[name][0], name)
            for key, name in sorted(stored.constant.items())
            if name in known and known[name][1] == digest_of(stored.arrays[key])
        }
        return self._team.once(lambda: apart)

    def _read_tree(self, tree: Any, *, best: bool) -> Any:
        shardings = _trees.named_shardings(tree)

        def place(stored: Stored) -> Shardings:
            _trees.check_fit(stored, tree, self._series.parent)
            return shardings

        found = self._read(place, Team.holding(shardings.values()), best=best)
        return tree if found.notes is None else _trees.with_arrays(tree, found.arrays)

    def _read(self, place: Callable[[Stored], Shardings], team: Team, *, best: bool) -> Stored:
        """Give every process a checkpoint's arrays. `place` says where, before any is read."""
        found = Stored({}, None)

        def loader(stored: Stored) -> Stored:
            return stored._replace(arrays=load(stored.arrays, place(stored), team))

        def read() -> None:
            nonlocal found
            self._wait()
            number = None
            if best:
                number = team.once(lambda: _series.best_number(self._series, self._damaged))
            if number is not None:
                found = loader(open_checkpoint(self._series / str(number), team))
            else:
                found, self._damaged = read_latest(self._series, loader, team)

        if team.all_hosts:
            read()
            return found
        on_leader(read)
        notes, arrays = from_leader(found.notes, found.arrays)
        return Stored(arrays, notes)

    def _open(self, team: Team) -> None:
        """Wait for the last save, and have a manager in each process of the team."""
        self._wait()
        if team != self._team:
            self.close()
            self._team = team
        if self._manager is not None or not team.includes_me:
            return
        with self._saving():
            team.once(self._claim)
            team.check_all_share(self._series)
            self._best = team.once(self._make_ready)
            opened = _orbax.open_manager(self._series, self._to_keep, team)
            self._manager, self._damaged = self._to_close.enter_context(opened), []

    def _claim(self) -> None:
        with _orbax.saving(self._series):
            self._series.mkdir(parents=True, exist_ok=True)
        is_local = not _storage.is_bucket(self._series)
        if is_local and not self._to_close.enter_context(locked(Path(self._series))):
            raise OccupiedError(
                f"Another jt.Checkpoints is saving in {self._series.parent}. "
                "Close it or stop its process, or choose another folder."
            )

    def _make_ready(self) -> int | None:
        """Return the number of the best checkpoint so far."""
        with _orbax.saving(self._series):
            _series.make_ready(self._series, self._damaged)
            return _series.best_number(self._series, ())

    def _to_keep(self, numbers: list[int]) -> set[int | None]:
        return {*(numbers[-self._keep :] if self._keep else numbers), self._best}

    def _is_busy(self) -> bool:
        """Say whether a save is under way. Raises if an earlier one failed."""
        if self._manager is not None and self._manager.is_saving_in_progress():
            return True
        self._wait()
        return False

    def _wait(self) -> None:
        """`fit` comes here at every call, so with no save to end it must touch no file."""
        if self._manager is not None and not self._is_waited_for:
            with self._saving():
                self._manager.wait_until_finished()
                if is_leader():
                    _series.empty_trash(self._series)
            self._is_waited_for = True

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """After a failure, forget all but what is on disk. The next save opens the folder anew."""
        try:
            with _orbax.saving(self._series):
                yield
        except Exception:
            self._manager = None
            with contextlib.suppress(Exception):
                self._to_close.close()
            raise


class _Frozen(Checkpoints):
    _SERIES = _series.FROZEN


def _is_worth_setting_apart(arrays: Arrays) -> bool:
    """A few small arrays are written again more quickly than a checkpoint of their own."""
    return sum(array.nbytes for array in arrays.values()) >= _FEWEST_BYTES_APART
