"""The folder that keeps one task's results.

Each kind of fact has a file of its own, which is replaced in one step. So a trainer can tag a
recorder while a worker on another machine sets its status.
"""

import datetime
import itertools
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxtrain._base import (
    InputError,
    MissingFileError,
    PathLike,
    beside,
    local_path,
    some,
    write_whole,
    writing,
)
from jaxtrain._migrations import RECORDER_FORMAT, migrate_recorder
from jaxtrain._version import __version__
from jaxtrain.experiments import _artifacts
from jaxtrain.experiments._specs import build
from jaxtrain.experiments._tasks import Task, name_of

STATUSES = ("scheduled", "running", "finished", "failed")


class Recorder:
    """Opens a recorder's folder. Its properties are read from there each time, so stay current.

    Args:
        path: The folder, `ROOT/EXPERIMENT/ID`, which a trainer made.

    Attributes:
        path: The folder.
        id: The folder's name.
        name: The task's `name`, or else its model's class.
        created: The time, in ISO 8601.

    Examples:
        >>> pd.DataFrame({"y": range(40)}).to_csv("sales.csv", index=False)
        >>> task = {
        ...     "model": {"class": "forecaster", "kwargs": {"horizon": 4}},
        ...     "dataset": {"class": "series", "kwargs": {"data": "sales.csv"}},
        ... }
        >>> (recorder,) = jt.experiments.LocalTrainer("sales", delay=True).train(task)
        >>> recorder.log_metrics(mase=0.8)
        >>> file = recorder.save_artifact("errors", np.array([1.0, 2.0]))
        >>> again = jt.experiments.Recorder(recorder.path)
        >>> again.params["model.kwargs.horizon"], again.metrics
        (4, {'mase': 0.8})
        >>> again.load_artifact("errors").tolist()
        [1.0, 2.0]
    """

    def __init__(self, path: PathLike) -> None:
        self.path = local_path(path).absolute()
        info = self._read("recorder")
        if not info:
            raise MissingFileError(f"{path} is not a recorder. Give ROOT/EXPERIMENT/ID.")
        if info["format"] > RECORDER_FORMAT:
            raise InputError(
                f"{path} has recorder format {info['format']}, but this jaxtrain ({__version__}) "
                f"reads up to format {RECORDER_FORMAT}. Upgrade jaxtrain."
            )
        self.id: str = self.path.name
        self.name: str = info["name"]
        self.created: str = info["created"]
        # Whether a result counts although nothing says what it was made from.
        self._is_trusted: bool = migrate_recorder(info).get("is_trusted", False)
        # A pool's worker sets this to raise once the task is no longer its own.
        self._check_owner: Callable[[], None] | None = None

    @property
    def task(self) -> Task:
        """The task, as JSON data."""
        return migrate_recorder(self._read("recorder"))["task"]

    @property
    def status(self) -> str:
        """`scheduled`, `running`, `finished` or `failed`."""
        return self._read("status").get("status", "scheduled")

    @property
    def error(self) -> str | None:
        """The traceback of the last attempt, if that failed."""
        return self._read("status").get("error")

    @property
    def params(self) -> dict[str, Any]:
        """The task's settings by dotted key, and any that were logged."""
        return self._read("params")

    @property
    def tags(self) -> dict[str, Any]:
        """Facts about the run, such as `hostname` and `versions`, and any that were set."""
        return self._read("tags")

    @property
    def metrics(self) -> dict[str, Any]:
        """What the model and the task's records measured, and any metrics that were logged."""
        return self._read("metrics")

    @property
    def made_from(self) -> dict[str, str]:
        """Digests of the data, code and weights with which the task was last fitted, by name."""
        return self._read("made_from")

    @property
    def artifacts(self) -> list[str]:
        """The names of the files in the `artifacts` folder."""
        return sorted(path.name for path in (self.path / "artifacts").glob("[!.]*"))

    @property
    def workdir(self) -> Path:
        """The folder that the model was given to train in."""
        later = [x for x in self.path.glob("work-*") if x.name[5:].isdecimal()]
        return max(later, key=lambda x: int(x.name[5:]), default=self.path / "work")

    def log_params(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add to `params`, from a dict or keywords. A name that is there gets the new value."""
        self._write("params", {**self.params, **(values or {}), **more})

    def log_metrics(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add to `metrics`, from a dict or keywords. A name that is there gets the new value."""
        self._write("metrics", {**self.metrics, **(values or {}), **more})

    def set_tags(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add to `tags`, from a dict or keywords. A name that is there gets the new value."""
        self._write("tags", {**self.tags, **(values or {}), **more})

    def save_artifact(self, name: str, value: Any) -> Path:
        """Store a frame, an array, a Matplotlib figure, text, bytes or JSON data.

        Returns the file's path, in the `artifacts` folder.
        """
        check_name("An artifact", name)
        name, content = _artifacts.encode(name, value)
        self._replace(self.path / "artifacts" / name, content)
        return self.path / "artifacts" / name

    def load_artifact(self, name: str) -> Any:
        """Read an artifact, with or without its suffix. A picture comes as bytes."""
        stored = self.artifacts
        found = [name] if name in stored else [x for x in stored if Path(x).stem == name]
        if len(found) != 1:
            raise MissingFileError(
                f"{self.path} is {self.status}, and has no single artifact {name!r}. "
                f"It has {some(stored, 20) or 'none'}."
            )
        return _artifacts.decode(self.path / "artifacts" / found[0])

    def load_model(self) -> Any:
        """Return the fitted model. Its class must have `save` and `load`."""
        spec, folder = self.task["model"], self.path / "model"
        if not folder.is_dir():
            reason = f"Only the spec of {spec['class']} is stored. Give it save(dir) and load(dir)"
            reason = reason if self.status == "finished" else f"Its task is {self.status}"
            raise MissingFileError(f"{self.path} has no fitted model. {reason}.")
        model = build(spec, "model")
        loaded = model.load(folder)
        return loaded if hasattr(loaded, "predict") else model

    def load_dataset(self) -> Any:
        """Build the task's dataset again. Its data is not stored here."""
        return build(self.task["dataset"], "dataset")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recorder) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Recorder({self.name}, {self.status}, in {self.path})"

    def _set_status(self, status: str, error: str | None = None) -> None:
        content: dict[str, Any] = {"status": status, "error": error}
        if status == "finished":
            content |= {"metrics": list(self.metrics), "artifacts": self.artifacts}
        self._write("status", content)

    def _has_all_results(self) -> bool:
        """Say whether the metrics and artifacts that it finished with are still there."""
        had = self._read("status")
        has_metrics = set(had.get("metrics", ())) <= set(self.metrics)
        return has_metrics and set(had.get("artifacts", ())) <= set(self.artifacts)

    def _set_aside(self, names: list[str]) -> None:
        """Move these files and folders of an earlier attempt into `earlier/N`."""
        if self._check_owner:
            self._check_owner()
        numbered = (self.path / "earlier" / str(number) for number in itertools.count(1))
        folder = next(x for x in numbered if not x.exists())
        with writing(folder):
            folder.mkdir(parents=True)
            for name in names:
                if (self.path / name).exists():
                    (self.path / name).rename(folder / name)

    def _save_model(self, model: Any) -> None:
        folder = self.path / "model"
        fresh = beside(folder)
        try:
            fresh.mkdir()
            model.save(fresh)
            if self._check_owner:
                self._check_owner()
            if folder.exists():
                shutil.rmtree(folder.rename(beside(folder)))
            fresh.rename(folder)
        finally:
            shutil.rmtree(fresh, ignore_errors=True)

    def _read(self, kind: str) -> dict[str, Any]:
        path = self.path / f"{kind}.json"
        try:
            return dict(json.loads(path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}). Restore it, or remove it.") from None

    def _write(self, kind: str, content: dict[str, Any]) -> None:
        self._replace(self.path / f"{kind}.json", _artifacts.to_json(content))

    def _replace(self, path: Path, content: bytes) -> None:
        if self._check_owner:
            self._check_owner()
        write_whole(path, content)


def create_recorder(path: Path, task: Task) -> Recorder:
    """Make the folder in one step, unless it is there already."""
    if not (path / "recorder.json").exists():
        created = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
        info = {"format": RECORDER_FORMAT, "name": name_of(task), "created": created, "task": task}
        files = {"recorder.json": info, "params.json": dotted(task)}
        fresh = beside(path)
        with writing(path):
            fresh.mkdir(parents=True)
            for name, content in files.items():
                (fresh / name).write_bytes(_artifacts.to_json(content))
            try:
                fresh.rename(path)
            except OSError:
                shutil.rmtree(fresh)
                if not (path / "recorder.json").exists():
                    raise
    return Recorder(path)


def dotted(value: Any, key: str = "") -> dict[str, Any]:
    """Flatten dicts, and lists of dicts, to the keys that a grid uses."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or not value:
        return {key: value}
    parts = (dotted(item, f"{key}.{name}" if key else name) for name, item in value.items())
    return {name: item for part in parts for name, item in part.items()}


def check_name(what: str, name: Any) -> None:
    """Raise unless `name` can only be one file's name."""
    fits = isinstance(name, str) and 0 < len(name.encode(errors="replace")) <= 200
    if not fits or name.startswith(".") or not name.isprintable() or _is_a_path(name):
        raise InputError(
            f"{what} can't be called {name!r:.60}. Give up to 200 characters, without a slash, "
            "and without a dot at the start."
        )


def _is_a_path(name: str) -> bool:
    return "\\" in name or Path(name).name != name  # On Windows, `C:x` is one too.
