"""`jt.Step`: the plain step with its extras, mapped over the devices, and tied to a model."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtrain._base import (
    InputError,
    InputTypeError,
    check_choice,
    check_count,
    check_number,
    check_seed,
)
from jaxtrain._model import (
    Arrays,
    LoraScales,
    Model,
    count_unwritten_steps,
    devices_for,
    lora_scales,
    parameter_paths,
    warn_of_whole_variables,
)
from jaxtrain._parallel import (
    DeviceChoice,
    explaining_device_errors,
    first_replica,
    host_count,
    is_tracing,
    sum_over_devices,
    without_outer_mesh,
)
from jaxtrain._train._averaging import with_average
from jaxtrain._train._calls import Call, PackedMetrics, call_of, for_each_batch
from jaxtrain._train._changes import ChangeTracker
from jaxtrain._train._editing import carried_over, with_edits
from jaxtrain._train._mapping import over_devices
from jaxtrain._train._objective import PRECISIONS, Objective, check_model
from jaxtrain._train._plain_step import (
    PureStep,
    Shard,
    State,
    evaluation_key,
    plain_step,
    train_step,
)
from jaxtrain._train._skip_reports import SkipReports
from jaxtrain._train._skipping import with_skipping
from jaxtrain._train._variance_reduction import AnchorSample, with_anchors
from jaxtrain.data import Lazy, as_batch, can_go_as_it_is, check_rounding, check_rows
from jaxtrain.optim import (
    NamedOptimizer,
    Optimizer,
    Rates,
    as_optimizer,
    learning_rate,
    with_nested_tree,
)


class ReadOnly(NamedTuple):
    """What a step reads but never changes. These are arguments, so new values compile nothing."""

    others: dict[str, Arrays]  # The variables of the other models that the objective calls.
    rates: Rates | None  # A named optimiser's schedule.
    sample: AnchorSample | None  # For SCSG and SCott.
    frozen: Arrays  # The frozen parameters, which the host has taken out of the state.


class Step:
    """One training step on all devices, for a loop of your own. `jt.fit` is a loop over it.

    A step trains a *state*, which is one pytree, and leaves the model alone until `write`. Any
    other `jt.Model` that the objective calls is read afresh at each call.

    Args:
        model: The model to train.
        objective: `objective(net, batch)` returns a `jt.Loss`. `net` is the Flax module, and
            `batch` some or all of the rows. It may also take the keyword `context`.
        optimizer: Any Optax optimiser, a `jt.optim.named(...)`, or just a name.
        clip_norm: Scale a gradient down to this global norm.
        accumulate: Work through each batch in this many parts, to save memory.
        precision: `"bfloat16"` trains in that dtype, while parameters stay float32.
        ema: Keep a moving average of the parameters with this decay, such as 0.99. The average is
            then what is evaluated and written.
        devices: A number of devices, or a list of them, in each process. By default all. Or a
            `Mesh` with a `"data"` axis for the rows, whose other axes follow Flax's annotations.
        shard: Split the model's variables and the whole state over the devices. By default a
            model that is split stays so, and False gathers it.
        skip_nonfinite: Skip an update whose loss or gradient is not finite. `state.step` counts the
            batches, and `state.updates` those that were used. With False, a small network's step is
            quicker, and gives no `grad_norm`.

    Examples:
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

    @without_outer_mesh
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
        shard: bool | None = None,
        skip_nonfinite: bool = True,
    ) -> None:
        check_count("accumulate", accumulate)
        check_choice("precision", precision, PRECISIONS)
        if clip_norm is not None:
            check_number("clip_norm", clip_norm, 0, strict=True)
        if ema is not None:
            check_number("ema", ema, 0, 1, strict=True)
        self._optimizer = as_optimizer(optimizer)
        self._clip_norm, self._accumulate, self._ema = clip_norm, accumulate, ema
        self._skips = skip_nonfinite
        check_model(model)
        self._devices = devices_for(model.module, devices, shard=shard, all_hosts=True)
        self._objective = Objective(
            self._one_member(model), objective, PRECISIONS[precision], self._devices.users_mesh
        )
        if not isinstance(self._optimizer, NamedOptimizer):
            paths = parameter_paths(self._objective.pure.model.module)
            self._optimizer = with_nested_tree(self._optimizer, paths)
        self._tracker = ChangeTracker(model, self._objective, self._optimizer, self._devices)
        self._rates: Rates | None = None
        self._sample: AnchorSample | None = None
        self._compiled: dict[Any, Callable] = {}  # Until the user changes something.
        # Each frozen parameter as a state has it, and as the model had it. Neither is a copy.
        self._frozen: dict[str, tuple[jax.Array, Any]] = {}
        as_call = functools.partial(self._as_call, training=True)
        self._reports = SkipReports(self._objective, self._devices, self._tracker, as_call)

    @without_outer_mesh
    def init(self, seed: int = 0) -> State:
        """Return a first state, made of the model's variables as they are now.

        With the number of the step, `seed` decides every dropout mask and `context.key`.
        """
        check_seed(seed)
        if self._devices.is_sharded and is_tracing():
            raise InputError(
                "Under jax.eval_shape or jax.jit a sharded state would lose its sharding. Call "
                "init directly, or use step.abstract_state() for the shapes."
            )
        self._tracker.start(moves=True)
        warn_of_whole_variables(self._tracker.arrays, self._devices)
        with explaining_device_errors(self._accumulate, self._devices):
            return self._first_state(self._stacked(self._tracker.arrays), seed)

    @without_outer_mesh
    def abstract_state(self) -> State:
        """Return a state's shapes, dtypes and shardings, for `jt.Checkpoints` to restore into."""
        self._tracker.start(moves=True)
        shapes = jax.eval_shape(self._new_state, self._objective.shapes()[0], np.uint32(0))
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            self._devices.shardings_of(shapes),
        )

    def __call__(self, state: State, batch: Any) -> tuple[State, Any]:
        """Train on one batch. Each new shape of batch compiles once.

        Args:
            state: From `init` or the last call. It stays usable.
            batch: A pytree of arrays, each of shape (rows, ...), for all devices together.

        Returns:
            The new state, and a dict of `loss`, the objective's metrics and `grad_norm`.
        """
        count_unwritten_steps(self._tracker.model, written=False)
        result = self._run(state, batch, training=True)
        self._tracker.is_ahead = True
        return result

    def evaluate(self, state: State, batch: Any) -> Any:
        """Return a dict of `loss` and the objective's metrics, in evaluation mode."""
        return self._run(state, batch, training=False)[1]

    @without_outer_mesh
    def write(self, state: State) -> None:
        """Give the model this state's variables, and evaluation mode unless it was told `train`."""
        _check_state(state)
        self._reports.finish(state)
        self._tracker.write(self._unstacked(self._variables(state, self._for_the_model)))

    @without_outer_mesh
    def read(self, state: State) -> State:
        """Return `state` with whatever has been changed in the model since `init` or `write`.

        What `load_parameters`, `sync_from` or a run's `restore` has set counts as changed, even if
        the model had those values. So they can roll a state back.
        """
        state, loaded = self._follow_changes(state), self._tracker.loaded()
        if (edits := self._tracker.take_edits()) is None:
            return state
        before, after = (self._stacked(x) for x in edits)
        if loaded:
            before = before | {x: y for x, y in self._variables(state, dict).items() if x in loaded}
        same = [name for name in self._tracker.constant if before[name] is after[name]]
        state, frozen = split_frozen(state, same)
        before, after = (
            {x: y for x, y in each.items() if x not in frozen} for each in (before, after)
        )
        placed = self._devices.place((before, after), copy=False)
        return with_frozen(self._apply_to_state(with_edits, state, *placed), frozen)

    # What each device runs.

    def _pure_step(
        self, given: ReadOnly, call: Call, *, cpu_may_loop: bool = False, donated: bool = False
    ) -> PureStep:
        """Wrap the plain step in the extras that were asked for."""
        loss = self._objective.loss_function(call, given.others, training=True, frozen=given.frozen)
        optimizer = self._optax(given.rates)
        step = plain_step(loss, optimizer, clip_norm=self._clip_norm, cpu_may_loop=cpu_may_loop)
        if given.sample is not None:
            step = with_anchors(step, loss, given.sample)
        if self._ema is not None:
            step = with_average(step, self._ema)
        if self._skips:
            step = with_skipping(step, donated=donated)
        return step

    def _train(self, state: State, given: ReadOnly, call: Call, **options: bool) -> Any:
        def train_member(
            state: State, shard: Shard, rates: Any, frozen: Arrays
        ) -> tuple[State, PackedMetrics]:
            step = self._pure_step(given._replace(rates=rates, frozen=frozen), call, **options)
            after, found = train_step(step, state, shard)
            # Only skipping needs the gradient's norm. If it is not logged, XLA leaves it out.
            logs = dict(found.logs) if self._skips else {}
            rate = learning_rate(self._optax(rates), state.optimizer, after.optimizer)
            if rate is not None:
                logs["learning_rate"] = rate * state.rate_scale
            return after, PackedMetrics.pack(found.sums, logs)

        def train_batch(state: State, shard: Shard, _: jax.Array) -> tuple[State, PackedMetrics]:
            return self._for_each_member(train_member)(state, shard, given.rates, given.frozen)

        return for_each_batch(train_batch, state, call)

    def _evaluate(self, state: State, given: ReadOnly, call: Call) -> Any:
        step = self._pure_step(given._replace(rates=None), call)
        loss = self._objective.loss_function(call, given.others, training=False)

        def evaluate_batch(_: None, shard: Shard, place: jax.Array) -> tuple[None, PackedMetrics]:
            def evaluate_member(state: State) -> PackedMetrics:
                params = step.eval_params(state)
                key = jax.tree_util.Partial(evaluation_key, state.seed, place)
                inputs, weights = shard.micro_batch(0)
                _, (sums, _) = loss(params, state.non_trainable, inputs, weights, key, state.step)
                return PackedMetrics.pack(sum_over_devices(sums), {})

            return None, self._for_each_member(evaluate_member)(state)

        return for_each_batch(evaluate_batch, None, call)

    def _pmap(self, example: Call, *, training: bool, donate: bool) -> Callable:
        """Return `run(state, given, call) -> (state, metrics)`. Evaluation gives no state."""
        trace = self._tracker.trace(example, training=training)
        on_each_device = functools.partial(self._evaluate)
        if training:
            options: dict[str, Any] = {"cpu_may_loop": trace.may_loop("cpu"), "donated": donate}
            on_each_device = functools.partial(self._train, **options)
        return over_devices(
            on_each_device,
            self._devices,
            self._objective,
            example,
            training=training,
            donate=donate,
        )

    # What the host does around that.

    @without_outer_mesh
    def _run(self, state: State, batch: Any, *, training: bool) -> tuple[State, Any]:
        state = self._follow_changes(state)
        self._tracker.check_in_step()
        if not can_go_as_it_is(batch):
            batch = as_batch(batch, "batch")
        is_first = training not in self._compiled
        if is_first:
            self._compiled[training] = self._batch_program(batch, training=training)
        with explaining_device_errors(self._accumulate, self._devices):
            after, metrics = self._compiled[training](state, batch)
        if isinstance(metrics["loss"], jax.core.Tracer):  # The user's own `jit` is around this.
            return after, metrics
        self._reports.add_step(state, after, batch, metrics, is_first=is_first)
        return after, metrics

    def _as_call(self, batch: Any, *, training: bool) -> Call:
        check_rows(batch, "batch")
        rows = Lazy.of(batch)
        return call_of(rows, rows.rows, self._devices, self._accumulate if training else 1)

    def _batch_program(self, example: Any, *, training: bool) -> Callable:
        """Return `run(state, batch)`, which deals the batch out and takes its metrics' means."""
        as_call = functools.partial(self._as_call, training=training)
        if training and isinstance(self._optimizer, NamedOptimizer):
            self._rates = self._devices.replicate(_rates_without_fit(self._optimizer))
        pmapped = self._pmap(as_call(example), training=training, donate=False)
        check_rounding(example, "batch")

        def compute(state: State, given: ReadOnly, batch: Any) -> Any:
            after, packed = pmapped(state, given, as_call(batch))
            # A program copies all that it returns, so leave out what no step changes.
            return after._replace(seed=None, rate_scale=None) if training else None, packed.means()

        # Under `jit` it is all one quick dispatch, but it would sum within each process only.
        program = self._devices.jit(compute) if host_count() == 1 else compute

        def run(state: State, batch: Any) -> tuple[State, Any]:
            if not training:
                return state, program(state, self._read_only(), batch)[1]
            rest, frozen = split_frozen(state, self._tracker.constant)
            after, metrics = program(rest, self._read_only(frozen), batch)
            after = after._replace(seed=state.seed, rate_scale=state.rate_scale)
            return with_frozen(after, frozen), metrics

        return run

    def _follow_changes(self, state: State) -> State:
        """Compile again after a change of code or attributes, and regroup after one of freezing."""
        _check_state(state)
        if self._tracker.refresh():
            self._compiled.clear()
        trainable = self._tracker.trainable
        if state.params.keys() == trainable:
            return state
        if {*state.params, *state.non_trainable} != set(self._objective.current_arrays()[0]):
            raise InputError("This state is another network's. Use one from this step's init().")
        still_trained = {name: x for name, x in state.params.items() if name in trainable}
        fresh = self._first_state(self._variables(state, self._for_the_model) | still_trained, 0)
        fresh, frozen = split_frozen(fresh, self._tracker.constant)
        return with_frozen(
            self._apply_to_state(with_edits, carried_over(state, fresh), {}, {}), frozen
        )

    def _variables(self, state: State, fetch: Callable[[Arrays], Arrays]) -> Arrays:
        """Return the variables to evaluate and keep. `fetch` gets all but the model's own ones."""
        own = {
            name: given
            for name, (placed, given) in self._frozen.items()
            if state.non_trainable.get(name) is placed
        }
        return fetch(self._apply_to_state(_eval_variables, split_frozen(state, own)[0])) | own

    def _for_the_model(self, arrays: Arrays) -> Arrays:
        return arrays if self._devices.is_sharded else first_replica(arrays)

    def _optax(self, rates: Rates | None) -> optax.GradientTransformation:
        """Without `rates`, a named optimiser is good only for its `init`."""
        if not isinstance(self._optimizer, NamedOptimizer):
            return self._optimizer
        return self._optimizer.build(1) if rates is None else self._optimizer.at(rates)

    def _read_only(self, frozen: Arrays | None = None) -> ReadOnly:
        return ReadOnly(self._tracker.others(), self._rates, self._sample, frozen or {})

    def _first_state(self, arrays: Arrays, seed: int) -> State:
        placed, seeds = self._devices.place((arrays, self._seeds(seed)), copy=False)
        self._frozen = {name: (placed[name], arrays[name]) for name in self._tracker.constant}
        return self._new_state(placed, seeds)

    def _new_state(self, arrays: Arrays, seeds: Any) -> State:
        trainable = self._tracker.trainable
        params = {name: x for name, x in arrays.items() if name in trainable}
        rest = {name: x for name, x in arrays.items() if name not in trainable}
        frozen = {name: rest.pop(name) for name in self._tracker.constant}
        state = self._apply_to_state(_init, params, rest, seeds)
        if scales := lora_scales(self._objective.pure.model.module):  # For `jt.Checkpoints`.
            state = state._replace(
                extras=state.extras | {"lora": LoraScales(tuple(scales.items()))}
            )
        return with_frozen(state, frozen)

    def _apply_to_state(self, function: Callable, *arguments: Any) -> Any:
        """Run `function(pure_step, *arguments)`. Its result shares no memory, so may be donated."""

        def run(sample: AnchorSample | None, *arguments: Any) -> Any:
            step = self._pure_step(ReadOnly({}, None, sample, {}), Call(inputs=None, weights=None))
            result = self._for_each_member(functools.partial(function, step))(*arguments)
            return jax.tree.map(lambda x: jnp.array(x, dtype=jnp.result_type(x)), result)

        if function not in self._compiled:
            self._compiled[function] = self._devices.for_state(run)
        return self._compiled[function](self._sample, *arguments)

    # An ensemble's state has its members on a first axis. `EnsembleStep` overrides these five.

    def _one_member(self, model: Model) -> Model:
        return model

    def _for_each_member(self, function: Callable) -> Callable:
        return function

    def _seeds(self, seed: int) -> Any:
        return np.uint32(seed)

    def _stacked(self, arrays: Arrays) -> Arrays:
        return arrays

    def _unstacked(self, arrays: Arrays) -> Arrays:
        return arrays


