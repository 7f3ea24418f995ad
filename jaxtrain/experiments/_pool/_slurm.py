"""A worker inside a Slurm job: its share of the node's GPUs, and the job's time limit."""

import contextlib
import functools
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from jaxtrain._base import Abandoned
from jaxtrain.experiments._pool._lease import raise_in_thread

SECONDS_TO_SPARE = 60
_SECONDS_BETWEEN_CHECKS = 1.0
_SECONDS_BETWEEN_QUERIES = 30
_SET_WHEN_SLURM_BINDS_GPUS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")


class OutOfTime(Abandoned):
    """The job is about to end, so its task must go back to the pool."""


@functools.cache  # A second call would divide the share again.
def take_share_of_gpus() -> None:
    """Unless told to bind them, `srun` shows every task all of its node's GPUs.

    Each would claim most of the memory of every one. JAX must not have started.
    """
    gpus, tasks = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","), _tasks_on_this_node()
    is_bound = any(map(os.environ.get, _SET_WHEN_SLURM_BINDS_GPUS))
    is_bound |= "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    if tasks > 1 and len(gpus) > 1 and not is_bound:
        first = int(os.environ.get("SLURM_LOCALID", 0)) % len(gpus)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first::tasks])


def _tasks_on_this_node() -> int:
    """Slurm writes `2(x3),1` for two tasks on each of three nodes, and one on a fourth."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = int(os.environ.get("SLURM_NODEID", 0))
    return counts[node] if node < len(counts) else 1


def is_job_ending() -> bool:
    """Say whether this is a Slurm job with under a minute left."""
    job, now = os.environ.get("SLURM_JOB_ID"), time.time()
    if not job:
        return False
    planned = os.environ.get("SLURM_JOB_END_TIME", "")  # Older releases don't set it.
    end = float(planned) if planned.isdecimal() else None
    if end is None or end - now < SECONDS_TO_SPARE:  # The limit may since have been raised.
        end = _ask_for_end(job, now // _SECONDS_BETWEEN_QUERIES) or end or math.inf
    return 0 < end - now < SECONDS_TO_SPARE


@functools.lru_cache(maxsize=1)
def _ask_for_end(job: str, period: float) -> float | None:
    """Return when the job ends, or None if Slurm does not say. It is asked once a `period`."""
    command = ["squeue", "--noheader", "--jobs", job, "--format", "%A %L"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    # The id of one job of an array also stands for all the others.
    left = next((x[-1] for x in map(str.split, answer.splitlines()) if x[:1] == [job]), "")
    if left == "UNLIMITED":
        return math.inf
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return time.time() + ((days * 24 + hours) * 60 + minutes) * 60 + seconds


@contextlib.contextmanager
def stopping_in_time() -> Iterator[None]:
    """Raise `OutOfTime` in the calling thread shortly before the job ends.

    The main thread gets it by way of SIGTERM, so `fit` saves first. Another thread, such as a Dask
    worker's, loses what it did since its last checkpoint.
    """
    if not os.environ.get("SLURM_JOB_ID"):
        yield
        return
    caller, lock = threading.current_thread(), threading.Lock()
    is_main = caller is threading.main_thread()
    over, is_late = threading.Event(), threading.Event()

    def on_sigterm(number: int, frame: Any) -> None:
        if is_late.is_set():
            raise OutOfTime
        if callable(previous):
            previous(number, frame)
        elif previous != signal.SIG_IGN:  # Slurm preempts a job in this way too.
            sys.exit(128 + number)

    def watch() -> None:
        while not is_job_ending():
            if over.wait(_SECONDS_BETWEEN_CHECKS):
                return
        with lock:
            if not over.is_set():
                is_late.set()
                if is_main:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                else:
                    raise_in_thread(caller, OutOfTime)

    previous = signal.signal(signal.SIGTERM, on_sigterm) if is_main else None
    try:
        threading.Thread(target=watch, name="jaxtrain-time-limit", daemon=True).start()
        yield
    finally:
        try:
            with lock:
                over.set()
        finally:
            if is_main:
                signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
