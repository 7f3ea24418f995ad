"""Telling whether an objective compares the rows of a batch."""

import math
from typing import Any

from jax.extend.core import Literal

from jaxtrain._base import LOG
from jaxtrain._parallel import Devices
from jaxtrain._train._calls import Call
from jaxtrain._train._jaxprs import chooses_platform, on_cpu, shape_of, sources_of
from jaxtrain._train._objective import Objective

_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather")
_ALONG_AN_AXIS = ("sort", "rev", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_USE_CONTEXT = "Compare with context.all_gather(x), and mask padding with context.real."


class RowChecks:
    """Looks for objectives whose result would depend on how a batch is split or padded."""

    def __init__(self, objective: Objective, devices: Devices) -> None:
        self._objective, self._devices = objective, devices
        self._compares_rows = False
        self._said: set[str] = set()

    def check_trace(self, found: Any, call: Call) -> None:
        self._compares_rows |= found.compares_rows
        self._warn_of_split_batches(found, micro_batches=call.weights.shape[-2])
        self.warn_of_padding(call)

    def warn_of_padding(self, call: Call) -> None:
        if self._compares_rows and not self._objective.takes_context and not call.weights.all():
            self._warn(
                "The objective compares the rows of a batch, and a short batch is padded on the "
                f"device by repeating rows. {_USE_CONTEXT}"
            )

    def _warn_of_split_batches(self, found: Any, micro_batches: int) -> None:
        if found.compares_rows and self._devices.total > 1:
            self._warn(
                "The objective compares the rows of a batch, but each device sees only its own, so "
                f"the result depends on the number of devices. {_USE_CONTEXT}"
            )
        if micro_batches > 1 and (found.compares_rows or "all_gather" in found.primitives):
            self._warn(
                "The objective compares the rows of a batch, but with accumulate it sees only one "
                "part of them at a time. Use accumulate=1 for the loss of the whole batch."
            )

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            LOG.warning("%s", message)


def follow_rows(jaxpr: Any, axes: dict, rows: int, results: list, statistics: int = 0) -> bool:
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
        inner, chooses = next(iter(on_cpu(equation)), None), chooses_platform(equation)
        is_call = chooses or equation.primitive.name.endswith(("jit", "_call", "remat2"))
        if inner is not None and is_call:
            # A choice's first input is the number of its branch.
            within = dict(zip(inner.invars, given[1:] if chooses else given, strict=False))
            mixed = follow_rows(inner, within, rows, inner.outvars)
            found = [None if isinstance(x, Literal) else within.get(x) for x in inner.outvars]
        else:
            options = [_axes_after(equation, given, shape_of(x), rows) for x in equation.outvars]
            mixed = any(each is not None and len(each) != 1 for each in options)
            found = [min(each) if each and len(each) == 1 else None for each in options]
        axes.update(zip(equation.outvars, found, strict=False))
        mixes |= mixed and bool(counted.intersection(equation.outvars))
    return mixes


def _axes_after(equation: Any, given: list, shape: tuple, rows: int) -> set[int] | None:
    """Return the result's axes that run over the rows: none or two if it mixes them."""
    name, params = equation.primitive.name, equation.params
    shapes = [shape_of(x) for x in equation.invars]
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
