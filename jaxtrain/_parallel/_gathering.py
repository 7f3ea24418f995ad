"""Running a function of whole weights on devices that each hold only a shard of them.

If all weights were gathered first, a device would hold the whole model, and autodiff would keep it
for the backward pass. So the function is traced with whole weights, and the trace is run with each
gather moved to where its weight is used: into a `jax.checkpoint`, and into a scan over layers.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jax.sharding import NamedSharding, PartitionSpec

from jaxtrain._parallel._devices import AXIS, Devices, anew_if_empty, as_one_device

# For their gradients these keep only their inputs, so a weight can be gathered again for nothing.
_PRODUCTS = ("dot_general", "conv_general_dilated")


class _Collectives(NamedTuple):
    """Each takes an array, and says in `spec` how each of a shard's axes is split."""

    gather: Callable[[jax.Array, tuple], jax.Array]
    sum_and_split: Callable[[jax.Array, tuple], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Shard:
    """A weight that has not been gathered yet."""

    array: jax.Array
    spec: tuple
    dtype: Any  # It travels as this.
    collectives: _Collectives


def by_device(function: Callable, devices: Devices) -> Callable:
    """Inside `jointly`, run `function(weights, rows, rest)` on each device, as `pmap` would.

    A device sees whole `weights`, which are named and split as in a state, its share of `rows`, and
    `rest` as it is. The devices' results are joined along their first axis.
    """

    def gather(shard: jax.Array, spec: tuple) -> jax.Array:
        return jax.lax.all_gather(shard, AXIS, axis=spec.index(AXIS), tiled=True)

    def sum_and_split(grad: jax.Array, spec: tuple) -> jax.Array:
        return jax.lax.psum_scatter(grad, AXIS, scatter_dimension=spec.index(AXIS), tiled=True)

    def run(weights: Any, rows: Any, rest: Any) -> Any:
        specs = jax.tree.map(lambda x: x.spec, devices.shardings_of(weights))
        return jax.shard_map(
            _gathering_late(function, weights, devices, _Collectives(gather, sum_and_split)),
            mesh=devices.mesh,
            in_specs=(specs, PartitionSpec(AXIS), PartitionSpec()),
            out_specs=PartitionSpec(AXIS),
            check_vma=False,
        )(weights, rows, rest)

    return run


def by_xla(function: Callable, devices: Devices) -> Callable:
    """Like `by_device`, but `function` sees all the rows, and XLA shares its work out."""
    if not devices.is_sharded:
        return as_one_device(function)
    (row_axis,) = devices.by_rows.spec

    def split(array: jax.Array, spec: Any) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, NamedSharding(devices.mesh, jax.P(*spec)))

    def gather(array: jax.Array, spec: tuple) -> jax.Array:
        """A split over any other axis is tensor parallelism, and stays."""
        others = (tuple(x for x in jax.tree.leaves(axes) if x != row_axis) for axes in spec)
        return split(array, (axes or None for axes in others))

    def run(weights: Any, rows: Any, rest: Any) -> Any:
        late = _gathering_late(function, weights, devices, _Collectives(gather, split))
        return late(weights, rows, rest)

    return as_one_device(run)


