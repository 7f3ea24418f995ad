"""Taking a skipped step's gradient again, one micro-batch at a time, to see what went bad.

It is one program for all devices and processes, which returns only small arrays. So the state stays
where it is, and every process learns the same and takes the same turns.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._model import Arrays
from jaxtrain._parallel import AXIS, Devices, as_one_device, short_run
from jaxtrain._train._calls import Call
from jaxtrain._train._mapping import sees_all_rows
from jaxtrain._train._module_paths import label_modules, naming_modules
from jaxtrain._train._objective import Objective, divided, values_and_weights, weighted_sums
from jaxtrain._train._plain_step import training_key
from jaxtrain._train._provenance import CLEAN, Provenance, Site, Source, least, site_of
from jaxtrain._train._row_flow import row_use
from jaxtrain._train._tracing import unused_axes
from jaxtrain.optim import global_norm

BATCH, MODEL = "batch", "model"  # What may hold a NaN from the start.


class Variables(NamedTuple):
    """What a replay reads of a state. In an ensemble, all but `others` start with the members."""

    params: Arrays
    non_trainable: Arrays
    seed: Any
    others: dict[str, Arrays]


class MicroBatch(NamedTuple):
    inputs: Any  # This process's. Shapes start with (devices, rows).
    weights: Any
    step: Any  # The steps before this one.
    number: Any  # Its place among the step's micro-batches.
    member: Any
    statistics: Any  # As the micro-batches before it have left them.


class Trial(NamedTuple):
    """How a replay departs from the step."""

    kept: Any  # For each real row. The others become padding, which repeats a row that is kept.
    fill: Any = np.nan  # Unless it is NaN, this stands in for all that is not finite in the batch.
    backward_only: Any = False
    followed: Any = CLEAN  # The tag of a field, to see all that its bad values could change.


class Finding(NamedTuple):
    """What a replay gave. All `tags` are as in `_provenance.py`, and rows are the real ones."""

    loss: Any
    grad_norm: Any
    largest_grads: Arrays
    loss_tag: Any
    grad_tags: Arrays
    statistic_tags: Arrays
    row_tags: Any  # Of each row's loss, where it has weight.
    masked_tag: Any  # Of the loss's values where they have none.
    has_weight: Any  # For each row.
    sound_loss: Any  # The mean size of the loss's values in the rows where all are finite, or 0.
    bad_rows: Arrays  # For each field of the batch, whether each row has a NaN or an infinity.
    indices: Any  # Of the rows in data that is on the devices.

    @property
    def tag(self) -> Any:
        """The tag to blame: the loss's, or else the gradient's, or else the statistics'."""
        each = [self.loss_tag], self.grad_tags.values(), self.statistic_tags.values()
        blamed = (min(tags, default=CLEAN) for tags in each)
        return next((tag for tag in blamed if tag != CLEAN), CLEAN)


