"""What can be told from a traced objective without running it."""

import dataclasses
import math
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from jaxtrain._parallel import AXIS
from jaxtrain._run import named_arrays
from jaxtrain._train._jaxprs import chooses_platform, equations, on_cpu, shape_of
from jaxtrain._train._objective import Objective, weighted_sums
from jaxtrain.data import checksum, count_rows

_MOST_STEPS_PER_CALL = 1024
# Forward operations in a call: enough to hide the dispatch, and little enough to stop promptly.
_CPU_BUDGET, _ACCELERATOR_BUDGET = 2e9, 5e11
_CHUNK_BUDGET, _MOST_ROWS_IN_A_CHUNK = 2**28, 2048
_OUR_FOLDERS = Path(jax.__file__).parent, Path(__file__).parents[1]


@dataclasses.dataclass(frozen=True)
class Trace:
    """The forward pass of one micro-batch on one device.

    Where the code depends on the back end, the digest covers all of it. The rest is the CPU's.
    """

    batch: Any  # Shapes and dtypes.
    metrics: dict[str, tuple[int, ...]]  # The shape of the loss's mean and of each metric's.
    digest: str  # Changes with anything that changes what is computed.
    constants: list[Any]  # The arrays that are compiled in.
    primitives: set[str]
    operations: int  # A rough count.

    def may_loop(self, platform: str) -> bool:
        """XLA's CPU convolutions are some thirty times slower inside a device loop."""
        return not ("conv_general_dilated" in self.primitives and platform == "cpu")

    def steps_per_call(self, platform: str) -> int:
        """Depends on shapes alone, so that the calls of a resumed run fall in the same places."""
        if not self.may_loop(platform):
            return 1
        budget = _CPU_BUDGET if platform == "cpu" else _ACCELERATOR_BUDGET
        return int(min(max(budget // max(self.operations, 1), 1), _MOST_STEPS_PER_CALL))

    def rows_at_once(self) -> int:
        """Return how many rows a device may take at once, in a pass over all the data."""
        # Every value in memory took an operation to make, so this bounds memory too.
        rows = count_rows(self.batch)
        affordable = rows * _CHUNK_BUDGET // max(self.operations, 1)
        return max(min(affordable, _MOST_ROWS_IN_A_CHUNK), rows)


def trace(objective: Objective, batch: Any, devices: int, *, training: bool) -> Trace:
    """Trace the objective on a batch of these shapes. This also finds the models that it calls."""

    def forward(batch: Any, weights: jax.Array, arrays: Any, key: jax.Array, step: Any) -> Any:
        own, others = arrays
        loss, statistics = objective.apply(own, others, batch, weights != 0, key, step, training)
        return statistics, loss, weighted_sums(loss, weights)

    def gradient(batch: Any, weights: jax.Array, arrays: Any, *key_and_step: Any) -> Any:
        def total(own: Any) -> jax.Array:
            _, _, sums = forward(batch, weights, (arrays[0] | own, arrays[1]), *key_and_step)
            return sums["loss"].total

        return jax.grad(total)({x: arrays[0][x] for x in objective.pure.model.get_parameters()})

    rows, called = count_rows(batch), len(objective.pure.called)
    weights = jax.ShapeDtypeStruct((rows,), jnp.result_type(float))
    given = weights, objective.current_arrays(), jax.random.key(0)
    make = jax.make_jaxpr(forward, axis_env=[(AXIS, devices)], return_shape=True)
    closed, (_, _, sums) = make(batch, *given, jnp.int32(0))
    if len(objective.pure.called) > called:  # Their arrays were constants this time.
        return trace(objective, batch, devices, training=training)
    jaxpr, digests = closed.jaxpr, [digest(closed)]
    if training and any(map(_has_a_users_derivative, equations(jaxpr))):
        backward = jax.make_jaxpr(gradient, axis_env=[(AXIS, devices)])
        digests.append(digest(backward(batch, *given, jnp.int32(0))))
    return Trace(
        batch=batch,
        metrics={name: total.shape for name, (total, _) in sums.items()},
        digest=" ".join(digests),
        constants=closed.consts,
        primitives={x.primitive.name for x in equations(jaxpr, on_cpu)},
        operations=_operations(jaxpr),
    )


def digest(closed: Any) -> str:
    """Sum up a traced function: its operations, how they are wired, and its constants."""
    numbers: dict[Any, int] = {}

    def shown(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return checksum(variable.val)
        return numbers.setdefault(variable, len(numbers))

    lines: list[Any] = [checksum(list(named_arrays(closed.consts).values()))]
    for equation in equations(closed.jaxpr):
        plain = int, float, tuple, str, jnp.dtype
        left_out = "name", "branches"  # The branches' own equations follow.
        settings = [
            repr(x)
            for k, x in equation.params.items()
            if k not in left_out and isinstance(x, plain)
        ]
        settings = [text for text in settings if " at 0x" not in text]
        wiring = list(map(shown, [*equation.invars, *equation.outvars]))
        lines.append((equation.primitive.name, settings, wiring))
    lines.append(list(map(shown, closed.jaxpr.outvars)))
    return f"{zlib.crc32(repr(lines).encode()):08x}"


def _has_a_users_derivative(equation: Any) -> bool:
    """A `custom_vjp` may read values that the forward pass does not show."""
    if not equation.primitive.name.startswith(("custom_vjp", "custom_jvp")):
        return False
    file = next(jaxprs_in_params(equation.params)).debug_info.func_filename or ""
    return not any(Path(file).is_relative_to(folder) for folder in _OUR_FOLDERS)


def _operations(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        size = sum(math.prod(shape_of(out)) for out in equation.outvars)
        if name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            size *= math.prod(shape_of(equation.invars[0])[axis] for axis in contracted)
        elif name == "conv_general_dilated":
            kernel = shape_of(equation.invars[1])
            size *= math.prod(kernel) // kernel[equation.params["dimension_numbers"].rhs_spec[0]]
        elif chooses_platform(equation):
            size = 0
        repeats = equation.params["length"] if name == "scan" else 1
        total += size + repeats * sum(map(_operations, on_cpu(equation)))
    return total
