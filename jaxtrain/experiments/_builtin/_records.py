"""Records. Each `generate` stores artifacts, and returns metrics for the recorder."""

import dataclasses
import inspect
import logging
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import InputTypeError, check_count, check_number
from jaxtrain.experiments import _portfolio
from jaxtrain.experiments._made_from import paths_in
from jaxtrain.experiments._periods import check_periods
from jaxtrain.experiments._recorder import Recorder
from jaxtrain.experiments._rolling import PREDICTIONS
from jaxtrain.experiments._signal import long_frame, signal_analysis
from jaxtrain.experiments._specs import check_keys


@dataclasses.dataclass(frozen=True)
class Predictions:
    """The record `predictions`: what the model predicts for the dataset, with its labels."""

    model: Any = None  # Qlib's tasks name these two.
    dataset: Any = None

    def generate(self, recorder: Recorder, pred: Any, dataset: Any) -> None:
        if not isinstance(pred, pd.DataFrame):
            several = np.ndim(pred) > 1
            pred = pd.DataFrame(pred) if several else pd.Series(pred).to_frame("score")
        recorder.save_artifact(PREDICTIONS, _with_halts(_with_outcomes(pred, dataset), dataset))


def _with_outcomes(pred: Any, dataset: Any) -> Any:
    """Add a cross-section's labels to a model's bare scores."""
    if not hasattr(dataset, "outcomes") or "label" in (frame := long_frame(pred)):
        return pred
    outcomes, keys = dataset.outcomes(), ["date", "instrument"]
    if set(keys) <= set(frame):
        return frame.merge(outcomes, on=keys, how="left")
    return outcomes.assign(**frame) if len(frame) == len(outcomes) else pred


def _with_halts(pred: Any, dataset: Any) -> Any:
    """Add the column `halted`, if a cross-section has trades that can't be made."""
    if not hasattr(dataset, "halts") or (halts := dataset.halts()).empty:
        return pred
    frame, keys = long_frame(pred), ["date", "instrument"]
    if not set(keys) <= set(frame):
        return pred
    return frame.assign(halted=frame.set_index(keys).index.isin(halts))


def _lacks(pred: Any, column: str, recorder: Recorder) -> bool:
    """The data's last dates have no outcome yet, and a short last window may have no others."""
    frame = long_frame(pred)
    if lacks := column in frame and frame[column].isna().all():
        logging.getLogger("jaxtrain").warning("%s has no known %s to score.", recorder, column)
    return lacks


@dataclasses.dataclass(frozen=True)
class ForecastMetrics:
    """The record `forecast-metrics`. `season` is by default the model's."""

    season: int | None = None

    def __post_init__(self) -> None:
        check_count("season", 1 if self.season is None else self.season)

    def generate(self, recorder: Recorder, model: Any, dataset: Any, pred: Any) -> dict[str, Any]:
        from jaxtrain.experiments._builtin._fitted import check_dataset
        from jaxtrain.experiments._builtin._forecasting import Series
        from jaxtrain.forecast import METRICS, score

        check_dataset(dataset, Series, "series")
        season = self.season or getattr(model, "options", {}).get("season")
        scores = score(pred, dataset.data, season=season, **dataset.columns)
        recorder.save_artifact("forecast-metrics", scores)
        recorder.save_artifact("per-series", scores.per_series)
        return {name: scores[name] for name in METRICS}


class RecognitionReport:
    """The record `ocr-report`, which takes the options of `jaxtrain ocr test`."""

    def __init__(self, **options: Any) -> None:
        from jaxtrain.ocr import TestOptions

        TestOptions.from_keywords(options)
        self._options = options

    @staticmethod
    def made_from(**options: Any) -> dict[str, Any]:
        return dict(paths_in(options.get("ngram_text")))

    def generate(self, recorder: Recorder, model: Any, dataset: Any) -> dict[str, Any]:
        if not hasattr(model, "test"):
            raise InputTypeError("The record 'ocr-report' needs the model 'recognizer'.")
        report = model.test(dataset, **self._options)
        recorder.save_artifact("ocr-report", report)
        recorder.save_artifact("ocr-report.html", report._html())
        return {name: report[name] for name in ("cer", "wer")}


class Signal:
    """The record `signal`, which takes the options of `signal_analysis`."""

    def __init__(self, **options: Any) -> None:
        self._options = _with_defaults(signal_analysis, options)
        check_number("quantile", self._options["quantile"], 1e-9, 0.5)
        check_periods(self._options["periods_per_year"], self._options["horizon"])
        self._has_horizon = "horizon" in options

    def generate(self, recorder: Recorder, pred: Any, dataset: Any) -> dict[str, float]:
        if _lacks(pred := _with_outcomes(pred, dataset), "label", recorder):
            return {}
        options = dict(self._options)
        if not self._has_horizon:
            options["horizon"] = getattr(dataset, "label_horizon", 1)
        metrics, table = signal_analysis(pred, **options)
        recorder.save_artifact("signal", table)
        return metrics


class Portfolio:
    """The record `portfolio`, which takes the options of `portfolio_backtest`."""

    def __init__(self, **options: Any) -> None:
        self._options = _with_defaults(_portfolio.portfolio_backtest, options)
        _portfolio.check_settings(**self._options)
        self._has_horizon = "horizon" in options

    def generate(self, recorder: Recorder, pred: Any, dataset: Any) -> dict[str, float]:
        if _lacks(pred := _with_outcomes(pred, dataset), "next_return", recorder):
            return {}
        options = dict(self._options)
        if not self._has_horizon:
            options["horizon"] = getattr(dataset, "return_horizon", 1)
        metrics, table = _portfolio.portfolio_backtest(_with_halts(pred, dataset), **options)
        recorder.save_artifact("portfolio", table)
        recorder.save_artifact("portfolio-plot", _portfolio.draw(table))
        return metrics


def _with_defaults(function: Any, options: dict[str, Any]) -> dict[str, Any]:
    defaults = inspect.getfullargspec(function).kwonlydefaults or {}
    check_keys(options, defaults)
    return defaults | options