def split_frozen(state: State, names: Collection[str]) -> tuple[State, Arrays]:
    """Take frozen parameters out of a state, so that no program copies them or writes over them."""
    if not names:
        return state, {}
    rest = dict(state.non_trainable)
    frozen = {name: rest.pop(name) for name in names if name in rest}
    return state._replace(non_trainable=rest), frozen


def with_frozen(state: State, frozen: Arrays) -> State:
    return state._replace(non_trainable=state.non_trainable | frozen) if frozen else state


def _check_state(state: Any) -> None:
    if not isinstance(state, State):
        raise InputTypeError(
            f"state must come from step.init() or a call of the step; got {type(state).__name__}. "
            "A call returns two things: state, metrics = step(state, batch)."
        )


def _init(step: PureStep, params: Arrays, non_trainable: Arrays, seed: jax.Array) -> State:
    return step.init(params, non_trainable, seed)


def _eval_variables(step: PureStep, state: State) -> Arrays:
    return step.eval_params(state) | state.non_trainable


def _rates_without_fit(optimizer: NamedOptimizer) -> Rates:
    if optimizer.schedule == "reduce-on-plateau":
        raise InputError(
            "reduce-on-plateau follows the evaluations of jt.fit. In a loop of your own, "
            "chain optax.contrib.reduce_on_plateau to an Optax optimiser."
        )
    return optimizer.rates(None)
