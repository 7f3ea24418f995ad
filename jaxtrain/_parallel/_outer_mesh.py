"""Working under `jax.set_mesh`, which claims every program and new array for its own mesh.

Notebooks set one for good, since Flax needs it to build an annotated module. jaxtrain's programs
name their own devices, so it sets that mesh aside, and brings it back for the user's callbacks.
"""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import Mesh

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SET_ASIDE: ContextVar[Mesh | None] = ContextVar("set_aside", default=None)


def without_outer_mesh(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Result:
        if jax.sharding.get_abstract_mesh().empty or is_tracing():
            return function(*arguments, **keywords)
        token = _SET_ASIDE.set(jax.sharding.get_mesh())
        try:
            with jax.set_mesh(None):
                return function(*arguments, **keywords)
        finally:
            _SET_ASIDE.reset(token)

    return run


def outer_mesh() -> Mesh | None:
    """Return the mesh that has been set aside."""
    return _SET_ASIDE.get()


def with_outer_mesh() -> contextlib.AbstractContextManager:
    mesh = outer_mesh()
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def is_tracing() -> bool:
    """Say whether this runs inside a user's own `jit`, whose mesh can't be changed."""
    return isinstance(jax.lax.iota(int, 0), jax.core.Tracer)
