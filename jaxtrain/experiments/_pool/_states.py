"""The words that the pool stores: a task's states, and what is to be called for it."""

import json
from typing import Any

from jaxtrain._base import JaxtrainError
from jaxtrain._migrations import migrate_path
from jaxtrain.experiments._running import Work
from jaxtrain.experiments._specs import path_of
from jaxtrain.experiments._tasks import as_data

STATES = ("waiting", "running", "part_done", "done", "failed")
PHASES = ("waiting", "part_done")  # The states from which a task can be claimed.
UNFINISHED = (*PHASES, "running")
LOCAL = "local"


def stored_call(work: Work) -> str:
    """Return JSON from which any worker can do `work`, or else `LOCAL`."""
    path = work.function and path_of(work.function)
    if work.function and (not path or path.startswith("__main__:")):
        return LOCAL
    try:
        if as_data(work.keywords) != work.keywords:
            return LOCAL
    except JaxtrainError:
        return LOCAL
    return json.dumps({"function": path, "keywords": as_data(work.keywords)})


def call_of(row: Any, phase: str) -> str:
    stored = row.end_call if phase == "part_done" else row.train_call
    if stored == LOCAL:
        return stored
    call = json.loads(stored)
    return json.dumps(call | {"function": call["function"] and migrate_path(call["function"])})


def work_from(stored: str) -> Work:
    return Work(**json.loads(stored))
