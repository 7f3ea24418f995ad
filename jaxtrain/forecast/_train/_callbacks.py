"""The user's metrics and callbacks, as `jt.fit` takes them."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxtrain._model import Model
from jaxtrain._train import own_metrics, takes_keyword, with_keyword
from jaxtrain.forecast._evaluate._metrics import METRICS
from jaxtrain.forecast._predict._forecaster import Forecaster
from jaxtrain.forecast._train._options import ForecastOptions
from jaxtrain.forecast._train._validation import Validation

HOST_METRICS = (*METRICS, "coverage_error")
_EVALUATIONS_A_PICTURE = 5


def evaluator(
    validation: Validation,
    options: ForecastOptions,
    live: Callable[[Model], Forecaster],
    *,
    with_pictures: bool,
    with_loss: bool = False,
) -> Callable[[Model], dict[str, Any]] | None:
    """Return `fit`'s `evaluate`, or None if the step's own validation loss is all that is needed.

    Args:
        validation: Makes the forecasts.
        options: Has the monitor, and the user's `evaluate`.
        live: Gives the forecaster of the model, or of one member of an ensemble.
        with_pictures: A few forecasts are drawn for TensorBoard, in some of the evaluations.
        with_loss: The validation loss is also computed here.
    """
    with_metrics = with_loss or options.monitor.removeprefix("val_") in HOST_METRICS
    needs_forecasts = with_metrics or options.evaluate is not None
    if not needs_forecasts and not with_pictures:
        return None
    evaluations: collections.Counter[int] = collections.Counter()  # Of each member.

    def pictures(model: Model, quantiles: np.ndarray | None = None) -> dict[str, Any]:
        evaluations[id(model)] += 1
        count = evaluations[id(model)]
        if with_pictures and (count in (1, 2) or count % _EVALUATIONS_A_PICTURE == 0):
            return validation.pictures(model, quantiles)
        return {}

    def evaluate(model: Model) -> dict[str, Any]:
        quantiles = validation.quantiles(model)
        scores = pictures(model, quantiles)
        if with_loss:
            scores["loss"] = validation.quantile_loss(quantiles)
        if with_metrics:
            scores |= validation.metrics(quantiles)
        if options.evaluate is None:
            return scores
        own = with_keyword(options.evaluate, "forecaster", live(model))
        return scores | own_metrics(own(validation.frame(quantiles)), taken=["loss"])

    return evaluate if needs_forecasts else pictures


def callbacks(
    options: ForecastOptions, forecaster: Forecaster, validated: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return `fit`'s keywords for `on_step` and `on_epoch`.

    In a refit, `validated` is the last record before it. A refit has no validation, so an
    `on_epoch` that only watches the records is left out of it, and any other gets NaN for those.
    """
    phase = {"refit": validated is not None}

    def calling(callback: Callable, more: Mapping[str, Any]) -> Callable:
        call = with_keyword(callback, "forecaster", forecaster)
        return lambda record: call(record | more)

    on_step, on_epoch = options.on_step, options.on_epoch
    if on_step is not None:
        on_step = calling(on_step, phase)
    if on_epoch is not None and takes_keyword(on_epoch, "forecaster"):
        undefined = {name: np.nan for name in validated or () if name.startswith("val_")}
        on_epoch = calling(on_epoch, phase | undefined)
    elif validated is not None:
        on_epoch = None
    return {"on_step": on_step, "on_step_every": options.on_step_every, "on_epoch": on_epoch}
