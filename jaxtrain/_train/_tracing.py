"""What can be told from a traced objective without running it."""

import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxtrain._model import Arrays
from jaxtrain._parallel import AXIS
from jaxtrain._sameness import program_digest
from jaxtrain._train._jaxprs import chooses_platform, equations, on_cpu, shape_of
from jaxtrain._train._objective import Objective, weighted_sums
from jaxtrain.data import count_rows
from jaxtrain.optim import NamedOptimizer, Optimizer, extra_arguments, injected_settings

_MOST_STEPS_PER_CALL = 1024
# Forward operations in a call: enough to hide the dispatch, and little enough to stop promptly.
_CPU_BUDGET, _ACCELERATOR_BUDGET = 2e9, 5e11
_CHUNK_BUDGET, _MOST_ROWS_IN_A_CHUNK = 2**28, 2048
_OUR_FOLDERS = Path(jax.__file__).parent, Path(__file__).parents[1]
_UNUSED_AXES = (f"unused_{number}" for number in itertools.count())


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


def trace(
    objective: Objective, batch: Any, devices: int, *, training: bool, afresh: bool = False
) -> Trace:
    """Trace the objective on a batch of these shapes. This also finds the models that it calls.

    With `afresh`, JAX reuses no earlier trace of a `jit` function or a loop's body inside it.
    """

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
    given = weights, objective.shapes(), jax.random.key(0)
    axes = [(AXIS, devices), *unused_axes(afresh)]
    make = jax.make_jaxpr(forward, axis_env=axes, return_shape=True)
    closed, (_, _, sums) = make(batch, *given, jnp.int32(0))
    if len(objective.pure.called) > called:  # Their arrays were constants this time.
        return trace(objective, batch, devices, training=training, afresh=afresh)
    jaxpr = closed.jaxpr
    digests = [program_digest(closed).text, *sums]
    if training and any(map(has_a_users_derivative, equations(jaxpr))):
        backward = jax.make_jaxpr(gradient, axis_env=axes)(batch, *given, jnp.int32(0))
        digests.append(program_digest(backward).text)
    return Trace(
        batch=batch,
        metrics={name: total.shape for name, (total, _) in sums.items()},
        digest=" ".join(digests),
        constants=closed.consts,
        primitives={x.primitive.name for x in equations(jaxpr, on_cpu)},
        operations=_operations(jaxpr),
    )


def optimizer_digest(optimizer: Optimizer, params: Arrays, *, afresh: bool = False) -> str | None:
    """Sum up an Optax optimiser's code and settings. A named one has only settings."""
    if isinstance(optimizer, NamedOptimizer) or not params:
        return None

    def update(params: Any, state: Any, loss: jax.Array) -> Any:
        extra = extra_arguments(optimizer, loss, params, lambda params: (loss, params))
        return optax.with_extra_args_support(optimizer).update(params, state, params, **extra)

    axes, params = unused_axes(afresh), _as_in_a_state(params)
    init, state = jax.make_jaxpr(optimizer.init, axis_env=axes, return_shape=True)(params)
    programs = [jax.make_jaxpr(update, axis_env=axes)(params, state, jnp.zeros(()))]
    if not injected_settings(state):  # Those are in the state, and a resume compares them by name.
        programs.append(init)
    return program_digest(programs).text


def _as_in_a_state(arrays: Any) -> Any:
    """Keep shapes and dtypes only. A weak type, as of `jnp.array(1.5)`, is lost in training."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)


def unused_axes(afresh: bool) -> list[tuple[str, int]]:
    """JAX keeps its traces by the axes around them, so it has none for an axis with a new name."""
    return [(next(_UNUSED_AXES), 1)] if afresh else []


def has_a_users_derivative(equation: Any) -> bool:
    """A `custom_vjp` may read values that the forward pass does not show."""
    if not equation.primitive.name.startswith(("custom_vjp", "custom_jvp")):
        return False
    functions = [getattr(x, "jaxpr", x) for x in equation.params.values()]  # It, and its rules.
    files = [x.debug_info.func_filename or "" for x in functions if hasattr(x, "debug_info")]
    return not all(any(map(Path(file).is_relative_to, _OUR_FOLDERS)) for file in files)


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
