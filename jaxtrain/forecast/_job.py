"""What the training of one network is given, besides its data and its folder."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxtrain._run import Learnt
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._learnt import past_trained_steps
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._panel import Panel
from jaxtrain.forecast._sources import training_lengths


class Job(NamedTuple):
    options: ForecastOptions
    start: Forecaster | None  # The one that `options.load` names, unless the run has begun.
    resumed: dict[str, Any]  # The configuration of the run if it has begun, or else empty.
    learnt: Learnt  # What the network knows from the run that it starts from.
    weights: Any  # This and the next are the arguments of `train`.
    on_epoch: Any
    # Is shown the forecaster while it has not yet learnt from the validation steps.
    validated: Callable[[Forecaster], None] = lambda _: None

    @property
    def is_update(self) -> bool:
        return is_update(self.options, self.resumed)


def is_update(options: ForecastOptions, resumed: dict[str, Any]) -> bool:
    has_noted_a_start = bool(resumed) and "fresh_epochs" in resumed["task"]["notes"]
    return options.load is not None or has_noted_a_start


def lengths_to_train_on(
    panel: Panel, options: ForecastOptions, learnt: Learnt, raw: Panel
) -> np.ndarray:
    """Return how much of each series comes before its validation steps, none of them trained on.

    `raw` is the panel as it was read, without anything masked or adjusted.
    """
    lengths = training_lengths(panel, options.horizon, options.validation)
    return lengths if options.allow_learnt else past_trained_steps(lengths, learnt, raw)
