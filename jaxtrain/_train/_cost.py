"""What a traced objective costs, which decides how many steps share a call."""

import dataclasses
import math
from typing import Any

from jax.extend.core import jaxprs_in_params

_MOST_STEPS_PER_CALL = 1024
# Forward operations in a call: enough to hide the dispatch, and little enough to stop promptly.
_CPU_BUDGET = 2e9
_ACCELERATOR_BUDGET = 5e11
_SWEEP_BUDGET, _MOST_ROWS_IN_A_SWEEP = 2**28, 2048


@dataclasses.dataclass(frozen=True)
class Cost:
    """A rough count of a forward pass's operations, and whether it convolves."""

    operations: int
    convolves: bool

    def may_loop(self, platform: str) -> bool:
        """Say whether the pass may go inside a device loop."""
        # XLA's CPU convolutions are some thirty times slower there.
        return not (self.convolves and platform == "cpu")

    def steps_per_call(self, platform: str) -> int:
        """Depends on shapes alone, so that the calls of a resumed run fall in the same places."""
        budget = _CPU_BUDGET if platform == "cpu" else _ACCELERATOR_BUDGET
        return int(min(max(budget // max(self.operations, 1), 1), _MOST_STEPS_PER_CALL))

    def rows_to_sweep(self, rows: int) -> int:
        """Return how many rows a device may take at once, given that this is the cost of `rows`."""
        # Every value in memory took an operation to make, so this bounds memory too.
        return max(
            min(rows * _SWEEP_BUDGET // max(self.operations, 1), _MOST_ROWS_IN_A_SWEEP), rows
        )


def cost_of(jaxpr: Any) -> Cost:
    operations, convolves = 0, False
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        size = sum(math.prod(getattr(out.aval, "shape", ())) for out in equation.outvars)
        if name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            size *= math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval.shape
            size *= math.prod(kernel) // kernel[equation.params["dimension_numbers"].rhs_spec[0]]
            convolves = True
        operations += size
        for inner in map(cost_of, jaxprs_in_params(equation.params)):
            operations += inner.operations * (equation.params["length"] if name == "scan" else 1)
            convolves |= inner.convolves
    return Cost(operations, convolves)
