"""Running a traced program so that each NaN and infinity says where it came from.

Beside each array of floats goes an array of *tags*, of the same shape. A finite element has the
tag `CLEAN`. Any other inherits a tag from the elements that it was computed from, or else gets
that of the operation which made it. So an infinity that a softmax absorbs, or a NaN that `where`
drops, leaves no mark on the results.

A tag is a rank and then the number of a `Site`, and among several the least is inherited: NaN
comes before infinity, that before minus infinity, which masks use, and an earlier site first.

One input's bad values can instead be *followed*. Then all that is computed from them has a tag,
finite or not, and only a mask stops it: a `where` or a factor of 0 that the batch alone decides.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params

from jaxtrain._train._jaxprs import shape_of
from jaxtrain._train._module_paths import module_in

CLEAN = np.int32(2**31 - 1)  # All its bits are set, so it stays the same with any rank.
_NAN, _INFINITY, _MINUS_INFINITY, _WRITTEN_INFINITY = np.arange(4, dtype=np.int32) << 28  # Ranks
_NUMBER = np.int32(2**28 - 1)  # The other bits.

_JAX = Path(jax.__file__).parent
_LIBRARIES = _JAX, Path(flax.__file__).parent, Path(optax.__file__).parent
_ENGINE = Path(__file__).parent, Path(__file__).parents[1] / "_model"

# fmt: off
_CALLS = "jit", "closed_call", "call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"
_MOVES = (  # These move tags as they move values.
    "broadcast_in_dim", "concatenate", "copy", "dynamic_slice", "dynamic_update_slice", "name",
    "pad", "reshape", "rev", "select_n", "sharding_constraint", "slice", "split", "squeeze",
    "stack", "stop_gradient", "tile", "transpose", "unstack",
)
_ELEMENTWISE = (
    "abs", "acos", "acosh", "add", "add_any", "asin", "asinh", "atan", "atan2", "atanh", "cbrt",
    "ceil", "clamp", "complex", "conj", "convert_element_type", "cos", "cosh", "digamma", "div",
    "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "imag", "integer_pow", "lgamma",
    "log", "log1p", "logistic", "max", "min", "mul", "neg", "pow", "real", "reduce_precision",
    "rem", "round", "rsqrt", "sign", "sin", "sinh", "sqrt", "square", "sub", "tan", "tanh",
)
# fmt: on
_REDUCTIONS = "reduce_max", "reduce_min", "reduce_prod", "reduce_sum"


class Source(enum.Flag):
    """What an array is computed from, besides the batch and constants."""

    BATCH_ALONE = 0
    VARIABLES = enum.auto()
    NO_MASK = enum.auto()  # The variables or chance, other than through a test for NaN.


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a value can go bad: in an input of the program, or in one of its operations."""

    name: str  # The input's or the operation's.
    holder: str | None = None  # For an input, what it is a part of.
    module: str | None = None
    is_backward: bool = False
    tracebacks: tuple[Any, ...] = ()  # From the innermost program outwards.
    is_fixed: bool = False  # It gives the same values whatever the models' variables are.
    is_opaque: bool = False  # A function of JAX's, which also stands for all that it calls.

    def line(self) -> str | None:
        """Return the innermost `file:line` that led here and is not a library's."""
        for traceback in filter(None, self.tracebacks):
            for frame in traceback.frames:
                file = Path(frame.file_name)
                if any(map(file.is_relative_to, _ENGINE)):
                    break
                if not any(map(file.is_relative_to, _LIBRARIES)):
                    return f"{file.name}:{frame.line_num}"
        return None


class Tagged(NamedTuple):
    value: Any
    tags: Any = None  # None for integers, and for constants until they are used.


