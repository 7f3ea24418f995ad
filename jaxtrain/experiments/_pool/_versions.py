"""Choosing a task's recorder. One whose result is stale gets another: ID, ID-2, ID-3 and so on."""

import collections
import contextlib
import json
import sys
from typing import TYPE_CHECKING

from jaxtrain._base import InputError, MissingFileError, some
from jaxtrain._migrations import migrate_task
from jaxtrain.experiments._experiment import REPLACED_BY, Experiment
from jaxtrain.experiments._made_from import CALL, Digests, changes
from jaxtrain.experiments._pool._states import call_of
from jaxtrain.experiments._recorder import Recorder
from jaxtrain.experiments._tasks import Task, identity

if TYPE_CHECKING:
    from jaxtrain.experiments._pool._table import Pool


class Versions:
    """The recorders of an experiment, by the id that their task has in a pool."""

    def __init__(self, experiment: Experiment, pool: "Pool") -> None:
        self._experiment, self._pool = experiment, pool
        self._folders = collections.defaultdict(list)
        for folder in experiment.path.glob("[!.]*"):
            self._folders[folder.name.partition("-")[0]].append(folder.name)
        # An id is made from a task's text, so a migration that changes the text changes the id.
        self._stored_ids = {
            identity(migrate_task(json.loads(row.task)), pool.name, experiment.name): row.id
            for row in pool.naming_jaxtrain(experiment.name)
        }

    def id_of(self, task: Task) -> str:
        """Return the id of the task's first recorder."""
        id = identity(task, self._pool.name, self._experiment.name)
        return self._stored_ids.get(id, id).partition("-")[0]

    def has(self, id: str) -> bool:
        return id in self._folders

    def choose(self, id: str, now: Digests, call: str) -> str:
        """Return the id of the recorder whose result is or will be made from `now`.

        Args:
            id: That of the task's first recorder.
            now: What the task would be made from.
            call: The train function and keywords, as the pool stores them.
        """
        recorders = []
        for name in sorted(self._folders[id], key=_number):
            with contextlib.suppress(MissingFileError):
                recorders.append(self._experiment.recorder(name))
        finished = [x for x in recorders if x.status == "finished"]
        current = [x for x in finished if self._is_current(x, now, call)]
        # One that is not running takes its digests anew when it starts.
        current += [x for x in recorders if x.status == "running" and not is_stale(x, now)]
        current += [x for x in recorders if x.status in ("scheduled", "failed")]
        chosen = current[0].id if current else f"{id}-{max(map(_number, self._folders[id])) + 1}"
        for recorder in finished:
            successor = None if recorder.id == chosen else chosen
            if recorder.tags.get(REPLACED_BY) != successor:
                recorder.set_tags({REPLACED_BY: successor})
        return chosen

    def _is_current(self, recorder: Recorder, now: Digests, call: str) -> bool:
        if not recorder.made_from and recorder._is_trusted:
            rows = self._pool.rows([recorder.id])
            if CALL in now and any(call_of(row, row.phase) != call for row in rows):
                return False
            recorder._write("made_from", now)  # So that any later change is noticed.
        return not changes(recorder.made_from, now) and recorder._has_all_results()


def is_stale(recorder: Recorder, now: Digests) -> bool:
    """Say whether a recorder's last attempt is known to have been made from something else."""
    recorded = recorder.made_from
    return bool(recorded and changes(recorded, now))


def check_made_from(recorders: list[Recorder], expected: list[Digests], advice: str) -> None:
    """Raise if a finished task was not fitted with what this process expected."""
    for recorder, digests in zip(recorders, expected, strict=True):
        changed = [name for name in changes(recorder.made_from, digests) if name in digests]
        is_known = recorder.status == "finished" and recorder.made_from
        if is_known and changed and _same_python(recorder):
            raise InputError(
                f"{recorder.name} ({recorder.path}) was not fitted with this call's "
                f"{some(changed)}. {advice}"
            )


def _same_python(recorder: Recorder) -> bool:
    """Each minor version of Python has its own fingerprints of code."""
    theirs = recorder.tags.get("versions", {}).get("python", "")
    return theirs.startswith(f"{sys.version_info.major}.{sys.version_info.minor}.")


def _number(name: str) -> int:
    suffix = name.partition("-")[2]
    return int(suffix) if suffix.isdecimal() else 1
