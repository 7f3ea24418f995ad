"""Finding a `custom_vjp` whose backward rule is not linear, such as one that clips a gradient.

A step adds up the gradients of each device's summed losses, and divides once. That is the gradient
of the batch's mean only if the backward pass is linear. Otherwise it has to start from that mean.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxpr_as_fun, jaxprs_in_params

from jaxtrain._parallel import AXIS
from jaxtrain._train._jaxprs import equations
from jaxtrain._train._objective import Sum
from jaxtrain._train._tracing import has_a_users_derivative

# Autodiff's own backward pass applies none of these to a cotangent.
_NOT_LINEAR = {
    *("abs", "sign", "clamp", "max", "min", "reduce_max", "reduce_min", "lt", "le", "gt", "ge"),
    *("sqrt", "rsqrt", "square", "integer_pow", "pow", "exp", "log", "log1p", "tanh", "logistic"),
    *("round", "floor", "ceil", "sort", "top_k"),
}


def has_nonlinear_rule(program: Any) -> bool:
    """Say whether a traced objective's backward pass surely is not linear in its cotangents."""
    rules = (x for x in equations(program.jaxpr) if x.primitive.name.startswith("custom_vjp"))
    if not any(map(has_a_users_derivative, rules)):
        return False

    def backward(cotangents: list[Any], inputs: list[Any]) -> Any:
        def forward(*floats: Any) -> list[Any]:
            given = iter(floats)
            merged = (next(given) if _is_float(x) else x for x in inputs)
            return list(filter(_is_float, jaxpr_as_fun(program)(*merged)))

        return jax.vjp(forward, *filter(_is_float, inputs))[1](cotangents)

    results, inputs = list(filter(_is_float, program.out_avals)), list(program.in_avals)
    try:
        traced = jax.make_jaxpr(backward, axis_env=[(AXIS, 2)])(results, inputs).jaxpr
    except Exception:  # It also differentiates the batch and the metrics, which a step does not.
        return False
    return _follow(traced, [True] * len(results) + [False] * len(inputs)) is None


def from_the_mean(function: Callable) -> Callable:
    """Wrap `function(arrays, rows, rest) -> (sums, statistics)`. Its values stay as they are."""

    def run(arrays: Any, *others: Any) -> Any:
        weight = jax.lax.stop_gradient(function(arrays, *others)[0]["loss"].weight)
        weight = jnp.where(weight != 0, weight, 1)
        arrays = jax.tree.map(lambda x: _scale_gradient(x, weight) if _is_float(x) else x, arrays)
        sums, statistics = function(arrays, *others)
        loss = Sum(_scale_gradient(sums["loss"].total, 1 / weight), sums["loss"].weight)
        return sums | {"loss": loss}, statistics

    return run


@jax.custom_jvp
def _scale_gradient(x: jax.Array, factor: jax.Array) -> jax.Array:
    return x


_scale_gradient.defjvps(lambda tangent, _, x, factor: (tangent * factor).astype(x.dtype), None)


def _follow(jaxpr: Any, given: Sequence[bool]) -> list[bool] | None:
    """Return which results are made from cotangents, or None if one is used nonlinearly."""
    reached = {x for x, is_reached in zip(jaxpr.invars, given, strict=True) if is_reached}

    def flags(variables: Sequence[Any]) -> list[bool]:
        return [not isinstance(x, Literal) and x in reached for x in variables]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, flags(equation.invars)
        if not any(inputs):
            continue
        if name in _NOT_LINEAR or (name in ("mul", "dot_general") and all(inputs)):
            return None
        results = [True] * len(equation.outvars)
        if name in ("jit", "scan", "cond", "closed_call", "remat2", "custom_jvp_call"):
            own = inputs[1:] if name == "cond" else inputs
            each = [_follow(inner, own) for inner in jaxprs_in_params(equation.params)]
            if None in each:
                return None
            results = [any(x) for x in zip(*filter(None, each), strict=True)]
        reached.update(x for x, flag in zip(equation.outvars, results, strict=False) if flag)
    return flags(jaxpr.outvars)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)
