"""Task files: a list of tasks, or a base task with a grid, seeds and rolling windows."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain._base import InputError, MissingFileError, PathLike, local_path
from jaxtrain.experiments._generators import as_list, grid, seeds
from jaxtrain.experiments._recorder import Recorder
from jaxtrain.experiments._rolling import PREDICTIONS, rolling
from jaxtrain.experiments._specs import BUILT_IN, check_keys
from jaxtrain.experiments._tasks import TASK_KEYS, Task, check_tasks, located, name_of

_BASES, _GENERATORS = ("base", "task", "tasks"), ("grid", "seeds", "rolling")
_PATH_ARGUMENTS = ("data", "train", "valid", "test")


class Study(NamedTuple):
    """A task as it was written, and its rolling windows if it has any."""

    task: Task
    windows: list[Task]


def read_tasks(file: PathLike, *, encoding: str | None = None) -> list[Task]:
    """Return the checked tasks of a YAML or JSON file. Checking imports the code that they name.

    Args:
        file: A list of tasks, or a `base` task with any of `grid`, `seeds` and `rolling`.
        encoding: That of the file, if it is not Unicode.

    Examples:
        >>> from pathlib import Path
        >>> Path("sales.csv").touch()
        >>> text = '''
        ... base:
        ...   model: {class: forecaster, kwargs: {horizon: 4}}
        ...   dataset: {class: series, kwargs: {data: sales.csv}}
        ... grid:
        ...   model.kwargs.model: [dlinear, nbeats]
        ... seeds: 3
        ... '''
        >>> _ = Path("tasks.yaml").write_text(text)
        >>> tasks = jt.experiments.read_tasks("tasks.yaml")
        >>> len(tasks), tasks[-1]["model"]["kwargs"]
        (6, {'horizon': 4, 'model': 'nbeats', 'seed': 2})
    """
    return tasks_of(read_studies(file, encoding))


def as_tasks(given: Any) -> list[Task]:
    if isinstance(given, str | os.PathLike):
        return read_tasks(given)
    tasks = check_tasks(given)
    for number, task in enumerate(tasks, start=1):
        with located(f"Task {number}"):
            _anchor_paths(task["dataset"], Path.cwd())
    return tasks


def tasks_of(studies: list[Study]) -> list[Task]:
    return [task for study in studies for task in study.windows or [study.task]]


def joining_tasks(studies: list[Study], recorders: list[Recorder]) -> list[Task]:
    """For each study whose windows have all stored predictions, return a task over their join."""
    remaining, joining = iter(recorders), []
    for task, windows in studies:
        own = [next(remaining) for _ in windows or [task]]
        if windows and all(x.status == "finished" and PREDICTIONS in x.artifacts for x in own):
            model = {"class": "joined", "kwargs": {"recorders": [x.id for x in own]}}
            kept = {key: task[key] for key in ("dataset", "record")}
            joining.append({"name": f"{name_of(task)}, joined", "model": model, **kept})
    return joining


def read_studies(file: PathLike, encoding: str | None = None) -> list[Study]:
    from jaxtrain._text import check_encoding, read_yaml

    check_encoding(encoding)
    path = local_path(file)
    content = read_yaml(path, encoding=encoding)
    with located(str(file)):
        if not content or not isinstance(content, list | dict):
            raise InputError("there are no tasks. Write a list of tasks, or a base with a grid.")
        settings: Any = content if isinstance(content, dict) else {"tasks": content}
        base = next((key for key in _BASES if key in settings), None)
        check_keys(settings, (*([base] if base else (*TASK_KEYS, "base")), *_GENERATORS))
        written = settings[base] if base else {k: settings[k] for k in settings if k in TASK_KEYS}
        if not written or not isinstance(written, list | dict):
            raise InputError(f"{base or 'base'} must be a task, or a list of tasks.")
        tasks = grid(as_list(written), settings.get("grid") or {})
        tasks = check_tasks(seeds(tasks, settings["seeds"]) if "seeds" in settings else tasks)
        for task in tasks:
            _anchor_paths(task["dataset"], path.parent)
        with located("rolling"):
            return [Study(task, _windows(task, settings.get("rolling"))) for task in tasks]


def _windows(task: Task, settings: Any) -> list[Task]:
    if settings is None:
        return []
    if not isinstance(settings, Mapping):
        raise InputError(f"give its step, and optionally its mode and gap; got {settings!r}.")
    check_keys(settings, ("step", "mode", "gap", "calendar"), required=("step",))
    return rolling(task, **settings)


def _anchor_paths(dataset: dict[str, Any], folder: Path) -> None:
    """Make a built-in dataset's paths absolute, so that a worker may start in any folder."""

    def anchored(written: Any) -> Any:
        if not isinstance(written, str):
            return [anchored(x) for x in written] if isinstance(written, list) else written
        expanded = os.path.expandvars(written)
        for base in (folder, Path.cwd()):
            if (path := base / local_path(expanded)).exists():
                return os.path.abspath(path)  # noqa: PTH100  (Links may differ between machines.)
        if Path(expanded).is_absolute():  # Perhaps only the workers' machines have it.
            return expanded
        unset = re.search(r"\$\{?(\w+)", expanded)
        advice = f"Set {unset[1]}." if unset else f"Give it in full, or relative to {folder}."
        raise MissingFileError(f"dataset: {expanded} does not exist. {advice}")

    if dataset["class"] in BUILT_IN["dataset"]:
        kwargs = dataset["kwargs"]
        kwargs |= {key: anchored(kwargs[key]) for key in _PATH_ARGUMENTS if key in kwargs}
