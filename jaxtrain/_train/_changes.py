"""Keeping a compiled step true to the user's models and code, or saying where it can't be."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxtrain._base import LOG, InputError, some
from jaxtrain._model import (
    Arrays,
    Model,
    assign,
    constant_names,
    count_unwritten_steps,
    has_chosen_mode,
    mismatches,
    same_scope,
    statistics_held,
    stored,
    unwritten_steps,
    values_of,
)
from jaxtrain._parallel import Devices, from_all_hosts, from_leader, to_host
from jaxtrain._train._calls import Call
from jaxtrain._train._objective import Objective
from jaxtrain._train._tracing import Trace, digest, trace
from jaxtrain._train._watch import Watch
from jaxtrain.data import checksum
from jaxtrain.optim import NamedOptimizer, Optimizer, extra_arguments

_CHANGES_BEFORE_A_WARNING = 10
_STEPS_BEFORE_A_WARNING = 100


class ChangeTracker:
    """Follows a model, the other models that its objective calls, and the code of both.

    Attributes:
        arrays: The model's variables, as the step last wrote or read them.
        trainable: The names of those to train.
        constant: Those of the frozen parameters.
        traces: Of the objective, by mode and source of batches.
        optimizer_digest: Changes with an Optax optimiser's code and settings.
    """

    def __init__(
        self, model: Model, objective: Objective, optimizer: Optimizer, devices: Devices
    ) -> None:
        self.model, self._objective, self._optimizer = model, objective, optimizer
        self._devices = devices
        self.traces: dict[tuple[bool, Any], Trace] = {}
        self._said: set[str] = set()
        self._changes = 0
        self._others: dict[str, Arrays] = {}
        self._remembered: list[Any] = []  # What the model's variables held at the last `write`.
        self._has_unread_edits = False
        self._others_seen: list[Any] = []  # What `_others` was made from,
        self._others_at_write: list[Any] = []  # and what they held at the last `write`.
        self._watch_anew()
        self._remember(model.get_parameters(grad_only=False))
        objective.pure.warn_of_overruled_modes()

    def start(self) -> None:
        """Take the model's variables as they are, and in every process those of process 0."""
        self.refresh()
        self._share(self.model)
        self._remember(self.model.get_parameters(grad_only=False))
        warn_if_sharded(self.model)

    def write(self, arrays: Arrays) -> None:
        if not has_chosen_mode(self.model):
            self._objective.pure.keep_frozen_modes()
            self.model.eval()
        # Finding a module's variables takes longer than a small step, so use the known ones.
        assign(self.model, arrays, variables=None if self.watch.changed() else self._variables)
        self._remember(arrays)
        count_unwritten_steps(self.model, written=True)

    @contextlib.contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """For callbacks. Calling any of the models then leaves its statistics alone."""
        pure = self._objective.pure
        pure.keep_frozen_modes()
        self.model.eval()
        with contextlib.ExitStack() as stack:
            for other in pure.called:
                if not has_chosen_mode(other):
                    other.eval()
            for model in (self.model, *pure.called):
                stack.enter_context(statistics_held(model))
            yield

    def take_edits(self) -> tuple[Arrays, Arrays] | None:
        """Return the variables before and after the user's edits, or None if no model has any."""
        now = _values(self._variables, *self._other_variables.values())
        if _same(now, self._remembered + self._others_at_write):
            return None
        before = self.arrays
        self._remember(self.model.get_parameters(grad_only=False))
        self._check_layers(before)
        return before, self.arrays

    def others(self) -> dict[str, Arrays]:
        """Return the other models' variables as they are now, on the devices."""
        now = _values(*self._other_variables.values())
        if not _same(now, self._others_seen):
            arrays = {label: values_of(own) for label, own in self._other_variables.items()}
            self._others, self._others_seen = self._devices.replicate(arrays, copy=False), now
        return self._others

    def trace(self, call: Call, *, training: bool) -> Trace:
        """Trace the objective on a call's batch, once, and warn of what would train wrongly."""
        if (training, call.gather) in self.traces:
            return self.traces[training, call.gather]
        if training and not self.trainable:
            name = self.model.scope_name
            raise InputError(f"Model {name!r} has no trainable parameters. Unfreeze some.")
        known = self._objective.pure.others
        found = trace(self._objective, call.batch_shapes(), self._devices.total, training=training)
        self.traces[training, call.gather] = found
        for label, other in self._objective.pure.others.items():
            if label not in known:
                self._share(other)
                warn_if_sharded(other)
        self._warn_of_bare_modules(found)
        self._watch_anew()
        return found

    def refresh(self) -> bool:
        """Look for changes of code, attributes and freezing. Say whether to compile again."""
        if (name := self.watch.changed()) is None:
            return False
        self._changes += 1
        if self._changes == _CHANGES_BEFORE_A_WARNING:
            LOG.warning(
                "%s keeps changing, and each change traces or compiles the step again. Compute it "
                "from context.step, or keep it in the batch or in an nnx.Variable.",
                name,
            )
        self._check_layers(self.arrays)
        self._warn_of_edited_arrays()
        before = self.digests()
        for key, old in self.traces.items():
            training, _ = key
            self.traces[key] = trace(
                self._objective, old.batch, self._devices.total, training=training
            )
        self._watch_anew()
        if not self.trainable:
            self._warn(f"All of model {self.model.scope_name!r} is frozen, so nothing is trained.")
        return self.digests() != before

    def digests(self) -> list[Any]:
        return [self.optimizer_digest, self.trainable, *(x.digest for x in self.traces.values())]

    def warn_if_out_of_step(self) -> None:
        """In a user's own loop, a model and a state may part ways by mistake."""
        now = _values(self._variables)
        if not _same(now, self._remembered) and not self._has_unread_edits:
            # `nnx.jit` gives a module new arrays with the same values.
            pairs = zip(now, self._remembered, strict=True)
            if all(new is old or np.array_equal(new, old) for new, old in pairs):
                self._remembered = now
            else:
                self._has_unread_edits = True
                self._warn(
                    f"Model {self.model.scope_name!r} was changed, but a step trains its state. "
                    "To take the change over, use state = step.read(state)."
                )
        for other in self._objective.pure.called:
            if unwritten_steps(other) > _STEPS_BEFORE_A_WARNING and not same_scope(
                other, self.model
            ):
                self._warn(
                    f"The objective calls model {other.scope_name!r}, which another step trains "
                    "but has never written. Call that step's write(state), or it stays untrained."
                )

    def _watch_anew(self) -> None:
        """List anew all that the step depends on."""
        pure = self._objective.pure
        self.trainable = set(pure.model.get_parameters())
        self.constant = constant_names(pure.model)
        self._variables = stored(self.model.module)
        self._other_variables = {label: stored(x.module) for label, x in pure.others.items()}
        self.optimizer_digest = _optimizer_digest(self._optimizer, pure.model.get_parameters())
        roots: list[Any] = [("objective", self._objective.function), ("optimizer", self._optimizer)]
        live: list[nnx.Variable] = []
        for model in (self.model, *pure.called):
            roots += [(model.scope_name, model.module), (model.scope_name, vars(model))]
            live += [variable for _, variable in nnx.iter_graph(model.module)]
        self.watch = Watch(roots, live)

    def _remember(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self._remembered = _values(self._variables)
        self._others_at_write = _values(*self._other_variables.values())
        self._has_unread_edits = False

    def _share(self, model: Model) -> None:
        """Give the model, in every process that shares the step, the variables of process 0's."""
        if self._devices.total > len(self._devices):
            arrays = to_host(model.get_parameters(grad_only=False))
            if len(set(from_all_hosts(checksum(arrays)))) > 1:
                assign(model, from_leader(None, arrays)[1])

    def _check_layers(self, before: Arrays) -> None:
        if problems := mismatches(before, self.model.get_parameters(grad_only=False), "the state"):
            raise InputError(
                f"The layers of model {self.model.scope_name!r} were changed during training: "
                f"{some(problems, 3, '; ')}. Start a new fit, or a new jt.Step, for them."
            )

    def _warn_of_edited_arrays(self) -> None:
        compiled_in = {np.shape(x) for each in self.traces.values() for x in each.constants}
        for name, array in self.watch.edited_arrays().items():
            is_converted = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
            if is_converted and array.shape in compiled_in:
                self._warn(
                    f"{name} was edited in place, but JAX keeps the 32-bit copy that it made. "
                    "Assign a new array instead."
                )

    def _warn_of_bare_modules(self, found: Trace) -> None:
        constants = set(map(id, found.constants))
        for name, variable in Watch([("objective", self._objective.function)]).variables:
            if id(variable.get_raw_value()) in constants:
                self._warn(
                    f"The objective uses {name} outside a jt.Model. It is compiled in, so it is "
                    "not trained, saved or put in evaluation mode, and each change compiles "
                    "again. Use `net`, or call the jt.Model rather than its .module."
                )
                return

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            LOG.warning("%s", message)


def warn_if_sharded(model: Model) -> None:
    arrays = model.get_parameters(grad_only=False)
    if sharded := [name for name, x in arrays.items() if not x.is_fully_replicated]:
        LOG.warning(
            "Model %r has sharded parameters (%s), but jaxtrain is data-parallel: they are "
            "gathered, and each device holds all of them.",
            model.scope_name,
            some(sharded, 3),
        )


def _values(*groups: dict[str, nnx.Variable]) -> list[Any]:
    return [variable.get_raw_value() for group in groups for variable in group.values()]


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _optimizer_digest(optimizer: Optimizer, params: Arrays) -> str | None:
    """A named optimiser has no code, and a run records its settings."""
    if isinstance(optimizer, NamedOptimizer) or not params:
        return None

    def first_update(params: Any, loss: jax.Array) -> Any:
        extra = extra_arguments(optimizer, loss, params, lambda params: (loss, params))
        update = optax.with_extra_args_support(optimizer).update
        return update(params, optimizer.init(params), params, **extra)

    return digest(jax.make_jaxpr(first_update)(params, jnp.zeros(())))
