"""Walking through a traced program."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params


def sources_of(jaxpr: Any, results: Iterable[Any]) -> set[Any]:
    """Return the variables that `results` may depend on."""
    needed = {x for x in results if not isinstance(x, Literal)}
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            # An empty array carries nothing. `jnp.pad` makes one from the first and last rows.
            needed.update(
                x for x in equation.invars if not isinstance(x, Literal) and 0 not in shape_of(x)
            )
    return needed


def _inside(equation: Any) -> list[Any]:
    """Return the programs that an equation holds, such as a loop's body."""
    return list(jaxprs_in_params(equation.params))


def on_cpu(equation: Any) -> list[Any]:
    """Return the same, but of a `platform_dependent` only the branch that a CPU takes."""
    for index, platforms in enumerate(equation.params.get("branches_platforms") or ()):
        if platforms is None or "cpu" in platforms:
            return [_inside(equation)[index]]
    return _inside(equation)


def chooses_platform(equation: Any) -> bool:
    return equation.primitive.name == "platform_index" or bool(
        equation.params.get("branches_platforms")
    )


def equations(jaxpr: Any, inside: Callable = _inside) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in inside(equation):
            yield from equations(inner, inside)


def shape_of(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())
