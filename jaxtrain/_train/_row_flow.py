"""Telling whether a function treats the rows of a batch one by one.

If it does, a batch can be padded and shared out among the devices. To find out, the function is
traced on a prime number of rows, so that their axis can be told by its size wherever it moves.
Each value of that trace is then marked with what it was made from. A second trace, on another
number of rows, tells which constants the host has computed from that number.
"""

import contextlib
import dataclasses
import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxtrain._parallel import AXIS
from jaxtrain._train._backward_rules import has_nonlinear_rule
from jaxtrain._train._jaxprs import equations, shape_of
from jaxtrain._train._objective import Objective
from jaxtrain.data import count_rows

_PRIMES = (211, 223, 227, 229, 233)
_SUMS_OVER_DEVICES = ("psum", "pmax", "pmin")
_ALONG_AN_AXIS = ("sort", "rev", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_RESHAPING = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "copy")


@dataclasses.dataclass(frozen=True)
class RowUse:
    """How a function uses the rows of its batch.

    Attributes:
        needs_whole_batch: Its results, or the variables that it changes, may depend on how the
            batch is shared out or padded.
        compares: One row's result surely depends on other rows, and not only through statistics
            that the model keeps.
        needs_mean: Its backward pass is not linear, so it must start from the whole batch's mean.
    """

    needs_whole_batch: bool
    compares: bool
    needs_mean: bool = False


class Mark(enum.Enum):
    """What a traced value was made from."""

    ROWS = "each row's own data"
    REAL = "the flags that tell real rows from padding"
    PLACE = "the number of rows, or a row's place among them"
    INDEX = "exactly each row's place, as in x[arange(len(x)), label]"
    RANDOM = "a random key, which differs between devices"
    SHARED = "a sum over the real rows of all devices"


@dataclasses.dataclass(frozen=True, eq=False)
class Mixing:
    """An operation that combines rows. It marks all that is made from its result."""

    is_sure: bool
    skips_padding: bool = False


Marks = frozenset[Mark | Mixing]

_NONE: Marks = frozenset()
_BY_ROW: Marks = frozenset({Mark.ROWS, Mark.REAL})


def row_use(objective: Objective, batch: Any, *, training: bool) -> RowUse:
    """Return how an objective uses the rows of batches like `batch`."""
    use, program = _forward_use(objective, batch, training)
    if training and has_nonlinear_rule(program):
        return RowUse(needs_whole_batch=True, compares=use.compares, needs_mean=True)
    return use


def _forward_use(objective: Objective, batch: Any, training: bool) -> tuple[RowUse, Any]:
    """Also return the traced program."""
    arrays = jax.tree.leaves(objective.shapes())
    sizes = {size for x in jax.tree.leaves(batch) for size in x.shape[1:]}
    sizes |= {size for x in arrays for size in x.shape}
    rows, other, *_ = sorted(_PRIMES, key=lambda x: sum(size % x == 0 for size in sizes - {0}))
    with contextlib.suppress(Exception):  # The user's code may take only some numbers of rows.
        traced = _trace(objective, batch, rows, training)
        found = _row_use(batch, traced, _Follower(rows))
        if found.needs_whole_batch:
            return found, traced[0]
        again, _ = _trace(objective, batch, other, training)
        varying = _constants(traced[0], rows) - _constants(again, other)
        if varying:
            found = _row_use(batch, traced, _Follower(rows, varying))
        return found, traced[0]
    # Other axes may be of the batch's own size, so what is found there is never sure.
    rows = count_rows(batch)
    traced = _trace(objective, batch, rows, training)
    found = _row_use(batch, traced, _Follower(rows))
    return RowUse(found.needs_whole_batch, compares=False), traced[0]


def _trace(objective: Objective, batch: Any, rows: int, training: bool) -> tuple[Any, int]:
    """Return the traced program, and how many of its first results are statistics."""

    def forward(batch: Any, real: jax.Array, key: jax.Array, step: Any, arrays: Any) -> Any:
        own, others = arrays
        result, statistics = objective.apply(own, others, batch, real, key, step, training)
        return statistics if training else {}, result

    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), _dtype(x)), batch)
    real, key = jax.ShapeDtypeStruct((rows,), bool), jax.random.key(0)
    make = jax.make_jaxpr(forward, axis_env=[(AXIS, 2)], return_shape=True)
    closed, (changed, _) = make(batch, real, key, np.int32(0), objective.shapes())
    return closed, len(changed)


