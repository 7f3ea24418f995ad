"""The words that the pool stores: a task's states, and what is to be called for it."""

import json
from typing import Any

from jaxtrain._base import JaxtrainError
from jaxtrain.experiments._running import Work
from jaxtrain.experiments._specs import imported, path_of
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
    return row.end_call if phase == "part_done" else row.train_call


def work_from(stored: str) -> Work:
    call = json.loads(stored)
    if call["function"] is None:
        return Work(None, call["keywords"])
    # Imported only when called, so that a failure counts as the task's.
    return Work(lambda *given, **more: imported(call["function"])(*given, **more), call["keywords"])
