"""A kill at any write leaves a run that serves and resumes.

A kill leaves the files as they are at that moment. So a training runs once, and its folder is
copied before each change to it. JAXTRAIN_EVERY_KILL=1 tries all the copies, and not a sample.
"""

import contextlib
import os
import random
import re
import shutil
import sys
import threading

import pytest
from laws.commands import TRAININGS, jaxtrain, succeed

import jaxtrain as jt
from jaxtrain._run import _writer
from jaxtrain.data import checksum

CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link"}
SERVED, RESUMED = 10, 3  # The sizes of the samples.
_watchers = []


def _audit(event, arguments):
    if _watchers and (event in CHANGES or (event == "open" and arguments[2] & os.O_ACCMODE)):
        _watchers[0]()


sys.addaudithook(_audit)  # It can't be removed again, so it waits for a watcher.


def outline(folder):
    """What tells two moments apart. The files inside one checkpoint don't."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    inside = re.compile(r"((state|epochs|frozen)/[^/]+/).*")
    shown = {re.sub(r"\d{10,}", "", inside.sub(r"\1", name)) for name in names}
    records = (*folder.rglob("run.json"), *folder.rglob("history.jsonl"))
    return frozenset(shown), *(file.read_bytes() for file in sorted(records))


@contextlib.contextmanager
def copies_before_each_write(folder, into):
    copies, lock, copying = {}, threading.Lock(), threading.local()

    def copy():
        if getattr(copying, "now", False):
            return
        with lock, contextlib.suppress(OSError):  # Orbax's threads may rename a file meanwhile.
            copying.now = True
            try:
                if folder.exists() and (moment := outline(folder)) not in copies:
                    target = into / str(len(copies))
                    shutil.rmtree(target, ignore_errors=True)
                    shutil.copytree(folder, target)
                    if outline(folder) == moment:
                        copies[moment] = target
            finally:
                copying.now = False

    _watchers.append(copy)
    try:
        yield copies.values()
    finally:
        _watchers.clear()


def parameters(run):
    return [checksum(own._variables) for own in (run, *run.members)]


def sample(items, count):
    """Return one item from each of `count` stretches."""
    if os.environ.get("JAXTRAIN_EVERY_KILL") or len(items) <= count:
        return items
    rng, edges = random.Random(0), [len(items) * n // count for n in range(count + 1)]
    return [rng.choice(items[edges[n] : edges[n + 1]]) for n in range(count)]


@pytest.mark.parametrize("name", TRAININGS)
def test_a_killed_training_serves_and_resumes(name, workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "SECONDS_BETWEEN_SAVES", 0)
    training, work = TRAININGS[name], shutil.copytree(workspace, tmp_path / "work")
    run, serve = work / training.folder, training.serve.format(training.folder)
    train = f"{training.line} --out {training.folder}"

    def results():
        return succeed(serve, work), parameters(jt.load_run(run))

    old = results() if run.exists() else None
    old_info = (run / "run.json").read_bytes() if old else None
    with copies_before_each_write(run, tmp_path / "kills") as copies:
        succeed(f"{train} --overwrite", work)
    new, kills = results(), list(copies)
    assert new != old and len(kills) > 10

    def put_back(kill):
        shutil.rmtree(run)
        shutil.copytree(kill, run)

    for kill in sample(kills, SERVED):
        put_back(kill)
        if old is not None:
            assert results() in (old, new), kill
        else:  # Without a model there is an error, and one that is half trained says so.
            served = jaxtrain(serve, work)
            assert served.status == 2 or "finished" in served.err or results() == new, kill

    for kill in sample(kills, RESUMED):
        put_back(kill)
        info, aside = run / "run.json", run / "checkpoints/replaced/run.json"
        has_begun = aside.exists() or not info.exists() or info.read_bytes() != old_info
        resumed = jaxtrain(f"{train} {'--resume' if has_begun else '--overwrite'}", work)
        assert resumed.status == 0, (kill, resumed.err)
        assert results() == new, kill
        assert not aside.exists()
