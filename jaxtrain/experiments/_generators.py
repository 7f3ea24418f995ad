"""Making many tasks from one."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxtrain._base import InputError, check_count, some, suggest
from jaxtrain.experiments._tasks import TASK_KEYS, Task, as_data

MOST_TASKS = 100_000


def grid(tasks: Any, values: Mapping[str, Iterable[Any]]) -> list[Task]:
    """Return a copy of each task for every combination of values. The last key varies fastest.

    Args:
        tasks: One task or a list.
        values: Lists by dotted key, such as `{"model.kwargs.lr": [1e-3, 1e-2]}`.

    Examples:
        >>> task = {"model": "forecaster", "dataset": "series"}
        >>> values = {"model.kwargs.horizon": [4, 8], "model.kwargs.lr": [0.1, 0.01]}
        >>> for each in jt.experiments.grid(task, values):
        ...     print(each["model"]["kwargs"])
        {'horizon': 4, 'lr': 0.1}
        {'horizon': 4, 'lr': 0.01}
        {'horizon': 8, 'lr': 0.1}
        {'horizon': 8, 'lr': 0.01}
    """
    if not isinstance(values, Mapping):
        raise InputError(f"A grid must map dotted keys to lists; got {values!r:.60}.")
    axes = [_axis(key, options) for key, options in values.items()]
    tasks, made = as_list(tasks), []
    if (count := len(tasks) * math.prod(map(len, axes))) > MOST_TASKS:
        raise InputError(
            f"The grid over {some(values)} makes {count:,} tasks or more, and the limit is "
            f"{MOST_TASKS:,}. Give fewer values or seeds."
        )
    for task, combination in itertools.product(tasks, itertools.product(*axes)):
        made.append(copy.deepcopy(task))
        for key, value in zip(values, combination, strict=True):
            put(made[-1], str(key), copy.deepcopy(value))
        made[-1] = as_data(made[-1])
    return made


def seeds(tasks: Any, values: int | Iterable[int], key: str = "model.kwargs.seed") -> list[Task]:
    """Return a copy of each task for each seed.

    Args:
        tasks: One task or a list.
        values: The seeds, or how many to count from 0.
        key: The dotted key that takes the seed.

    Examples:
        >>> task = {"model": "forecaster", "dataset": "series"}
        >>> [each["model"]["kwargs"] for each in jt.experiments.seeds(task, 3)]
        [{'seed': 0}, {'seed': 1}, {'seed': 2}]
    """
    if not isinstance(values, Iterable):
        check_count("seeds", values)
        values = range(values)
    return grid(tasks, {key: values})


def as_list(tasks: Any) -> list[Task]:
    return as_data([tasks] if isinstance(tasks, Mapping) else list(tasks))


def put(task: Task, key: str, value: Any) -> None:
    """Set a dotted key. Only within a spec's `kwargs` may it be new."""
    parts = key.split(".")
    node: Any = task
    for depth, part in enumerate(parts):
        is_last, is_free = depth == len(parts) - 1, "kwargs" in parts[: depth + 1]
        place: Any = part
        if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            place = int(part)
        elif not isinstance(node, dict) or not (
            part in node or is_free or (is_last and not depth and part in TASK_KEYS)
        ):
            known = [*node, *["kwargs"] * ("class" in node)] if isinstance(node, dict) else []
            raise InputError(
                f"The key {key!r} leads nowhere: {'.'.join(parts[:depth]) or 'the task'} has no "
                f"{part!r}.{suggest(part, known)} Write keys such as model.kwargs.lr."
            )
        if is_last:
            node[place] = value
            return
        child = node.get(place) if isinstance(node, dict) else node[place]
        if isinstance(child, str) and not is_free:
            child = {"class": child}
        node[place] = {} if child is None else child
        node = node[place]


def _axis(key: str, options: Any) -> list[Any]:
    is_list = isinstance(options, Iterable) and not isinstance(options, str | Mapping)
    if not is_list or not (listed := list(itertools.islice(options, MOST_TASKS + 1))):
        raise InputError(f"The grid's {key!r} needs a list of values; got {options!r:.60}.")
    return listed
