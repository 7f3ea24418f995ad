"""What can be told from a traced objective without running it."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from jaxtrain._parallel import AXIS
from jaxtrain._run import named_arrays
from jaxtrain._train._objective import Objective, weighted_sums
from jaxtrain.data import checksum, count_rows

_MOST_STEPS_PER_CALL = 1024
# Forward operations in a call: enough to hide the dispatch, and little enough to stop promptly.
_CPU_BUDGET, _ACCELERATOR_BUDGET = 2e9, 5e11
_CHUNK_BUDGET, _MOST_ROWS_IN_A_CHUNK = 2**28, 2048
_OUR_FOLDERS = Path(jax.__file__).parent, Path(__file__).parents[1]
_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather")
_ALONG_AN_AXIS = ("sort", "rev", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")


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
    compares_rows: bool  # One row's result depends on the others on its device.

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
    closed, (statistics, loss, sums) = make(batch, *given, jnp.int32(0))
    if len(objective.pure.called) > called:  # Their arrays were constants this time.
        return trace(objective, batch, devices, training=training)
    jaxpr, first, digests = closed.jaxpr, len(statistics), [digest(closed)]
    if training and any(map(_has_a_users_derivative, _equations(jaxpr))):
        backward = jax.make_jaxpr(gradient, axis_env=[(AXIS, devices)])
        digests.append(digest(backward(batch, *given, jnp.int32(0))))
    results = jaxpr.outvars[first : first + len(jax.tree.leaves(loss))]
    inputs = jaxpr.invars[: len(jax.tree.leaves(batch))]
    # The gathering of `context.real` comes first, and is not the objective's own doing.
    mask = [x.outvars for x in jaxpr.eqns[:2] if x.primitive.name == "all_gather"]
    return Trace(
        batch=batch,
        metrics={name: total.shape for name, (total, _) in sums.items()},
        digest=" ".join(digests),
        constants=closed.consts,
        primitives={x.primitive.name for x in _equations(jaxpr, _on_cpu) if x.outvars not in mask},
        operations=_operations(jaxpr),
        compares_rows=_follow_rows(jaxpr, dict.fromkeys(inputs, 0), rows, results, first),
    )


def digest(closed: Any) -> str:
    """Sum up a traced function: its operations, how they are wired, and its constants."""
    numbers: dict[Any, int] = {}

    def shown(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return checksum(variable.val)
        return numbers.setdefault(variable, len(numbers))

    lines: list[Any] = [checksum(list(named_arrays(closed.consts).values()))]
    for equation in _equations(closed.jaxpr):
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


def sources_of(jaxpr: Any, results: Iterable[Any]) -> set[Any]:
    """Return the variables that `results` may depend on."""
    needed = {x for x in results if not isinstance(x, Literal)}
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            # An empty array carries nothing. `jnp.pad` makes one from the first and last rows.
            needed.update(
                x for x in equation.invars if not isinstance(x, Literal) and 0 not in _shape(x)
            )
    return needed


def _inside(equation: Any) -> list[Any]:
    """Return the programs that an equation holds, such as a loop's body."""
    return list(jaxprs_in_params(equation.params))


def _on_cpu(equation: Any) -> list[Any]:
    """Return the same, but of a `platform_dependent` only the branch that a CPU takes."""
    for index, platforms in enumerate(equation.params.get("branches_platforms") or ()):
        if platforms is None or "cpu" in platforms:
            return [_inside(equation)[index]]
    return _inside(equation)


def _chooses_platform(equation: Any) -> bool:
    return equation.primitive.name == "platform_index" or bool(
        equation.params.get("branches_platforms")
    )


def _equations(jaxpr: Any, inside: Callable = _inside) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in inside(equation):
            yield from _equations(inner, inside)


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
        size = sum(math.prod(_shape(out)) for out in equation.outvars)
        if name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            size *= math.prod(_shape(equation.invars[0])[axis] for axis in contracted)
        elif name == "conv_general_dilated":
            kernel = _shape(equation.invars[1])
            size *= math.prod(kernel) // kernel[equation.params["dimension_numbers"].rhs_spec[0]]
        elif _chooses_platform(equation):
            size = 0
        repeats = equation.params["length"] if name == "scan" else 1
        total += size + repeats * sum(map(_operations, _on_cpu(equation)))
    return total


