"""Pool workers under Slurm, and pools on network disks. Both are stand-ins."""

import os
import sqlite3
import time

import pytest
from toys import task

import jaxtrain as jt
from jaxtrain.experiments import PoolTrainer
from jaxtrain.experiments._pool import _disks, _slurm


@pytest.fixture
def squeue(tmp_path, monkeypatch):
    """Be in job 7. Returns a function that sets what `squeue` prints."""
    (program := tmp_path / "squeue").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)

    def answer(text):
        program.write_text(f"#!/bin/sh\nprintf '{text}'\n")
        _slurm._ask_for_end.cache_clear()

    answer("")
    return answer


@pytest.mark.parametrize(
    ("answer", "is_ending"),
    [
        ("7 0:40", True),
        ("7 1:40", False),
        ("7 1-00:00:30", False),
        ("8 0:10\\n7 2:00:00", False),
        ("7 UNLIMITED", False),
        ("", False),
    ],
)
def test_the_time_left_is_read_from_squeue(squeue, answer, is_ending):
    squeue(answer)
    assert _slurm.is_job_ending() == is_ending


def test_a_limit_that_was_raised_counts(squeue, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 30))
    assert _slurm.is_job_ending()
    squeue("7 30:00")
    assert not _slurm.is_job_ending()


def test_a_worker_hands_its_task_back_in_time_and_the_next_job_resumes_it(
    squeue, tmp_path, monkeypatch
):
    trainer, log = PoolTrainer("study", tmp_path, attempts=1, progress=False), tmp_path / "log"
    (recorder,) = trainer.add(task(fault="hang", times=1, log=log))
    monkeypatch.setattr(
        _slurm, "_ask_for_end", lambda *_: time.time() + (30 if log.exists() else 900)
    )
    trainer.worker()
    assert trainer.status()["waiting"] == 1
    with pytest.raises(jt.JaxtrainError, match="about to end, with 1 tasks unfinished"):
        trainer.train(task(fault="hang", times=1, log=log))

    monkeypatch.delenv("SLURM_JOB_ID")
    trainer.worker()
    assert (recorder.status, recorder.metrics["fits"]) == ("finished", 2)


@pytest.mark.parametrize(
    ("slurm", "share"),
    [
        ({"STEP_TASKS_PER_NODE": "4", "LOCALID": "2"}, "6"),
        ({"STEP_TASKS_PER_NODE": "4(x2),2", "NODEID": "2", "LOCALID": "1"}, "5,7"),
        ({"STEP_TASKS_PER_NODE": "8", "LOCALID": "5"}, "5"),
        ({"STEP_TASKS_PER_NODE": "2", "LOCALID": "1", "GPUS_PER_TASK": "4"}, "4,5,6,7"),
        ({}, "4,5,6,7"),
    ],
)
def test_a_worker_keeps_to_its_share_of_the_nodes_gpus(slurm, share, tmp_path, monkeypatch):
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    _slurm.take_share_of_gpus.cache_clear()
    trainer = PoolTrainer("study", tmp_path, progress=False)
    (recorder,) = trainer.add(task())
    trainer.worker()
    assert recorder.metrics["card"] == share


@pytest.mark.parametrize(("kind", "journal"), [("nfs4", "delete"), ("ext4", "wal")])
def test_a_sqlite_pool_on_a_network_disk_warns_and_has_no_write_ahead_log(
    kind, journal, tmp_path, monkeypatch, caplog
):
    root, mounts = tmp_path.resolve() / "home dir", tmp_path / "mounts"
    escaped = str(root).replace(" ", "\\040")
    mounts.write_text(f"server:/ / lustre rw 0 0\nserver:/home {escaped} {kind} rw 0 0\n")
    monkeypatch.setattr(_disks, "_MOUNTS", mounts)
    trainer = PoolTrainer("study", root, progress=False)
    assert trainer.train(task())[0].status == "finished"
    assert ("on a network disk (nfs4)" in caplog.text) == (kind == "nfs4")
    (file,) = root.rglob("*.sqlite")
    assert sqlite3.connect(file).execute("PRAGMA journal_mode").fetchone() == (journal,)
