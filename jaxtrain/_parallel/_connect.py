"""`jt.connect_hosts`: joining the processes that are to train one model."""

import atexit
import contextlib
import ipaddress
import os
import socket
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxtrain._base import LOG, InputError, check_count, is_leader
from jaxtrain._parallel._hosts import from_all_hosts, is_coordinator, leave

SECONDS_TO_NOTICE_A_DEATH = 30
_LOOPBACK = ("127.0.0.1", "localhost")


def connect_hosts(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    detect: bool = False,
    local_device_ids: int | Sequence[int] | None = None,
    coordinator_bind_address: str | None = None,
) -> None:
    """Join the processes that are to share every batch. Call this before any use of JAX.

    JAX's compilation cache is turned off, with a warning, unless all of them see the same folder.

    Args:
        coordinator: `HOST:PORT` of process 0.
        num_processes: How many there are.
        process_id: Which this one is, from 0.
        detect: Let JAX find out what is not given, on a TPU pod or under Slurm or Open MPI.
        local_device_ids: The GPUs of this process, counted among those that it can see. By default
            all, but just one when Slurm or Open MPI is detected.
        coordinator_bind_address: `HOST:PORT` on which process 0 listens. By default `coordinator`,
            or every address of the machine if that is not one of them or is detected.

    Examples:
        Each of two processes calls `jt.connect_hosts("HOST:PORT", 2, process_id)`. All three
        arguments are needed:

        >>> jt.connect_hosts(num_processes=2, process_id=0)
        Traceback (most recent call last):
        jaxtrain._base._errors.InputError: Give all of --coordinator HOST:PORT, ...
    """
    if not detect and None in (coordinator, num_processes, process_id):
        raise InputError(
            "Give all of --coordinator HOST:PORT, --num-processes and --process-id, or let JAX "
            "find them with --distributed (detect=True)."
        )
    host = _host_in(coordinator, "The coordinator")
    _host_in(coordinator_bind_address, "The coordinator's bind address")
    if num_processes is not None and process_id is not None:
        check_count("num_processes", num_processes)
        check_count("process_id", process_id, 0)
        if process_id >= num_processes:
            raise InputError(f"process_id counts from 0, so must be below {num_processes}.")
    device_ids = _as_device_ids(local_device_ids)
    if jax.distributed.is_initialized():  # As when a notebook's cell is run again.
        return
    from jaxtrain._parallel import _service

    if _service.has_jax_started():
        raise InputError("JAX has started already. Connect the hosts first, in a new process.")
    bind_address = coordinator_bind_address or _usual_bind_address(coordinator, process_id)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids=device_ids,
            cluster_detection_method=None if detect else "deactivate",
            coordinator_bind_address=bind_address,
            heartbeat_timeout_seconds=SECONDS_TO_NOTICE_A_DEATH,
        )
    except ValueError as error:
        raise InputError(f"JAX found no cluster ({error}) Give --coordinator instead.") from error
    if host in _LOOPBACK:
        _service.keep_collectives_on_loopback()
    _turn_off_unshared_cache()
    LOG.addFilter(lambda _: is_leader())
    atexit.register(lambda: hasattr(sys, "last_value") and not hasattr(sys, "ps1") and leave(1))


def _host_in(address: str | None, what: str) -> str | None:
    if address is None:
        return None
    host, _, port = str(address).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"{what} must be written HOST:PORT; got {address!r}.")
    return host.strip("[]")


def _as_device_ids(given: int | Sequence[int] | None) -> list[int] | None:
    if given is None:
        return None
    ids = list(given) if isinstance(given, Sequence) else [given]
    for each in ids:
        check_count("Each of local_device_ids", each, 0)
    if not ids or len(set(ids)) != len(ids):
        raise InputError(f"local_device_ids must list at least one GPU, each once; got {ids}.")
    return ids


def _usual_bind_address(coordinator: str | None, process_id: int | None) -> str | None:
    """With None, JAX reads JAX_COORDINATOR_BIND_ADDRESS, or else listens on every address."""
    host = _host_in(coordinator, "The coordinator")
    if host is None or os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return None
    if process_id not in (0, None) or _can_be_reached_at(host):
        return coordinator
    if process_id == 0:
        LOG.warning(
            "%s is not a network address of this machine, so the coordinator listens on all of "
            "them. Choose one with --coordinator-bind-address (coordinator_bind_address=).",
            host,
        )
    return None


def _can_be_reached_at(host: str) -> bool:
    """A Kubernetes service's name, or a cloud machine's public address, is not the machine's."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except OSError:
        return False
    for family, *_, address in found:
        # Debian gives a machine's own name the address 127.0.1.1, which no other host can reach.
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if is_loopback and host not in (*_LOOPBACK, address[0]):
            continue
        with contextlib.suppress(OSError), socket.socket(family) as trial:
            trial.bind(address)
            return True
    return False


def _turn_off_unshared_cache() -> None:
    """Only process 0 writes the cache. In a second run it would load what the others compile.

    GPUs share out the tuning of a program, so the others would wait for its part for ever.
    """
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_on = folder and jax.config.values["jax_enable_compilation_cache"]
    folders = from_all_hosts(str(folder) if is_on else "")
    if len(folders) == 1 or not any(folders):
        return
    if len(set(folders)) == 1 and ("://" in folders[0] or _is_shared(Path(folders[0]))):
        return
    jax.config.update("jax_enable_compilation_cache", False)
    if is_coordinator():
        LOG.warning(
            "The compilation cache is off, because the processes don't all see the same %s. Set "
            "JAX_COMPILATION_CACHE_DIR to a writable folder that they share, or to a bucket.",
            max(folders),
        )


def _is_shared(folder: Path) -> bool:
    """Say whether every process sees a file that the coordinator makes there."""
    name = f".jaxtrain-{uuid.uuid4().hex}"
    if is_coordinator():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
    probe = folder / from_all_hosts(name)[0]
    is_seen = from_all_hosts(os.access(probe, os.F_OK))
    if is_coordinator():
        with contextlib.suppress(OSError):
            probe.unlink()
    return all(is_seen)
