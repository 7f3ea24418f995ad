"""The user's metrics and callbacks, as `jt.fit` takes them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxtrain._base import InputTypeError
from jaxtrain._model import Model
from jaxtrain.forecast._evaluate._metrics import METRICS
from jaxtrain.forecast._predict._forecaster import Forecaster
from jaxtrain.forecast._train._options import ForecastOptions
from jaxtrain.forecast._train._validation import Validation

HOST_METRICS = (*METRICS, "coverage_error")


def evaluator(
    validation: Validation,
    options: ForecastOptions,
    forecaster_of: Callable[[Model], Forecaster],
    *,
    with_loss: bool = False,
) -> Callable[[Model], dict[str, Any]] | None:
    """Return `fit`'s `evaluate`, or None if the step's own validation loss is all that is needed.

    Args:
        validation: Makes the forecasts.
        options: Has the monitor, and the user's `evaluate`.
        forecaster_of: Gives the forecaster of the model, or of one member of an ensemble.
        with_loss: The validation loss is also computed here.
    """
    with_metrics = with_loss or options.monitor.removeprefix("val_") in HOST_METRICS
    if options.evaluate is None and not with_metrics:
        return None

    def evaluate(model: Model) -> dict[str, Any]:
        quantiles, scores = validation.quantiles(model), {}
        if with_loss:
            scores["loss"] = validation.quantile_loss(quantiles)
        if with_metrics:
            scores |= validation.metrics(quantiles)
        if options.evaluate is None:
            return scores
        own = _given_forecaster(options.evaluate, forecaster_of(model))(validation.frame(quantiles))
        if not isinstance(own, Mapping):
            raise InputTypeError(f"evaluate must return a dict of metrics; got {own!r:.60}.")
        return scores | {str(name).removeprefix("val_"): value for name, value in own.items()}

    return evaluate


def callbacks(
    options: ForecastOptions, forecaster: Forecaster, refits: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return `fit`'s keywords for `on_step` and `on_epoch`.

    `refits` is the last record of the run that is being refitted. A refit has no validation, so an
    `on_epoch` that only watches the records is left out of it, and the others get NaN for those.
    """
    on_step, on_epoch = options.on_step, options.on_epoch
    undefined = {name: np.nan for name in refits or () if name.startswith("val_")}
    if refits and on_epoch and not _takes_forecaster(on_epoch):
        on_epoch = None

    def calling(callback: Callable | None, more: Mapping[str, Any]) -> Callable | None:
        if callback is None:
            return None
        if _takes_forecaster(callback) or callback is on_step:
            more = {**more, "refit": refits is not None}
        call = _given_forecaster(callback, forecaster)
        return lambda record: call(record | more)

    return {
        "on_step": calling(on_step, {}),
        "on_step_every": options.on_step_every,
        "on_epoch": calling(on_epoch, undefined),
    }


def _given_forecaster(callback: Callable, forecaster: Forecaster) -> Callable[[Any], Any]:
    if _takes_forecaster(callback):
        return lambda argument: callback(argument, forecaster=forecaster)
    return callback


def _takes_forecaster(callback: Callable) -> bool:
    try:
        return "forecaster" in list(inspect.signature(callback).parameters)[1:]
    except ValueError:  # Some built-in functions have no signature.
        return False
