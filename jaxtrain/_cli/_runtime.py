"""Settings of JAX that must be made before its first computation."""

import contextlib
import importlib.util
import os
import sys

import jax

from jaxtrain._core._devices import usable_cores
from jaxtrain._core._errors import check_count
from jaxtrain._core._hosts import gather, host_count, is_coordinator
from jaxtrain._core._notes import is_leader
from jaxtrain._core._run_folder import RunFolder

_MOST_DEVICES_TO_PREDICT_ON = 8


def set_up_cpu(
    *,
    devices: int | None = None,
    threads: int | None = None,
    resuming: str | None = None,
    most_by_default: int = 1,
) -> None:
    """Choose how many devices the CPU is split into, unless the environment or a caller has.

    Args:
        devices: What the user asked for.
        threads: A limit on the threads that compute.
        resuming: A run folder, whose recorded number of devices is then the default.
        most_by_default: Otherwise each core is a device, up to this many.
    """
    if threads is not None:
        os.environ["PJRT_NPROC"] = os.environ["NPROC"] = str(threads)
    if devices is not None:
        check_count("devices", devices)
    elif resuming is not None:
        own = RunFolder(resuming).recorded_devices() if is_coordinator() else None
        recorded = gather(own)[0] or 0
        devices = -(-recorded // host_count())
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and "host_platform_device_count" not in flags:
        # JAX refuses once it has started, as when another program calls the command line.
        with contextlib.suppress(RuntimeError):
            count = devices or min(threads or usable_cores(), most_by_default)
            jax.config.update("jax_num_cpu_devices", count)
            # Devices that fill the cores only hinder each other by also sharing out their work.
            if count >= (threads or usable_cores()) and not has_accelerator():
                os.environ["PJRT_NPROC"] = "1"
    if host_count() > 1:
        _keep_output_for_results()


def set_up_cpu_to_predict() -> None:
    """With no gradients to add up, a device a core is the quicker way for every network."""
    set_up_cpu(most_by_default=_MOST_DEVICES_TO_PREDICT_ON)


def has_accelerator() -> bool:
    """Say whether JAX could find one, without starting it."""
    return any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))


def _keep_output_for_results() -> None:
    """Gloo reports on standard output, where only process 0's results belong."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if is_leader():
        sys.stdout = os.fdopen(results, "w", encoding="utf-8", errors="surrogateescape")
