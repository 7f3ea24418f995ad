"""Noticing the steps that were skipped, and having the first few explained.

Nothing here touches a device until a step is not finite. A replay takes all processes, so each
choice to make one follows from what all of them know.
"""

import collections
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain._base import LOG
from jaxtrain._parallel import Devices, first_replica, host_count
from jaxtrain._run import StepMetrics
from jaxtrain._train._calls import Call, PackedMetrics
from jaxtrain._train._changes import ChangeTracker
from jaxtrain._train._diagnosis import MaskedNanError, Skip, diagnose, symptom
from jaxtrain._train._objective import Objective
from jaxtrain._train._plain_step import State
from jaxtrain._train._replay import Replay, Variables

_MOST_WARNINGS = 3
_MOST_REPLAYS = 50  # Those after the warnings look only for a masked NaN, which is an error.
_MOST_REPLAYS_OF_A_CALL = 4  # A run that diverges skips hundreds of steps in one.
_MOST_UNCHECKED, _SECONDS_BETWEEN_CHECKS = 16, 0.05
_MOST_BYTES_TO_KEEP = 2**24  # Of the variables of each step that `Step` has not yet looked at.


class _Unchecked(NamedTuple):
    batch: Any
    loss: jax.Array
    grad_norm: Any
    updates: tuple[Any, jax.Array]  # Before it and after it.
    step: jax.Array  # That of the state that it gave.
    variables: Variables | None  # Those of that state, which a skipped step has left as they were.


class CallSteps(NamedTuple):
    """One member's steps in a call of `fit`. `state` has also been through the `later` calls."""

    state: State
    call: Call
    metrics: StepMetrics
    member: int
    later: Sequence[tuple[PackedMetrics, Call]]


