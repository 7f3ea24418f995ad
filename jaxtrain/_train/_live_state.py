"""The state on the devices, kept in touch with the user's models and with checkpoints."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError, some
from jaxtrain._model import Arrays, Model, assign, mismatches
from jaxtrain._parallel import first_replica, to_host
from jaxtrain._run import Snapshot
from jaxtrain._train._step import Step, TrainState
from jaxtrain._train._team import stacked, unstacked
from jaxtrain.optim import first_anchor, has_anchor


class LiveState:
    """Owns the `TrainState` that the step is given, and that each call replaces.

    For an ensemble, `model` is its `Team`, and every array of the state has the members on its
    first axis.
    """

    def __init__(
        self, step: Step, model: Model, seeds: Sequence[int], scales: Any, resumed: Snapshot | None
    ) -> None:
        self._network, self._devices, self._members = step.network, step.devices, step.members
        self._model, companions = model, step.network.companions

        def first(arrays: Arrays, seed: Any, scale: Any, others: dict[str, Arrays]) -> TrainState:
            params, variables = self._network.split(arrays)
            return TrainState(
                params=params,
                variables=variables,
                companions=others,
                optimizer=step.optimizer_at(None).init(params),
                updates=jnp.int32(0),
                rate_scale=scale,
                seed=seed,
                average=params if step.ema else None,
                anchor=first_anchor(params) if has_anchor(step.estimator) else None,
            )

        own = np.array(seeds, np.uint32), np.array(scales, np.float32)
        others = {label: x.get_parameters(grad_only=False) for label, x in companions.items()}
        given = self._inward(model.get_parameters(grad_only=False))
        if self._members:
            state = jax.jit(jax.vmap(first, (0, 0, 0, None)))(given, *own, others)
        else:
            state = jax.jit(first)(given, own[0][0], own[1][0], others)
        if resumed is not None:
            state = _with_trainer(state, resumed.trainer)
            state = _with_model(state, *self._network.split(self._inward(resumed.latest)))
            for label, companion in companions.items():
                saved = state.companions[label]
                assign(companion, jax.tree.map(lambda x: x[0], saved) if self._members else saved)
        self.value: TrainState = self._devices.replicate(state)
        self._seen = self._look()

    def of_member(self, index: int) -> TrainState:
        return jax.tree.map(lambda x: x[index], self.value) if self._members else self.value

    def model_arrays(self, members: Sequence[int] | None = None) -> Arrays:
        """Return a host copy of the model's current variables, or of some members' alone."""
        arrays = to_host(self.value.model_arrays)
        if not self._members:
            return arrays
        chosen = tuple(f"{i}/" for i in (range(self._members) if members is None else members))
        return {name: x.copy() for name, x in unstacked(arrays).items() if name.startswith(chosen)}

    def trainer_arrays(self) -> Arrays:
        """Return a host copy of the rest of the state."""
        return to_host(_trainer(self.value))

    def is_whole(self) -> bool:
        """False if a call failed after the state was donated to it."""
        return not any(leaf.is_deleted() for leaf in jax.tree.leaves(self.value))

    def publish(self) -> None:
        """Bring the model up to date, for a callback to see."""
        own = self.model_arrays() if self._members else first_replica(self.value.model_arrays)
        assign(self._model, own)
        self._seen[None] = self._model.get_parameters(grad_only=False)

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
            if label is None:
                params, variables = self._network.split(
                    self._devices.replicate(self._inward(arrays))
                )
                if self.value.average:
                    # The callback saw the average. What it left alone goes on from its own value.
                    own = _where_changed(self.value.average, params, self.value.params)
                    self.value = self.value._replace(params=own)
                self.value = _with_model(self.value, params, variables)
            else:
                if count := self._members:
                    arrays = {name: np.stack([x] * count) for name, x in arrays.items()}
                placed = self._devices.replicate(arrays)
                self.value = self.value._replace(companions=self.value.companions | {label: placed})

    def scale_rate(self, member: int, factor: float) -> None:
        scale = np.array(self.value.rate_scale)
        scale[member if self._members else ...] *= factor
        self.value = self.value._replace(rate_scale=self._devices.replicate(scale))

    def set_active(self, flags: Sequence[bool]) -> None:
        self.value = self.value._replace(active=self._devices.replicate(np.array(flags)))

    def _inward(self, arrays: Arrays) -> Arrays:
        return stacked(arrays, self._members) if self._members else arrays

    def _look(self) -> dict[str | None, Arrays]:
        models: dict[Any, Model] = {None: self._model, **self._network.companions}
        return {label: model.get_parameters(grad_only=False) for label, model in models.items()}


@jax.jit
def _where_changed(before: Arrays, after: Arrays, otherwise: Arrays) -> Arrays:
    return jax.tree.map(lambda x, y, z: jnp.where(x != y, y, z), before, after, otherwise)


def _with_model(state: TrainState, params: Arrays, variables: Arrays) -> TrainState:
    """Replace the arrays that make up `state.model_arrays`."""
    if state.average is None:
        return state._replace(params=params, variables=variables)
    return state._replace(average=params, variables=variables)


def _trainer(state: TrainState) -> Arrays:
    """Name every array of the state but the model's own."""
    leaves = jax.tree.leaves_with_path(_with_model(state, {}, {})._replace(active=None))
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
