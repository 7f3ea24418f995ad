"""Keeping a compiled step true to the user's models and code, or stopping where it can't be."""

import contextlib
import operator
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain._base import LOG, InputError, some
from jaxtrain._model import (
    Arrays,
    Model,
    assign,
    constant_names,
    count_unwritten_steps,
    has_chosen_mode,
    load_counts,
    mismatches,
    move,
    same_scope,
    statistics_held,
    stored,
    unwritten_steps,
    values_of,
)
from jaxtrain._parallel import (
    Devices,
    from_all_hosts,
    from_leader,
    mesh_of,
    to_host,
    whole_array,
    with_outer_mesh,
)
from jaxtrain._sameness import Watch, is_variable, update_jax_copies
from jaxtrain._train._calls import Call
from jaxtrain._train._objective import Objective
from jaxtrain._train._tracing import Trace, optimizer_digest, trace
from jaxtrain.data import checksum
from jaxtrain.optim import Optimizer

_CHANGES_BEFORE_A_WARNING = 10
_MOST_UNWRITTEN_STEPS = 100


class _DataBudget:
    """Keeps the comparing of large arrays and long lists to a small share of a run's time.

    Attributes:
        is_behind: Steps have been taken since they were last compared.
    """

    _SECONDS_AT_FIRST, _SECONDS_FOR_A_CALL = 0.1, 1e-4
    _SHARE, _SHARE_AROUND_CALLBACKS = 0.02, 0.1

    def __init__(self) -> None:
        self.is_behind = False
        self._since, self._spent = time.monotonic(), -self._SECONDS_AT_FIRST
        self._is_promised = self._has_written = False

    def allows_before_a_call(self) -> bool:
        self._spent -= self._SECONDS_FOR_A_CALL
        is_promised, self._is_promised = self._is_promised, False
        return is_promised or self._is_within(self._SHARE)

    def allows_at_a_write(self) -> bool:
        """A write ends a loop, or comes before a callback. Then also compare after the callback."""
        self._is_promised = not self._has_written or self._is_within(self._SHARE_AROUND_CALLBACKS)
        self._has_written = True
        return self._is_promised

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start, self.is_behind = time.monotonic(), False
        yield
        self._spent += time.monotonic() - start

    def _is_within(self, share: float) -> bool:
        return self._spent <= share * (time.monotonic() - self._since)


