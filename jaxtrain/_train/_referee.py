"""Counting steps and judging evaluations, for one model or for each member of an ensemble."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from jaxtrain._base import DivergedError
from jaxtrain._model import Arrays
from jaxtrain._run import EarlyStopping, Ledger, Outcome, Record, judge, mean_record
from jaxtrain._train._live_state import LiveState

_LOG = logging.getLogger("jaxtrain")
_ADVICE = "Look for NaN in the data, lower the learning rate, or clip the gradients."


@dataclasses.dataclass(kw_only=True)
class Referee:
    """Keeps the ledger, and the best variables so far.

    Attributes:
        plateau: Cuts the rate by `plateau_factor` each time it would stop.
        epochs: The most for each member.
    """

    ledger: Ledger
    best: Arrays
    state: LiveState
    stopper: EarlyStopping | None
    plateau: EarlyStopping | None
    plateau_factor: float
    max_nonfinite: int
    epochs: Sequence[int]

    def __post_init__(self) -> None:
        self._update_active()

    def absorb(self, outcomes: Sequence[Outcome], *, strict: bool) -> None:
        """Count one call, which has an outcome for each member."""
        for index, own in self.active.items():
            if (streak := own.absorb(outcomes[index])) < self.max_nonfinite:
                continue
            if self.ledger.members:
                own.diverging = True  # It stops at the next evaluation, wherever the calls end.
            elif strict:
                raise DivergedError(
                    f"The loss or its gradient was non-finite (NaN or infinite) in {streak} steps "
                    f"in a row, in epoch {own.epoch + 1}. Those updates were skipped. {_ADVICE}"
                )

    def judge(self, epoch: int, scores: dict[int, Record]) -> Record:
        """Add a line to the history. Whatever can fail comes before the ledger changes."""
        ledger = self.ledger
        verdicts: dict[int, Any] = {}
        if ledger.members and all(own.diverging for own in ledger.members):
            raise DivergedError(f"Every member's loss or gradient stayed non-finite. {_ADVICE}")
        for index, own in self.active.items():
            own.step = ledger.step
            record = own.record(epoch, scores[index])
            judges = (self.stopper, own.stopper), (self.plateau, own.plateau)
            verdicts[index] = record, *(x and judge(x, state, record) for x, state in judges)
        improved = [i for i, (_, x, _) in verdicts.items() if x and x["best_epoch"] == x["epoch"]]
        if improved:
            self.best = self.best | self.state.model_arrays(improved)
        for index, (record, stopper, plateau) in verdicts.items():
            own = self.active[index]
            if plateau and plateau["should_stop"]:
                self.state.scale_rate(index, self.plateau_factor)
                plateau["wait"] = 0
            own.stopper, own.plateau, own.totals = stopper, plateau, {}
            own.history.append(record)
            if own.diverging:
                own.diverged = True
                _LOG.warning("Member %d diverged in epoch %d, and stops. %s", index, epoch, _ADVICE)
        if ledger.members:
            line = mean_record([record for record, *_ in verdicts.values()])
            skipped = sum(own.skipped for own in ledger.members)
            counters = {"skipped_steps": skipped, "gradient_evaluations": self.rows}
            ledger.history.append(line | counters)
        return ledger.history[-1]

    def end_round(self) -> None:
        """Freeze the members that are done, once an evaluation or an epoch has been entered."""
        before = list(self.active)
        for own in self.active.values():
            own.epoch = self.ledger.epoch
        self._update_active(before)

    def _update_active(self, before: list[int] | None = None) -> None:
        self.active = {
            index: own
            for index, own in enumerate(self.ledger.members or [self.ledger])
            if not (own.stopped_early or own.diverged or own.epoch >= self.epochs[index])
        }
        if self.ledger.members and list(self.active) != before:
            self.state.set_active([index in self.active for index in range(len(self.epochs))])

    @property
    def rows(self) -> int:
        return sum(own.rows for own in self.ledger.members or [self.ledger])
