"""Settings of JAX that must be made before its first computation."""

import contextlib
import os
import sys

import jax

from jaxtrain._base import check_limit, is_leader, usable_cores
from jaxtrain._cli._output import guard_standard_output
from jaxtrain._cli._process import has_accelerator
from jaxtrain._cli._programs import follow_threads
from jaxtrain._parallel import from_all_hosts, host_count, is_coordinator
from jaxtrain._run import RunFolder

_MOST_DEVICES_TO_PREDICT_ON = _MOST_DEVICES_TO_SHARD_OVER = 8
_MOST_DEVICES_OR_THREADS = 1024


def set_up_cpu(
    *,
    devices: int | None = None,
    threads: int | None = None,
    resuming: str | None = None,
    most_by_default: int = 1,
    one_thread: bool = False,
    shard: bool = False,
) -> None:
    """Choose how many devices the CPU is split into, unless the environment or a caller has.

    Args:
        devices: What the user asked for.
        threads: A limit on the threads that compute.
        resuming: A run folder, whose recorded number of devices is then the default.
        most_by_default: Otherwise each core is a device, up to this many over all hosts.
        one_thread: The step is too small to gain from more.
        shard: The network is to be split, so the default is several devices.
    """
    set_by_user = "PJRT_NPROC" in os.environ
    if threads is not None:
        check_limit("threads", threads, _MOST_DEVICES_OR_THREADS)
        os.environ["PJRT_NPROC"] = os.environ["NPROC"] = str(threads)
    if devices is not None:
        check_limit("devices", devices, _MOST_DEVICES_OR_THREADS)
    elif resuming is not None:
        own = RunFolder(resuming).recorded_devices() if is_coordinator() else None
        recorded = from_all_hosts(own)[0] or 0
        devices = None if shard and recorded == 1 else -(-recorded // host_count())
    if shard:
        most_by_default = max(most_by_default, _MOST_DEVICES_TO_SHARD_OVER)
    cores, flags = threads or usable_cores(), os.environ.get("XLA_FLAGS", "")
    usual = min(from_all_hosts(min(cores, -(-most_by_default // host_count()))))
    if jax.config.values["jax_num_cpu_devices"] < 0 and "host_platform_device_count" not in flags:
        # JAX refuses once it has started, as when another program calls the command line.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", devices or usual)
            # Devices that fill the cores only hinder each other by also sharing out their work.
            one_thread |= (devices or usual) >= cores
    if one_thread and not has_accelerator() and not set_by_user:
        os.environ["PJRT_NPROC"] = "1"
    follow_threads()
    if host_count() > 1:
        _keep_output_for_results()


def set_up_cpu_to_predict() -> None:
    """With no gradients to add up, a device a core is the quicker way for every network."""
    set_up_cpu(most_by_default=_MOST_DEVICES_TO_PREDICT_ON)


def _keep_output_for_results() -> None:
    """Gloo reports on standard output, where only process 0's results belong."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if is_leader():
        guard_standard_output(results)