class Replay:
    """Replays the micro-batches of calls like `example`."""

    def __init__(self, objective: Objective, devices: Devices, example: Call) -> None:
        self._objective, self._devices, self._gather = (
            _labelling(objective),
            devices,
            example.gather,
        )
        use = row_use(objective, example.batch_shapes(), training=True)
        self._is_whole = use.needs_whole_batch
        self._shares = 1 if sees_all_rows(use, devices) else devices.total
        self._sites: list[Site] = []
        in_axes = None, None, MicroBatch(0, 0, None, None, None, None), None
        self._program = devices.jointly(self._find, in_axes=in_axes, donate=False)

    def __call__(
        self, variables: Variables, data: Any, part: MicroBatch, trial: Trial
    ) -> tuple[Finding, Arrays]:
        """Return what was found, and the new statistics. All processes must call this together."""
        rows = len(trial.kept)
        places = rows if self._is_whole else self._devices.total * part.weights.shape[1]
        kept = np.pad(trial.kept, (0, places - rows))
        flags = np.bool_(trial.backward_only), np.int32(trial.followed)
        trial = Trial(kept, np.float32(trial.fill), *flags)
        with short_run():
            statistics, found = self._program(variables, data, part, trial)
        found = jax.tree.map(lambda x: np.asarray(x)[:rows] if x.ndim else np.asarray(x), found)
        return found, statistics

    def site(self, tag: Any) -> Site | None:
        return site_of(tag, self._sites)

    def _find(
        self, variables: Variables, data: Any, part: MicroBatch, trial: Trial
    ) -> tuple[Arrays, Finding]:
        own = variables.params, variables.non_trainable, variables.seed
        if variables.seed.ndim:
            own = jax.tree.map(lambda x: x[part.member], own)
        params, non_trainable, seed = own

        # The step's own padding may repeat a row of another micro-batch, and so seem to mask it.
        rows = jnp.where(trial.kept, jnp.arange(len(trial.kept)), trial.kept.argmax())
        inputs, weights = jax.tree.map(
            lambda x: jax.lax.collapse(x, 0, 2)[rows], (part.inputs, part.weights)
        )
        weights = jnp.where(trial.kept, weights, 0)
        batch = self._devices.spread(self._gather(data, inputs))
        filled = jax.tree.map(lambda x: _filled(x, trial.fill), batch)

        given = params, non_trainable | part.statistics, variables.others, filled
        rest = weights, seed, part.step, part.number
        gradient = functools.partial(self._gradient, self._shares)
        # With an axis of a new name, JAX reuses no earlier trace, which would name no modules.
        make = jax.make_jaxpr(gradient, axis_env=unused_axes(True), return_shape=True)
        program, shapes = make(*given, *rest)

        provenance = Provenance(self._sites, trial.backward_only, trial.followed)
        sites = [*self._input_sites(*given), *[Site("the rows' weights", BATCH)] * len(rest)]
        tagged = list(map(provenance.given, jax.tree.leaves((given, rest)), sites))
        of_variables = Source.VARIABLES | Source.NO_MASK
        sources = [of_variables if x.holder == MODEL else Source.BATCH_ALONE for x in sites]
        sources[-3:] = [Source.NO_MASK] * 3  # The random key is made of these.
        results = provenance.run(program, tagged, sources, Site("a constant"))
        tree: Any = jax.tree.structure(shapes)
        loss, grads, (statistics, _, values, weights) = tree.unflatten(x.value for x in results)
        loss_tag, grad_tags, (_, changed_tags, tags, _) = tree.unflatten(x.tags for x in results)

        is_masked = weights == 0
        is_sound = ~is_masked & (is_masked | jnp.isfinite(values)).all(axis=1, keepdims=True)
        finding = Finding(
            loss=loss,
            grad_norm=global_norm(grads),
            largest_grads={name: jnp.abs(x).max(initial=0) for name, x in grads.items()},
            loss_tag=loss_tag,
            grad_tags={name: least(x) for name, x in grad_tags.items()},
            statistic_tags={name: least(x) for name, x in changed_tags.items()},
            row_tags=least(jnp.where(is_masked, CLEAN, tags), 1),
            masked_tag=least(jnp.where(is_masked & trial.kept[:, None], tags, CLEAN)),
            has_weight=~is_masked.all(axis=1),
            sound_loss=jnp.where(is_sound, abs(values), 0).sum() / jnp.maximum(is_sound.sum(), 1),
            bad_rows={
                name: ~jnp.isfinite(x).all(range(1, x.ndim))
                for name, x in _fields(batch).items()
                if jnp.issubdtype(x.dtype, jnp.inexact)
            },
            indices=None if data is None else inputs,
        )
        return statistics, finding

    def _gradient(
        self,
        devices: int,
        params: Arrays,
        non_trainable: Arrays,
        others: dict[str, Arrays],
        batch: Any,
        row_weights: jax.Array,
        seed: jax.Array,
        step: jax.Array,
        index: jax.Array,
    ) -> Any:
        """Compute what `plain_step` does for a micro-batch."""

        def on_a_device(params: Arrays, batch: Any, row_weights: jax.Array) -> Any:
            key = training_key(seed, step, index)
            given = params | non_trainable, others, batch, row_weights != 0, key, step
            loss, statistics = self._objective.apply(*given, training=True)
            values, weights = values_and_weights(loss, row_weights)
            sums = weighted_sums(loss, row_weights)["loss"]
            return sums, statistics, values.astype(weights.dtype), weights

        def total(params: Arrays) -> tuple[jax.Array, Any]:
            on_each = _on_each(functools.partial(on_a_device, params), devices)
            sums, statistics, *by_row = on_each(batch, row_weights)
            new = {name: x[0].astype(non_trainable[name].dtype) for name, x in statistics.items()}
            # A running maximum may start at minus infinity, and stay there.
            changed = {name: jnp.where(x == non_trainable[name], 0, x) for name, x in new.items()}
            values, weights = (x.reshape(len(row_weights), -1) for x in by_row)
            return sums.total.sum(), (new, changed, values, weights)

        (loss, shown), grads = jax.value_and_grad(total, has_aux=True)(params)
        return loss, divided(grads, shown[-1].sum()), shown

    def _input_sites(
        self, params: Arrays, non_trainable: Arrays, others: dict[str, Arrays], batch: Any
    ) -> list[Site]:
        """Return a site for each leaf of the arguments."""
        pure = self._objective.pure

        def of_model(model: Any, arrays: Arrays) -> dict[str, Site]:
            return {name: Site(f"{model.scope_name}/{name}", MODEL) for name in arrays}

        return [
            *jax.tree.leaves([of_model(pure.model, x) for x in (params, non_trainable)]),
            *jax.tree.leaves({x: of_model(pure.others[x], others[x]) for x in others}),
            *(Site(name, BATCH, is_fixed=True) for name in _fields(batch)),
        ]


def _labelling(objective: Objective) -> Objective:
    """Return the objective, but with its operations named after their modules."""
    pure, labelling = objective.pure, copy.copy(objective)

    def function(net: Any, batch: Any, **context: Any) -> Any:
        for model in (pure.model, *pure.called):  # In here, each model's module is a clone.
            label_modules(model.module, model.scope_name)
        with naming_modules():
            return objective.function(net, batch, **context)

    labelling.function = function
    return labelling


def _on_each(function: Callable, devices: int) -> Callable:
    """Deal the arguments' rows out, and stack the devices' results, as `pmap` would."""

    def run(*rows: Any) -> Any:
        if devices == 1:  # Not every objective can go through `vmap`.
            return jax.tree.map(lambda x: x[None], as_one_device(function)(*rows))
        shares = jax.tree.map(lambda x: x.reshape(devices, len(x) // devices, *x.shape[1:]), rows)
        return jax.vmap(function, axis_name=AXIS)(*shares)

    return run


def _fields(batch: Any) -> Arrays:
    return {f"batch{jax.tree_util.keystr(path)}": x for path, x in jax.tree.leaves_with_path(batch)}


def _filled(x: jax.Array, value: jax.Array) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return jnp.where(jnp.isfinite(x) | jnp.isnan(value), x, value.astype(x.dtype))