def _row_use(batch: Any, traced: tuple[Any, int], follower: "_Follower") -> RowUse:
    closed, changed = traced
    inputs = [*(Mark.ROWS for _ in jax.tree.leaves(batch)), Mark.REAL, Mark.RANDOM]
    given: list[Marks] = [frozenset({mark}) for mark in inputs]
    given += [_NONE] * (len(closed.jaxpr.invars) - len(given))
    found = follower.program(closed.jaxpr, given, closed.consts)
    statistics, results = found[:changed], _union(found[changed:])

    # Only a statistic that is made of sums over all devices is the same on each of them.
    has_local_statistics = any(marks != {Mark.SHARED} for marks in statistics)
    mixings = {mark for mark in results if isinstance(mark, Mixing)}
    sure = {mixing for mixing in mixings if mixing.is_sure}
    return RowUse(
        needs_whole_batch=has_local_statistics or bool(mixings) or Mark.PLACE in results,
        compares=bool(sure - _union(statistics)),
    )


@dataclasses.dataclass(frozen=True)
class _Follower:
    """Gives the marks of the results of a traced program, from those of its inputs."""

    rows: int
    varying: frozenset[int] = frozenset()  # The constants that change with `rows`, by `_content`.

    def program(self, jaxpr: Any, given: Sequence[Marks], constants: Sequence = ()) -> list[Marks]:
        marks = dict(zip(jaxpr.invars, given, strict=True))
        marks.update(zip(jaxpr.constvars, map(self._constant, constants), strict=False))

        def read(variable: Any) -> Marks:
            if 0 in shape_of(variable):  # `jnp.pad` makes an empty array from the first rows.
                return _NONE
            if isinstance(variable, Literal):
                return self._constant(variable.val)
            return marks.get(variable, _NONE)

        for equation in jaxpr.eqns:
            found = self._equation(equation, [read(x) for x in equation.invars])
            marks.update(zip(equation.outvars, found, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def _equation(self, equation: Any, given: list[Marks]) -> list[Marks]:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        if name == "cond":
            branches = [self.program(branch, given[1:]) for branch in inner]
            choice = _doubted(given[0])
            return [_union(results) | choice for results in zip(*branches, strict=True)]
        if name == "scan":
            return self._scan(equation, inner[0], given)
        if name == "while":
            return self._while(equation, given)
        if len(inner) == 1 and _is_a_call(equation, inner[0]):
            return self.program(inner[0], given)
        return [self._operation(equation, given)] * len(equation.outvars)

    def _operation(self, equation: Any, given: list[Marks]) -> Marks:
        name, params = equation.primitive.name, equation.params
        marks = _union(given) - {Mark.INDEX}
        if name == "iota" and self._runs_over_rows(params["shape"][params["dimension"]]):
            return frozenset({Mark.PLACE, Mark.INDEX})
        if name == "axis_index":
            return frozenset({Mark.PLACE})
        if name.startswith(_SUMS_OVER_DEVICES) and not marks & _BY_ROW:
            settled = {x for x in marks if isinstance(x, Mixing) and x.skips_padding}
            return marks - settled - {Mark.RANDOM} | {Mark.SHARED}
        if AXIS in jax.tree.leaves([params.get("axis_name"), params.get("axes")]):
            return marks - _BY_ROW | {Mixing(is_sure=Mark.ROWS in marks)}
        if _keeps_index(name, given):
            marks |= {Mark.INDEX}
        if name.startswith(("gather", "scatter")) and self._indexes_rows(equation):
            if Mark.INDEX in given[1]:
                marks = _union([given[0], given[1] - {Mark.PLACE, Mark.INDEX}, *given[2:]])
            elif marks & _BY_ROW:
                return marks - _BY_ROW | {Mixing(is_sure=Mark.ROWS in given[0])}
            else:
                marks |= {Mark.PLACE}
        if self._fills_some_rows(equation):
            marks |= {Mark.PLACE}
        if not marks & _BY_ROW:
            # A hash of each element's place is as random on one device as on another.
            return marks - {Mark.PLACE, Mark.INDEX} if Mark.RANDOM in marks else marks
        if name.endswith("callback") and equation.outvars:
            return marks | {Mixing(is_sure=False)}
        if self._combines_rows(equation):
            mixing = Mixing(is_sure=Mark.ROWS in marks, skips_padding=Mark.REAL in marks)
            return marks - _BY_ROW | {mixing}
        return marks

    def _combines_rows(self, equation: Any) -> bool:
        results = [shape_of(x) for x in equation.outvars if 0 not in shape_of(x)]
        if any(len(self._axes(shape)) != 1 for shape in results):
            return True
        name, params, shape = equation.primitive.name, equation.params, shape_of(equation.invars[0])
        axes = self._axes(shape)
        if not axes or not results:
            return False
        axis = axes[0]
        if name in _ALONG_AN_AXIS:
            return axis in params.get("dimensions", [params.get("dimension", params.get("axis"))])
        if name == "top_k":
            return axis == params.get("axis", -1) % len(shape)
        if name == "fft":
            return axis >= len(shape) - len(params["fft_lengths"])
        if name == "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            return axis in contracted
        if name == "conv_general_dilated":
            return axis in params["dimension_numbers"].lhs_spec[2:]
        if name.startswith("reduce_window"):
            return params["window_dimensions"][axis] > 1
        if name == "slice":
            return params["start_indices"][axis] % self.rows != 0
        if name == "pad":
            return params["padding_config"][axis][0] % self.rows != 0
        if name == "reshape" and params.get("dimensions") is None:
            (after,) = self._axes(results[0])
            is_alone = shape[axis] == results[0][after] == self.rows
            return is_alone and math.prod(shape[:axis]) != math.prod(results[0][:after])
        return False

    def _fills_some_rows(self, equation: Any) -> bool:
        """Say whether it puts a piece that is not a whole batch among the rows."""
        if equation.primitive.name not in ("concatenate", "pad", "dynamic_update_slice"):
            return False
        pieces = [shape for shape in map(shape_of, equation.invars) if shape]
        axes = self._axes(shape_of(equation.outvars[0]))
        return any(piece[axis] % self.rows for piece in pieces for axis in axes)

    def _indexes_rows(self, equation: Any) -> bool:
        numbers, shape = equation.params["dimension_numbers"], shape_of(equation.invars[0])
        if equation.primitive.name == "gather":
            sizes = equation.params["slice_sizes"]
            indexed = [axis for axis in numbers.start_index_map if sizes[axis] < shape[axis]]
        else:
            indexed = list(
                set(numbers.scatter_dims_to_operand_dims) & {*numbers.inserted_window_dims}
            )
        return any(axis in indexed for axis in self._axes(shape))

    def _scan(self, equation: Any, body: Any, given: list[Marks]) -> list[Marks]:
        # What is scanned over, or collected, has one more axis outside the body than inside.
        inputs = zip(equation.invars, body.invars, strict=True)
        results = zip(equation.outvars, body.outvars, strict=True)
        whole = sum(shape_of(outer) == shape_of(inner) for outer, inner in inputs)
        carried = sum(shape_of(outer) == shape_of(inner) for outer, inner in results)
        if not self._runs_over_rows(equation.params["length"]):
            return self._loop(body, given, range(whole - carried, whole))
        marks = _union(given) - {Mark.INDEX}
        is_a_map = not carried and not _union(given[:whole]) & _BY_ROW
        return [marks if is_a_map else marks | {Mixing(is_sure=False)}] * len(equation.outvars)

    def _while(self, equation: Any, given: list[Marks]) -> list[Marks]:
        (condition,) = jaxprs_in_params({"": equation.params["cond_jaxpr"]})
        (body,) = jaxprs_in_params({"": equation.params["body_jaxpr"]})
        own, inputs = len(given) - len(body.invars), len(body.invars)
        results = self._loop(body, given[own:], range(inputs - len(body.outvars), inputs))
        (goes_on,) = self.program(condition, given[:own] + results)
        return [marks | _doubted(goes_on) for marks in results]

    def _loop(self, body: Any, given: list[Marks], carried: range) -> list[Marks]:
        """Follow a body until its carried inputs, which are its first results, gain no marks."""
        given = list(given)
        while True:
            before, results = list(map(_kinds, given)), self.program(body, given)
            for place, marks in zip(carried, results, strict=False):
                given[place] |= marks
            if list(map(_kinds, given)) == before:
                return [given[place] for place in carried] + results[len(carried) :]

    def _constant(self, value: Any) -> Marks:
        if not _is_known_number(value):
            return _NONE
        if not np.ndim(value) and self._counts_rows(np.asarray(value)):
            return frozenset({Mark.PLACE})
        for axis in self._axes(np.shape(value)):
            by_row = np.moveaxis(np.asarray(value), axis, 0)
            if np.array_equal(by_row.ravel(), np.arange(self.rows)):
                return frozenset({Mark.PLACE, Mark.INDEX})
            if (by_row != by_row[0]).any():
                return frozenset({Mark.PLACE})
        if self.varying and _content(value, self.rows) in self.varying:
            return frozenset({Mark.PLACE})
        return _NONE

    def _counts_rows(self, number: np.ndarray) -> bool:
        """Say whether this is a factor such as `len(x)` or `1 / x.size`, and not an index."""
        if number.dtype.kind != "f" or not 1e-5 < abs(number) < 1e5:
            return False
        times = max(abs(float(number)), 1 / abs(float(number))) / self.rows
        return math.isclose(times, round(times), rel_tol=2e-7)

    def _axes(self, shape: Sequence[int]) -> list[int]:
        return [axis for axis, size in enumerate(shape) if self._runs_over_rows(size)]

    def _runs_over_rows(self, size: int) -> bool:
        return size > 0 and size % self.rows == 0


def _constants(closed: Any, rows: int) -> frozenset[int]:
    """Return the `_content` of each number and array that is compiled into a program."""
    operands = [x for equation in equations(closed.jaxpr) for x in equation.invars]
    literals = [x.val for x in (*operands, *closed.jaxpr.outvars) if isinstance(x, Literal)]
    return frozenset(_content(x, rows) for x in (*closed.consts, *literals) if _is_known_number(x))


def _content(value: Any, rows: int) -> int:
    """Return a hash of a constant's values, of which only the first row's count."""
    array = np.asarray(value)
    first_row = tuple(slice(None) if size % rows else slice(1) for size in array.shape)
    return hash((array.dtype.name, array[first_row].tobytes()))


def _is_known_number(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and jnp.isdtype(_dtype(value), "numeric")


def _is_a_call(equation: Any, inner: Any) -> bool:
    def shapes(program: Any) -> list[Any]:
        return [list(map(shape_of, ends)) for ends in (program.invars, program.outvars)]

    return shapes(equation) == shapes(inner) and not equation.primitive.name.startswith("scatter")


def _keeps_index(name: str, given: list[Marks]) -> bool:
    if name == "select_n":  # Indexing adds the axis' size to any index that is negative.
        return Mark.INDEX in given[1] and not given[0] & _BY_ROW
    return name in (*_RESHAPING, "concatenate") and Mark.INDEX in _union(given)


def _doubted(marks: Marks) -> Marks:
    """A branch or a loop's end that follows all rows is often only `vmap`'s, and changes none."""
    return frozenset(Mixing(is_sure=False) if isinstance(x, Mixing) else x for x in marks)


def _kinds(marks: Marks) -> set[Any]:
    return {dataclasses.astuple(x) if isinstance(x, Mixing) else x for x in marks}


def _union(marks: Iterable[Marks]) -> Marks:
    return _NONE.union(*marks)


def _dtype(array: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(getattr(array, "dtype", type(array)), True)
