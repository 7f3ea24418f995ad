"""The state on the devices, kept in touch with the user's models and with checkpoints."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._core._checkpoints import Snapshot
from jaxtrain._core._devices import first_replica, to_host
from jaxtrain._core._errors import InputError, some
from jaxtrain._core._model import Model, assign
from jaxtrain._core._step import Step, TrainState
from jaxtrain._core._variables import Arrays, mismatches
from jaxtrain.optim._estimators import first_anchor


class LiveState:
    """Owns the `TrainState` that the step is given, and that each call replaces."""

    def __init__(self, step: Step, seed: int, resumed: Snapshot | None) -> None:
        self._network, self._devices = step.network, step.devices
        model, companions = step.network.model, step.network.companions
        params, variables = self._network.split(model.get_parameters(grad_only=False))
        state = TrainState(
            params=params,
            variables=variables,
            companions={
                label: m.get_parameters(grad_only=False) for label, m in companions.items()
            },
            optimizer=jax.jit(step.optimizer.init)(params),
            updates=jnp.asarray(np.int32(0)),
            rate_scale=jnp.asarray(np.float32(1)),
            seed=jnp.asarray(np.uint32(seed)),
            average=params if step.ema else None,
            anchor=jax.jit(first_anchor)(params) if step.estimator.has_anchor else None,
        )
        if resumed is not None:
            state = _with_trainer(state, resumed.trainer)
            state = _with_model(state, *self._network.split(resumed.latest))
            for label, companion in companions.items():
                assign(companion, state.companions[label])
        self.value: TrainState = self._devices.replicate(state)
        self._seen = self._look()

    def model_arrays(self) -> Arrays:
        """Return a host copy of the model's current variables."""
        return to_host(self.value.model_arrays)

    def trainer_arrays(self) -> Arrays:
        """Return a host copy of the rest of the state."""
        return to_host(_trainer(self.value))

    def is_whole(self) -> bool:
        """False if a call failed after the state was donated to it."""
        return not any(leaf.is_deleted() for leaf in jax.tree.leaves(self.value))

    def publish(self) -> None:
        """Bring the model up to date, for a callback to see."""
        assign(self._network.model, first_replica(self.value.model_arrays))
        self._seen[None] = self._network.model.get_parameters(grad_only=False)

    def adopt_changes(self) -> None:
        """Take over whatever a callback has changed in the model or its companions."""
        before, self._seen = self._seen, self._look()
        for label, arrays in self._seen.items():
            if all(array is before[label][name] for name, array in arrays.items()):
                continue
            if self.value.anchor is not None:
                # Its gradient may be that of another loss now.
                due = self.value.anchor._replace(steps_left=self._devices.replicate(np.int32(0)))
                self.value = self.value._replace(anchor=due)
            placed = self._devices.replicate(arrays)
            if label is None:
                params = {name: placed.pop(name) for name in self.value.params}
                self.value = _with_model(self.value, params, placed)
                if self.value.average:
                    self.value = self.value._replace(params=self._devices.replicate(params))
            else:
                self.value = self.value._replace(companions=self.value.companions | {label: placed})

    def scale_rate(self, factor: float) -> None:
        scale = np.float32(np.asarray(self.value.rate_scale) * factor)
        self.value = self.value._replace(rate_scale=self._devices.replicate(scale))

    def _look(self) -> dict[str | None, Arrays]:
        models: dict[Any, Model] = {None: self._network.model, **self._network.companions}
        return {label: model.get_parameters(grad_only=False) for label, model in models.items()}


def _with_model(state: TrainState, params: Arrays, variables: Arrays) -> TrainState:
    """Replace the arrays that make up `state.model_arrays`."""
    if state.average is None:
        return state._replace(params=params, variables=variables)
    return state._replace(average=params, variables=variables)


def _trainer(state: TrainState) -> Arrays:
    """Name every array of the state but the model's own."""
    leaves = jax.tree.leaves_with_path(_with_model(state, {}, {}))
    return {
        jax.tree_util.keystr(path): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in leaves
    }


def _with_trainer(state: TrainState, saved: Arrays) -> TrainState:
    """Return `state` with the arrays that `_trainer` named replaced by their saved values."""
    if problems := mismatches(_trainer(state), saved):
        listing = some(problems, 6, "\n  ")
        raise InputError(
            "The run can't be resumed, because its optimiser, or another model that the objective "
            f"uses, differs:\n  {listing}\nUse the earlier ones, or start afresh."
        )

    def restore(path: tuple, leaf: Any) -> Any:
        array = saved[jax.tree_util.keystr(path)]
        if _is_key(leaf):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        return array

    return jax.tree.map_with_path(restore, _with_model(state, {}, {}))


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
