"""Several processes that train one model: joining them, and the messages between them.

Messages go through JAX's coordination service rather than the devices, so they compile nothing, and
a process may wait for another as long as that one lives. With one process they are plain calls.
"""

import atexit
import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
import safetensors.numpy
from jax._src import distributed, xla_bridge

from jaxtrain._base import (
    LOG,
    HostError,
    InputError,
    JaxtrainError,
    check_count,
    error_named,
    is_leader,
)

SECONDS_TO_NOTICE_A_DEATH = 30
_PATIENCE_MS = 24 * 3600 * 1000
_BYTES_AT_ONCE = 2**21
_ROUNDS = itertools.count()


def connect_hosts(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    detect: bool = False,
) -> None:
    """Join the processes that are to share every batch. Call this before any use of JAX.

    Args:
        coordinator: `HOST:PORT` of process 0, which listens on that address alone.
        num_processes: How many there are.
        process_id: Which this one is, from 0.
        detect: Let JAX find out what is not given, on a TPU pod or under Slurm or Open MPI.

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
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"The coordinator must be written HOST:PORT; got {coordinator!r}.")
    if num_processes is not None and process_id is not None:
        check_count("num_processes", num_processes)
        check_count("process_id", process_id, 0)
        if process_id >= num_processes:
            raise InputError(f"process_id counts from 0, so must be below {num_processes}.")
    if _client() is not None:  # As when a notebook's cell is run again.
        return
    if xla_bridge.backends_are_initialized():
        raise InputError("JAX has started already. Connect the hosts first, in a new process.")
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method=None if detect else "deactivate",
            coordinator_bind_address=coordinator,
            heartbeat_timeout_seconds=SECONDS_TO_NOTICE_A_DEATH,
        )
    except ValueError as error:
        raise InputError(f"JAX found no cluster ({error}) Give --coordinator instead.") from error
    if host in ("127.0.0.1", "localhost"):
        _keep_collectives_on_loopback()
    LOG.addFilter(lambda _: is_leader())
    atexit.register(lambda: hasattr(sys, "last_value") and not hasattr(sys, "ps1") and leave(1))


def _keep_collectives_on_loopback() -> None:
    """Gloo would listen on whatever address the machine's name has."""
    gloo = xla_bridge._jax.make_gloo_tcp_collectives(_client(), hostname="127.0.0.1")
    make = functools.partial(xla_bridge.make_cpu_client, gloo)
    xla_bridge.register_backend_factory("cpu", make, priority=0, fail_quietly=False)


def leave(status: int) -> NoReturn:
    """End a process that has failed, without JAX's five minutes of waiting for the others."""
    sys.stdout.flush()
    sys.stderr.flush()
    if is_coordinator():
        time.sleep(2)  # Others that have the same error can then still exit by themselves.
    os._exit(status)


def is_coordinator() -> bool:
    """Unlike `is_leader`, this does not start JAX. The two can differ on a TPU pod."""
    return distributed.global_state.process_id == 0


def host_count() -> int:
    return distributed.global_state.num_processes if _client() else 1


def from_all_hosts(value: Any) -> list[Any]:
    """Return every process's JSON data, in order. All must call this at the same point."""
    if host_count() == 1:
        return [value]
    return [json.loads(x) for x in _exchange(json.dumps(value).encode())]


def on_leader(action: Callable[[], Any]) -> Any:
    """Call `action` in process 0 alone. All return its JSON data, or raise its error."""
    if host_count() == 1:
        return action()
    try:
        result = action() if is_leader() else None
    except JaxtrainError as error:
        from_all_hosts({"error": type(error).__name__, "message": str(error)})
        raise
    (answer,) = filter(None, from_all_hosts({"result": result} if is_leader() else None))
    if "error" in answer:
        raise error_named(answer["error"])(answer["message"])
    return answer["result"]


def wait_for_all_hosts() -> None:
    from_all_hosts(None)


def from_leader(data: Any, arrays: dict[str, np.ndarray]) -> tuple[Any, dict[str, np.ndarray]]:
    """Give every process the JSON data and the arrays of process 0, whatever their size."""
    if host_count() == 1:
        return data, arrays
    layout = {name: (x.dtype.name, x.shape) for name, x in arrays.items()}
    raw = {name: np.frombuffer(x.tobytes(), np.uint8) for name, x in arrays.items()}
    raw[""] = np.frombuffer(json.dumps([data, layout]).encode(), np.uint8)
    content = safetensors.numpy.save(raw) if is_leader() else b""
    starts = range(0, on_leader(lambda: len(content)), _BYTES_AT_ONCE)
    parts = (b"".join(_exchange(content[at : at + _BYTES_AT_ONCE])) for at in starts)
    raw = safetensors.numpy.load(b"".join(parts))
    data, layout = json.loads(raw[""].tobytes())
    return data, {name: raw[name].view(kind).reshape(size) for name, (kind, size) in layout.items()}


class HostSync:
    """Chooses the calls after which all processes compare notes: about one a second.

    They must stop and save at the same step, so it counts calls rather than reading a clock.
    """

    def __init__(self) -> None:
        self._calls, self._calls_apart, self._last = 0, 1, time.monotonic()

    def is_due(self) -> bool:
        """Count a call. For a single process, every one is due."""
        self._calls += 1
        return host_count() == 1 or self._calls >= self._calls_apart

    def make_due(self) -> None:
        self._calls_apart = 1

    def exchange(self, value: Any) -> list[Any]:
        """Return every process's value, and settle when the next time is due."""
        pace = self._calls / max(time.monotonic() - self._last, 1e-6)
        values, paces = zip(*from_all_hosts((value, pace)), strict=True)
        self._calls_apart = int(min(min(paces), 2 * self._calls)) or 1
        self._calls, self._last = 0, time.monotonic()
        return list(values)


def _exchange(content: bytes) -> list[bytes]:
    client, number, me = _client(), next(_ROUNDS), distributed.global_state.process_id
    try:
        client.key_value_set_bytes(f"jaxtrain/{number}/{me:06}", b"." + content)
        client.wait_at_barrier(f"jaxtrain/{number}", _PATIENCE_MS)
        found = sorted(client.key_value_dir_get_bytes(f"jaxtrain/{number}/"))
        # Everyone has passed this round's barrier, and so has read the last round.
        client.key_value_delete(f"jaxtrain/{number - 1}/{me:06}")
    except jax.errors.JaxRuntimeError as error:
        raise host_lost(error) from error
    return [value[1:] for _, value in found]


def host_lost(error: Exception) -> HostError:
    return HostError(
        f"Another process of this run has died, or can't be reached ({error!s:.200}). "
        "Start all of them again with --resume."
    )


def _client() -> Any:
    return distributed.global_state.client
