"""What the training of one network is given, besides its data and its folder."""

from typing import Any, NamedTuple

import numpy as np

from jaxtrain._run import Learnt
from jaxtrain.forecast._predict._forecaster import Forecaster
from jaxtrain.forecast._train._options import ForecastOptions


class Job(NamedTuple):
    options: ForecastOptions
    start: Forecaster | None  # The one that `options.load` names, unless the run has begun.
    resumed: dict[str, Any]  # The configuration of the run if it has begun, or else empty.
    learnt: Learnt  # What the network knows already.
    lengths: np.ndarray | None = None  # Of the series' training parts, if those are settled.

    @property
    def is_update(self) -> bool:
        has_noted_a_start = bool(self.resumed) and "fresh_epochs" in self.resumed["task"]["notes"]
        return self.options.load is not None or has_noted_a_start

    @property
    def keeps_order(self) -> bool:
        """Whether it resumes a run that took the series in the data's order, and not by id."""
        return bool(self.resumed) and self.resumed["task"]["notes"].get("order") == "data"
