"""Checking tasks, and telling equal ones."""

import contextlib
import datetime
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxtrain._base import InputError, InputTypeError, JaxtrainError
from jaxtrain.experiments._own_parts import store_parts
from jaxtrain.experiments._specs import check_keys, check_spec, path_of

Task = dict[str, Any]

TASK_KEYS = ("model", "dataset", "reweighter", "record", "name", "priority")
_NAMES_A_CLASS = re.compile(r"(class|\bkwargs\.model(\.\d+)?)$")
_PASSWORD = re.compile(r"\w://[^/\s:@]*:[^/\s]+@|\w://\S*[?&]password=")


def check_tasks(tasks: Any) -> list[Task]:
    """Return one task or several as JSON data. Raises, naming the task and key, for a mistake."""
    if isinstance(tasks, Mapping):
        tasks = [tasks]
    if not isinstance(tasks, Iterable):
        raise InputTypeError(f"Give a task, a list of tasks or a file; got {tasks!r:.60}.")
    checked = []
    for number, task in enumerate(tasks, start=1):
        named = f" ({task['name']})" if isinstance(task, Mapping) and "name" in task else ""
        with located(f"Task {number}{named}"):
            checked.append(_check(as_data(task)))
    return checked


def _check(task: Any) -> Task:
    if not isinstance(task, dict):
        raise InputError(f"give a dict with a model and a dataset; got {task!r:.60}.")
    check_keys(task, TASK_KEYS, required=("model", "dataset"))
    checked = {key: x for key, x in task.items() if x not in (None, []) or key in TASK_KEYS[:2]}
    for role in ("model", "dataset", "reweighter"):
        if role in checked:
            with located(role):
                checked[role] = check_spec(checked[role], role)
    if "record" in checked:
        specs = task["record"] if isinstance(task["record"], list) else [task["record"]]
        checked["record"] = []
        for index, spec in enumerate(specs):
            with located(f"record.{index}"):
                checked["record"].append(check_spec(spec, "record"))
    check_priority(checked.get("priority", 0))
    return checked


def check_priority(priority: Any) -> None:
    if type(priority) is not int or abs(priority) >= 2**31:
        raise InputError(f"priority must be a whole number; got {priority!r}.")


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of an error's message."""
    try:
        yield
    except JaxtrainError as error:
        error.args = (f"{place}: {error}",)
        raise


def as_data(value: Any, key: str = "") -> Any:
    """Return a copy of `value` as JSON data. Classes become their import paths, and dates text."""
    if isinstance(value, Mapping):
        if odd := [name for name in value if not isinstance(name, str)]:
            raise InputError(f"{key or 'it'} has the key {odd[0]!r}. Put it in quotes.")
        has_parts = value.get("class") in ("forecaster", "recognizer")
        if has_parts and isinstance(value.get("kwargs"), Mapping):
            value = {**value, "kwargs": store_parts(value["kwargs"])}
        return {name: as_data(x, f"{key}.{name}".lstrip(".")) for name, x in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_data(item, f"{key}.{index}") for index, item in enumerate(value)]
    if isinstance(value, datetime.date | np.datetime64):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and _PASSWORD.search(value):
        raise InputError(
            f"{key} holds a password, which would be stored with the task. "
            "Let your class read it from the environment."
        )
    if value is None or isinstance(value, str | int | float):
        return value
    if path := _NAMES_A_CLASS.search(key) and path_of(value):
        return path
    raise InputTypeError(
        f"{key or 'it'} is a {type(value).__name__}, but a task holds only text, numbers, lists "
        "and dicts. Give a path to the data, or a class that can be imported."
    )


def identity(task: Task, *scope: str) -> str:
    """Return a digest that equal tasks share, whatever their names and priorities."""
    essence = {key: value for key, value in task.items() if key not in ("name", "priority")}
    same = json.loads(json.dumps(essence), parse_float=lambda x: _whole_if_so(float(x)))
    return hashlib.sha256(json.dumps([scope, same], sort_keys=True).encode()).hexdigest()[:16]


def name_of(task: Task) -> str:
    return str(task.get("name", task["model"]["class"].rpartition(":")[2]))


def _whole_if_so(number: float) -> float:
    return int(number) if number.is_integer() else number
