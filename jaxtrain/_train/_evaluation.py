"""Running a model in evaluation mode: `jt.evaluate`, `jt.predict`, and the validation in `fit`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtrain._base import InputError, InputTypeError
from jaxtrain._model import Arrays, Model, devices_for
from jaxtrain._parallel import DeviceChoice, from_all_hosts, without_outer_mesh
from jaxtrain._run import Record, Totals, add_totals, as_metric, entries, is_media, means
from jaxtrain._train._calls import Batches, Call, one_behind
from jaxtrain._train._fit_step import FitStep
from jaxtrain._train._forward import Forward, check_same_batch
from jaxtrain._train._mapping import over_devices
from jaxtrain._train._objective import Objective, check_model, divided
from jaxtrain._train._plain_step import Shard, State, plain_step
from jaxtrain._train._row_flow import row_use
from jaxtrain.data import (
    Lazy,
    Resident,
    Source,
    arrays,
    as_batch,
    as_source,
    count_rows,
    in_batches,
    keeping_position,
)
from jaxtrain.optim import global_norm

# For arrays that are not in batches.
_BATCH_SIZE = 256
_MOST_ROWS_TO_MIX = 8192  # Comparing each row with each takes 256 MiB an array.


@without_outer_mesh
def evaluate(
    model: Model, objective: Callable, data: Any, *, devices: DeviceChoice = None
) -> dict[str, Any]:
    """Return the mean `loss` and the objective's metrics over `data`, in evaluation mode.

    Each row counts once, by its weight. The model is not changed.

    Args:
        model: The model to score.
        objective: As for `jt.fit`.
        data: `jt.data.arrays(...)`, an iterable of batches, or a dict of arrays (rows, ...).
            Where rows are mixed, as in a contrastive loss, such a dict is one batch.
        devices: A number of this process's devices, or a list of them, or a mesh. By default
            all. A sharded model stays so, and if it spans processes, all must make this same call.

    Examples:
        >>> model = jt.Model("q", nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
        >>> def objective(net, batch):
        ...     error = net(batch["x"])[:, 0] - batch["y"]
        ...     return jt.Loss(error**2, metrics={"mae": abs(error)})
        >>> jt.evaluate(model, objective, {"x": np.zeros((10, 3)), "y": np.full(10, 2.0)})
        {'loss': 4.0, 'mae': 2.0}
    """
    check_model(model)
    chosen = devices_for(model.module, devices, all_hosts=False)
    step = FitStep(model, objective, optax.identity(), devices=chosen)
    source = _as_source(data, step.objective)
    if chosen.count > len(chosen):
        with keeping_position(source):
            check_same_batch(*next(_in_order(source))[:1])
    batches = for_evaluation(step, Batches.of(source, chosen))
    return means(_totals(step, step.state_to_evaluate(), batches, members=1)[0])


@without_outer_mesh
def predict(model: Model, function: Callable, data: Any, *, devices: DeviceChoice = None) -> Any:
    """Apply `function(net, batch)` to all of `data`, in evaluation mode.

    Args:
        model: The model to apply.
        function: Returns an array, or a pytree of them, of shape (rows, ...).
        data: `jt.data.arrays(...)`, an iterable of batches, or a dict of arrays (rows, ...).
            Where rows are mixed, as in a contrastive loss, such a dict is one batch.
        devices: A number of this process's devices, or a list of them, or a mesh. By default
            all. A sharded model stays so, and if it spans processes, all must make this same call.

    Returns:
        NumPy arrays, with one row for each example, in order.

    Examples:
        >>> model = jt.Model("q", nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> jt.predict(model, lambda net, batch: net(batch["x"]), {"x": np.ones((10, 3))}).shape
        (10, 2)
    """
    forward = Forward(model, function, devices)
    source = _as_source(data, forward.objective)
    results = list(forward.of_lazy(_in_order(source)))
    if not results:
        raise InputError("data has no batches.")
    if len({tuple(x.shape[1:] for x in jax.tree.leaves(each)) for each in results}) > 1:
        raise InputError("The function's results differ in shape by batch. Pad them to one shape.")
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


@dataclasses.dataclass(frozen=True)
class Validation:
    """The scores of an evaluation in `fit`, which documents the fields."""

    step: FitStep
    models: Sequence[Model]  # Each member of an ensemble, or the one model.
    valid: Batches | None
    evaluate: Callable[[Model], Mapping[str, Any]] | None
    full_batch: "FullBatch | None"

    def __call__(
        self, state: State, members: list[int], call_back: Callable
    ) -> tuple[dict[int, Record], dict[str, Any]]:
        """Return these members' scores, the same in every process, and any text and images."""
        totals: list[Totals] = [{} for _ in self.models]
        if self.valid is not None:
            totals = _totals(self.step, state, self.valid, len(self.models))
        scores = {i: {f"val_{x}": y for x, y in means(totals[i]).items()} for i in members}
        if self.full_batch is not None:
            for index in members:
                scores[index] |= self.full_batch(state, index)
        if self.evaluate is None:
            return scores, {}

        def evaluate_each(evaluate: Callable) -> dict[int, Any]:
            return {index: evaluate(self.models[index]) for index in members}

        found = call_back(evaluate_each, self.evaluate) or {}  # None if it raised `Stop`.
        media: dict[str, Any] = {}
        for index in members:
            more = found.get(index, {})
            if not isinstance(more, Mapping):
                raise InputTypeError(f"evaluate must return a dict of metrics; got {more!r:.60}.")
            more = {key: x for item in more.items() for key, x in entries(*item).items()}
            suffix = f"/{index}" if len(self.models) > 1 else ""
            media |= {f"{x}{suffix}": y for x, y in more.items() if is_media(y)}
            scores[index] |= _over_hosts({x: y for x, y in more.items() if not is_media(y)})
        return scores, media


class FullBatch:
    """The loss and its gradient's norm over all the training rows, in evaluation mode."""

    def __init__(self, step: FitStep, train: Batches, rows_at_once: int) -> None:
        self._step, source = step, train.source
        if isinstance(source, Resident):
            population, size = source.population(), rows_at_once * train.devices.total
            use = row_use(step.objective, train.example().batch_shapes(), training=False)
            if use.needs_whole_batch:  # Its loss depends on the batch's size.
                size = source.plan(None)[1].shape[1]
            indices, weights = in_batches(population.indices, size)
            if population.odds is not None:
                weights *= in_batches(population.odds / population.odds.mean(), size)[0]
            source = dataclasses.replace(source, plan=lambda _: (indices, weights))
            train = dataclasses.replace(train, source=source, micro_batches=1, capacity=1)
        self._batches = train
        self._compiled: tuple[Any, Callable] | None = None  # And the code that it was made from.

    def __call__(self, state: State, member: int) -> Record:
        step, variables = self._step, self._step.eval_variables(state)
        params = {name: variables[name] for name in state.params}
        state = state._replace(params=params, optimizer=(), extras={})
        if state.step.ndim:  # An ensemble's.
            state = jax.tree.map(lambda x: x[member], state)
        zeros = jax.tree.map(lambda x: np.broadcast_to(x.dtype.type(0), x.shape), state.params)
        grads, code = step.devices.place(zeros), step.tracker.digests()

        def start(call: Call) -> jax.Array:
            nonlocal grads
            if self._compiled is None or self._compiled[0] != code:
                self._compiled = code, self._pmap(call)
            grads, sums = self._compiled[1](grads, (state, step.tracker.others()), call)
            return sums

        sums = list(map(np.asarray, one_behind(map(start, self._batches.calls(None)))))
        total, weight = np.sum(sums, axis=0, dtype=float)
        with np.errstate(all="ignore"):
            loss = total / weight
        norm = _norm_of_mean(grads, weight)
        return {"full_loss": as_metric(loss), "full_grad_norm": as_metric(norm)}

    def _pmap(self, example: Call) -> Callable:
        def add(so_far: Arrays, given: tuple[State, Any], call: Call) -> Any:
            state, others = given
            loss = self._step.objective.loss_function(call, others, training=False)
            shard = jax.tree.map(lambda x: x[0], Shard(call.inputs, call.weights, call.short))
            _, found = plain_step(loss, optax.identity()).gradient(state, shard)
            total, weight = found.sums["loss"]
            return optax.tree.add_scale(so_far, weight, found.grads), jnp.stack([total, weight])

        devices, objective = self._step.devices, self._step.objective
        return over_devices(add, devices, objective, example, training=False, donate=True)


def for_evaluation(step: FitStep, batches: Batches, members: int = 1) -> Batches:
    """Trace the objective on these batches, and let as many share a call as its cost allows."""
    trace = step.trace(batches.example(), training=False)
    return batches.with_capacity(trace.steps_per_call(batches.devices.platform) // members)


def _totals(step: FitStep, state: State, batches: Batches, members: int) -> list[Totals]:
    totals: list[Totals] = [{} for _ in range(members)]
    started = ((step.evaluate_call(state, call), call.count) for call in batches.calls(None))
    for packed, count in one_behind(started):
        for own, metrics in zip(totals, packed.unpack(count), strict=True):
            add_totals(own, metrics.sums)
    if not totals[0]:
        raise InputError("valid gave no batches. Each iteration over it must start again.")
    return totals


def _over_hosts(metrics: Mapping[str, Any]) -> Record:
    """Average over the processes, by the weight of a `(value, weight)` pair or else evenly."""
    own = {}
    for name, metric in metrics.items():
        value, weight = metric if isinstance(metric, tuple) and len(metric) == 2 else (metric, 1)
        own[f"val_{name.removeprefix('val_')}"] = np.asarray(value, float).tolist(), float(weight)
    everyone, found = from_all_hosts(own), {}
    for name in dict.fromkeys(name for each in everyone for name in each):
        pairs = [each[name] for each in everyone if name in each and each[name][1]]
        values, weights = zip(*pairs or [(np.nan, 1)], strict=True)
        found[name] = as_metric(np.average(values, axis=0, weights=weights))
    return found


def _as_source(data: Any, objective: Objective) -> Source:
    """Arrays that are not in batches are cut into some, unless that could change the result."""
    if not isinstance(data, Mapping) and not hasattr(data, "shape"):
        return as_source(data, "data")
    data = as_batch(data, "data")
    rows = count_rows(data)
    if rows <= _BATCH_SIZE:
        return arrays(data, _BATCH_SIZE)
    piece = jax.tree.map(lambda x: x[:_BATCH_SIZE], data)
    if not row_use(objective, piece, training=False).needs_whole_batch:
        return arrays(data, _BATCH_SIZE)
    if rows > _MOST_ROWS_TO_MIX:
        raise InputError(
            f"The function mixes the rows of a batch, so its result depends on how the {rows:,} "
            "rows of data are cut into batches. Choose that with jt.data.arrays(data, batch_size), "
            "or pass [data] for one batch of them all."
        )
    return arrays(data, rows)


def _in_order(source: Source) -> Iterator[tuple[Lazy, int]]:
    if not isinstance(source, Resident):
        yield from source.epoch(None, 0)
        return
    for indices, weights in zip(*source.plan(None), strict=True):
        yield Lazy.of(source.gather(source.data, indices[weights != 0])), len(weights)


@jax.jit
def _norm_of_mean(grads: Any, weight: Any) -> jax.Array:
    return global_norm(divided(grads, weight))
