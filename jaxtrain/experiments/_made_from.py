"""What a task's result is made from, beside the task's own text: its data, code and weights.

Each class of a task may have a static method `made_from(**kwargs)`, which returns these by name.
Without one, they are the files and folders that its arguments name. The code of a class always
counts, and for a built-in class that is jaxtrain's version.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxtrain._base import JaxtrainError, MissingFileError
from jaxtrain._sameness import fingerprint
from jaxtrain._version import __version__
from jaxtrain.experiments._contents import digest_of_data, digest_of_files
from jaxtrain.experiments._specs import BUILT_IN, Spec, find, specs_of
from jaxtrain.experiments._tasks import Task

# Digests by name, such as {"dataset sales.csv": "files 5a0c…", "model toys:Mean": "code 91be…"}.
Digests = dict[str, str]

CALL = "train function and keywords"
ADDED_CALL = "train function and keywords, as added"  # If a worker brought its own.
USUAL = "usual"
OUTPUT = "output"  # In place of the digest of a file that the task writes, such as a log.
CHANGED = "changed while the task ran"
_CODE = "code "

# Running a task may fill a cache or a counter that its code names, which is no edit. This maps the
# fingerprint that code had after a run to the one that it had before.
_BEFORE_RUNNING: dict[str, str] = {}


class Survey:
    """Takes the digests of tasks. Files are read at each call, and code only once."""

    def __init__(self) -> None:
        self._code: dict[int, tuple[Any, str]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Survey, ()  # Another process has its own code.

    def of(
        self, tasks: list[Task], function: Callable | None, keywords: Mapping[str, Any]
    ) -> list[Digests]:
        """Return what each task would now be made from, if `function` fitted it with `keywords`.

        What this machine can't see or download is left out.
        """
        call = self.of_call(function, keywords)
        files: dict[tuple[Path, ...], str | None] = {}
        by_spec: dict[str, Digests] = {}
        found = []
        for task in tasks:
            digests = dict(call)
            for role, spec in specs_of(_as_read(task)):
                key = json.dumps([role, spec])
                if key not in by_spec:
                    by_spec[key] = self._digests(role, sources_of(spec, role), files)
                digests |= by_spec[key]
            found.append(digests)
        return found

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Take no change that the block makes to the code's own state for an edit."""
        try:
            yield
        finally:
            for code, before in list(self._code.values()):
                _BEFORE_RUNNING.setdefault(fingerprint(code), before)

    def of_call(self, function: Callable | None, keywords: Mapping[str, Any]) -> Digests:
        """Return the digests of a train function, its keywords and the files that they name."""
        if function is None and not keywords:
            return {CALL: USUAL}
        parts = {name: self._of_code(value) for name, value in keywords.items()}
        call = digest_of_data([function and self._of_code(function), parts])
        return {CALL: call} | self._digests("keyword", paths_in(keywords), {})

    def _digests(
        self, role: str, sources: Mapping[str, Any], files: dict[tuple[Path, ...], str | None]
    ) -> Digests:
        digests = {}
        for name, source in sources.items():
            if callable(source):
                digests[f"{role} {name}"] = _CODE + self._of_code(source)
                continue
            paths = paths_of(source)
            if paths is None:
                digests[f"{role} {name}"] = f"value {digest_of_data(source)}"
                continue
            if paths not in files:
                files[paths] = digest_of_files(paths)
            if files[paths] is not None:
                digests[f"{role} {name}"] = f"files {files[paths]}"
        return digests

    def _of_code(self, code: Any) -> str:
        if id(code) not in self._code:  # Keeping the object keeps its id apart.
            found = fingerprint(code)
            self._code[id(code)] = code, _BEFORE_RUNNING.get(found, found)
        return self._code[id(code)][1]


def _as_read(task: Task) -> Task:
    """Give `lines` the notation of its recogniser, which overrides its own."""
    model, dataset = task["model"], task["dataset"]
    if (model["class"], dataset["class"]) != ("recognizer", "lines"):
        return task
    options = model.get("kwargs", {})
    notation = {name: options[name] for name in ("gt_suffix", "encoding") if name in options}
    return task | {"dataset": dataset | {"kwargs": dataset["kwargs"] | notation}}


def sources_of(spec: Spec, role: str) -> dict[str, Any]:
    """Return the code, paths and values that one class of a task depends on, by name."""
    made, kwargs = find(spec["class"], role), spec.get("kwargs", {})
    is_built_in = spec["class"] in BUILT_IN[role]
    sources: dict[str, Any] = {spec["class"]: __version__ if is_built_in else made}
    if hasattr(made, "made_from"):
        try:
            sources |= made.made_from(**kwargs)
        except MissingFileError:
            pass  # Perhaps only the workers' machines have it.
        except JaxtrainError as error:  # No earlier result counts, and fitting will raise this.
            sources["error"] = str(error)
    elif not is_built_in:
        sources |= paths_in(kwargs)
    return sources


def paths_in(value: Any) -> dict[str, Path]:
    """Return each text within `value` that could be a path, whether or not it exists."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return {text: path for item in value for text, path in paths_in(item).items()}
    if not isinstance(value, str | os.PathLike):
        return {}
    text = str(value)
    # A separator such as "/" or a decimal mark is not meant as a folder.
    if not any(map(str.isalnum, text)) or not text.isprintable():
        return {}
    return {text: Path(os.path.expanduser(os.path.expandvars(text)))}  # noqa: PTH111


def paths_of(source: Any) -> tuple[Path, ...] | None:
    """Return a source's paths, or None if it is neither a `Path` nor a list of them."""
    items = source if isinstance(source, list | tuple) else [source]
    return tuple(items) if all(isinstance(item, Path) for item in items) else None


def changes(recorded: Digests, now: Digests) -> list[str]:
    """Name what is not as it was. What `now` lacks can't be checked, and counts as the same."""
    changed = [name for name in now if recorded.get(name) not in (now[name], OUTPUT)]
    if CALL in changed and now[CALL] == recorded.get(ADDED_CALL):
        changed.remove(CALL)
    return changed


def code_in(digests: Digests) -> Digests:
    return {name: digest for name, digest in digests.items() if digest.startswith(_CODE)}