def _gathering_late(
    function: Callable, whole: Any, devices: Devices, collectives: _Collectives
) -> Callable:
    """Return `function` for weights that are split. `whole` has their full shapes."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), whole)

    def waiting(array: jax.Array, sharding: NamedSharding) -> Any:
        spec = (*sharding.spec, *[None] * (array.ndim - len(sharding.spec)))
        return _Shard(array, spec, array.dtype, collectives) if any(spec) else array

    def run(shards: Any, rows: Any, rest: Any) -> Any:
        shards, rows, rest = jax.tree.map(anew_if_empty, (shards, rows, rest))
        program, result = jax.make_jaxpr(function, return_shape=True)(shapes, rows, rest)
        # Or XLA would gather all weights once, ahead of a loop over batches.
        shards, rows = jax.lax.optimization_barrier((shards, rows))
        weights = jax.tree.map(waiting, shards, devices.shardings_of(shapes))
        results = _evaluate(program, jax.tree.leaves((weights, rows, rest)))
        return jax.tree.unflatten(jax.tree.structure(result), results)

    return run


def _evaluate(program: Any, arguments: Sequence[Any], *, is_repeated: bool = False) -> list[Any]:
    """Run a traced program. With `is_repeated`, the backward pass runs all of it again anyway."""
    jaxpr = getattr(program, "jaxpr", program)
    given = [*map(anew_if_empty, getattr(program, "consts", ())), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    inputs = (x for equation in jaxpr.eqns for x in equation.invars)
    uses = collections.Counter(x for x in inputs if not isinstance(x, Literal))

    def read(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return variable.val
        if uses[variable] > 1:  # A weight that is used again and again is gathered once.
            values[variable] = _whole(values[variable])
        return values[variable]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            results = _apply(equation, list(map(read, equation.invars)), is_repeated)
        values.update(zip(equation.outvars, results, strict=True))
    return [_whole(read(variable)) for variable in jaxpr.outvars]


def _apply(equation: Any, inputs: list[Any], is_repeated: bool) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if not any(isinstance(x, _Shard) for x in inputs):
        return _bind(equation, inputs)
    if name == "convert_element_type" and _is_narrowing(inputs[0], params["new_dtype"]):
        return [dataclasses.replace(inputs[0], dtype=params["new_dtype"])]
    if name == "jit":
        return _evaluate(params["jaxpr"], inputs, is_repeated=is_repeated)
    if name == "scan":
        return _scan(equation, inputs, is_repeated)
    if name in ("checkpoint", "remat2"):
        body = functools.partial(_evaluate, params["jaxpr"], is_repeated=True)
        options = {option: params[option] for option in ("policy", "prevent_cse")}
        return jax.checkpoint(_of_arrays(body, inputs), **options)(*map(_array, inputs))
    if name in _PRODUCTS and not is_repeated:
        product = functools.partial(_bind, equation)
        return jax.checkpoint(_of_arrays(product, inputs))(*map(_array, inputs))
    return _bind(equation, inputs)


def _is_narrowing(shard: _Shard, dtype: Any) -> bool:
    """Say whether this is a weight's first cast, to a float that is quicker to send."""
    is_float = all(jnp.issubdtype(x, jnp.floating) for x in (shard.dtype, dtype))
    return is_float and shard.dtype == shard.array.dtype and dtype.itemsize < shard.dtype.itemsize


def _scan(equation: Any, inputs: list[Any], is_repeated: bool) -> list[Any]:
    """Gather one layer of a stack in each turn of the loop."""
    body = equation.params["jaxpr"]
    outer, shapes = [], []
    inner: list[_Shard | None] = []
    for value, shape in zip(inputs, body.in_avals, strict=True):
        if isinstance(value, _Shard) and len(value.spec) > shape.ndim and not value.spec[0]:
            outer.append(value.array)
            inner.append(dataclasses.replace(value, spec=value.spec[1:]))
            shapes.append(jax.ShapeDtypeStruct(value.array.shape[1:], value.array.dtype))
        else:
            outer.append(_whole(value))
            inner.append(None)
            shapes.append(shape)
    turn = functools.partial(_evaluate, body, is_repeated=is_repeated)
    return _bind(equation, outer, jaxpr=jax.make_jaxpr(_of_arrays(turn, inner))(*shapes))


def _bind(equation: Any, inputs: list[Any], **changes: Any) -> list[Any]:
    primitive = equation.primitive
    params = primitive.get_bind_params(equation.params | changes)
    results = primitive.bind(*map(_whole, inputs), **params)
    return results if primitive.multiple_results else [results]


def _of_arrays(function: Callable, like: list[Any]) -> Callable:
    """JAX's transformations take only arrays. Those that are shards in `like` become so again."""

    def run(*arrays: Any) -> list[Any]:
        pairs = zip(like, arrays, strict=True)
        return function(
            [dataclasses.replace(x, array=y) if isinstance(x, _Shard) else y for x, y in pairs]
        )

    return run


def _array(value: Any) -> Any:
    return value.array if isinstance(value, _Shard) else value


def _whole(value: Any) -> Any:
    """Gather a shard. Its gradients are added up in its own dtype, as they are in a `pmap`."""
    if not isinstance(value, _Shard):
        return value
    spec, dtype, own_dtype = value.spec, value.dtype, value.array.dtype
    gather, sum_and_split = value.collectives

    @jax.custom_vjp
    def gathered(shard: jax.Array) -> jax.Array:
        return gather(shard.astype(dtype), spec)

    gathered.defvjp(
        lambda shard: (gathered(shard), None),
        lambda _, grad: (sum_and_split(grad.astype(own_dtype), spec),),
    )
    return gathered(value.array)
