"""`jt.Checkpoints`: numbered pytrees in a folder. `_orbax.py` has the files of each."""

import contextlib
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxtrain._base import (
    InputError,
    InputTypeError,
    MissingFileError,
    OccupiedError,
    PathLike,
    check_count,
    is_leader,
    locked,
    some,
)
from jaxtrain._model import Arrays, LoraScales, digest_of, mismatches
from jaxtrain._parallel import from_leader, on_leader
from jaxtrain._run import _orbax, _storage
from jaxtrain._run._orbax import Stored

_FEWEST_BYTES_APART = 65_536


class Checkpoints:
    """Saves pytrees with Orbax, in the background, and keeps the best and the latest.

    A kill at any moment leaves the last finished save whole. With several processes, all make the
    same calls, and the first does the writing. Large arrays that are the very ones of the save
    before, as a state's frozen parameters are, are not written again and again.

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
        self._is_waited_for = True
        self._to_close = contextlib.ExitStack()
        self._last_saved: Any = weakref.WeakValueDictionary()  # The JAX arrays, by name.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(self, number: int, tree: Any, *, best: bool = False) -> None:
        """Start to save `tree`, which may be changed at once. Raises if an earlier save failed.

        Args:
            number: An epoch or a step, higher than any saved so far.
            tree: Any pytree of arrays, random keys, numbers, text and bytes.
            best: Keep this one until another is called the best.
        """
        check_count("A checkpoint's number", number, 0)
        if not is_leader():
            return
        stored = (
            tree
            if isinstance(tree, Stored)
            else _flatten(tree)._replace(constant=self._unchanged(tree))
        )
        self._wait()
        self._open()
        if (latest := self._manager.latest_step()) is not None and number <= latest:
            raise InputError(
                f"{self._series.parent} already has checkpoint {latest}, so it can't take "
                f"{number}. Go on from saved.latest(tree), or use another folder."
            )
        apart = self._set_apart(stored) if stored.constant else {}
        self._best = int(number) if best else self._best
        self._is_waited_for = False
        with self._saving():
            _orbax.write(self._manager, int(number), stored, self._best, apart)

    def latest(self, tree: Any) -> Any:
        """Return the latest whole checkpoint, or `tree` itself if nothing is saved yet.

        `tree` gives the structure, shapes, dtypes and devices of the result.
        """
        return self._read(tree, best=False)

    def best(self, tree: Any) -> Any:
        """Like `latest`, for the checkpoint last saved with `best=True`, if there is one.

        Raises:
            FileNotFoundError: Nothing is saved in the folder.
        """
        found = self._read(tree, best=True)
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
        leaves = {jax.tree_util.keystr(at): x for at, x in jax.tree.leaves_with_path(tree)}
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
        with _orbax.saving(frozen._series):
            known = _orbax.frozen_in(frozen._series)
            number = max(_orbax.numbers_in(frozen._series), default=0) + 1
        new = {
            name: stored.arrays[key] for key, name in stored.constant.items() if name not in known
        }
        if _is_worth_setting_apart(new):
            digests = {name: digest_of(array) for name, array in new.items()}
            with frozen:
                frozen.save(number, Stored(new, digests))
            known |= {name: (number, digest) for name, digest in digests.items()}
        return {
            key: (known[name][0], name)
            for key, name in stored.constant.items()
            if name in known and known[name][1] == digest_of(stored.arrays[key])
        }

    def _read(self, tree: Any, *, best: bool) -> Any:
        found = Stored({}, None)

        def read() -> None:
            nonlocal found
            self._wait()
            number = _orbax.best_number(self._series, self._damaged) if best else None
            if number is not None:
                found = _orbax.read(self._series / str(number))
            else:
                found, self._damaged = _orbax.read_latest(self._series)

        on_leader(read)
        notes, arrays = from_leader(found.notes, found.arrays)
        if notes is None:
            return tree
        found = Stored(arrays, notes)
        return found if isinstance(tree, Stored) else _unflatten(found, tree, self._series.parent)

    def _open(self) -> None:
        if self._manager is not None:
            return
        with _orbax.saving(self._series):
            self._series.mkdir(parents=True, exist_ok=True)
        is_local = not _storage.is_bucket(self._series)
        if is_local and not self._to_close.enter_context(locked(Path(self._series))):
            raise OccupiedError(
                f"Another jt.Checkpoints is saving in {self._series.parent}. "
                "Close it or stop its process, or choose another folder."
            )
        with self._saving():
            self._best = _orbax.best_number(self._series, self._damaged)
            opened = _orbax.open_manager(self._series, self._damaged, self._to_keep)
            self._manager, self._damaged = self._to_close.enter_context(opened), []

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
                _orbax.wait(self._manager, self._series)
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
    _SERIES = _orbax.FROZEN


def _is_worth_setting_apart(arrays: Arrays) -> bool:
    """A few small arrays are written again more quickly than a checkpoint of their own."""
    return sum(array.nbytes for array in arrays.values()) >= _FEWEST_BYTES_APART


def named_arrays(tree: Any) -> Arrays:
    """Return a host copy of each leaf, named by its path."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): _on_host(leaf) for path, leaf in leaves}


