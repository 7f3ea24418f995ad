"""The scores of an evaluation: from validation batches, the user's function and the full batch."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtrain._base import InputError, InputTypeError
from jaxtrain._model import Model
from jaxtrain._parallel import gather
from jaxtrain._run import Record, Report, Totals, add_totals, as_metric, is_exhibit, means
from jaxtrain._train._live_state import LiveState
from jaxtrain._train._phases import Phase
from jaxtrain._train._sweeps import Sweep


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """`fit` documents the fields. `models` has each member of an ensemble, or the one model."""

    models: Sequence[Model]
    valid: Phase | None
    evaluate: Callable[[Model], Mapping[str, Any]] | None
    full_batch: Sweep | None

    def __call__(self, state: LiveState, members: list[int]) -> tuple[dict[int, Record], dict]:
        """Return these members' scores, the same in every process, and any text and images."""
        totals, scores = self._totals(state), {}
        exhibits: dict[str, Any] = {}
        if self.evaluate:
            state.publish()
        for index in members:
            found = means(totals[index])
            if self.evaluate:
                more = self.evaluate(self.models[index])
                if not isinstance(more, Mapping):
                    raise InputTypeError(
                        f"evaluate must return a dict of metrics; got {more!r:.60}."
                    )
                exhibits |= {name: value for name, value in more.items() if is_exhibit(value)}
                found |= _over_hosts({x: value for x, value in more.items() if x not in exhibits})
            scores[index] = {f"val_{name}": value for name, value in found.items()}
            if self.full_batch:
                scores[index] |= self.full_batch.full_batch(state.of_member(index))
        return scores, exhibits

    def _totals(self, state: LiveState) -> list[Totals]:
        totals: list[Totals] = [{} for _ in self.models]
        if self.valid is None:
            return totals
        reports: collections.deque[tuple[Report, int]] = collections.deque()

        def enter() -> None:
            for own, outcome in zip(totals, Report.unpack(*reports.popleft()), strict=True):
                add_totals(own, outcome.sums)

        for call in self.valid.feed.calls(None):
            reports.append((self.valid.run(state.value, self.valid.tables, call)[1], call.count))
            if len(reports) > 1:
                enter()
        if not reports:
            raise InputError("valid gave no batches. Each iteration over it must start again.")
        enter()
        return totals


def _over_hosts(metrics: Mapping[str, Any]) -> Record:
    """Average over the processes, by the weight of a `(value, weight)` pair or else evenly."""
    own = {}
    for name, metric in metrics.items():
        value, weight = metric if isinstance(metric, tuple) and len(metric) == 2 else (metric, 1)
        own[name.removeprefix("val_")] = np.asarray(value, float).tolist(), float(weight)
    everyone, found = gather(own), {}
    for name in dict.fromkeys(name for each in everyone for name in each):
        pairs = [each[name] for each in everyone if name in each and each[name][1]]
        values, weights = zip(*pairs or [(np.nan, 1)], strict=True)
        found[name] = as_metric(np.average(values, axis=0, weights=weights))
    return found
