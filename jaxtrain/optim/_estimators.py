"""Gradient estimators: what the optimiser is given in place of the full gradient.

SCott is from Lu, Park, Chen, Wang, De Sa and Foster, "Variance reduced training with stratified
sampling for forecasting models" (2021).
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxtrain._base import InputTypeError, check_choice, check_count, check_number

GRADIENTS = ("plain", "stratified", "scsg", "scott")


class Anchor(NamedTuple):
    """Parameters at which the full gradient was estimated with care."""

    params: Any
    gradient: Any
    norm: jax.Array  # Of `gradient`.
    steps_left: jax.Array

    @property
    def due(self) -> jax.Array:
        return self.steps_left <= 0


@dataclasses.dataclass(frozen=True)
class Estimator:
    """A choice of gradient estimator, for `jt.fit`.

    Attributes:
        name: `plain`, `stratified`, `scsg` or `scott`.
        refresh_every: The most steps that `scsg` and `scott` take from one anchor.
        gamma: `scott` refreshes sooner, once the squared norm of a step's estimate is at most
            this share of the anchor gradient's.

    Examples:
        >>> jt.optim.Estimator("scott", refresh_every=50)  # For fit(..., gradient=...).
        Estimator(name='scott', refresh_every=50, gamma=0.25)
    """

    name: str = "plain"
    _: dataclasses.KW_ONLY
    refresh_every: int = 20
    gamma: float = 0.25

    def __post_init__(self) -> None:
        check_choice("gradient", self.name, GRADIENTS)
        check_count("refresh_every", self.refresh_every)
        check_number("gamma", self.gamma, 0)


def has_anchor(estimator: Estimator) -> bool:
    """Whether steps are corrected by a large batch's gradient."""
    return estimator.name in ("scsg", "scott")


def as_estimator(gradient: Any) -> Estimator:
    if not isinstance(gradient, str | Estimator):
        raise InputTypeError(
            f"gradient must be one of {', '.join(GRADIENTS)}, or a jt.optim.Estimator; "
            f"got {gradient!r:.60}."
        )
    return Estimator(gradient.lower()) if isinstance(gradient, str) else gradient


def first_anchor(params: Any) -> Anchor:
    """Return an anchor that is due, so that the first step replaces it."""
    return Anchor(params, optax.tree.zeros_like(params), jnp.float32(0), jnp.int32(0))


def refresh(
    estimator: Estimator, anchor: Anchor, params: Any, estimate: Callable[[], Any]
) -> Anchor:
    """Move a due anchor to `params`. Only then is `estimate()`, the gradient there, computed."""

    def moved() -> Anchor:
        gradient = estimate()
        norm = global_norm(gradient).astype(jnp.float32)
        # A non-finite gradient costs one skipped step, and is then drawn again.
        steps = jnp.where(jnp.isfinite(norm), estimator.refresh_every, 1)
        return Anchor(params, gradient, norm, steps.astype(jnp.int32))

    return jax.lax.cond(anchor.due, moved, lambda: anchor)


def corrected(anchor: Anchor, here: Any, at_anchor: Any) -> Any:
    """Combine one batch's gradients at the current parameters and at the anchor's."""
    return jax.tree.map(lambda x, a, g: (x - a) + g, here, at_anchor, anchor.gradient)


def aged(estimator: Estimator, anchor: Anchor, norm: jax.Array) -> Anchor:
    """Count a step whose estimate had this norm."""
    shrunk = estimator.name == "scott" and norm <= estimator.gamma**0.5 * anchor.norm
    return anchor._replace(steps_left=jnp.where(shrunk, 0, anchor.steps_left - 1))


def global_norm(tree: Any) -> jax.Array:
    wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)
    # One product for each array is a third of the kernels that squaring and summing take.
    # `vdot` would flatten the array first, for which a sharded one has to be gathered.
    leaves = jax.tree.leaves(wide)
    return jnp.sqrt(
        sum(jnp.tensordot(x.conj(), x, x.ndim, precision="highest").real for x in leaves)
    )
