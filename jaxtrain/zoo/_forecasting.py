"""What a forecasting network is given, and what it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
from flax import nnx


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForecastSpec:
    """The sizes that a network is built for.

    Attributes:
        context: Steps of history that the forecast is conditioned on.
        horizon: Steps to forecast.
        season: Steps in a cycle, or 1.
        outputs: Numbers that the head needs for each step. The first is the centre.
        lookback: Further steps of history before the context, which the network asked for.
        known, calendar, past, static: The last axes of those fields of a `Window`.
    """

    context: int
    horizon: int
    season: int = 1
    outputs: int = 1
    lookback: int = 0
    known: int = 0
    calendar: int = 0
    past: int = 0
    static: int = 0

    @property
    def history(self) -> int:
        """Steps of history in a window."""
        return self.lookback + self.context


class Window(NamedTuple):
    """A batch of histories, each scaled by its own values. Categories come as embeddings."""

    target: jax.Array  # (rows, history), 0 where missing.
    observed: jax.Array  # (rows, history), 1 or 0.
    zero: jax.Array  # (rows,): where 0 lies on each row's scale.
    known: jax.Array  # (rows, history + horizon, spec.known)
    calendar: jax.Array  # (rows, history + horizon, spec.calendar)
    past: jax.Array  # (rows, history, spec.past)
    static: jax.Array  # (rows, spec.static)


class Scaled(NamedTuple):
    """A network's outputs where the head is to describe `(target - loc) / scale`."""

    outputs: jax.Array  # (rows, horizon, spec.outputs)
    loc: jax.Array  # (rows, horizon)
    scale: jax.Array  # (rows, horizon), positive.


class ForecastNet(nnx.Module):
    """The defaults of a forecasting network. Any Flax module may set these without subclassing.

    A network is built as `Net(spec, rngs=rngs, **options)`. Called with a `Window`, it returns
    shape (rows, horizon, spec.outputs), or a `Scaled`.

    Attributes:
        default_head: The head, unless the user names one.
        covariates: Which of "known", "calendar", "past" and "static" it reads.
        train_defaults: Training options that suit it, such as `lr` and `batch_size`.
    """

    default_head: ClassVar[str] = "quantiles"
    covariates: ClassVar[tuple[str, ...]] = ()
    train_defaults: ClassVar[Mapping[str, Any]] = {}

    @staticmethod
    def default_context(horizon: int, season: int) -> int:
        """Return the context that suits long series. It is cut down for short ones."""
        return max(5 * horizon, 3 * season, 16)

    @staticmethod
    def lookback(season: int) -> int:
        """Return the steps of history that it needs before the context, such as for lags."""
        return 0


def trait(network: type, name: str) -> Any:
    """Return one of the attributes of `ForecastNet` as `network` has it."""
    return getattr(network, name, getattr(ForecastNet, name))


def flat(x: jax.Array) -> jax.Array:
    """Fold all axes but the rows into one."""
    return jax.lax.collapse(x, 1)
