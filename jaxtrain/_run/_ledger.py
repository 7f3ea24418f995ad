"""The part of a run's state that lives on the host. It is plain JSON data."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxtrain._base import InputError, suggest
from jaxtrain._run._report import Outcome
from jaxtrain._run._stopper import EarlyStopping, StopperState

# The history uses these names itself.
_COUNTERS = (
    "epoch",
    "step",
    "skipped_steps",
    "gradient_evaluations",
    "anchor_refreshes",
    "members",
)
RESERVED = frozenset(
    {*_COUNTERS, "loss", "learning_rate", "grad_norm", "full_loss", "full_grad_norm"}
)

Record = dict[str, Any]
"""One line of the history."""

Totals = dict[str, list[Any]]
"""For each metric: its weighted total and its weight so far."""


@dataclasses.dataclass
class Ledger:
    """Where a run stands, its running sums, its stopper and its history."""

    epoch: int = 0  # Epochs completed.
    position: int = 0  # Batches done in the current epoch.
    step: int = 0
    rows: int = 0  # Whose gradient was computed, each as often as it was.
    refreshes: int | None = None  # Of the anchor, if the run has one.
    skipped: int = 0
    streak: int = 0  # Steps skipped since the last good one.
    learning_rate: float | None = None
    totals: Totals = dataclasses.field(default_factory=dict)  # Since the last evaluation.
    stopper: dict[str, Any] | None = None
    plateau: dict[str, Any] | None = None
    history: list[Record] = dataclasses.field(default_factory=list)
    members: list["Ledger"] = dataclasses.field(default_factory=list)  # Of an ensemble.
    diverging: bool = False  # A member's streak has reached the limit,
    diverged: bool = False  # and it has been stopped.

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Ledger":
        ledger = cls(**data)
        ledger.members = [cls(**member) for member in data.get("members", ())]
        return ledger

    def as_data(self) -> dict[str, Any]:
        return vars(self) | {"members": [vars(member) for member in self.members]}

    @property
    def stopped_early(self) -> bool:
        if self.members:
            return all(member.stopped_early or member.diverged for member in self.members)
        return bool(self.stopper and self.stopper["should_stop"])

    @property
    def best(self) -> Record | None:
        """The line of the history that the stopper chose."""
        index = self.stopper["best_epoch"] if self.stopper else 0
        return self.history[index - 1] if index else None

    @property
    def unevaluated(self) -> bool:
        """Whether steps were taken since the last evaluation."""
        return self.step > (self.history[-1]["step"] if self.history else 0)

    def absorb(self, outcome: Outcome) -> int:
        """Count the steps of one call. Returns the longest streak of skipped ones."""
        facts = outcome.facts
        good = facts["finite"] != 0
        counted = good & (outcome.sums["loss"][1] != 0)
        sums = outcome.sums | {"grad_norm": (facts["grad_norm"], counted.astype(float))}
        add_totals(self.totals, sums, good)
        self.rows += int(facts["rows"].sum())
        if "refreshed" in facts:
            self.refreshes = (self.refreshes or 0) + int(facts["refreshed"].sum())
        self.skipped += int((~good).sum())
        if "learning_rate" in facts:
            self.learning_rate = float(facts["learning_rate"][-1])
        # The lengths of the runs of skipped steps, the first of which began in an earlier call.
        edges = np.concatenate([[-1 - self.streak], np.flatnonzero(good), [len(good)]])
        streaks = np.diff(edges) - 1
        self.streak = int(streaks[-1])
        return int(streaks.max())

    def record(self, epoch: int, scores: Record) -> Record:
        """Return the history's next line."""
        training = means(self.totals)
        grad_norm = training.pop("grad_norm")
        rate = {} if self.learning_rate is None else {"learning_rate": self.learning_rate}
        return {
            "epoch": epoch,
            "step": self.step,
            **training,
            **scores,
            **rate,
            "grad_norm": grad_norm,
            "skipped_steps": self.skipped,
            "gradient_evaluations": self.rows,
            **({} if self.refreshes is None else {"anchor_refreshes": self.refreshes}),
        }


def add_totals(totals: Totals, sums: dict[str, Any], keep: Any = slice(None)) -> None:
    """Add the steps of `sums` that `keep` selects."""
    for name, parts in sums.items():
        before = totals.get(name, [np.zeros(part.shape[1:]) for part in parts])
        if np.shape(before[0]) != parts[0].shape[1:]:
            raise InputError(
                f"Metric {name!r} has shape {np.shape(before[0])} for one batch and "
                f"{parts[0].shape[1:]} for another. Reduce it to the same shape for all."
            )
        # One step after another, so that the total does not depend on where calls end.
        totals[name] = [
            np.cumsum(np.concatenate([[start], part[keep]]), axis=0)[-1].tolist()
            for start, part in zip(before, parts, strict=True)
        ]


def means(totals: Totals) -> Record:
    """Return each metric's mean, at the precision that the stopper works in."""
    with np.errstate(all="ignore"):
        return {name: as_metric(np.divide(*parts)) for name, parts in totals.items()}


def mean_record(records: list[Record]) -> Record:
    """Sum up the members' lines: the mean of each metric's finite values."""
    line = {"epoch": records[0]["epoch"], "step": records[0]["step"], "members": len(records)}
    for name in [name for name in records[0] if name not in line]:
        values = np.ma.masked_invalid([record.get(name, np.nan) for record in records])
        line[name] = as_metric(np.ma.filled(values.mean(0), np.nan))
    return line


def as_metric(value: Any) -> Any:
    return np.asarray(value, jax.dtypes.canonicalize_dtype(float)).tolist()


def check_monitor(monitor: str, metrics: dict[str, Any]) -> None:
    """Raise unless `monitor` is one of the scalars in `metrics`."""
    scalars = [name for name, value in metrics.items() if np.ndim(value) == 0]
    if monitor in scalars:
        return
    problem = "is not a scalar" if monitor in metrics else "is not produced"
    hint = suggest(monitor, scalars)
    if monitor.startswith("val_") and not any(name.startswith("val_") for name in metrics):
        hint = " Pass valid= to get validation metrics."
    raise InputError(
        f"The monitored metric {monitor!r} {problem}. "
        f"The scalar metrics are {', '.join(scalars)}.{hint}"
    )


def judge(stopper: EarlyStopping, state: dict[str, Any] | None, record: Record) -> dict[str, Any]:
    """Return the stopper's state, as JSON data, after it has seen `record`."""
    check_monitor(stopper.monitor, record)
    before = StopperState(**state or _as_data(_init(stopper)))
    return _as_data(_update(stopper, before, record[stopper.monitor]))


def _as_data(state: StopperState) -> dict[str, Any]:
    return {name: value.item() for name, value in jax.device_get(state)._asdict().items()}


@functools.partial(jax.jit, static_argnums=0)
def _init(stopper: EarlyStopping) -> StopperState:
    return stopper.init()


@functools.partial(jax.jit, static_argnums=0)
def _update(stopper: EarlyStopping, state: StopperState, value: float) -> StopperState:
    return stopper.update(state, value)
