"""The messages between several processes that train one model.

Messages go through JAX's coordination service rather than the devices, so they compile nothing, and
a process may wait for another as long as that one lives. With one process they are plain calls.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
import safetensors.numpy

from jaxtrain._base import HostError, JaxtrainError, error_named, is_leader

_BYTES_AT_ONCE = 2**21
_MAIN = "jaxtrain"


def leave(status: int) -> NoReturn:
    """End a process that has failed, without JAX's five minutes of waiting for the others."""
    sys.stdout.flush()
    sys.stderr.flush()
    if is_coordinator():
        time.sleep(2)  # Others that have the same error can then still exit by themselves.
    os._exit(status)


def is_coordinator() -> bool:
    """Unlike `is_leader`, this does not start JAX. The two can differ on a TPU pod."""
    if not jax.distributed.is_initialized():
        return True
    from jaxtrain._parallel import _service

    return _service.process_id() == 0


def host_count() -> int:
    if not jax.distributed.is_initialized():
        return 1
    from jaxtrain._parallel import _service

    return _service.process_count()


def from_all_hosts(value: Any, channel: str = _MAIN) -> list[Any]:
    """Return every process's JSON data, in order. All must call this at the same point.

    A background thread needs a `channel` of its own.
    """
    if host_count() == 1:
        return [value]
    return [json.loads(x) for x in _exchange(json.dumps(value).encode(), channel)]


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


def _exchange(content: bytes, channel: str = _MAIN) -> list[bytes]:
    from jaxtrain._parallel import _service

    try:
        return _service.exchange(content, channel)
    except jax.errors.JaxRuntimeError as error:
        raise host_lost(error) from error


def host_lost(error: Exception) -> HostError:
    return HostError(
        f"Another process of this run has died, or can't be reached ({error!s:.200}). "
        "Start all of them again with --resume."
    )