class Provenance:
    """Evaluates programs on `Tagged` values, under `jit`.

    Args:
        sites: Each site that is met is added to this list. See `site_of`.
        backward_only: A traced flag. If it is set, only the backward pass gives out tags.
        followed: A traced tag. Unless it is `CLEAN`, the input that it names is followed.
    """

    def __init__(self, sites: list[Site], backward_only: Any, followed: Any) -> None:
        self._sites, self._followed, self._is_following = sites, followed, followed != CLEAN
        # Setting all of a tag's bits wipes it out.
        self._forward_bits = jnp.where(backward_only | self._is_following, CLEAN, np.int32(0))
        self._finite_bits = jnp.where(self._is_following, np.int32(0), CLEAN)

    def given(self, value: Any, site: Site) -> Tagged:
        """Return an input of the program, with its tags."""
        if not _is_float(value):
            return Tagged(value)
        own, number = self._number(site), np.int32(len(self._sites) - 1)
        own = jnp.where((self._followed & _NUMBER) == number, number, own)
        return Tagged(value, _tags(value, CLEAN, own, CLEAN))

    def run(
        self, program: Any, inputs: Sequence[Tagged], sources: Sequence[Source], around: Site
    ) -> list[Tagged]:
        """Return the results of a jaxpr, open or closed, that is called at the site `around`."""
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        known = dict(zip(jaxpr.constvars, map(Tagged, constants), strict=True))
        known.update(zip(jaxpr.invars, inputs, strict=True))
        source_of = dict.fromkeys(jaxpr.constvars, Source.BATCH_ALONE)
        source_of.update(zip(jaxpr.invars, sources, strict=True))

        def read(variable: Any, site: Site) -> Tagged:
            found = Tagged(variable.val) if isinstance(variable, Literal) else known[variable]
            if found.tags is not None or not _is_float(found.value):
                return found
            return Tagged(found.value, self._constant_tags(found.value, site))

        for equation in jaxpr.eqns:
            used = [
                Source.BATCH_ALONE if isinstance(x, Literal) else source_of[x]
                for x in equation.invars
            ]
            source = _joined(used)
            site = _site_of(equation, around, is_fixed=Source.VARIABLES not in source)
            results = self._equation(equation, [read(x, site) for x in equation.invars], used, site)
            known.update(zip(equation.outvars, results, strict=True))
            if _tests_for_nan(equation):
                source &= ~Source.NO_MASK
            source_of.update(dict.fromkeys(equation.outvars, source))
        return [read(x, around) for x in jaxpr.outvars]

    def _equation(
        self, equation: Any, inputs: list[Tagged], sources: list[Source], site: Site
    ) -> list[Tagged]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            if params.get("differentiated"):  # Or XLA would keep what `remat` computes again.
                inputs = lax.optimization_barrier(inputs)
            return self.run(next(iter(_programs(params))), inputs, sources, site)
        if name == "cond":
            inner = [x | sources[0] for x in sources[1:]]
            run = functools.partial(self.run, sources=inner, around=site)
            branches = [functools.partial(run, x) for x in params["branches"]]
            return lax.switch(inputs[0].value, branches, inputs[1:])
        if name == "scan":
            return self._scan(equation, inputs, sources, site)
        values = _bind(equation, [x.value for x in inputs])
        if not any(map(_is_float, values)):
            return [Tagged(x) for x in values]
        if name in _MOVES:
            tags = self._past_masks(name, inputs, sources, _moved(equation, inputs), site)
            return list(map(Tagged, values, tags))
        own = self._number(site)
        tags = self._past_masks(name, inputs, sources, _inherited(equation, inputs), site)
        return [
            Tagged(x, _tags(x, inherited, own, self._finite_bits) if _is_float(x) else None)
            for x, inherited in zip(values, tags, strict=True)
        ]

    def _past_masks(
        self, name: str, inputs: list[Tagged], sources: list[Source], tags: list[Any], site: Site
    ) -> list[Any]:
        """Correct the tags that an operation hands on, for when an input is followed."""
        if site.is_backward:
            return tags
        masks = [x for x, y in zip(inputs, sources, strict=True) if Source.NO_MASK not in y]
        if name == "mul":
            for mask in (x for x in masks if x.tags is not None):
                is_masked = self._is_following & (mask.value == 0) & (mask.tags == CLEAN)
                tags = [jnp.where(is_masked, CLEAN, tags[0])]
        choices = [y for x, y in zip(inputs, sources, strict=True) if x.tags is None]
        if name in (*_MOVES, "gather") and Source.NO_MASK in _joined(choices):
            # As in an activation or in dropout, which might as well have chosen other values.
            cases = [x.tags for x in inputs if x.tags is not None]
            cases = cases if name == "select_n" else list(map(least, cases))
            tags = [jnp.minimum(tags[0], functools.reduce(jnp.minimum, cases) | self._finite_bits)]
        return tags

    def _scan(
        self, equation: Any, inputs: list[Tagged], sources: list[Source], site: Site
    ) -> list[Tagged]:
        params = equation.params
        body = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])
        # What is scanned over, or collected, has one more axis outside the body than inside.
        whole = _count_same_shapes(equation.invars, body.invars)
        carried = _count_same_shapes(equation.outvars, body.outvars)
        fixed, first = inputs[: whole - carried], inputs[whole - carried : whole]
        inner = [*sources[: len(fixed)], *[_joined(sources)] * carried, *sources[whole:]]

        def turn(carry: list[Tagged], sliced: list[Tagged]) -> Any:
            results = self.run(params["jaxpr"], [*fixed, *carry, *sliced], inner, site)
            return results[:carried], results[carried:]

        last, collected = lax.scan(
            turn, first, inputs[whole:], length=params["length"], reverse=params["reverse"]
        )
        return [*last, *collected]

    def _constant_tags(self, value: Any, site: Site) -> Any:
        if not isinstance(value, jax.Array) and not np.ndim(value) and np.isfinite(value):
            return CLEAN
        own = self._number(site)
        tags = jnp.where(jnp.isnan(value), own, own | _WRITTEN_INFINITY)
        return jnp.where(jnp.isfinite(value), CLEAN, tags)

    def _number(self, site: Site) -> Any:
        if not self._sites or self._sites[-1] is not site:
            self._sites.append(site)
        number = np.int32(len(self._sites) - 1)
        return number if site.is_backward else lax.bitwise_or(number, self._forward_bits)