class ChangeTracker:
    """Follows a model, the other models that its objective calls, and the code of both.

    Attributes:
        arrays: The model's variables, as the step last wrote or read them.
        trainable: The names of those to train.
        constant: Those of the frozen parameters.
        traces: Of the objective, by mode and source of batches.
        optimizer_digest: Changes with an Optax optimiser's code and settings.
        watch: All that the traces may have read.
        is_ahead: Steps have been taken since the model and the state were last the same.
        code: What a run's snapshots record of all this. `fit` sets it if there is a folder.
    """

    def __init__(
        self, model: Model, objective: Objective, optimizer: Optimizer, devices: Devices
    ) -> None:
        self.model, self._objective, self._optimizer = model, objective, optimizer
        self._devices = devices
        self.traces: dict[tuple[bool, Any], Trace] = {}
        self.code: Any = None
        self._budget = _DataBudget()
        self._must_compile = self.is_ahead = False
        self._said: set[str] = set()
        self._changes = 0
        self._others: dict[str, Arrays] = {}
        self._remembered: list[Any] = []  # What the model's variables held at the last `write`.
        self._others_seen: list[Any] = []  # What `_others` was made from,
        self._others_at_write: list[Any] = []  # and what they held at the last `write`.
        self.watch = Watch([])
        self.trace_again()
        self._remember(model.get_parameters(grad_only=False))
        objective.pure.warn_of_overruled_modes()

    def start(self, *, moves: bool) -> None:
        """Take the model's variables as they are. With `moves`, split them as the state will be."""
        self.refresh()
        self._share(self.model)
        if moves:
            move(self.model.module, self._devices)
        self._remember(self.model.get_parameters(grad_only=False))
        self.is_ahead = False

    def write(self, arrays: Arrays) -> None:
        if self.watch.has_data and self._budget.allows_at_a_write():
            self.check_no_edit_was_missed()
        if not has_chosen_mode(self.model):
            self._objective.pure.keep_frozen_modes()
            self.model.eval()
        # Finding a module's variables takes longer than a small step, so use the known ones.
        assign(self.model, arrays, variables=None if self.watch.changed() else self._variables)
        self._remember(arrays)
        self.is_ahead = False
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
            stack.enter_context(with_outer_mesh())
            yield

    def loaded(self) -> list[str]:
        """Return the variables that a user has loaded since the step last wrote or read them."""
        now = load_counts(self.model)
        return [] if now is self._loads else list(now - self._loads)

    def take_edits(self) -> tuple[Arrays, Arrays] | None:
        """Return the variables before and after the user's edits, or None if no model has any."""
        now = _values(self._variables, *self._other_variables.values())
        is_same = _same(now, self._remembered + self._others_at_write)
        if is_same and not self._has_unread_statistics and not self.loaded():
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
            self._others, self._others_seen = self._devices.place(arrays, copy=False), now
        return self._others

    def trace(self, call: Call, *, training: bool) -> Trace:
        """Trace the objective on a call's batch, once, and check the modules that it uses."""
        if (training, call.gather) in self.traces:
            return self.traces[training, call.gather]
        if training and not self.trainable:
            name = self.model.scope_name
            raise InputError(f"Model {name!r} has no trainable parameters. Unfreeze some.")
        self.check_no_edit_was_missed()
        known = self._objective.pure.others
        found = trace(self._objective, call.batch_shapes(), self._devices.total, training=training)
        self.traces[training, call.gather] = found
        for label, other in self._objective.pure.others.items():
            if label not in known:
                self._share(other)
                if training and self._devices.is_sharded:
                    move(other.module, self._devices, label)
                self._warn_if_gathered(other)
        self._watch_anew()
        if update_jax_copies(self.watch.arrays()):
            self.trace_again()
        self._check_bare_variables(call, training=training)
        return self.traces[training, call.gather]

    def refresh(self) -> bool:
        """Look for changes of code, attributes and freezing. Say whether to compile again."""
        if (name := self.watch.changed()) is not None:
            self._count_change(name)
            self._follow_change()
        elif self.watch.has_data and self._budget.allows_before_a_call():
            self._compare_data()
        else:
            self._budget.is_behind = self.watch.has_data
        must_compile, self._must_compile = self._must_compile, False
        return must_compile

    def check_no_edit_was_missed(self) -> None:
        """Raise if steps have ignored an edit of a large array or a long list."""
        if self._budget.is_behind:
            self._compare_data()

    def digests(self) -> list[Any]:
        return [self.optimizer_digest, self.trainable, *(x.digest for x in self.traces.values())]

    def check_in_step(self) -> None:
        """Raise if a model and its state have parted ways, as they may in a user's own loop."""
        now = _values(self._variables)
        loaded = self.loaded()
        if loaded or not _same(now, self._remembered):
            # `nnx.jit` gives a module new arrays with the same values.
            edited = [
                name
                for name, new, old in zip(self._variables, now, self._remembered, strict=True)
                if new is not old
                and not np.array_equal(whole_array(new), whole_array(old), equal_nan=True)
            ]
            if self.is_ahead:  # Then loading the values that the model had is a rollback.
                edited = sorted({*edited, *loaded})
            # Any call of a module in training mode changes its statistics, and is no edit.
            if parameters := [x for x in edited if not _is_statistic(self._variables[x])]:
                raise InputError(
                    f"Model {self.model.scope_name!r} was changed ({some(parameters, 3)}), but a "
                    "step trains its state. Take the change over with state = step.read(state), or "
                    "drop it with step.write(state). In jt.fit, change a model only in a callback."
                )
            self._remembered, self._loads = now, load_counts(self.model)
            self._has_unread_statistics |= bool(edited)
        for other in self._objective.pure.called:
            if unwritten_steps(other) > _MOST_UNWRITTEN_STEPS and not same_scope(other, self.model):
                raise InputError(
                    f"The objective calls model {other.scope_name!r}, which another step trains "
                    "but has never written, so it is still untrained. Call that step's "
                    "write(state) before this one needs it."
                )

    def roots(self) -> tuple[list[tuple[str, Any]], list[nnx.Variable]]:
        """Return all that the step's code starts from, and the variables that are its inputs."""
        roots: list[Any] = [("objective", self._objective.function), ("optimizer", self._optimizer)]
        live: list[nnx.Variable] = []
        for model in (self.model, *self._objective.pure.called):
            roots.append((model.scope_name, model.module))
            live += [variable for _, variable in nnx.iter_graph(model.module)]
        return roots, live

    def _count_change(self, name: str) -> None:
        self._changes += 1
        if self._changes == _CHANGES_BEFORE_A_WARNING:
            LOG.warning(
                "%s keeps changing, and each change traces or compiles the step again. Compute it "
                "from context.step, or keep it in the batch or in an nnx.Variable.",
                name,
            )

    def _compare_data(self) -> None:
        is_late = self._budget.is_behind
        with self._budget.spending():
            if (name := self.watch.changed_data()) is None:
                return
            self.watch.forget_data()
            has_effect = self._follow_change()
        if has_effect and is_late:
            raise InputError(
                f"{name} was edited in place, and steps since then may have ignored that: it is "
                "too large to compare before each one. Assign a new array or list instead."
            )

    def _follow_change(self) -> bool:
        """Trace everything again. Say whether the step now computes anything else."""
        self._check_layers(self.arrays)
        before = self.digests()
        update_jax_copies(self.watch.arrays())
        self.trace_again(afresh=True)
        if not self.trainable:
            self._warn(f"All of model {self.model.scope_name!r} is frozen, so nothing is trained.")
        if (after := self.digests()) == before:
            return False
        self._must_compile = True
        self.trace_again()
        if self.digests() != after:  # A `jit` function or a loop's body has read the old value.
            jax.clear_caches()
            self.trace_again()
        return True

    def trace_again(self, *, afresh: bool = False) -> None:
        """Renew every trace, and the watch. `afresh` is as for `trace`."""
        for key, old in self.traces.items():
            training, _ = key
            self.traces[key] = trace(
                self._objective, old.batch, self._devices.total, training=training, afresh=afresh
            )
        params = self._objective.pure.model.get_parameters()
        self.optimizer_digest = optimizer_digest(self._optimizer, params, afresh=afresh)
        self._watch_anew()
        if update_jax_copies(self.watch.arrays()):  # Those traces were given an old copy.
            self.trace_again(afresh=afresh)

    def _watch_anew(self) -> None:
        """List anew all that the step depends on. After a trace, whose side effects are no edit."""
        pure = self._objective.pure
        self.trainable = set(pure.model.get_parameters())
        self.constant = constant_names(pure.model)
        self._variables = stored(self.model.module)
        self._other_variables = {label: stored(x.module) for label, x in pure.others.items()}
        roots, live = self.roots()
        roots += [(model.scope_name, vars(model)) for model in (self.model, *pure.called)]
        self.watch = Watch(
            roots,
            live=live,
            stop_at=(Model,),
            with_data=bool(self.traces),
            constant_sizes=[np.size(x) for each in self.traces.values() for x in each.constants],
            earlier=self.watch,
        )

    def _remember(self, arrays: Arrays) -> None:
        self.arrays, self._loads = arrays, load_counts(self.model)
        self._remembered = _values(self._variables)
        self._others_at_write = _values(*self._other_variables.values())
        self._has_unread_statistics = False

    def _share(self, model: Model) -> None:
        """Give the model, in every process that shares the step, the variables of process 0's."""
        arrays = model.get_parameters(grad_only=False)
        if self._devices.count > len(self._devices) and mesh_of(arrays) is None:
            arrays = to_host(arrays)
            if len(set(from_all_hosts(checksum(arrays)))) > 1:
                assign(model, from_leader(None, arrays)[1])

    def _check_layers(self, before: Arrays) -> None:
        if problems := mismatches(before, self.model.get_parameters(grad_only=False), "the state"):
            raise InputError(
                f"The layers of model {self.model.scope_name!r} were changed during training: "
                f"{some(problems, 3, '; ')}. Start a new fit, or a new jt.Step, for them."
            )

    def _check_bare_variables(self, call: Call, *, training: bool) -> None:
        """A Flax variable that the objective reaches past `net` and any `Model` is compiled in."""
        found = self.traces[training, call.gather]
        constants, live = set(map(id, found.constants)), set(map(id, self.roots()[1]))
        reached = Watch(
            [("objective", self._objective.function)], stop_at=(Model,), with_data=False
        )
        variables = {
            id(x.value): (x.name, x.value) for x in reached.holders if is_variable(x.value)
        }
        bare = [(name, x) for name, x in variables.values() if id(x.get_raw_value()) in constants]
        for name, variable in bare:
            if id(variable) not in live:
                self._warn(
                    f"The objective uses {name} outside a jt.Model. It is compiled in, so it is "
                    "not trained, saved or put in evaluation mode, and each change compiles "
                    "again. To avoid that, make it part of the model or wrap it in a jt.Model."
                )
                return
            if self._is_read_directly(variable, found, training=training):
                del self.traces[training, call.gather]
                raise InputError(
                    f"The objective uses {name}, a variable of a jt.Model, from outside. It would "
                    "keep the value that it has now, and get no gradient. Use the objective's "
                    "first argument for the trained model, and call any other jt.Model itself."
                )

    def _is_read_directly(self, variable: nnx.Variable, found: Trace, *, training: bool) -> bool:
        """The objective may only hold the same array, such as the weights to stay near to."""
        value = variable.get_raw_value()
        copy = jnp.array(value)
        variable.set_raw_value(copy)
        try:
            again = trace(
                self._objective, found.batch, self._devices.total, training=training, afresh=True
            )
        finally:
            variable.set_raw_value(value)
            self._watch_anew()
        return any(constant is copy for constant in again.constants)

    def _warn_if_gathered(self, other: Model) -> None:
        if not self._devices.is_sharded and mesh_of(other.get_parameters(grad_only=False)):
            self._warn(
                f"Model {other.scope_name!r} is sharded, but this step is not, so each device gets "
                "a whole copy of it. To keep it split, pass shard=True."
            )

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            LOG.warning("%s", message)


def _values(*groups: dict[str, nnx.Variable]) -> list[Any]:
    return [variable.get_raw_value() for group in groups for variable in group.values()]


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _is_statistic(variable: nnx.Variable) -> bool:
    return isinstance(variable, nnx.BatchStat)
