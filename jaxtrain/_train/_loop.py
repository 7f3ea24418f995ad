"""The host's loop: send calls, evaluate, judge and save."""

import collections
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from jaxtrain._base import Abandoned, InputError, Signals
from jaxtrain._model import Model, assign
from jaxtrain._parallel import gather, on_leader
from jaxtrain._run import Journal, Outcome, Progress, Record, Report, Snapshot, mean_record, means
from jaxtrain._train._evaluation import Evaluator
from jaxtrain._train._feed import Call, side_by_side
from jaxtrain._train._meetings import Meetings
from jaxtrain._train._phases import Phase
from jaxtrain._train._referee import Referee
from jaxtrain._train._settings import Settings
from jaxtrain.data import epoch_rng

_LOG = logging.getLogger("jaxtrain")


@dataclasses.dataclass(kw_only=True)
class Loop:
    """One stretch of training, from a fresh or resumed state to its end or an interruption.

    Between any two calls, the referee's state, ledger and best are an exact point to resume from.
    """

    model: Model
    train: Phase
    settings: Settings
    seeds: Sequence[int]  # One for each member.
    referee: Referee
    evaluator: Evaluator
    journal: Journal | None
    progress: Progress

    def __post_init__(self) -> None:
        self.state, self.ledger = self.referee.state, self.referee.ledger
        own = self.settings.eval_every, self.settings.on_step and self.settings.on_step_every
        # All processes must cut their calls alike, even if only one has a callback.
        self._pauses = tuple({every for each in gather(own) for every in each if every})
        self._signals = Signals()
        self._meetings = Meetings(self._signals)
        self._in_flight: collections.deque[tuple[Report, int]] = collections.deque()
        self._timed_from = time.monotonic(), self.referee.rows

    def run(self) -> Snapshot:
        """Train, and whatever happens, save the state and leave the model in a usable one."""
        with self._signals:
            try:
                while self.referee.active:
                    self._epoch()
            except BaseException as error:
                status = "failed" if isinstance(error, Exception) else "interrupted"
                self._wind_up(status, save=not isinstance(error, Abandoned))
                if self._meetings.agreed_to_stop:
                    on_leader(lambda: None)  # No process leaves before the save is done.
                raise
            snapshot = self._wind_up("finished", save=True)
            self._meetings.hold()
        assert snapshot is not None
        return snapshot

    def _epoch(self) -> None:
        ledger, settings = self.ledger, self.settings
        epoch = ledger.epoch + 1
        plan = partial(self.train.feed.calls, skip=ledger.position, step=ledger.step)
        each = [plan(epoch_rng(seed, epoch), pause_every=self._pauses) for seed in self.seeds]
        calls = side_by_side(each) if ledger.members else each[0]
        self._between_calls(epoch)
        while self.referee.active and (call := next(calls, None)) is not None:
            self._send(call, epoch)
            self._between_calls(epoch)
        if not self.referee.active:
            return
        if not ledger.position:
            raise InputError(
                f"train gave no batches in epoch {epoch}. Each iteration over it must start again."
            )
        due = ledger.unevaluated and (settings.eval_every is None or epoch in self.referee.epochs)
        record = self._evaluate(epoch) if due else None
        ledger.epoch, ledger.position = epoch, 0
        self.referee.end_round()
        if self.journal and settings.keep_every and epoch % settings.keep_every == 0:
            self.journal.keep_epoch(epoch, self.state.model_arrays())
        if record is not None:
            self._announce(record)

    def _send(self, call: Call, epoch: int) -> None:
        ledger, count = self.ledger, int(call.count)
        self.state.value, report = self.train.run(self.state.value, self.train.tables, call)
        self._in_flight.append((report, count))
        ledger.position += count
        ledger.step += count
        if self.settings.on_step and ledger.step % self.settings.on_step_every == 0:
            outcomes = self._absorb()
            lines = [_last_step(outcomes[i], epoch, ledger.step) for i in self.referee.active]
            self._call_back(
                self.settings.on_step, mean_record(lines) if ledger.members else lines[0]
            )
        else:
            # Reading the call before this one keeps the devices busy and the queue short.
            self._absorb(leave=1)
        self.progress.stepped(epoch, ledger.step)

    def _between_calls(self, epoch: int) -> None:
        every = self.settings.eval_every
        if every and self.ledger.unevaluated and self.ledger.step % every == 0:
            record = self._evaluate(epoch)
            self.referee.end_round()
            self._announce(record)
        if self._meetings.hold_if_due(before=self._absorb) and self.journal:
            self.journal.save_if_due(self._snapshot)

    def _absorb(self, leave: int = 0, *, strict: bool = True) -> list[Outcome]:
        """Enter finished calls in the ledger, and return the outcomes of the last."""
        outcomes = []
        while len(self._in_flight) > leave:
            outcomes = Report.unpack(*self._in_flight.popleft())
            self.referee.absorb(outcomes, strict=strict)
        return outcomes

    def _evaluate(self, epoch: int) -> Record:
        self._absorb()
        since, rows = self._timed_from
        self._throughput = (self.referee.rows - rows) / max(time.monotonic() - since, 1e-9)
        scores, exhibits = self.evaluator(self.state, list(self.referee.active))
        if self.journal:
            self.journal.show(exhibits, self.ledger.step)
        self._meetings.bring_forward()
        return self.referee.judge(epoch, scores)

    def _announce(self, record: Record) -> None:
        if self.journal:
            self.journal.log(record, self._throughput)
        self.progress.evaluated(record, is_best=record is self.ledger.best)
        if self.settings.on_epoch:
            self._call_back(self.settings.on_epoch, dict(record))
        self._timed_from = time.monotonic(), self.referee.rows

    def _call_back(self, callback: Callable[[Record], object], record: Record) -> None:
        self.state.publish()
        try:
            callback(record)
        finally:
            self.state.adopt_changes()

    def _snapshot(self, *, strict: bool = True) -> Snapshot:
        self._absorb(strict=strict)
        latest, trainer = self.state.model_arrays(), self.state.trainer_arrays()
        return Snapshot(self.ledger, latest, self.referee.best, trainer)

    def _wind_up(self, status: str, *, save: bool) -> Snapshot | None:
        self.progress.close()
        snapshot, stopper = None, self.referee.stopper
        try:
            if self.state.is_whole():
                snapshot = self._snapshot(strict=False)
        finally:
            latest = snapshot.latest if snapshot else self.model.get_parameters(grad_only=False)
            assign(
                self.model, latest | (self.referee.best if stopper and stopper.restore_best else {})
            )
            if self.journal:
                self.journal.close(status, snapshot if save else None)
        if skipped := sum(own.skipped for own in self.ledger.members or [self.ledger]):
            _LOG.warning(
                "%d of %d steps were skipped, because their loss or gradient was not finite.",
                skipped,
                sum(own.step for own in self.ledger.members or [self.ledger]),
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
