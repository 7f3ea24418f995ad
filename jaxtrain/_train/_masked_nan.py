"""Finding out whether a step was skipped for a NaN that the user believes to be masked.

Zero times NaN is NaN, so a weight of 0 keeps a NaN out of the loss but not out of its gradient.
Every batch with such a row would be skipped. This runs only after a skip, and costs others nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError, some
from jaxtrain._model import Arrays
from jaxtrain._parallel import as_one_device
from jaxtrain._train._calls import Call
from jaxtrain._train._objective import Objective, values_and_weights, weighted_sums


class _Finding(NamedTuple):
    loss: Any
    is_sound: Any  # The loss, the gradient and the new statistics are all finite.
    hides_nan: Any  # The loss has a value that is not finite, at weight 0.
    has_masked_values: Any  # For each row.


class MaskedNanCheck:
    """Runs an objective again on a batch that was skipped, with and without the batch's NaNs."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._try = jax.jit(as_one_device(self._finding))

    def __call__(
        self, params: Arrays, rest: Any, call: Call, place: tuple[int, ...], loss: float
    ) -> None:
        """Raise if a masked NaN is why a step was not finite.

        Args:
            params: The trained parameters.
            rest: The model's other variables, those of other models, and the step's number.
            call: Holds the batch.
            place: The step's index in the call, and in an ensemble the member's.
            loss: The step's loss, as it was reported.
        """
        devices, micro_batches = len(call.weights), call.weights.shape[-2]
        for device, micro_batch in np.ndindex(devices, micro_batches):
            at = device, *place, micro_batch
            is_real = call.weights[at] != 0
            if not is_real.any():
                continue
            # Padding may repeat another device's row, whose NaN would seem to be masked here.
            rows = np.where(is_real, np.arange(len(is_real)), is_real.argmax())
            inputs = jax.tree.map(lambda x, at=at, rows=rows: x[at][rows], call.inputs)
            batch = jax.device_get(jax.jit(call.gather)(call.data, inputs))
            self._check(params, rest, batch, call.weights[at], loss)

    def _check(self, params: Arrays, rest: Any, batch: Any, weights: Any, loss: float) -> None:
        by_row = {
            f"batch{jax.tree_util.keystr(path)}": ~np.isfinite(x).reshape(len(x), -1).all(axis=1)
            for path, x in jax.tree.leaves_with_path(batch)
            if x.size
        }
        names = [name for name, rows in by_row.items() if rows.any()]
        if not names and not np.isfinite(loss):
            return
        found = self._try(params, rest, batch, weights)
        if found.is_sound:
            return
        if names:
            one, other = (self._try(params, rest, _filled(batch, x), weights) for x in (1, 0.5))
            rows = np.any(list(by_row.values()), axis=0)
            has_no_weight = np.asarray(found.has_masked_values)[rows].all()
            is_masked = np.isfinite(found.loss) or has_no_weight or one.loss == other.loss
            if is_masked and one.is_sound:
                raise InputError(
                    f"{some(names, 3)} has NaN or infinite values that are only masked. They "
                    "still make the gradient NaN, so every batch that has one would be skipped. "
                    "Replace them before they are used, as in jnp.where(known, y, 0) or "
                    "np.nan_to_num(y), and keep their weight of 0."
                )
        if np.isfinite(found.loss) and found.hides_nan:
            raise InputError(
                "The objective's loss is NaN or infinite where its weight is 0. That still makes "
                "the gradient NaN, so every such batch would be skipped. Compute those values "
                "from harmless inputs, as in jnp.log(jnp.where(known, y, 1))."
            )

    def _finding(self, params: Arrays, rest: Any, batch: Any, row_weights: jax.Array) -> _Finding:
        variables, others, step = rest

        def total(params: Arrays) -> tuple[jax.Array, Any]:
            given = params | variables, others, batch, row_weights != 0, jax.random.key(0), step
            loss, statistics = self._objective.apply(*given, training=True)
            shown = statistics, *values_and_weights(loss, row_weights)
            return weighted_sums(loss, row_weights)["loss"].total, shown

        (loss, shown), grads = jax.value_and_grad(total, has_aux=True)(params)
        statistics, values, weights = shown
        checks = [jnp.isfinite(x).all() for x in (loss, *grads.values())]
        checks += [~jnp.isnan(x).any() for x in statistics.values()]
        is_masked = (weights == 0).reshape(len(weights), -1)
        is_hidden = is_masked & ~jnp.isfinite(values).reshape(is_masked.shape)
        return _Finding(
            loss=loss,
            is_sound=jnp.stack(checks).all(),
            hides_nan=(is_hidden.any(axis=1) & (row_weights != 0)).any(),
            has_masked_values=is_masked.any(axis=1),
        )


def _filled(batch: Any, value: float) -> Any:
    return jax.tree.map(lambda x: np.where(np.isfinite(x), x, np.full_like(x, value)), batch)
