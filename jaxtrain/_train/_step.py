"""`jt.Step`: the plain step with its extras, mapped over the devices, and tied to a model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtrain._base import InputError, check_choice, check_count, check_number, check_seed
from jaxtrain._model import Arrays, Model
from jaxtrain._parallel import DeviceChoice, Devices, first_replica, host_count, sum_over_devices
from jaxtrain._train._averaging import with_average
from jaxtrain._train._calls import Call, PackedMetrics, call_of, for_each_batch
from jaxtrain._train._live import LiveObjective
from jaxtrain._train._objective import PRECISIONS, Objective
from jaxtrain._train._plain_step import PureStep, Shard, State, device_key, plain_step, train_step
from jaxtrain._train._skipping import with_skipping
from jaxtrain._train._tracing import Trace
from jaxtrain._train._variance_reduction import AnchorSample, with_anchors
from jaxtrain.data import Lazy, as_batch, can_go_as_it_is, check_rows, warn_of_rounding
from jaxtrain.optim import NamedOptimizer, Optimizer, Rates, as_optimizer, learning_rate


class Constants(NamedTuple):
    """What a step reads and never changes. As arguments, new values need no new compilation."""

    others: dict[str, Arrays]  # The variables of the other models that the objective calls.
    rates: Rates | None  # A named optimiser's schedule.
    sample: AnchorSample | None  # For SCSG and SCott.


class Step:
    """One training step on all devices, for a loop of your own. `jt.fit` is a loop over it.

    A step trains a *state*, which is one pytree, and leaves the model alone until `write`. Any
    other `jt.Model` that the objective calls is read afresh at each call. An update whose loss or
    gradient is not finite is skipped: `state.step` counts batches, and `state.updates` updates.

    Args:
        model: The model to train.
        objective: `objective(net, batch)` returns a `jt.Loss`. `net` is the Flax module, and
            `batch` one device's share of the rows. It may also take the keyword `context`.
        optimizer: Any Optax optimiser, a `jt.optim.named(...)`, or just a name.
        clip_norm: Scale a gradient down to this global norm.
        accumulate: Work through each batch in this many parts, to save memory.
        precision: `"bfloat16"` trains in that dtype, while parameters stay float32.
        ema: Keep a moving average of the parameters with this decay, such as 0.99. The average is
            then what is evaluated and written.
        devices: A number of devices, or a list of them, in each process. By default all.

    Example:
        >>> model = jt.Model("line", nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
        >>> def objective(net, batch):
        ...     return jt.Loss((net(batch["x"]) - batch["y"]) ** 2)
        >>> x = np.linspace(-1, 1, 16)[:, None]
        >>> step = jt.Step(model, objective, optax.sgd(0.5))
        >>> state = step.init(seed=0)
        >>> for _ in range(30):
        ...     state, metrics = step(state, {"x": x, "y": 3 * x})
        >>> step.write(state)
        >>> round(float(model.get_parameters()["kernel"][0, 0]), 2)
        3.0
    """

    def __init__(
        self,
        model: Model,
        objective: Callable,
        optimizer: Optimizer | str = "adam",
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
        precision: str = "float32",
        ema: float | None = None,
        devices: DeviceChoice = None,
    ) -> None:
        check_count("accumulate", accumulate)
        check_choice("precision", precision, PRECISIONS)
        if clip_norm is not None:
            check_number("clip_norm", clip_norm, 0, strict=True)
        if ema is not None:
            check_number("ema", ema, 0, 1, strict=True)
        self._optimizer = as_optimizer(optimizer)
        self._clip_norm, self._accumulate, self._ema = clip_norm, accumulate, ema
        self._devices = Devices.of(devices, all_hosts=True)
        self._objective = Objective(self._to_trace(model), objective, PRECISIONS[precision])
        self._live = LiveObjective(model, self._objective, self._optimizer, self._devices)
        self._rates: Rates | None = None
        self._sample: AnchorSample | None = None
        self._programs: dict[Any, Callable] = {}

    def init(self, seed: int = 0) -> State:
        """Return a first state, made of the model's variables as they are now.

        With the number of the step, `seed` decides every dropout mask and `context.key`.
        """
        check_seed(seed)
        self._live.start()
        return self._first_state(self._inward(self._live.arrays), np.uint32(seed))

    def __call__(self, state: State, batch: Any) -> tuple[State, Any]:
        """Train on one batch. Each new shape of batch compiles once.

        Args:
            state: From `init` or the last call. It stays usable.
            batch: A pytree of arrays, each of shape (rows, ...), for all devices together.

        Returns:
            The new state, and a dict of `loss`, the objective's metrics and `grad_norm`.
        """
        return self._run(state, batch, training=True)

    def evaluate(self, state: State, batch: Any) -> Any:
        """Return a dict of `loss` and the objective's metrics, in evaluation mode."""
        return self._run(state, batch, training=False)[1]

    def write(self, state: State) -> None:
        """Give the model this state's variables, and evaluation mode unless it was told `train`."""
        self._live.write(self._outward(first_replica(self._shown(state))))

    def read(self, state: State) -> State:
        """Return `state` with whatever has been changed in the model since `init` or `write`."""
        state = self._follow_changes(state)
        if (edits := self._live.take_edits()) is None:
            return state
        before, after = (self._devices.replicate(self._inward(x), copy=False) for x in edits)
        return self._apply_to_state(_edited, state, before, after)

    # The rest is for this package's own use. `fit` passes a `Call` in place of a batch: several
    # batches, already dealt out. It gets `PackedMetrics` back, and its state is donated.

    def _pure_step(
        self, constants: Constants, rows_of: Callable = lambda rows: rows, may_loop: bool = False
    ) -> PureStep:
        """Wrap the plain step in the extras that were asked for."""
        loss = self._objective.loss_function(rows_of, constants.others, training=True)
        optimizer = self._optax(constants.rates)
        step = plain_step(loss, optimizer, clip_norm=self._clip_norm, may_loop=may_loop)
        if constants.sample is not None:
            step = with_anchors(step, loss, constants.sample)
        if self._ema is not None:
            step = with_average(step, self._ema)
        return with_skipping(step, on_cpu=self._devices.platform == "cpu")

    def _pmap(self, example: Call, trace: Trace, *, training: bool, donate: bool) -> Callable:
        """Return `run(state, constants, call) -> (state, metrics)`. Evaluation gives no state."""
        may_loop = trace.may_loop(self._devices.platform)

        def on_each_device(state: State, constants: Constants, call: Call) -> Any:
            rows_of = functools.partial(call.gather, call.data)

            def train(state: State, shard: Any, rates: Any) -> tuple[State, PackedMetrics]:
                step = self._pure_step(constants._replace(rates=rates), rows_of, may_loop)
                after, found = train_step(step, state, Shard(*shard))
                logs = dict(found.logs)
                rate = learning_rate(self._optax(rates), state.optimizer, after.optimizer)
                if rate is not None:
                    logs["learning_rate"] = rate * state.rate_scale
                return after, PackedMetrics.pack(found.sums, logs)

            def evaluate(state: State, shard: Any, place: jax.Array) -> PackedMetrics:
                params = self._pure_step(constants._replace(rates=None)).eval_params(state)
                inputs, weights = jax.tree.map(lambda x: x[0], shard)
                key = device_key(state.seed, place, training=False)
                loss = self._objective.loss_function(rows_of, constants.others, training=False)
                _, (sums, _) = loss(params, state.variables, inputs, weights, key, state.step)
                return PackedMetrics.pack(sum_over_devices(sums), {})

            if training:
                one = self._for_each_member(train, (0, 0, 0))
                return for_each_batch(lambda x, y, _: one(x, y, constants.rates), state, call)
            one = self._for_each_member(evaluate, (0, None, None))
            return for_each_batch(lambda _, *given: (None, one(state, *given)), None, call)

        in_axes = None, None, example.in_axes()
        return self._devices.pmap(on_each_device, in_axes=in_axes, out_axes=None, donate=donate)

    def _run(self, state: State, batch: Any, *, training: bool) -> tuple[State, Any]:
        state = self._follow_changes(state)
        self._live.warn_of_unread_edits()
        if isinstance(batch, Call):
            program = self._program(batch, training=training)
            self._live.warn_of_padding(batch)
        else:
            if not can_go_as_it_is(batch):
                batch = as_batch(batch, "batch")
            program = self._programs.get(training) or self._batch_program(batch, training=training)
        return program(state, self._constants(), batch)

    def _trace(self, call: Call, *, training: bool) -> Trace:
        return self._live.trace(call, training=training)

    def _program(self, call: Call, *, training: bool) -> Callable:
        key = training, call.gather
        if key not in self._programs:
            trace = self._trace(call, training=training)
            self._programs[key] = self._pmap(call, trace, training=training, donate=training)
        return self._programs[key]

    def _batch_program(self, batch: Any, *, training: bool) -> Callable:
        """Return a program that deals one batch out, runs it, and takes its metrics' means."""

        def as_call(batch: Any) -> Call:
            check_rows(batch, "batch")
            rows = Lazy.of(batch)
            return call_of(rows, rows.rows, self._devices, self._accumulate if training else 1)

        example = as_call(batch)
        warn_of_rounding(batch, "batch")
        if training and self._rates is None:
            if getattr(self._optimizer, "schedule", None) == "reduce-on-plateau":
                raise InputError(
                    "reduce-on-plateau follows the evaluations of jt.fit. In a loop of your own, "
                    "chain optax.contrib.reduce_on_plateau to an Optax optimiser."
                )
            self._set_schedule(None)
        pmapped = self._pmap(
            example, self._trace(example, training=training), training=training, donate=False
        )

        def run(state: State, constants: Constants, batch: Any) -> tuple[State, Any]:
            state, packed = pmapped(state, constants, as_call(batch))
            logs, sums = packed.split(packed.rows)
            metrics = {name: total[0] / weight[0] for name, (total, weight) in sums.items()}
            return state, metrics | {name: logs[name][0] for name in logs.keys() & {"grad_norm"}}

        # Under `jit` all of that is one quick dispatch, but it would sum within each process only.
        self._programs[training] = jax.jit(run) if host_count() == 1 else run
        return self._programs[training]

    def _follow_changes(self, state: State) -> State:
        """Compile again after a change of code or attributes, and regroup after one of freezing."""
        if self._live.refresh():
            self._programs.clear()
        if state.params.keys() == self._live.trainable:
            return state
        old = dict(jax.tree.leaves_with_path(state))
        arrays = self._shown(state) | {
            x: state.params[x] for x in state.params.keys() & self._live.trainable
        }

        def keep(path: tuple, fresh: jax.Array) -> jax.Array:
            return old[path] if path in old and old[path].shape == fresh.shape else fresh

        state = jax.tree.map_with_path(keep, self._first_state(arrays, 0))
        return self._apply_to_state(_edited, state, {}, {})

    def _set_schedule(self, steps: Any) -> None:
        """Tell a named optimiser the length of the run. Only `fit` knows one."""
        if isinstance(self._optimizer, NamedOptimizer):
            self._rates = self._devices.replicate(self._optimizer.rates(steps))

    def _optax(self, rates: Rates | None) -> optax.GradientTransformation:
        """Without `rates`, a named optimiser is good only for its `init`."""
        if not isinstance(self._optimizer, NamedOptimizer):
            return self._optimizer
        return self._optimizer.build(1) if rates is None else self._optimizer.at(rates)

    def _constants(self) -> Constants:
        return Constants(self._live.others(), self._rates, self._sample)

    def _first_state(self, arrays: Arrays, seed: Any) -> State:
        trainable = self._live.trainable
        params = {name: x for name, x in arrays.items() if name in trainable}
        variables = {name: x for name, x in arrays.items() if name not in trainable}
        given = self._devices.replicate((params, variables, self._seeds(seed)), copy=False)
        return self._apply_to_state(_init, *given)

    def _shown(self, state: State) -> Arrays:
        """Return a copy of the variables that are evaluated, saved and given to the model."""
        return self._apply_to_state(_variables_of, state)

    def _apply_to_state(self, function: Callable, *given: Any) -> Any:
        """Run `function(pure_step, *given)`. Its result shares no memory, so may be donated."""
        if function not in self._programs:

            def run(sample: AnchorSample | None, *given: Any) -> Any:
                step = self._pure_step(Constants({}, None, sample))
                result = self._for_each_member(lambda *own: function(step, *own), 0)(*given)
                return jax.tree.map(lambda x: jnp.array(x, dtype=jnp.result_type(x)), result)

            self._programs[function] = jax.jit(run, out_shardings=self._devices.replicated)
        return self._programs[function](self._sample, *given)

    # An ensemble overrides these five.

    def _to_trace(self, model: Model) -> Model:
        return model

    def _for_each_member(self, function: Callable, in_axes: Any) -> Callable:
        return function

    def _seeds(self, seed: Any) -> Any:
        return np.uint32(seed)

    def _inward(self, arrays: Arrays) -> Arrays:
        return arrays

    def _outward(self, arrays: Arrays) -> Arrays:
        return arrays


def _init(step: PureStep, *given: Any) -> State:
    return step.init(*given)


def _variables_of(step: PureStep, state: State) -> Arrays:
    return step.eval_params(state) | state.variables


def _edited(step: PureStep, state: State, before: Arrays, after: Arrays) -> State:
    """The model may have shown an average. What was left alone goes on from its own value."""

    def change(arrays: Arrays) -> Arrays:
        edited = arrays.keys() & after.keys()
        return arrays | {x: jnp.where(before[x] != after[x], after[x], arrays[x]) for x in edited}

    return step.edit(state, change)