def with_arrays(tree: Any, arrays: Arrays) -> Any:
    """Undo `named_arrays`. Each leaf comes back as the kind of thing that `tree` has there."""

    def restore(path: tuple, leaf: Any) -> Any:
        array = arrays[jax.tree_util.keystr(path)]
        if isinstance(leaf, str):
            return array.tobytes().decode(errors="surrogatepass")
        if isinstance(leaf, bytes):
            return array.tobytes()
        if _is_key(leaf):
            array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        if isinstance(leaf, jax.Array):
            return jax.device_put(array, leaf.sharding if leaf.committed else None)
        if isinstance(leaf, np.ndarray | np.generic):
            return array[()]
        return int(array.tobytes()) if array.ndim else array.item()

    return jax.tree.map_with_path(restore, tree)


def _flatten(tree: Any) -> Stored:
    arrays = named_arrays(tree)
    if odd := [name for name, array in arrays.items() if array.dtype.kind in "OSUMm"]:
        raise InputTypeError(
            f"tree{odd[0]} can't be saved, since nothing is pickled. A checkpoint holds arrays, "
            "numbers, text and bytes. For a jt.Model, save its step's state."
        )
    return Stored(arrays, {"lora_scales": _lora_scales_in(tree)})


def _lora_scales_in(tree: Any) -> dict[str, float]:
    """Return the scales of LoRA's corrections in each step's state that `tree` holds."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, LoraScales))
    return {
        f"{jax.tree_util.keystr(path)} {name}": scale
        for path, node in nodes
        if isinstance(node, LoraScales)
        for name, scale in node.items
    }


def _check_lora_scales(stored: Stored, tree: Any, folder: Any) -> None:
    """The optimiser's state fits only its own scale, so the corrections can't just be rescaled."""
    saved = stored.notes.get("lora_scales", {})
    for name, scale in _lora_scales_in(tree).items():
        if saved.get(name, scale) != scale:
            raise InputError(
                f"The checkpoint in {folder} was trained with another alpha of LoRA: alpha / rank "
                f"was {saved[name]:g}, and is now {scale:g} (tree{name}). Call add_lora with the "
                "same alpha. To change it, move the corrections with save_parameters and "
                "load_parameters, which rescale them."
            )


def _unflatten(stored: Stored, tree: Any, folder: Any) -> Any:
    expected = named_arrays(tree)
    for path, leaf in jax.tree.leaves_with_path(tree):
        # Text may have any length, and a plain number may stand for a scalar of any dtype.
        saved = stored.arrays.get(name := jax.tree_util.keystr(path))
        if saved is None or hasattr(leaf, "dtype"):
            continue
        is_long_integer = isinstance(leaf, int) and (saved.dtype, saved.ndim) == (np.uint8, 1)
        if saved.ndim == np.ndim(leaf) + isinstance(leaf, str | bytes) or is_long_integer:
            expected[name] = saved
    if problems := mismatches(expected, stored.arrays, "the tree"):
        listing = some(problems, 8, "\n  ")
        raise InputError(
            f"The checkpoint in {folder} does not fit the given tree:\n  {listing}\n"
            "Give a tree like the one that was saved, or use another folder."
        )
    _check_lora_scales(stored, tree, folder)
    return with_arrays(tree, stored.arrays)


def _on_host(leaf: Any) -> np.ndarray:
    if isinstance(leaf, int) and abs(leaf) >= 2**63:  # As in a NumPy generator's state.
        leaf = str(leaf)
    if isinstance(leaf, str):
        leaf = leaf.encode(errors="surrogatepass")
    if isinstance(leaf, bytes):
        return np.frombuffer(leaf, np.uint8)
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
