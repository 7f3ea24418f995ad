"""What a task's result is made from, beside the task's own text: its data, code and weights.

Each class of a task may have a static method `made_from(**kwargs)`, which returns these by name.
Without one, they are the files and the code that its arguments and its code name. The code of a
class always counts, and for a built-in class that is jaxtrain's version.
"""

import contextlib
import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain._base import InputError, JaxtrainError, MissingFileError
from jaxtrain._sameness import Code, code_of, note_run, source_files
from jaxtrain._version import __version__
from jaxtrain.experiments._contents import digest_of_data, digest_of_files
from jaxtrain.experiments._specs import BUILT_IN, Spec, find, imported, specs_of
from jaxtrain.experiments._tasks import Task

# Digests by name, such as {"dataset sales.csv": "files 5a0c…", "model toys:Mean": "code 91be…"}.
Digests = dict[str, str]

CALL = "train function and keywords"
ADDED_CALL = "train function and keywords, as added"  # If a worker brought its own.
USUAL = "usual"
OUTPUT = "output"  # In place of the digest of a file that the task writes, such as a log.
CHANGED = "changed while the task ran"
INPUT = "input "  # Starts the name of a file or pattern in a folder that does not count whole.
_CODE = "code "
_IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")
_NO_DATA = ("/proc", "/sys", "/dev")


@dataclasses.dataclass(frozen=True)
class Instance:
    """An object that counts as code, though it can't be called: a head, say, or an optimiser."""

    value: Any


class Survey:
    """Takes the digests of tasks. Files are read at each call, and code only once."""

    def __init__(self) -> None:
        self._code: dict[int, tuple[Any, Code]] = {}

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
                    by_spec[key] = self._digests(role, self._of_spec(spec, role), files)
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
                note_run(code, before)

    def of_call(self, function: Callable | None, keywords: Mapping[str, Any]) -> Digests:
        """Return the digests of a train function, its keywords and the files that they name."""
        if function is None and not keywords:
            return {CALL: USUAL}
        parts = {name: self._of_code(value).fingerprint for name, value in keywords.items()}
        call = digest_of_data([function and self._of_code(function).fingerprint, parts])
        return {CALL: call} | self._digests("keyword", self._of_keywords(function, keywords), {})

    def paths(
        self, task: Task, function: Callable | None, keywords: Mapping[str, Any]
    ) -> dict[str, Path]:
        """Return the paths that a task's arguments and code name, which may be outputs."""
        sources = [
            (role, self._of_spec(spec, role))
            for role, spec in specs_of(task)
            if role != "dataset" or spec["class"] not in BUILT_IN[role]
        ]
        return {
            f"{role} {name}": source.path if isinstance(source, _InCode) else source
            for role, named in [*sources, ("keyword", self._of_keywords(function, keywords))]
            for name, source in named.items()
            if isinstance(source, Path | _InCode)
        }

    def _of_spec(self, spec: Spec, role: str) -> dict[str, Any]:
        sources = sources_of(spec, role)
        code = [x for x in sources.values() if callable(x) and not hasattr(x, "made_from")]
        code += [x.value for x in sources.values() if isinstance(x, Instance)]
        return self._named_by(code, spec.get("kwargs")) | sources

    def _of_keywords(
        self, function: Callable | None, keywords: Mapping[str, Any]
    ) -> dict[str, Any]:
        code = [x for x in (function, *keywords.values()) if callable(x)]
        return self._named_by(code, keywords) | paths_in(keywords)

    def _named_by(self, code: list[Any], arguments: Any) -> dict[str, Any]:
        """Return the paths in this code, and the user's code that it or its arguments name."""
        named: dict[str, Any] = {}
        for each in code:  # It grows.
            texts, folders, imports_by_name = self._of_code(each).texts
            named |= _paths_in_code(texts, folders)
            for text in paths_in([texts, arguments]):
                module = re.split("[.:]", text)[0]
                if _IMPORT_PATH.fullmatch(text) and text not in named and source_files(module):
                    with contextlib.suppress(InputError):
                        named[text] = imported(text)
                        code.append(named[text])
                elif imports_by_name and (files := source_files(module)):
                    # Importing it on a guess might run a script.
                    named[f"module {module}"] = [digest_of_files([file]) for file in files]
        return {f"name {text}": source for text, source in named.items()}

    def _digests(
        self, role: str, sources: Mapping[str, Any], files: dict[tuple[Path, ...], str | None]
    ) -> Digests:
        digests = {}
        for name, source in sources.items():
            if callable(source) or isinstance(source, Instance):
                code = source.value if isinstance(source, Instance) else source
                digests[f"{role} {name}"] = _CODE + self._of_code(code).fingerprint
                continue
            if isinstance(source, _InCode):
                if os.path.isdir(source.path):  # noqa: PTH112
                    continue
                source = source.path
            paths = paths_of(source)
            if paths is None:
                digests[f"{role} {name}"] = f"value {digest_of_data(source)}"
                continue
            if paths not in files:
                files[paths] = digest_of_files(paths)
            if files[paths] is not None:
                digests[f"{role} {name}"] = f"files {files[paths]}"
        return digests

    def _of_code(self, code: Any) -> Code:
        if id(code) not in self._code:  # Keeping the object keeps its id apart.
            self._code[id(code)] = code, code_of(code)
        return self._code[id(code)][1]


class _InCode(NamedTuple):
    """A text in code. Any word may be a folder's name by chance, so no folder counts whole."""

    path: Path


def _paths_in_code(texts: list[str], folders: list[Path]) -> dict[str, _InCode]:
    """Take each text for a path from the working folder, and for one from beside the code."""
    found = {}
    for text, path in paths_in(texts).items():
        if text.lstrip("/").startswith("*"):  # It is a pattern for some folder, and not this one.
            continue
        if any(map(path.is_relative_to, _NO_DATA)) or str(path) == tempfile.gettempdir():
            continue
        if not any(map(path.is_relative_to, folders)):
            found[f"path {text}"] = _InCode(path)
        for number, folder in enumerate(folders):
            # Named from the code's folder, which may differ from machine to machine.
            if (folder / path).is_relative_to(folder):
                name = (folder / path).relative_to(folder)
                found[f"path {name} beside code {number}"] = _InCode(folder / path)
    return found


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
    now = now | digests_of_inputs(x.removeprefix(INPUT) for x in recorded if x.startswith(INPUT))
    changed = [name for name in now if recorded.get(name) not in (now[name], OUTPUT)]
    if CALL in changed and now[CALL] == recorded.get(ADDED_CALL):
        changed.remove(CALL)
    return changed


def digests_of_inputs(paths: Iterable[str | Path]) -> Digests:
    found = {f"{INPUT}{path}": digest_of_files([Path(path)]) for path in paths}
    return {name: f"files {digest}" for name, digest in found.items() if digest}


def code_in(digests: Digests) -> Digests:
    return {name: digest for name, digest in digests.items() if digest.startswith(_CODE)}
