"""The loop of `jt.fit`: take steps, evaluate, let the stopper judge, and save."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxtrain._base import LOG, Abandoned, DivergedError, InputError, Signals
from jaxtrain._model import Arrays, assign
from jaxtrain._parallel import HostSync, gather, host_count, on_leader, to_host
from jaxtrain._run import EarlyStopping, Progress, ProgressBar, Record, RunWriter, Snapshot
from jaxtrain._train._calls import Batches, Call, PackedMetrics
from jaxtrain._train._ensemble import side_by_side
from jaxtrain._train._evaluation import Validation
from jaxtrain._train._plain_step import State
from jaxtrain._train._resume import take_snapshot
from jaxtrain._train._step import Step
from jaxtrain.data import epoch_rng

_ADVICE = "Look for NaN in the data, lower the learning rate, or clip the gradients."


class Stop(Exception):
    """Raise this in a callback to end the run cleanly, as the stopper would.

    The last steps are evaluated, the model is left on its best epoch, and `fit` returns.

    Example:
        >>> def on_epoch(record):
        ...     if record["epoch"] == 2:
        ...         raise jt.Stop
        >>> model = jt.Model("q", nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
        >>> jt.fit(model, lambda net, x: jt.Loss(net(x) ** 2), [np.ones((4, 3))], on_epoch=on_epoch)
        Run(stopped early, 2 epochs)
    """


@dataclasses.dataclass(kw_only=True)
class Loop:
    """Trains from a fresh or a resumed state, until the end or an interruption.

    Between any two calls of the step, `state`, `progress` and `best` are an exact point to resume
    from. A lone model is trained as an ensemble of one member.
    """

    step: Step
    state: State  # On the devices.
    progress: Progress  # On the host: the counters, the stopper's state and the history.
    best: Arrays  # The variables at the stopper's best epoch.
    train: Batches
    validation: Validation
    writer: RunWriter | None = None
    bar: ProgressBar = dataclasses.field(init=False)
    # `fit` documents the rest.
    seeds: Sequence[int]  # One for each member,
    epochs: Sequence[float]  # and its most epochs.
    steps: int | None
    stopper: EarlyStopping | None
    plateau: EarlyStopping | None  # Each time that it would stop, the rate is cut by the factor.
    plateau_factor: float
    max_nonfinite: int
    eval_every: int | None
    keep_every: int | None
    on_step: Callable[[Record], object] | None
    on_step_every: int
    on_epoch: Callable[[Record], object] | None

    def __post_init__(self) -> None:
        own = self.eval_every, self.steps, self.on_step and self.on_step_every
        # All processes must cut their calls alike, even if only one has a callback.
        self._pauses = tuple({every for each in gather(own) for every in each if every})
        self._signals, self._sync = Signals(), HostSync()
        self._stop_raised = self._stopping = self._signal_shared = False
        self._unread: collections.deque[tuple[PackedMetrics, int]] = collections.deque()
        self._timed_from = time.monotonic(), self.progress.all_rows

    def run(self) -> Snapshot:
        """Train. Whatever happens, save the state and leave the model in a usable one."""
        with self._signals:
            try:
                while self.training_members():
                    self._train_epoch()
                self._agree_on_stopping()
            except BaseException as error:
                status = "failed" if isinstance(error, Exception) else "interrupted"
                self._finish(status, save=not isinstance(error, Abandoned))
                if self._signal_shared:
                    on_leader(lambda: None)  # No process leaves before the save is done.
                raise
            snapshot = self._finish("finished", save=True)
            self._agree_on_stopping()
        assert snapshot is not None
        return snapshot

    def training_members(self) -> list[int]:
        """Return the members that are to go on: none once the run is over."""
        progress = self.progress
        if progress.step >= (self.steps or math.inf) and not progress.unevaluated:
            return []
        return [
            index
            for index, own in enumerate(progress.each)
            if not (own.stopped_early or own.diverged or own.epoch >= self.epochs[index])
        ]

    def _train_epoch(self) -> None:
        progress, epoch = self.progress, self.progress.epoch + 1
        where: Any = {"skip": progress.position, "step": progress.step, "pause_every": self._pauses}
        calls: Any = [self.train.calls(epoch_rng(seed, epoch), **where) for seed in self.seeds]
        calls = side_by_side(calls, self.training_members) if progress.members else calls[0]

        self._between_calls(epoch)
        while self.training_members() and (call := next(calls, None)) is not None:
            self._take_steps(call, epoch)
            self._between_calls(epoch)
        if not (members := self.training_members()):
            return

        if not progress.position:
            raise InputError(
                f"train gave no batches in epoch {epoch}. Each iteration over it must start again."
            )
        is_due = progress.unevaluated and (self.eval_every is None or epoch in self.epochs)
        evaluation = self._evaluate(epoch) if is_due else None
        progress.end_epoch(epoch, members)
        if self.writer and self.keep_every and epoch % self.keep_every == 0:
            self.writer.keep_epoch(epoch, self._variables())
        if evaluation is not None:
            self._report(*evaluation)

    def _take_steps(self, call: Call, epoch: int) -> None:
        progress, count = self.progress, int(call.count)
        self.state, metrics = self.step(self.state, call)
        self._unread.append((metrics, count))
        progress.position += count
        progress.step += count
        if self.on_step and progress.step % self.on_step_every == 0:
            self._read_metrics()
            record = progress.step_record(epoch, metrics.unpack(count), self.training_members())
            self._call_back(self.on_step, record)
        else:
            # Reading only the call before this one keeps the devices busy and the queue short.
            self._read_metrics(leave=1)
        self.bar.stepped(epoch, progress.step)

    def _between_calls(self, epoch: int) -> None:
        """Evaluate, stop or save, if it is time to."""
        progress = self.progress
        is_due = self.eval_every is not None and progress.step % self.eval_every == 0
        if progress.unevaluated and (is_due or progress.step >= (self.steps or math.inf)):
            self._report(*self._evaluate(epoch))
        if not self._sync.is_due():
            return
        if host_count() > 1:
            self._read_metrics()
        self._agree_on_stopping()
        if self.writer:
            self.writer.save_if_due(self._snapshot)

    def _evaluate(self, epoch: int) -> tuple[Record, float, dict[str, Any]]:
        """Add a record to the history. Returns it, examples a second, and any text and images."""
        self._read_metrics()
        progress, members, (since, rows) = self.progress, self.training_members(), self._timed_from
        speed = (progress.all_rows - rows) / max(time.monotonic() - since, 1e-9)
        if all(own.diverging for own in progress.each):
            raise DivergedError(f"Every member's loss or gradient stayed non-finite. {_ADVICE}")
        scores, media = self.validation(self.state, members, self._call_back)

        for index in members:
            own = progress.each[index]
            own.step = progress.step
            is_best, on_plateau = own.add_record(epoch, scores[index], self.stopper, self.plateau)
            if is_best:
                self.best = self.best | progress.part_of(index, self._variables())
            if on_plateau:
                self._cut_rate(index)
            if own.diverging:
                own.diverged = True
                LOG.warning("Member %d diverged in epoch %d, and stops. %s", index, epoch, _ADVICE)
        progress.sum_up(members)
        self._sync.make_due()
        return progress.history[-1], speed, media

    def _report(self, record: Record, speed: float, media: dict[str, Any]) -> None:
        if self.writer:
            self.writer.log(record, speed, media)
        self.bar.evaluated(record, is_best=record is self.progress.best)
        if self.on_epoch:
            self._call_back(self.on_epoch, dict(record))
        self._timed_from = time.monotonic(), self.progress.all_rows

    def _call_back(self, callback: Callable[[Any], Any], argument: Any) -> Any:
        """The user's code sees the model up to date and in evaluation mode, and may change it."""
        self.step.write(self.state)
        try:
            with self.step._live.evaluation_mode():
                return callback(argument)
        except Stop:
            self._stop_raised = True
            return None
        finally:
            self.state = self.step.read(self.state)

    def _read_metrics(self, leave: int = 0, *, may_raise: bool = True) -> None:
        """Wait for all but the last `leave` calls, and count their steps."""
        while len(self._unread) > leave:
            packed, count = self._unread.popleft()
            metrics = packed.unpack(count)
            for index in self.training_members():
                own = self.progress.each[index]
                if (streak := own.add_steps(metrics[index])) < self.max_nonfinite:
                    continue
                if self.progress.members:
                    own.diverging = True  # It stops at the next evaluation, wherever calls end.
                elif may_raise:
                    raise DivergedError(
                        f"The loss or its gradient was non-finite (NaN or infinite) in {streak} "
                        f"steps in a row, in epoch {own.epoch + 1}. Those updates were skipped. "
                        f"{_ADVICE}"
                    )

    def _agree_on_stopping(self) -> None:
        """A signal or a `Stop` in any process ends the run in all, at the same step."""
        signals, stops = zip(
            *self._sync.gather((self._signals.received, self._stop_raised)), strict=True
        )
        if any(stops) and not self._stopping:
            self._stopping = True
            if self.progress.unevaluated:
                self._report(*self._evaluate(self.progress.epoch + 1))
            self.progress.stop()
        if any(signals):
            self._signals.received, self._signal_shared = max(filter(None, signals)), True
            self._signals.check()

    def _finish(self, status: str, *, save: bool) -> Snapshot | None:
        self.bar.close()
        model, snapshot = self.step._live.model, None
        try:
            if not self.state.step.is_deleted():  # It is, if a call failed after taking it over.
                self._read_metrics(may_raise=False)
                snapshot = self._snapshot()
        finally:
            try:
                latest = snapshot.latest if snapshot else model.get_parameters(grad_only=False)
                restores = self.stopper is not None and self.stopper.restore_best
                assign(model.eval(), latest | self.best if restores else latest)
            finally:
                if self.writer:
                    self.writer.close(status, snapshot if save else None)
        if skipped := sum(own.skipped for own in self.progress.each):
            LOG.warning(
                "%d of %d steps were skipped, because their loss or gradient was not finite.",
                skipped,
                sum(own.step for own in self.progress.each),
            )
        return snapshot

    def _snapshot(self) -> Snapshot:
        self._read_metrics()
        return take_snapshot(self.step, self.state, self.progress, self.best, self.train.source)

    def _variables(self) -> Arrays:
        return self.step._outward(to_host(self.step._shown(self.state)))

    def _cut_rate(self, member: int) -> None:
        scale = np.array(self.state.rate_scale)
        scale[member if self.progress.members else ...] *= self.plateau_factor
        self.state = self.state._replace(rate_scale=self.train.devices.replicate(scale))
