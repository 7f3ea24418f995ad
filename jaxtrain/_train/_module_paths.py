"""Telling which module each operation of a traced program belongs to.

Flax NNX has no hook around a module's methods, and patching a class would show in other threads.
So this thread's trace function opens a `jax.named_scope` for as long as a module's method runs.
JAX carries such names through `jit`, `scan`, `remat` and into the backward pass.
"""

import contextlib
import inspect
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax
from flax import linen, nnx

from jaxtrain._model import LinenModule

_LABEL = "_jaxtrain_path"  # An attribute, so that the copies which Flax's transforms make have it.
_SCOPE = re.compile(r"jaxtrain_module_([0-9a-f]*)_")


def label_modules(clone: nnx.Module, scope_name: str) -> None:
    """Give each module its scope path. This is only for a clone that one trace will use."""
    for path, module in nnx.iter_modules(clone):
        if not isinstance(module, nnx.List | nnx.Dict):  # Their attributes are their items.
            vars(module)[_LABEL] = "/".join(map(str, (scope_name, *path)))


def module_in(name_stack: object) -> str | None:
    """Return the scope path of the innermost module in an operation's name stack."""
    found = _SCOPE.findall(str(name_stack))
    return bytes.fromhex(found[-1]).decode() if found else None


@contextlib.contextmanager
def naming_modules() -> Iterator[None]:
    """Inside, this thread's operations are named after the labelled module that makes them."""
    around_linen = [""]  # The paths of the `LinenModule`s that are running.

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        module = _owner(frame)
        if isinstance(module, nnx.Module) and _LABEL in vars(module):
            path = vars(module)[_LABEL]
        elif isinstance(module, linen.Module) and around_linen[-1] and vars(module).get("scope"):
            path = "/".join((around_linen[-1], *vars(module)["scope"].path))
        else:
            return None
        scope = jax.named_scope(f"jaxtrain_module_{path.encode().hex()}_")
        scope.__enter__()
        around_linen.append(path if isinstance(module, LinenModule) else around_linen[-1])

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "return":  # An exception ends with one too.
                around_linen.pop()
                scope.__exit__(None, None, None)
            return on_event

        frame.f_trace_lines = False
        return on_event

    before = sys.gettrace()  # A debugger's, or that of a coverage tool.
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def _owner(frame: FrameType) -> object:
    """Return the object whose method a frame runs. A generator may pause in a scope of its own."""
    code = frame.f_code
    has_arguments = code.co_argcount or code.co_flags & inspect.CO_VARARGS
    if not has_arguments or code.co_flags & inspect.CO_GENERATOR:
        return None
    name = code.co_varnames[0 if code.co_argcount else code.co_kwonlyargcount]
    first = frame.f_locals.get(name)
    if not code.co_argcount:
        first = first[0] if isinstance(first, tuple) and first else None
    if not issubclass(type(first), nnx.Module | linen.Module):
        return None
    # The objective also takes a module first, but is no method of it.
    methods = (inspect.unwrap(x) for base in type(first).__mro__ for x in vars(base).values())
    is_method = name == "self" or any(getattr(x, "__code__", None) is code for x in methods)
    return first if is_method else None
