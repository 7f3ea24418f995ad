"""Code that differs by back end.

The choice is made when a program is lowered, not when it is traced. So a program that is exported
for a GPU or TPU is the one that they would get, on whatever machine it was traced.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

# More would save few launches, and take longer to compile.
_STEPS_IN_A_TURN = 16


def by_back_end(*arguments: Any, cpu: Callable, accelerator: Callable) -> Any:
    """Call one of two functions that give the same result."""
    return jax.lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def scan(step: Callable, carry: Any, xs: Any, *, reverse: bool = False) -> Any:
    """Like `jax.lax.scan`, but unrolled on an accelerator.

    There each turn of a loop launches kernels of its own, to count, to slice and to store. A CPU
    gains nothing from unrolling, and JAX can't unroll a loop of symbolic length.
    """

    def loop(unroll: int) -> Callable:
        return lambda carry, xs: jax.lax.scan(step, carry, xs, reverse=reverse, unroll=unroll)

    if jax.export.is_symbolic_dim(jax.tree.leaves(xs)[0].shape[0]):
        return loop(1)(carry, xs)
    return by_back_end(carry, xs, cpu=loop(1), accelerator=loop(_STEPS_IN_A_TURN))


@jax.custom_vjp
@jax.jit  # So that it is traced once for each shape.
def computed_once(x: jax.Array) -> jax.Array:
    """Return `x`, which a CPU then works out in a loop of its own, as it does its gradient.

    XLA would otherwise repeat a cheap chain of operations in every loop that reads its result. Nor
    does a loop then write over `x`, which XLA's older code generator does one number at a time.
    """
    return by_back_end(x, cpu=_through_a_call, accelerator=lambda x: x)


def _through_a_call(x: jax.Array) -> jax.Array:
    """On a CPU, XLA drops a barrier before it fuses. But it fuses nothing across such a call."""
    return set_xla_metadata(_barrier(x), inlineable="false")


_barrier = jax.jit(jax.lax.optimization_barrier)
computed_once.defvjp(lambda x: (computed_once(x), None), lambda _, d_x: (computed_once(d_x),))
