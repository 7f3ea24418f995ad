"""The host's loop: send calls, evaluate, judge and save."""

import collections
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from jaxtrain._core._checkpoints import Snapshot
from jaxtrain._core._errors import DivergedError, InputError, InputTypeError
from jaxtrain._core._feed import Call
from jaxtrain._core._journal import Journal
from jaxtrain._core._ledger import Ledger, Record, Totals, add_totals, as_metric, judge, means
from jaxtrain._core._live_state import LiveState
from jaxtrain._core._model import Model, assign
from jaxtrain._core._phases import Phase
from jaxtrain._core._progress import Progress
from jaxtrain._core._report import Outcome, Report
from jaxtrain._core._signals import Abandoned, Signals
from jaxtrain._core._stopper import EarlyStopping
from jaxtrain._core._tensorboard import is_exhibit
from jaxtrain._core._variables import Arrays
from jaxtrain.data._sources import epoch_rng

_LOG = logging.getLogger("jaxtrain")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rules:
    """When the loop evaluates, calls back and stops. `fit` documents the fields."""

    epochs: int
    seed: int
    eval_every: int | None
    keep_every: int | None
    max_nonfinite: int
    stopper: EarlyStopping | None
    plateau: EarlyStopping | None  # Cuts the rate each time it would stop.
    plateau_factor: float
    evaluate: Callable[[Model], Mapping[str, Any]] | None
    on_step: Callable[[Record], object] | None
    on_step_every: int
    on_epoch: Callable[[Record], object] | None


