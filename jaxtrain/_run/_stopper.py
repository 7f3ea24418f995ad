"""The functional early stopper."""

import dataclasses
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxtrain._base import InputError, check_choice, check_count, check_number

# fmt: off
_LOWER_IS_BETTER = frozenset({
    "loss", "losses", "error", "errors", "err", "nll", "perplexity", "cer", "wer", "mae", "mse",
    "rmse", "mape", "smape", "mase", "nd", "wql", "crps", "msis",
})
_HIGHER_IS_BETTER = frozenset({
    "acc", "accuracy", "corr", "correlation", "pearson", "spearman", "ic", "icir", "auc", "f1",
    "r2", "precision", "recall",
})
# fmt: on


class StopperState(NamedTuple):
    """What the stopper knows after some epochs. Every field is a scalar array."""

    epoch: jax.Array  # The number of values seen.
    best_value: jax.Array  # Infinitely bad until a finite value comes.
    best_epoch: jax.Array  # Counts from 1, and is 0 until a finite value comes.
    wait: jax.Array  # Epochs since the last improvement that counted.
    should_stop: jax.Array
    to_beat: jax.Array  # The last value that reset `wait`, or else the baseline.


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """Decides which epoch is best and when to stop, by a pure `init` and `update`.

    Attributes:
        monitor: The scalar metric to follow.
        mode: `"min"`, `"max"`, or `"auto"` to tell from the metric's name.
        patience: Stop after this many epochs without improvement. None never stops.
        min_delta: An improvement must exceed this to count against the patience.
        baseline: An improvement must also beat this value to count.
        min_epochs: Never stop before this epoch.
        start_after: Patience is not used up until some value has beaten this one.
        restore_best: Leave the model on its best epoch, however the run ends.

    Examples:
        >>> stopper = jt.EarlyStopping("val_loss", patience=2)
        >>> state = stopper.init()
        >>> for value in [3.0, 2.0, 2.5, 2.0]:
        ...     state = stopper.update(state, value)
        >>> bool(state.should_stop), int(state.best_epoch)
        (True, 2)
    """

    monitor: str = "val_loss"
    _: dataclasses.KW_ONLY
    mode: str = "auto"
    patience: int | None = 10
    min_delta: float = 0.0
    baseline: float | None = None
    min_epochs: int = 0
    start_after: float | None = None
    restore_best: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.monitor, str) or not self.monitor:
            raise InputError(f"monitor must be a metric's name; got {self.monitor!r}.")
        check_choice("mode", self.mode, ("auto", "min", "max"))
        if self.patience is not None:
            check_count("patience", self.patience, 0)
        for name in ("baseline", "start_after"):
            if (value := getattr(self, name)) is not None:
                check_number(name, value)
        check_number("min_delta", self.min_delta, 0)
        check_count("min_epochs", self.min_epochs, 0)
        self._sign()

    def init(self) -> StopperState:
        """Return the state before the first epoch."""
        worst = self._sign() * float("inf")
        zero = jnp.asarray(0, jnp.int32)
        return StopperState(
            epoch=zero,
            best_value=jnp.asarray(worst, float),
            best_epoch=zero,
            wait=zero,
            should_stop=jnp.asarray(False),
            to_beat=jnp.asarray(worst if self.baseline is None else self.baseline, float),
        )

    def update(self, state: StopperState, value: ArrayLike) -> StopperState:
        """Return the state after one more epoch whose metric was `value`."""
        value = jnp.asarray(value, state.best_value.dtype)
        if value.shape != state.best_value.shape:
            raise InputError(f"{self.monitor} must be a scalar; got shape {value.shape}.")
        sign, finite, epoch = self._sign(), jnp.isfinite(value), state.epoch + 1
        is_best = finite & (sign * value < sign * state.best_value)
        improved = finite & (sign * value < sign * state.to_beat - self.min_delta)
        best_value = jnp.where(is_best, value, state.best_value)
        excused = improved
        if self.start_after is not None:
            excused |= sign * best_value >= sign * self.start_after
        wait = jnp.where(excused, 0, state.wait + 1)
        out_of_patience = False if self.patience is None else wait >= self.patience
        return StopperState(
            epoch=epoch,
            best_value=best_value,
            best_epoch=jnp.where(is_best, epoch, state.best_epoch),
            wait=wait,
            should_stop=~excused & out_of_patience & (epoch >= self.min_epochs),
            to_beat=jnp.where(improved, value, state.to_beat),
        )

    def _sign(self) -> float:
        """Return the factor that makes lower better."""
        mode = better_direction(self.monitor) if self.mode == "auto" else self.mode
        if mode is None:
            raise InputError(
                f"Can't tell whether a lower or a higher {self.monitor!r} is better. "
                'Pass mode="min" or mode="max".'
            )
        return 1.0 if mode == "min" else -1.0


def better_direction(metric: str) -> str | None:
    """Return "min" or "max" if the metric's name tells which is better."""
    words = re.findall(r"[a-z0-9]+", metric.lower())
    # The last telling word decides: `ic_loss` is a loss. `neg_loss` is left to the user.
    if not {"neg", "negative"} & set(words):
        for word in reversed(words):
            if word in _LOWER_IS_BETTER | _HIGHER_IS_BETTER:
                return "min" if word in _LOWER_IS_BETTER else "max"
    return None
