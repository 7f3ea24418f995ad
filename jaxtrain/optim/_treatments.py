"""Telling whether two optimisers would treat a parameter alike, without running them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxtrain.optim._optax import Params

Treatments = dict[str, int]


def treatments(update: Callable[[Params], Params], params: Params) -> Treatments:
    """Return, for each parameter, a hash of all the operations that its update is made by.

    It ignores the order of operands, since a norm's terms come in the order of the tree's leaves.
    """
    closed, names = jax.make_jaxpr(update)(params), sorted(params)
    hashes = _hashes(closed.jaxpr, list(map(hash, names)), closed.consts)
    return dict(zip(names, hashes, strict=True))


def _hashes(jaxpr: Any, given: Sequence[int], constants: Sequence[Any] = ()) -> list[int]:
    known = dict(zip(jaxpr.invars, given, strict=True))
    known.update(zip(jaxpr.constvars, map(_hash_of_value, constants), strict=False))

    def read(variable: Any) -> int:
        if isinstance(variable, Literal):
            return _hash_of_value(variable.val)
        return known.get(variable, 0)

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [read(x) for x in equation.invars]
        inner = list(jaxprs_in_params(equation.params))
        if name == "cond":
            branches = [_hashes(branch, inputs[1:]) for branch in inner]
            results = list(map(hash, zip(*branches, strict=True)))
        elif name == "jit":
            results = _hashes(inner[0], inputs)
        elif name == "add":
            results = [sum(inputs) % 2**61]
        else:
            axes = equation.params.get("permutation"), equation.params.get("new_sizes")
            results = [hash((name, axes, *sorted(inputs)))] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _hash_of_value(value: Any) -> int:
    if isinstance(value, jax.core.Tracer) or jax.dtypes.issubdtype(
        jax.typeof(value).dtype, jax.dtypes.prng_key
    ):
        return 0
    return hash(np.asarray(value).tobytes())
