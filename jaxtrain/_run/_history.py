"""The part of a run's state that lives on the host. It is plain JSON data."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain._base import InputError, suggest
from jaxtrain._model import Arrays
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
"""One evaluation in the history."""

Totals = dict[str, list[Any]]
"""For each metric: its weighted total and its weight so far."""


class StepMetrics(NamedTuple):
    """What the steps of one call found. Every array has those steps on its first axis."""

    logs: dict[str, Any]  # Such as `grad_norm`.
    sums: dict[str, tuple[Any, Any]]  # The weighted total and the weight of each metric.


@dataclasses.dataclass
class Progress:
    """Where a run stands, its running sums, its stopper and its history.

    Checkpoints store these fields by name, so they must stay as they are.
    """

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
    members: list["Progress"] = dataclasses.field(default_factory=list)  # Of an ensemble.
    diverging: bool = False  # A member's streak has reached the limit,
    diverged: bool = False  # and it has been stopped.

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Progress":
        progress = cls(**data)
        progress.members = [cls(**member) for member in data.get("members", ())]
        return progress

    def as_data(self) -> dict[str, Any]:
        return vars(self) | {"members": [vars(member) for member in self.members]}

    @property
    def each(self) -> list["Progress"]:
        """The progress of each member of an ensemble, or of the lone model."""
        return self.members or [self]

    @property
    def is_ensemble(self) -> bool:
        return bool(self.members)

    @property
    def all_rows(self) -> int:
        return sum(own.rows for own in self.each)

    @property
    def stopped_early(self) -> bool:
        if self.members:
            return all(member.stopped_early or member.diverged for member in self.members)
        return bool(self.stopper and self.stopper["should_stop"])

    @property
    def best(self) -> Record | None:
        """The record that the stopper chose."""
        index = self.stopper["best_epoch"] if self.stopper else 0
        return self.history[index - 1] if index else None

    @property
    def unevaluated(self) -> bool:
        """Whether steps were taken since the last evaluation."""
        return self.step > (self.history[-1]["step"] if self.history else 0)

    def still_training(self, max_epochs: Sequence[float], steps: int | None) -> list[int]:
        """Return the members that are to go on: none once the run is over."""
        if steps is not None and self.step >= steps and not self.unevaluated:
            return []
        return [
            member
            for member, own in enumerate(self.each)
            if not (own.stopped_early or own.diverged or own.epoch >= max_epochs[member])
        ]

    def add_steps(self, metrics: StepMetrics) -> int:
        """Count the steps of one call. Returns the longest streak of skipped ones."""
        logs = metrics.logs
        good = logs["finite"] != 0
        counted = good & (metrics.sums["loss"][1] != 0)
        sums = metrics.sums | {"grad_norm": (logs["grad_norm"], counted.astype(float))}
        add_totals(self.totals, sums, good)
        self.rows += int(logs["rows"].sum())
        if "refreshed" in logs:
            self.refreshes = (self.refreshes or 0) + int(logs["refreshed"].sum())
        self.skipped += int((~good).sum())
        if "learning_rate" in logs:
            self.learning_rate = float(logs["learning_rate"][-1])
        # A streak is the gap between two good steps. The first began in an earlier call.
        last_good_before = -1 - self.streak
        streaks = np.diff([last_good_before, *np.flatnonzero(good), len(good)]) - 1
        self.streak = int(streaks[-1])
        return int(streaks.max())

    def next_record(self, epoch: int, scores: Record) -> Record:
        """Describe the steps since the last evaluation, with this one's `scores`."""
        trained = means(self.totals) or {"loss": np.nan, "grad_norm": np.nan}  # Before any step.
        record = {"epoch": epoch, "step": self.step, **trained, **scores}
        if self.learning_rate is not None:
            record["learning_rate"] = self.learning_rate
        record["grad_norm"] = record.pop("grad_norm")
        record |= {"skipped_steps": self.skipped, "gradient_evaluations": self.rows}
        if self.refreshes is not None:
            record["anchor_refreshes"] = self.refreshes
        return record

    def add_record(self, record: Record) -> None:
        self.history.append(record)
        self.totals = {}

    def sum_up(self, members: list[int]) -> None:
        """For an ensemble, add the mean of the records that these members have just added."""
        if self.members:
            mean = _mean_record([self.members[index].history[-1] for index in members])
            skipped = sum(own.skipped for own in self.members)
            counters = {"skipped_steps": skipped, "gradient_evaluations": self.all_rows}
            self.history.append(mean | counters)

    def step_record(self, epoch: int, metrics: list[StepMetrics], members: list[int]) -> Record:
        """Describe the last step of a call, for `on_step`."""
        records: list[Record] = []
        for logs, sums in (metrics[index] for index in members):
            scores = means(
                {name: [total[-1], weight[-1]] for name, (total, weight) in sums.items()}
            )
            shown: Record = {
                x: float(logs[x][-1]) for x in ("learning_rate", "grad_norm") if x in logs
            }
            records.append({"epoch": epoch, "step": self.step, **scores, **shown})
        return _mean_record(records) if self.members else records[0]

    def end_epoch(self, epoch: int, members: list[int]) -> None:
        self.epoch, self.position = epoch, 0
        for index in members:
            self.each[index].epoch = epoch

    def forgive_divergence(self, max_nonfinite: int) -> None:
        """A run that is resumed after it diverged has been mended, and gets a new chance."""
        all_diverged = all(own.diverging for own in self.each)
        for own in self.each:
            if all_diverged or (own is self and own.streak >= max_nonfinite):
                own.streak, own.diverging = 0, own.diverged

    def stop(self) -> None:
        """End the run as its stopper would, even if it has none."""
        for own in self.each:
            unjudged: dict[str, Any] = {"best_epoch": 0}
            own.stopper = (own.stopper or unjudged) | {"should_stop": True}

    def part_of(self, member: int, arrays: Arrays) -> Arrays:
        """Return those of the model's variables that are this member's."""
        if not self.members:
            return arrays
        return {name: x.copy() for name, x in arrays.items() if name.startswith(f"{member}/")}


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


def _mean_record(records: list[Record]) -> Record:
    """Sum up the members' records: the mean of each metric's finite values."""
    mean = {"epoch": records[0]["epoch"], "step": records[0]["step"], "members": len(records)}
    for name in [name for name in records[0] if name not in mean]:
        values = np.ma.masked_invalid([record.get(name, np.nan) for record in records])
        mean[name] = as_metric(np.ma.filled(values.mean(0), np.nan))
    return mean


def loss_of(record: Record) -> float:
    """Return the validation loss, if there is one, or else the training loss."""
    return record["val_loss" if "val_loss" in record else "loss"]


def has_blown_up(history: list[Record]) -> bool:
    """Whether the training loss ended far above its best, and so did any validation loss."""

    def is_far_above(name: str) -> bool:
        values = np.array([record.get(name, np.nan) for record in history], float)
        if np.isnan(values[-1]):
            return history[-1]["skipped_steps"] > 0
        return values[-1] > 1000 * (1 + abs(np.nanmin(values)))

    return bool(history) and all(is_far_above(x) for x in ("loss", "val_loss") if x in history[-1])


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


def update_stopper(stopper: EarlyStopping, state: Any, record: Record) -> dict[str, Any]:
    """Apply `stopper.update` to a state that is kept as JSON data, and is None at first."""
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