def site_of(tag: Any, sites: Sequence[Site]) -> Site | None:
    return None if tag == CLEAN else sites[tag & _NUMBER]


def least(tags: Any, axes: Any = None) -> jax.Array:
    """Return the tag to blame among many, or `CLEAN` for an array that has none."""
    return jnp.min(CLEAN if tags is None else tags, axes, initial=CLEAN)


@jax.jit
def _tags(value: jax.Array, inherited: jax.Array, own: jax.Array, finite_bits: Any) -> jax.Array:
    """This runs for every operation, so it is written to be quick to trace and to compile."""

    def pick(condition: jax.Array, one: Any, other: Any) -> jax.Array:
        return lax.select(condition, *(jnp.broadcast_to(x, value.shape) for x in (one, other)))

    inherited = jnp.broadcast_to(inherited, value.shape)
    if jnp.iscomplexobj(value):
        value = value.real + 0 * value.imag
    is_nan = value != value
    # An infinity that the user wrote is meant. The fault is with what makes a NaN of it.
    is_new = inherited >= pick(is_nan, _WRITTEN_INFINITY, CLEAN)
    is_written = (inherited & ~_NUMBER) == _WRITTEN_INFINITY
    rank = pick(is_written, _WRITTEN_INFINITY, pick(value > 0, _INFINITY, _MINUS_INFINITY))
    tags = pick(is_new, own, inherited & _NUMBER) | pick(is_nan, _NAN, rank)
    return pick(lax.is_finite(value), inherited | finite_bits, tags)


def _joined(sources: Sequence[Source]) -> Source:
    return functools.reduce(Source.__or__, sources, Source.BATCH_ALONE)


def _tests_for_nan(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "jit":
        return equation.params["name"] in ("isnan", "isfinite")
    return name == "is_finite" or (name == "ne" and equation.invars[0] is equation.invars[1])


def _moved(equation: Any, inputs: list[Tagged], **changed: Any) -> list[Any]:
    return _bind(equation, [x.value if x.tags is None else x.tags for x in inputs], **changed)


def _inherited(equation: Any, inputs: list[Tagged]) -> list[Any]:
    """For each result, return the least tags of the elements that it is computed from."""
    name, params = equation.primitive.name, equation.params
    tags = [x.tags for x in inputs if x.tags is not None]
    if name == "gather":  # It gives NaN for an index that is out of range.
        return _moved(equation, inputs, fill_value=int(CLEAN))
    if name in _ELEMENTWISE and tags:
        return [functools.reduce(lax.min, [x for x in tags if x is not CLEAN] or tags)]
    if name in _REDUCTIONS:
        return [least(tags[0], params["axes"])]
    if name == "dot_general" and len(tags) == 2:
        return [_through_product(*tags, params["dimension_numbers"])]
    return [least(jnp.array([CLEAN, *map(least, tags)]))] * len(equation.outvars)


@functools.partial(jax.jit, static_argnums=2)
def _through_product(left: jax.Array, right: jax.Array, dimensions: Any) -> jax.Array:
    """A product's axes are those of the batch, then the left's free ones, then the right's."""

    def kept(tags: jax.Array, summed: Sequence[int], batch: Sequence[int]) -> jax.Array:
        order = [*summed, *batch]
        return least(jnp.moveaxis(tags, order, range(len(order))), range(len(summed)))

    left, right = map(kept, (left, right), *dimensions)
    shared = len(dimensions[1][0])
    return jnp.minimum(
        jnp.expand_dims(left, range(left.ndim, left.ndim + right.ndim - shared)),
        jnp.expand_dims(right, range(shared, left.ndim)),
    )


def _site_of(equation: Any, around: Site, *, is_fixed: bool) -> Site:
    if around.is_opaque:
        return around
    name, source = equation.primitive.name, equation.source_info
    # JAX reuses the traces of its own functions, which so hold the lines of their first caller.
    is_opaque = name == "jit" and _is_from_jax(equation.params["jaxpr"].jaxpr)
    return Site(
        name=equation.params["name"].strip("_") if is_opaque else name,
        module=module_in(source.name_stack) or around.module,
        is_backward=around.is_backward or "transpose(" in str(source.name_stack),
        tracebacks=(source.traceback, *around.tracebacks),
        is_fixed=is_fixed,
        is_opaque=is_opaque,
    )


def _is_from_jax(jaxpr: Any) -> bool:
    return Path(jaxpr.debug_info.func_filename or "").is_relative_to(_JAX)


def _programs(params: dict[str, Any]) -> list[Any]:
    """Return the programs among an equation's parameters, with any constants that they have."""
    return [x for x in params.values() if any(jaxprs_in_params({"": x}))]


def _bind(equation: Any, values: list[Any], **changed: Any) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        found = primitive.bind(*values, **primitive.get_bind_params(equation.params | changed))
    return found if primitive.multiple_results else [found]


def _count_same_shapes(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(shape_of(x) == shape_of(y) for x, y in zip(outer, inner, strict=True))


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(getattr(jax.typeof(value), "dtype", bool), jnp.inexact)
