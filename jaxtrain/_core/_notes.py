"""Telling the user what is going on. Of several processes, only the first does."""

import sys


def is_leader() -> bool:
    """Say whether this process prints, logs and writes. It does not start JAX to find out."""
    jax = sys.modules.get("jax")
    return jax is None or not jax.distributed.is_initialized() or jax.process_index() == 0


def note(line: str, enabled: bool = True) -> None:
    """Write a line on standard error."""
    if enabled and is_leader():
        print(line, file=sys.stderr, flush=True)
