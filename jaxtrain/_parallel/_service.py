"""JAX's coordination service, which has no public interface.

This is the only file that uses `jax._src`, and only a run on many hosts imports it. So a release of
JAX that moves these names can't break training on one host.
"""

import collections
import functools
import itertools

from jax._src import distributed, xla_bridge

_PATIENCE_MS = 24 * 3600 * 1000
_ROUNDS: dict[str, itertools.count] = collections.defaultdict(itertools.count)  # By channel.


def has_jax_started() -> bool:
    return xla_bridge.backends_are_initialized()


def process_id() -> int:
    return distributed.global_state.process_id


def process_count() -> int:
    return distributed.global_state.num_processes


def exchange(content: bytes, channel: str) -> list[bytes]:
    """Return every process's bytes, in order."""
    client, number, me = distributed.global_state.client, next(_ROUNDS[channel]), process_id()
    assert client is not None
    client.key_value_set_bytes(f"{channel}/{number}/{me:06}", b"." + content)
    client.wait_at_barrier(f"{channel}/{number}", _PATIENCE_MS)
    found = sorted(client.key_value_dir_get_bytes(f"{channel}/{number}/"))
    # Everyone has passed this round's barrier, and so has read the last round.
    client.key_value_delete(f"{channel}/{number - 1}/{me:06}")
    return [value[1:] for _, value in found]


def keep_collectives_on_loopback() -> None:
    """Gloo would listen on whatever address the machine's name has."""
    client = distributed.global_state.client
    assert client is not None
    gloo = xla_bridge._jax.make_gloo_tcp_collectives(client, hostname="127.0.0.1")
    make = functools.partial(xla_bridge.make_cpu_client, gloo)
    xla_bridge.register_backend_factory("cpu", make, priority=0, fail_quietly=False)