@dataclasses.dataclass(kw_only=True)
class Loop:
    """One stretch of training, from a fresh or resumed state to its end or an interruption.

    Between any two calls, `state`, `ledger` and `best` together are an exact point to resume from.
    """

    model: Model
    train: Phase
    valid: Phase | None
    full_batch: Callable[[Any], Record] | None
    rules: Rules
    state: LiveState
    ledger: Ledger
    best: Arrays
    journal: Journal | None
    progress: Progress

    def __post_init__(self) -> None:
        self._signals = Signals()
        self._in_flight: collections.deque[tuple[Report, int]] = collections.deque()
        self._timed_from = time.monotonic(), self.ledger.rows

    def run(self) -> Snapshot:
        """Train, and whatever happens, save the state and leave the model in a usable one."""
        with self._signals:
            try:
                while self.ledger.epoch < self.rules.epochs and not self.ledger.stopped_early:
                    self._epoch()
            except BaseException as error:
                status = "failed" if isinstance(error, Exception) else "interrupted"
                self._wind_up(status, save=not isinstance(error, Abandoned))
                raise
            snapshot = self._wind_up("finished", save=True)
        assert snapshot is not None
        return snapshot

    def _epoch(self) -> None:
        ledger, rules = self.ledger, self.rules
        epoch = ledger.epoch + 1
        pauses = (rules.eval_every, rules.on_step and rules.on_step_every)
        calls = self.train.feed.calls(
            epoch_rng(rules.seed, epoch),
            skip=ledger.position,
            step=ledger.step,
            pause_every=tuple(every for every in pauses if every),
        )
        self._between_calls(epoch)
        while not ledger.stopped_early and (call := next(calls, None)) is not None:
            self._send(call, epoch)
            self._between_calls(epoch)
        if ledger.stopped_early:
            return
        if not ledger.position:
            raise InputError(
                f"train gave no batches in epoch {epoch}. Each iteration over it must start again."
            )
        due = ledger.unevaluated and (rules.eval_every is None or epoch == rules.epochs)
        record = self._evaluate(epoch) if due else None
        ledger.epoch, ledger.position = epoch, 0
        if self.journal and rules.keep_every and epoch % rules.keep_every == 0:
            self.journal.keep_epoch(epoch, self.state.model_arrays())
        if record is not None:
            self._announce(record)

    def _send(self, call: Call, epoch: int) -> None:
        ledger, count = self.ledger, int(call.count)
        self.state.value, report = self.train.run(self.state.value, self.train.tables, call)
        self._in_flight.append((report, count))
        ledger.position += count
        ledger.step += count
        if self.rules.on_step and ledger.step % self.rules.on_step_every == 0:
            self._call_back(self.rules.on_step, _last_step(self._absorb(), epoch, ledger.step))
        else:
            # Reading the call before this one keeps the devices busy and the queue short.
            self._absorb(leave=1)
        self.progress.stepped(epoch, ledger.step)

    def _between_calls(self, epoch: int) -> None:
        every = self.rules.eval_every
        if every and self.ledger.unevaluated and self.ledger.step % every == 0:
            self._announce(self._evaluate(epoch))
        self._signals.check()
        if self.journal:
            self.journal.save_if_due(self._snapshot)

    def _absorb(self, leave: int = 0, *, strict: bool = True) -> Any:
        """Enter finished calls in the ledger, and return the outcome of the last."""
        outcome = None
        while len(self._in_flight) > leave:
            report, count = self._in_flight.popleft()
            outcome = report.unpack(count)
            if (streak := self.ledger.absorb(outcome)) >= self.rules.max_nonfinite and strict:
                raise DivergedError(
                    f"The loss or its gradient was non-finite (NaN or infinite) in {streak} steps "
                    f"in a row, in epoch {self.ledger.epoch + 1}. Those updates were skipped. Look "
                    "for NaN in the data, lower the learning rate, or clip the gradients."
                )
        return outcome

    def _evaluate(self, epoch: int) -> Record:
        """Add a line to the history. Whatever can fail comes before the ledger changes."""
        ledger, rules = self.ledger, self.rules
        self._absorb()
        since, rows = self._timed_from
        self._throughput = (ledger.rows - rows) / max(time.monotonic() - since, 1e-9)
        scores = self._validate() | (self.full_batch(self.state.value) if self.full_batch else {})
        record = ledger.record(epoch, scores)
        stopper = judge(rules.stopper, ledger.stopper, record) if rules.stopper else None
        plateau = judge(rules.plateau, ledger.plateau, record) if rules.plateau else None
        if stopper and stopper["best_epoch"] == stopper["epoch"]:
            self.best = self.state.model_arrays()
        if plateau and plateau["should_stop"]:
            self.state.scale_rate(rules.plateau_factor)
            plateau["wait"] = 0
        ledger.stopper, ledger.plateau, ledger.totals = stopper, plateau, {}
        ledger.history.append(record)
        return record

    def _validate(self) -> Record:
        scores: Record = {}
        if self.valid:
            totals: Totals = {}
            reports: collections.deque[tuple[Report, int]] = collections.deque()
            for call in self.valid.feed.calls(None):
                reports.append(
                    (self.valid.run(self.state.value, self.valid.tables, call)[1], call.count)
                )
                if len(reports) > 1:
                    add_totals(totals, Report.unpack(*reports.popleft()).sums)
            if not reports:
                raise InputError("valid gave no batches. Each iteration over it must start again.")
            add_totals(totals, Report.unpack(*reports.popleft()).sums)
            scores |= means(totals)
        if self.rules.evaluate:
            self.state.publish()
            more = self.rules.evaluate(self.model)
            if not isinstance(more, Mapping):
                raise InputTypeError(f"evaluate must return a dict of metrics; got {more!r:.60}.")
            for name, value in more.items():
                if not is_exhibit(value):
                    scores[name.removeprefix("val_")] = as_metric(value)
                elif self.journal:
                    self.journal.show(name, value, self.ledger.step)
        return {f"val_{name}": value for name, value in scores.items()}

    def _announce(self, record: Record) -> None:
        if self.journal:
            self.journal.log(record, self._throughput)
        self.progress.evaluated(record, is_best=record is self.ledger.best)
        if self.rules.on_epoch:
            self._call_back(self.rules.on_epoch, dict(record))
        self._timed_from = time.monotonic(), self.ledger.rows

    def _call_back(self, callback: Callable[[Record], object], record: Record) -> None:
        self.state.publish()
        try:
            callback(record)
        finally:
            self.state.adopt_changes()

    def _snapshot(self, *, strict: bool = True) -> Snapshot:
        self._absorb(strict=strict)
        latest, trainer = self.state.model_arrays(), self.state.trainer_arrays()
        return Snapshot(self.ledger, latest, self.best, trainer)

    def _wind_up(self, status: str, *, save: bool) -> Snapshot | None:
        self.progress.close()
        snapshot = None
        try:
            if self.state.is_whole():
                snapshot = self._snapshot(strict=False)
        finally:
            if self.best and self.rules.stopper and self.rules.stopper.restore_best:
                assign(self.model, self.best)
            elif snapshot:
                assign(self.model, snapshot.latest)
            if self.journal:
                self.journal.close(status, snapshot if save else None)
        if self.ledger.skipped:
            _LOG.warning(
                "%d of %d steps were skipped, because their loss or gradient was not finite.",
                self.ledger.skipped,
                self.ledger.step,
            )
        return snapshot


def _last_step(outcome: Outcome, epoch: int, step: int) -> Record:
    """Describe the last step of a call, for `on_step`."""
    scores = means(
        {name: [total[-1], weight[-1]] for name, (total, weight) in outcome.sums.items()}
    )
    shown = ("learning_rate", "grad_norm")
    facts = {name: float(outcome.facts[name][-1]) for name in shown if name in outcome.facts}
    return {"epoch": epoch, "step": step, **scores, **facts}
