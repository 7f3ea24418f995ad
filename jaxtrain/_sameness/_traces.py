"""Summing up what a traced function computes."""

import dataclasses
import hashlib
import re
import types
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxtrain._sameness._contents import array_digest
from jaxtrain._sameness._fingerprint import own_fingerprint
from jaxtrain._sameness._walk import is_jax_array, is_plain

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclasses.dataclass(frozen=True)
class ProgramDigest:
    """In one process, two programs compute the same if their digests are equal.

    Attributes:
        text: The same in every process that has the same libraries.
        objects: What text can't describe in full, such as devices and callbacks to the host.
        arrays: Its NumPy constants. The digest holds only as long as nobody edits those.
    """

    text: str
    objects: tuple[Hashable, ...]
    arrays: list[np.ndarray] = dataclasses.field(compare=False)


def program_digest(jaxpr: Any) -> ProgramDigest:
    """Sum up a jaxpr, or a list of them: the operations, their settings and wiring, and constants.

    The order of operations that don't depend on each other does not count. Nor does a custom
    derivative, until it is taken: trace the gradient to compare that.
    """
    describer = _Describer()
    text = describer.describe(jaxpr)
    objects = (*dict.fromkeys(map(_comparable, describer.objects)), *describer.callbacks)
    return ProgramDigest(text, objects, describer.arrays)


def update_jax_copies(arrays: Iterable[np.ndarray]) -> bool:
    """Carry edits of 64-bit arrays over to JAX's 32-bit copies. Say whether there were any.

    JAX makes such a copy once, and gives it to every later trace for as long as any trace lives.
    """
    import jax

    has_updated = False
    for array in arrays:
        dtype = array.dtype
        if dtype.kind not in "iufc" or dtype == jax.dtypes.canonicalize_dtype(dtype):
            continue
        if not weakref.getweakrefcount(array):  # JAX finds its copy by a weak reference.
            continue
        traced = jax.make_jaxpr(lambda array=array: array)()
        result: Any = traced.jaxpr.outvars[0]
        copy = np.asarray(traced.consts[0] if traced.consts else result.val)
        if not np.array_equal(copy, array.astype(copy.dtype), equal_nan=True):
            copy[...] = array
            has_updated = True
    return has_updated


class _Describer:
    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.callbacks: list[Hashable] = []
        self.arrays: list[np.ndarray] = []
        self._known: dict[int, tuple[Any, str]] = {}  # Keeping the objects keeps their ids apart.

    def describe(self, value: Any) -> str:
        if is_plain(value):
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, self._describe_anew(value)
        return self._known[id(value)][1]

    def _describe_anew(self, value: Any) -> str:
        if hasattr(value, "eqns"):
            return self._of_program(getattr(value, "jaxpr", value), getattr(value, "consts", ()))
        if isinstance(value, np.ndarray):
            self.arrays.append(value)
        if isinstance(value, np.ndarray) or is_jax_array(value):
            return array_digest(value)
        if isinstance(value, tuple | list):
            return f"{type(value).__name__}({','.join(map(self.describe, value))})"
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self.describe, value)))
        if isinstance(value, Mapping):
            return self.describe(list(value.items()))
        self.objects.append(value)
        if isinstance(value, types.FunctionType):  # Its name says nothing of what it does.
            return "function"
        return _ADDRESS.sub("", repr(value))

    def _of_program(self, jaxpr: Any, constants: Any) -> str:
        """Each variable is known by a digest of all that it is computed from."""
        sources: dict[Any, str] = {}
        for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars]):
            sources[variable] = f"input {index} {self.describe(variable.aval)}"
        inputs = list(sources.values())

        def source_of(variable: Any) -> str:
            if hasattr(variable, "val"):  # A literal.
                return f"{self.describe(variable.aval)} {self.describe(variable.val)}"
            return sources[variable]

        steps: list[str] = []
        effects: list[str] = []
        for equation in jaxpr.eqns:
            step = _sha256(self._of_operation(equation), *map(source_of, equation.invars))
            if equation.effects:  # Its result may depend on those before it.
                step = _sha256(step, *effects[-1:])
                effects.append(step)
            steps.append(step)
            for index, variable in enumerate(equation.outvars):
                sources[variable] = f"{step} {index} {self.describe(variable.aval)}"
        outputs = map(source_of, jaxpr.outvars)
        return _sha256(self.describe(list(constants)), *inputs, *sorted(steps), *outputs)

    def _of_operation(self, equation: Any) -> str:
        name, settings = equation.primitive.name, dict(equation.params)
        if name in ("custom_jvp_call", "custom_vjp_call"):
            settings = {"call_jaxpr": settings["call_jaxpr"]}
        elif name == "jit":
            del settings["name"]  # Of the Python function.
        elif name in ("pure_callback", "io_callback"):
            callback = settings.pop("callback")
            self.callbacks.append(_comparable(callback))
            has_state = name == "io_callback"  # It may well change what it reads.
            settings["callback"] = own_fingerprint([("callback", callback)], only_code=has_state)
        elif name == "debug_callback":  # It changes no result.
            self.callbacks.append(_comparable(settings.pop("callback")))
        elif name == "reduce":
            del settings["computation"]  # The Python function whose trace is in `jaxpr`.
        self.objects.append(equation.primitive)
        described = [f"{key}={self.describe(settings[key])}" for key in sorted(settings)]
        return " ".join([name, *described, self._of_context(equation.ctx)])

    def _of_context(self, context: Any) -> str:
        """Such as the XLA metadata of an operation. Equal contexts need not compare equal."""
        if id(context) not in self._known:
            self._known[id(context)] = context, _ADDRESS.sub("", repr(context))
        return self._known[id(context)][1]


def _comparable(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return object()  # Its program is then equal to no other.
    return value


def _sha256(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="backslashreplace")).hexdigest()
