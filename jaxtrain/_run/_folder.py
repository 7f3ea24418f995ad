"""The files of a run folder, and the rules for starting or resuming in one."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from jaxtrain._base import (
    InputError,
    MissingFileError,
    OccupiedError,
    PathLike,
    differences,
    locked,
    plain,
    some,
    versions,
)
from jaxtrain._migrations import FORMAT, migrate_run
from jaxtrain._run import _series, _storage
from jaxtrain._run._history import Record
from jaxtrain._run._storage import (
    GrowingFile,
    changing,
    children,
    exists,
    read_file,
    run_path,
    write_file,
)
from jaxtrain._run._team import PROBE
from jaxtrain._version import __version__

REFIT = "refit"  # The folder and the kind of a run that goes on from this one, and belongs to it.
CALIBRATION, TRAINING_TEXT = "calibration.json", "training-text.txt.gz"  # Of the two jobs.
LEARNT = "learnt.json.gz"
LOADED = "loaded.msgpack"  # The model that a recogniser started from.
NETWORK_FILES = "network-files.zip"  # The files that its network is built from.
PRETRAINING = "pretraining"  # The kind of a run that ends by writing a model's files.
CONFIG, WEIGHTS = "config.json", "model.safetensors"
_FILES_BY_KIND = {
    "forecast": (CALIBRATION, LEARNT),
    "ocr": (TRAINING_TEXT, LEARNT, LOADED, NETWORK_FILES),
    PRETRAINING: (CONFIG, WEIGHTS, LEARNT),
}
_MAY_CHANGE = {"epochs": None, "steps": None}  # To extend a run.
# A file manager's or a notebook's litter does not make a folder occupied.
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints"}
_LITTER |= {".run.json.partial", PROBE, f".{PROBE}.partial"}  # Nor does what a kill has left.


class RunFolder:
    """Names the parts of a run folder. Making one touches nothing on disk."""

    def __init__(self, path: PathLike) -> None:
        self.name = str(path)
        self.path = run_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.snapshots = self.checkpoints / "state"
        self.kept_epochs = self.checkpoints / "epochs"
        self.frozen = self.checkpoints / _series.FROZEN
        self._series = self.snapshots, self.kept_epochs, self.frozen
        self._members = self.checkpoints / "members"
        self.tensorboard = self.path / "tensorboard"
        self._info = self.path / "run.json"
        self._history = self.path / "history.jsonl"
        self._is_claimed = False
        self._included: dict[str, bytes] = {}

    def __fspath__(self) -> str:
        return self.name

    __str__ = __fspath__

    @property
    def refit(self) -> "RunFolder":
        return RunFolder(self.path / REFIT)

    @property
    def replaced(self) -> "RunFolder":
        """Holds the run that is being overwritten, until the new one has finished."""
        return RunFolder(self.checkpoints / "replaced")

    @property
    def usable(self) -> "RunFolder":
        """The folder that a reader is to open: this one, unless it is yet to replace another."""
        return self.replaced if self.replaced.holds_run() else self

    def member(self, index: int) -> "RunFolder":
        """Holds the run of one network of a combination, or of an ensemble of recognisers."""
        return RunFolder(self._members / str(index))

    @property
    def members(self) -> list["RunFolder"]:
        return [member for member in self._member_folders() if member.holds_run()]

    @property
    def shown(self) -> Any:
        """The path for users: pathlib's, unless it is a bucket's."""
        return self.path if _storage.is_bucket(self.path) else Path(self.path)

    def holds_run(self) -> bool:
        return exists(self._info) and self._info.is_file()

    def read_info(self) -> dict[str, Any]:
        """Return the content of run.json."""
        if not self.holds_run():
            problem = "has no run.json" if exists(self.path) else "does not exist"
            raise MissingFileError(f"{self.name} {problem}. Give a folder that training wrote.")
        try:
            info = json.loads(read_file(self._info))
            newer = info["format"] > FORMAT
            if not newer and not {"kind", "config", "status", "devices"} <= set(info):
                raise ValueError("fields are missing")
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self._info} is damaged, or was not written by jaxtrain ({error}). "
                "Restore it from a copy, or use another folder."
            ) from error
        if newer:
            raise InputError(
                f"{self.name} has run format {info['format']}, but this jaxtrain "
                f"({__version__}) reads up to format {FORMAT}. Upgrade jaxtrain."
            )
        return migrate_run(info)

    def has_progress(self) -> bool:
        """Whether a resume has something to go on from. Otherwise it starts afresh."""
        if not self.holds_run() or self._is_set_aside():
            return False
        has_snapshot = bool(_series.numbers_in(self.snapshots))
        has_finished = self.read_info()["status"] == "finished"
        return has_snapshot or has_finished or any(x.has_progress() for x in self.members)

    def info_to_resume(
        self, info: dict[str, Any], *, forceable: tuple[str, ...] = (), force: bool = False
    ) -> dict[str, Any]:
        """Return the content of run.json. Raises unless `info` describes the same run.

        With `force`, the settings whose dotted names start with one of `forceable` may differ.
        """
        recorded = self.read_info()
        fixed = [{"kind": x["kind"], **x["config"], **_MAY_CHANGE} for x in (recorded, info)]
        changes = differences(*fixed)
        others = [change for change in changes if not change.startswith(forceable)]
        if force and others:
            reason = "its configuration differs in more than force can go on with"
            raise cant_resume(reason, others, self.name)
        if changes and not force:
            raise cant_resume("its configuration differs", changes, self.name, forceable=not others)
        return recorded

    def logged_records(self) -> int:
        return read_file(self._history).count(b"\n") if exists(self._history) else 0

    def has_had_a_checkpoint(self) -> bool:
        """A run that is killed early may have logged some epochs during its first save."""
        records = self.logged_records()
        has_ended = self.read_info()["status"] in ("finished", "interrupted")
        return (records > 0 and has_ended) or (records > 1 and not exists(self.snapshots))

    def recorded_devices(self) -> int | None:
        return self.read_info()["devices"] if self.has_progress() else None

    def recorded_batch_size(self) -> int | None:
        config = self.read_info()["config"] if self.has_progress() else {}
        return config.get("train", {}).get("batch_size")

    def write_info(self, info: dict[str, Any]) -> None:
        fields = info | {"format": FORMAT, "versions": versions()}
        if self.replaced.holds_run():  # So the two files differ, even if the settings don't.
            fields["overwrites"] = self.replaced.read_info().get("overwrites", 0) + 1
        text = json.dumps(plain(fields), indent=2)
        write_file(self._info, f"{text}\n".encode())

    def include(self, name: str, content: bytes) -> None:
        """Have one of a job's files written whenever the run starts or resumes."""
        self._included[name] = content

    def start(self, info: dict[str, Any]) -> None:
        """Write run.json and the included files."""
        self.write_info(info)
        for name, content in self._included.items():
            write_file(self.path / name, content)

    def add_info(self, **fields: Any) -> None:
        self.write_info(self.read_info() | fields)

    def mark_failed(self) -> None:
        self.add_info(status="failed")

    def start_history(self, history: list[Record]) -> GrowingFile:
        return GrowingFile(self._history, b"".join(map(history_line, history)))

    def check_free(self, *, resume: bool, overwrite: bool) -> None:
        """Raise unless training may go ahead here."""
        if resume and overwrite:
            raise InputError("Give either resume or overwrite, not both.")
        if not exists(self.path):
            return
        if not self.path.is_dir():
            raise OccupiedError(f"{self.name} is a file. A run needs a folder.")
        if self.usable.holds_run():
            if not (resume or overwrite):
                raise OccupiedError(
                    f"{self.name} already holds a run. Continue it with --resume (resume=True), "
                    "replace it with --overwrite (overwrite=True), or choose another folder."
                )
            if self.holds_run():
                self.read_info()
            return
        for part in (self._history, *self._series):
            if exists(part) and (not part.is_dir() or _series.own_folders(part)):
                raise OccupiedError(
                    f"{self.name} has no run.json, so {part.relative_to(self.path)} may not be "
                    "jaxtrain's to replace. Move it away, or choose another folder."
                )
        if not (resume or overwrite) and {path.name for path in children(self.path)} - _LITTER:
            raise OccupiedError(
                f"{self.name} is not empty. Choose another folder, or pass --overwrite "
                "(overwrite=True) to train there; files that jaxtrain did not write are kept."
            )

    def own_files(self) -> list[epath.Path]:
        """Return the files that the run consists of. run.json is the last."""
        if not self.holds_run():
            return []
        files = [self._history, *self._job_files()]
        files += [file for series in self._series for file in _series.own_files(series)]
        files += [file for member in self.members for file in member.own_files()]
        files += self.refit.own_files() if self._has_refit() else []
        return [*filter(exists, files), *self._event_files(), self._info]

    def make_room(self, kind: str) -> None:
        """Remove what an earlier run wrote, and nothing else. If it has a model, keep a copy."""
        own = self._job_files()
        for name in (*_FILES_BY_KIND.get(kind, ()), *self._included):
            if exists(self.path / name) and self.path / name not in own:
                raise OccupiedError(
                    f"Training would replace {self.path / name}. Move it, or choose another folder."
                )
        if not self.holds_run():
            return
        if self.has_progress() and not self.replaced.holds_run():
            self._drop_replaced()
            for file in self.own_files():
                _storage.copy_file(file, self.replaced.path / file.relative_to(self.path))
        self._clear()

    def remove(self) -> None:
        """Remove the run, and its folder too unless something else is in it."""
        self._clear()
        for folder in (self.checkpoints, self.tensorboard, self.path):
            _storage.remove_if_empty(folder)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other trainers out. If the run finishes within this, the replaced one goes."""
        if self._is_claimed:
            yield
            return
        # A bucket has neither folders nor locks.
        with contextlib.nullcontext() if _storage.is_bucket(self.path) else self._locked():
            self._is_claimed = True
            try:
                if self._is_set_aside():  # An overwrite was killed just as it began.
                    self._clear()
                yield
            finally:
                self._is_claimed = False
            if self.holds_run() and self.read_info()["status"] == "finished":
                self._drop_replaced()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Make the folder and lock it. The lock dies with its process."""
        is_new = not self.path.exists()
        with changing(self.name):
            self.path.mkdir(parents=True, exist_ok=True)
        with locked(Path(self.path)) as free:
            if not free:
                raise OccupiedError(
                    f"Another process is training in {self.name}. "
                    "Wait for it or stop it, or choose another folder."
                )
            try:
                yield
            finally:
                if is_new:  # The call may have been refused.
                    _storage.remove_if_empty(self.path)

    def _is_set_aside(self) -> bool:
        """Whether what is here is only the remains of the run in `replaced`."""
        if not (self.holds_run() and self.replaced.holds_run()):
            return False
        return read_file(self._info) == read_file(self.replaced._info)

    def _clear(self) -> None:
        """Remove the run's files. run.json says that they are the run's, so it is the last."""
        if self._has_refit():
            self.refit.remove()
        with changing(self.name):
            for member in self.members:
                member.remove()
            _storage.remove_if_empty(self._members)
            for series in self._series:
                _series.clear(series)
            for file in (*self._event_files(), *self._job_files(), self._history, self._info):
                file.unlink(missing_ok=True)

    def _drop_replaced(self) -> None:
        if exists(self.replaced.path):
            self.replaced._remove_copy()

    def _remove_copy(self) -> None:
        """Remove a copy of a run, of which a kill may have left any part."""
        with changing(self.name):
            # Once the first is gone, readers pass over the rest.
            for name in (
                self._info.name,
                CALIBRATION,
                TRAINING_TEXT,
                LEARNT,
                LOADED,
                NETWORK_FILES,
                CONFIG,
                WEIGHTS,
            ):
                (self.path / name).unlink(missing_ok=True)
        for part in (self.refit, *self._member_folders()):
            if exists(part.path):
                part._remove_copy()
        self.remove()

    def _member_folders(self) -> list["RunFolder"]:
        indices = sorted(int(x.name) for x in children(self._members) if x.name.isdigit())
        return [self.member(index) for index in indices]

    def _job_files(self) -> list[epath.Path]:
        """In a run of another kind, a file with one of these names is the user's."""
        try:
            info = self.read_info()
        except (InputError, MissingFileError):  # Such as a damaged refit.
            return []
        names = _FILES_BY_KIND.get(info["kind"], ())
        if info.get("has_learnt") and LEARNT not in names:  # Its batches had a record.
            names = (*names, LEARNT)
        if LOADED in names and not {"loaded", "members"} & set(info["config"].get("task", ())):
            names = tuple(name for name in names if name != LOADED)  # It started from no model.
        return [self.path / name for name in names]

    def _has_refit(self) -> bool:
        """A user's own run may have that name. One that is damaged is taken for a refit."""
        try:
            return self.refit.holds_run() and self.refit.read_info()["kind"] == REFIT
        except InputError:
            return exists(self.refit.snapshots)

    def _event_files(self) -> list[epath.Path]:
        return [x for x in children(self.tensorboard) if x.match("events.out.tfevents.*.jaxtrain")]


def cant_resume(
    reason: str, changes: list[str], run: str = "The run", *, forceable: bool = False
) -> InputError:
    listing = some(changes, 12, "\n  ")
    mend = "Use the earlier settings, or start afresh in another folder or with overwrite."
    if forceable:
        mend += ' To go on with the new ones, use --force-resume (resume="force").'
    return InputError(f"{run} can't be resumed, because {reason}:\n  {listing}\n{mend}")


def history_line(record: Record) -> bytes:
    return f"{json.dumps(plain(record))}\n".encode()
