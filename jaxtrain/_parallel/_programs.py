"""Compiling a program quickly, and only once in a process.

JAX knows a compiled program by the Python function that it came from, and every run makes new
functions. Here a program is known by what it computes, so a further run of the same shapes traces
its step again but compiles nothing.
"""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from jaxtrain._sameness import program_digest

_MOST_PROGRAMS = 64  # A recogniser takes about 20.
_RECENT: dict[Hashable, "_Kept"] = {}  # The one that was used longest ago is first.
_LOCK = threading.Lock()
# A kept program reaches its function through this, so that it holds on to no model and no data.
_FUNCTION: contextvars.ContextVar[Callable] = contextvars.ContextVar("function")
_IS_SHORT = contextvars.ContextVar("is_short", default=False)

Transform = Callable[..., Callable]
"""`transform(function, arguments, donated)` applies `jit` or `pmap` to a function of leaves."""


class Program:
    """A function under `jit` or `pmap`, which shares its compiled code with any that is equal.

    With `donate`, it may write over its first argument.
    """

    def __init__(self, function: Callable, transform: Transform, *, donate: bool = False) -> None:
        self._function, self._transform, self._donate = function, transform, donate
        self._by_shapes: dict[Hashable, Callable] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        is_traced = any(isinstance(x, jax.core.Tracer) for x in leaves)
        shapes = is_traced, _IS_SHORT.get(), tree, *map(jax.typeof, leaves)
        if shapes not in self._by_shapes:
            # A `pmap` across processes must be called directly, or it sums within each one.
            may_share = jax.process_count() == 1 and not is_traced
            self._by_shapes[shapes] = self._for_shapes_of(arguments, may_share=may_share)
        return self._by_shapes[shapes](leaves)

    def _for_shapes_of(self, arguments: tuple, *, may_share: bool) -> Callable:
        leaves, tree = jax.tree.flatten(arguments)
        function, result_tree = self._function, None

        @functools.partial(jax.jit, inline=True)  # So that it is traced only once.
        def of_leaves(*leaves: Any) -> list[Any]:
            nonlocal result_tree
            results, result_tree = jax.tree.flatten(function(*jax.tree.unflatten(tree, leaves)))
            return results

        donated = range(len(jax.tree.leaves(arguments[0])) if self._donate else 0)
        transform = functools.partial(self._transform, arguments=arguments, donated=donated)
        if may_share:
            with _setting(_FUNCTION, of_leaves):
                compiled = _earliest_like(transform, leaves, donated)
        else:
            compiled = transform(lambda *leaves: _FUNCTION.get()(*leaves))

        def run(leaves: list[Any]) -> Any:
            with _setting(_FUNCTION, of_leaves):
                results = compiled(*leaves)
            return jax.tree.unflatten(result_tree, results)

        return run


def jit(function: Callable, **options: Any) -> Program:
    return Program(function, lambda of_leaves, **_: jax.jit(of_leaves, **options))


def short_run() -> contextlib.AbstractContextManager:
    """Here a CPU's code is not optimised. It compiles four times as fast, and runs half as fast."""
    return _setting(_IS_SHORT, True)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar, value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _Kept:
    """A program, and its NumPy constants as they were.

    JAX refers to such an array rather than copy it, so an edit by its owner changes the program.
    """

    def __init__(self, function: Callable, constants: list[np.ndarray]) -> None:
        self.function = function
        self._constants = [(array, array.tobytes()) for array in constants]

    def is_unchanged(self) -> bool:
        return all(array.tobytes() == before for array, before in self._constants)


def _earliest_like(transform: Callable, leaves: list[Any], donated: range) -> Callable:
    """Return the current function, transformed, or else a kept one that computes the same."""
    traces = []

    def probe(*leaves: Any) -> list[Any]:
        traces.append(jax.make_jaxpr(_FUNCTION.get())(*leaves))
        return [np.zeros(1, np.float32)]

    # JAX never frees what a `pmap` has traced. So this one gets only the mapping, not the function.
    mapping, options = jax.make_jaxpr(transform(probe))(*leaves), _options()
    digest = program_digest(traces.pop())
    key = program_digest(mapping), digest.text, digest.objects, *options.items()
    fresh = transform(lambda *leaves: _FUNCTION.get()(*leaves))
    if options:  # `pmap` takes none itself.
        fresh = jax.jit(fresh, donate_argnums=donated, compiler_options=options)
    with _LOCK:
        kept = _RECENT.pop(key, None)
        if kept is None or not kept.is_unchanged():
            kept = _Kept(fresh, digest.arrays)
        _RECENT[key] = kept
        if len(_RECENT) > _MOST_PROGRAMS:
            del _RECENT[next(iter(_RECENT))]
    if kept.function is fresh:
        return fresh
    return lambda *leaves: (kept.function if kept.is_unchanged() else fresh)(*leaves)


def _options() -> dict[str, Any]:
    """Whatever XLA_FLAGS has set is left alone."""
    if not _IS_SHORT.get() or jax.default_backend() != "cpu":
        return {}
    options = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    if jax.__version__.startswith("0.10."):  # It still has an older and quicker code generator.
        options["xla_cpu_use_fusion_emitters"] = False
    return {name: x for name, x in options.items() if name not in os.environ.get("XLA_FLAGS", "")}
