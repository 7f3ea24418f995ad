"""What known covariates add to a series, for `blend`."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers import dense
from jaxtrain.zoo import ForecastSpec, Window

# Adam moves each number by about the rate, too slowly for the few that shape the whole forecast.
QUICK = 5.0
_REGRESSED_STEPS = 512
_PERSISTENCE = 0.8  # Of a change over a season, from one step to the next.
_EVIDENCE_TO_TRUST = 4  # The squared t statistic at which a slope counts half.


class Effect(nnx.Module):
    """One function for all series. Returns shape (rows, context + horizon), with a mean of 0."""

    def __init__(self, spec: ForecastSpec, rngs: nnx.Rngs) -> None:
        self.hidden = dense(spec.known + spec.calendar + spec.static, 16, rngs, gain=2)
        self.output = dense(16 + spec.known, 1, rngs, gain=0)

    def __call__(self, window: Window) -> jax.Array:
        static = jnp.repeat(window.static[:, None], window.known.shape[1], axis=1)
        hidden = self.hidden(jnp.concatenate([window.known, window.calendar, static], axis=-1))
        effect = self.output(jnp.concatenate([jax.nn.relu(hidden), window.known], axis=-1))[..., 0]
        return QUICK * _centred(effect, window.observed)


class AdaptedEffect(Effect):
    """Adds a regression within each window, of what the shared function leaves.

    So a series may respond in its own way, and little data is enough. How far each column's
    regression is trusted is learnt.
    """

    def __init__(self, spec: ForecastSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs)
        self.context = spec.context
        self.steps = min(spec.context, max(_REGRESSED_STEPS, 3 * spec.season))
        self.lag = spec.season if 2 * spec.season + 2 <= spec.context else 0
        self.trust = nnx.Param(jnp.zeros(1 + spec.known))

    def __call__(self, window: Window) -> jax.Array:
        shared = super().__call__(window)
        columns = jnp.concatenate([shared[:, None], window.known.mT], axis=1)
        columns = jax.lax.stop_gradient(columns.astype(jnp.float32))
        recent = slice(self.context - self.steps, self.context)
        rest = window.target[:, None, recent] - columns[:, :1, recent]
        observed = window.observed[:, None, recent].astype(jnp.float32)
        (y, pairs), (x, _) = (
            self._changes(rest, observed),
            self._changes(columns[..., recent], observed),
        )

        slopes, explained = _regress(y, x)
        evidence = pairs.sum(-1) * explained
        slopes *= evidence / (evidence + _EVIDENCE_TO_TRUST)
        # Each column was regressed alone, so those that move together have overshot.
        together, _ = _regress(y, (slopes[..., None] * x).sum(1, keepdims=True))
        slopes *= together.clip(0, 1) * jax.nn.sigmoid(1 + 4 * QUICK * self.trust[...])
        return shared + _centred((slopes[..., None] * columns).sum(1), window.observed)

    def _changes(self, x: jax.Array, observed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Take out the season and the level. Returns what is left, and where that is known."""
        if lag := self.lag:
            x, observed = x[..., lag:] - x[..., :-lag], observed[..., lag:] * observed[..., :-lag]
        pairs = observed[..., 1:] * observed[..., :-1]
        return pairs * (x[..., 1:] - (_PERSISTENCE if lag else 1) * x[..., :-1]), pairs


def _regress(y: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the slope on each column alone, and the share of `y` that it explains."""
    xy, xx, yy = (x * y).sum(-1), (x * x).sum(-1) + 1e-6, (y * y).sum(-1) + 1e-6
    return xy / xx, xy**2 / (xx * yy)


def _centred(effect: jax.Array, observed: jax.Array) -> jax.Array:
    total = (effect[:, : observed.shape[1]] * observed).sum(1, keepdims=True)
    return effect - total / jnp.maximum(observed.sum(1, keepdims=True), 1)
