"""What a result was made with."""

import functools
import importlib.metadata
import platform
import subprocess
from pathlib import Path

from jaxtrain._version import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@functools.cache
def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"jaxtrain": __version__, "python": platform.python_version(), **libraries}


@functools.cache
def git_commit(folder: Path) -> str | None:
    """Return the commit that is checked out in `folder`, if it is in a repository."""
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