class SkipReports:
    """Warns of a `Step`'s first skipped steps, and raises if a masked NaN is their cause.

    Attributes:
        first: The report on each member's first skipped step. A lone model is member 0.
    """

    def __init__(
        self,
        objective: Objective,
        devices: Devices,
        tracker: ChangeTracker,
        as_call: Callable[[Any], Call],
    ) -> None:
        self._objective, self._devices, self._tracker = objective, devices, tracker
        self._as_call = as_call
        self._unchecked: collections.deque[_Unchecked] = collections.deque()
        self._next_check = 0.0
        self._is_small: bool | None = None
        self._replays: dict[Any, Replay] = {}
        self._shapes: set[tuple] = set()  # Of the calls that have been replayed.
        self._skips: collections.Counter[int] = collections.Counter()  # By member.
        self.first: dict[int, str] = collections.defaultdict(str)

    # In a loop of the user's own.

    def add_step(
        self, before: State, after: State, batch: Any, metrics: Any, *, is_first: bool
    ) -> None:
        """Note a step that is under way, and look at those that have ended."""
        if "grad_norm" not in metrics:
            return
        if self._is_small is None:
            size = sum(x.nbytes for x in jax.tree.leaves(self._variables(after)))
            self._is_small = size <= _MOST_BYTES_TO_KEEP
        kept = self._variables(after) if self._is_small else None
        numbers = metrics["loss"], metrics["grad_norm"], (before.updates, after.updates), after.step
        self._unchecked.append(_Unchecked(batch, *numbers, kept))
        if host_count() > 1:  # They must all look at the same step.
            self._check(len(self._unchecked) - (not is_first), before, after)
        elif is_first:
            self._check(len(self._unchecked), before, after)
        elif len(self._unchecked) > _MOST_UNCHECKED or time.monotonic() > self._next_check:
            self._check(sum(x.grad_norm.is_ready() for x in self._unchecked), before, after)

    def finish(self, state: State) -> None:
        """Wait for all steps. Not among several processes, of which only one may be here."""
        if host_count() == 1 and not isinstance(state.step, jax.core.Tracer):
            self._check(len(self._unchecked), state)

    def _check(self, count: int, *states: State) -> None:
        """Look at the oldest steps. Reading a counter takes a tenth of a small network's step."""
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        steps = [self._unchecked.popleft() for _ in range(count)]
        is_one_run = all(x.updates[1] is y.updates[0] for x, y in itertools.pairwise(steps))
        if steps and is_one_run and self._all_were_used(steps):
            return
        for step in steps:
            if not self._all_were_used([step]):
                self._explain(step, states)

    def _all_were_used(self, steps: list[_Unchecked]) -> bool:
        try:
            first, last = _read(steps[0].updates[0]), _read(steps[-1].updates[1])
        except RuntimeError:  # The user has donated one of the two states.
            return True
        return last - first == len(steps)

    def _explain(self, skipped: _Unchecked, states: Sequence[State]) -> None:
        batch, loss, grad_norm, _, step, kept = skipped
        has_no_weight = np.isnan(np.asarray(loss)) and np.asarray(grad_norm) == 0
        if has_no_weight or self._skips[0] >= _MOST_REPLAYS:
            return
        call = self._as_call(batch)
        own = [x for x in states if x.step is step]
        variables = kept or self._variables((own or states)[0])
        self._notice(Skip(call, 0, None, int(step) - 1, float(loss), variables, bool(kept or own)))

    # In `fit`.

    def check_call(self, steps: CallSteps) -> None:
        for index in np.flatnonzero(steps.metrics.logs["finite"] == 0)[:_MOST_REPLAYS_OF_A_CALL]:
            if self._skips[steps.member] < _MOST_REPLAYS:
                self._notice(self._skip(steps, index))

    def explain_last(self, steps: CallSteps) -> str:
        """Return a report on the first step of the call's last streak of skipped ones."""
        is_skipped = steps.metrics.logs["finite"] == 0
        starts = np.flatnonzero(np.diff(is_skipped, prepend=False) & is_skipped)
        return self._report(self._skip(steps, starts[-1]))

    def _skip(self, steps: CallSteps, index: int) -> Skip:
        state, call, metrics, member, later = steps
        each = [metrics, *(packed.unpack(int(x.count))[member] for packed, x in later)]
        was_used = np.concatenate([x.logs["finite"] * x.sums["loss"][1] for x in each])[index:]
        totals = np.concatenate([x.sums["loss"][0] for x in each])[index:]
        is_finite = np.concatenate([x.logs["finite"] for x in each])[index:] != 0
        with np.errstate(all="ignore"):
            losses = np.where(is_finite, totals / was_used, np.nan)
        return Skip(
            call=call,
            index=index,
            member=member if state.step.ndim else None,
            step=int(np.asarray(state.step).flat[member]) - len(was_used),
            loss=metrics.sums["loss"][0][index],
            variables=self._variables(state),
            is_exact=not np.nan_to_num(was_used).any(),
            later_losses=losses[1:].tolist(),
        )

    # For both.

    def _notice(self, skip: Skip) -> None:
        member = skip.member or 0
        self._skips[member] += 1
        count, is_first = self._skips.total(), self._skips[member] == 1
        is_shown = is_first or count <= _MOST_WARNINGS
        shapes = tuple(x.shape for x in jax.tree.leaves(skip.call.inputs))
        if not is_shown and shapes not in self._shapes and not np.isfinite(skip.loss):
            return  # A run that has diverged is not worth a compilation for each shape of batch.
        self._shapes.add(shapes)
        report = self._report(skip, find_rows=is_shown)
        if is_first:
            self.first[member] = report
        if count <= _MOST_WARNINGS:
            LOG.warning("%s%s", report, " Later skips get no warning." * (count == _MOST_WARNINGS))

    def _report(self, skip: Skip, *, find_rows: bool = True) -> str:
        try:
            cause = diagnose(self._replay(skip.call), skip, find_rows=find_rows)
        except MaskedNanError:
            raise
        except Exception as error:  # It may want more memory than the step did, for instance.
            LOG.debug("The replay failed.", exc_info=True)
            cause = f"{symptom(skip)} Its replay failed: {error!r:.200}"
        member = "" if skip.member is None else f" of member {skip.member}"
        return f"Step {skip.step + 1}{member} was skipped. {cause}"

    def _replay(self, call: Call) -> Replay:
        key = call.gather, self._tracker.trace(call, training=True).digest
        if key not in self._replays:
            self._replays = {key: Replay(self._objective, self._devices, call)}
        return self._replays[key]

    def _variables(self, state: State) -> Variables:
        return Variables(state.params, state.non_trainable, state.seed, self._tracker.others())


def _read(counter: Any) -> int:
    """Return a state's counter, from one device."""
    is_shared = isinstance(counter, jax.Array) and len(counter.sharding.device_set) > 1
    return np.asarray(first_replica(counter) if is_shared else counter).item()