def _follow_rows(jaxpr: Any, axes: dict, rows: int, results: list, statistics: int = 0) -> bool:
    """Follow the rows' axis from the inputs in `axes`, and say whether `results` mix the rows.

    Where the axis can't be told it is given up, so a mixing may be missed but is not invented.
    Sums that go into batch statistics, or to the other devices, are meant to mix them.
    """
    shared = [x for e in jaxpr.eqns if e.primitive.name in _COLLECTIVES for x in e.invars]
    meant = sources_of(jaxpr, [*shared, *jaxpr.outvars[:statistics]])
    counted, mixes = sources_of(jaxpr, results) - meant, False
    for equation in jaxpr.eqns:
        given = [None if isinstance(x, Literal) else axes.get(x) for x in equation.invars]
        if all(axis is None for axis in given) or equation.primitive.name in _COLLECTIVES:
            continue
        inner, chooses = next(iter(_on_cpu(equation)), None), _chooses_platform(equation)
        is_call = chooses or equation.primitive.name.endswith(("jit", "_call", "remat2"))
        if inner is not None and is_call:
            # A choice's first input is the number of its branch.
            within = dict(zip(inner.invars, given[1:] if chooses else given, strict=False))
            mixed = _follow_rows(inner, within, rows, inner.outvars)
            found = [None if isinstance(x, Literal) else within.get(x) for x in inner.outvars]
        else:
            options = [_axes_after(equation, given, _shape(x), rows) for x in equation.outvars]
            mixed = any(each is not None and len(each) != 1 for each in options)
            found = [min(each) if each and len(each) == 1 else None for each in options]
        axes.update(zip(equation.outvars, found, strict=False))
        mixes |= mixed and bool(counted.intersection(equation.outvars))
    return mixes


def _axes_after(equation: Any, given: list, shape: tuple, rows: int) -> set[int] | None:
    """Return the result's axes that run over the rows: none or two if it mixes them."""
    name, params = equation.primitive.name, equation.params
    shapes = [_shape(x) for x in equation.invars]
    axis, before = next(x for x in zip(given, shapes, strict=True) if x[0] is not None)
    if name == "dot_general":
        contracted, batched = params["dimension_numbers"]
        order = [(0, x) for x in batched[0]]
        for side in (0, 1):
            used = (*contracted[side], *batched[side])
            order += [(side, x) for x in range(len(shapes[side])) if x not in used]
        twins = {(1, y): (0, x) for x, y in zip(*batched, strict=True)}
        own = [twins.get(x, x) for x in enumerate(given) if x[1] is not None]
        return {order.index(x) for x in own} if set(own) <= set(order) else set()
    if name == "broadcast_in_dim":
        return {params["broadcast_dimensions"][axis]} if before[axis] == rows or rows > 1 else None
    if name == "squeeze" and axis not in params["dimensions"]:
        return {axis - sum(x < axis for x in params["dimensions"])}
    if name == "gather" and params["dimension_numbers"].start_index_map == (given[0],):
        return set()
    if name == "transpose":
        return {params["permutation"].index(axis)}
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return set() if axis in params["axes"] else {axis - sum(x < axis for x in params["axes"])}
    if name in _ALONG_AN_AXIS:
        along = params.get("dimensions") or [params.get("dimension", params.get("axis"))]
        return set() if axis in along else {axis}
    if name in ("slice", "split") and shape[axis] % rows:
        return set()
    if name == "reshape" and rows > 1:
        lead = math.prod(before[:axis])
        fits = [i for i, x in enumerate(shape) if math.prod(shape[:i]) == lead and x % rows == 0]
        return {fits[0]} if fits and before[axis] == rows else None
    may_move_axes = "dimension_numbers" in params or name in ("reshape", "scan", "while", "cond")
    if not may_move_axes and all(len(x) in (0, len(shape)) for x in shapes):  # Elementwise.
        return {x for x in given if x is not None}
    fits = [i for i, size in enumerate(shape) if size == rows > 1]
    return set(fits) if len(fits) == 1 and before.count(rows) == 1 else None


def _shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())
