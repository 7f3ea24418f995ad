"""The step as `fit` drives it: on several batches at once, and writing over the old state."""

from collections.abc import Callable
from typing import Any

import jax

from jaxtrain._model import (
    Arrays,
    Model,
)
from jaxtrain._parallel import (
    to_host,
)
from jaxtrain._train._calls import Call, PackedMetrics
from jaxtrain._train._mapping import over_devices
from jaxtrain._train._plain_step import (
    Shard,
    State,
    train_step,
)
from jaxtrain._train._step import ReadOnly, Step, split_frozen, with_frozen
from jaxtrain._train._tracing import Trace
from jaxtrain._train._variance_reduction import AnchorSample
from jaxtrain.optim import (
    NamedOptimizer,
)


class FitStep(Step):
    """It takes a `Call`, which `_calls.py` prepares, and shows the loop its parts."""

    def __init__(self, model: Model, *arguments: Any, **options: Any) -> None:
        super().__init__(model, *arguments, **options)
        self.model, self.objective, self.optimizer = model, self._objective, self._optimizer
        self.devices, self.tracker, self.accumulate = self._devices, self._tracker, self._accumulate
        self.reports = self._reports

    def state_to_evaluate(self) -> State:
        """Return a state like that of `init`, but leave the model's variables where they are."""
        self.tracker.start(moves=False)
        return self._first_state(self.tracker.arrays, seed=0)

    def train_call(self, state: State, call: Call) -> tuple[State, PackedMetrics]:
        """Run `train_step` on each of the call's batches. `state` can't be used again."""
        state = self._follow_changes(state)
        self.tracker.check_in_step()
        rest, frozen = split_frozen(state, self.tracker.constant)
        after, metrics = self.program(call, training=True)(rest, self._read_only(frozen), call)
        return with_frozen(after, frozen), metrics

    def rehearse(self, state: State, call: Call, summary: Callable) -> Any:
        """Return `summary(before, gradient, after)` of the call's first step, which is not kept."""

        def on_each_device(state: State, given: ReadOnly, call: Call) -> Any:
            def of_member(state: State, shard: Shard, rates: Any, frozen: Arrays) -> Any:
                own = given._replace(rates=rates, frozen=frozen)
                step = self._pure_step(own, call, cpu_may_loop=may_loop)
                after, found = train_step(step, state, shard)
                return summary(state, found, after)

            shard = jax.tree.map(lambda x: x[0], Shard(call.inputs, call.weights, call.short))
            return None, self._for_each_member(of_member)(state, shard, given.rates, given.frozen)

        state, key = self._follow_changes(state), (summary, call.gather)
        if key not in self._compiled:
            may_loop = self.trace(call, training=True).may_loop("cpu")
            self._compiled[key] = over_devices(
                on_each_device, self.devices, self.objective, call, training=True, donate=False
            )
        rest, frozen = split_frozen(state, self.tracker.constant)
        return self._compiled[key](rest, self._read_only(frozen), call.part(0, 1))[1]

    def evaluate_call(self, state: State, call: Call) -> PackedMetrics:
        return self.program(call, training=False)(state, self._read_only(), call)[1]

    def program(self, call: Call, *, training: bool) -> Callable:
        key = training, call.gather
        if key not in self._compiled:
            self._compiled[key] = self._pmap(call, training=training, donate=training)
        return self._compiled[key]

    def trace(self, call: Call, *, training: bool) -> Trace:
        return self.tracker.trace(call, training=training)

    def set_schedule(self, steps: Any) -> None:
        """Tell a named optimiser the length of the run."""
        if isinstance(self.optimizer, NamedOptimizer):
            self._rates = self.devices.replicate(self.optimizer.rates(steps))

    def set_anchor_sample(self, sample: AnchorSample) -> None:
        self._sample = sample

    def eval_variables(self, state: State) -> Arrays:
        """Return what `write` would give the model, but on the devices and stacked."""
        return self._variables(state, dict)

    def host_variables(self, state: State) -> Arrays:
        """Return what `write` would give the model, as NumPy arrays unless frozen or sharded."""
        return self._unstacked(self._variables(state, dict if self.devices.is_sharded else to_host))

    def placed(self, state: State, fresh: State) -> State:
        """Put a state on the devices, with the frozen parameters that `fresh` has."""
        _, frozen = split_frozen(fresh, self.tracker.constant)
        return with_frozen(self.devices.place(split_frozen(state, frozen)[0]), frozen)

    def from_host(self, variables: Arrays) -> Arrays:
        return self._stacked(variables)
