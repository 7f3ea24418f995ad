"""What the training of one network is given, besides its data and its folder."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._options import ForecastOptions


class Job(NamedTuple):
    options: ForecastOptions
    start: Forecaster | None  # The one that `options.load` names.
    weights: Any  # This and the next are the arguments of `train`.
    on_epoch: Any
    # Is shown the forecaster while it has not yet learnt from the validation steps.
    validated: Callable[[Forecaster], None] = lambda _: None
