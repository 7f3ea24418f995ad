"""Forecasting tasks."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain import forecast
from jaxtrain._base import InputError, check_count
from jaxtrain.experiments._builtin._fitted import (
    RunModel,
    check_dataset,
    start_to_check,
    weights_from,
)
from jaxtrain.experiments._builtin._sources import files_of_table, sources_of_model
from jaxtrain.experiments._own_parts import has_its_parts, restore_parts
from jaxtrain.experiments._running import refusing
from jaxtrain.experiments._segments import check_segments, locate
from jaxtrain.forecast import (
    SCORED_LEVELS,
    DataOptions,
    ForecastOptions,
    Panel,
    Request,
    check_options,
    is_multivariate,
    origins_of,
    read_for_training,
    read_panel,
    rolling_lengths,
    spans,
    train_on,
    warn_of_absent,
)


class Series:
    """The dataset `series`.

    Args:
        data: As for `jt.forecast.train`.
        segments: The times to train, validate and test on. A forecast starts at every horizon of
            the test segment.
        windows: Without segments, this many horizons at the end are tested on.
        **columns: How to read `data`, such as `id`, `time`, `target` and `known`.
    """

    def __init__(self, data: Any, segments: Any = None, windows: int = 1, **columns: Any) -> None:
        check_count("windows", windows)
        self._options = DataOptions.from_keywords(columns)
        self.data, self.columns, self.windows = data, columns, windows
        self.segments = None if segments is None else check_segments(segments)

    @staticmethod
    def made_from(data: Any, **_: Any) -> dict[str, Any]:
        return files_of_table(data)

    def calendar(self) -> pd.Index:
        return _calendar(read_panel(self.data, self._options))

    def training(
        self, panel: Panel, horizon: int, shared: bool = False
    ) -> tuple[Panel, dict[str, int]]:
        """Return the part to train and validate on, and the options that this implies."""
        if self.segments is None:
            return panel.head(self.cutoffs(panel, horizon, shared)[0]), {}
        times = _calendar(panel)
        parts = locate(self.segments, times)
        first, stop = parts["train"].start, parts.get("valid", parts["train"]).stop
        skipped, kept = _points_before(panel, times, [first, stop])
        options = {"validation": len(parts["valid"])} if "valid" in parts else {}
        return panel.head(kept, skipped), options

    def cutoffs(self, panel: Panel, horizon: int, shared: bool = False) -> np.ndarray:
        """Return how much of each series each forecast may see, shape (forecasts, series).

        With `shared`, even series without dates are cut at the same steps.
        """
        if self.segments is None:
            return rolling_lengths(panel, horizon, self.windows, None, "shared" if shared else None)
        times = _calendar(panel)
        return _points_before(panel, times, locate(self.segments, times)["test"][::horizon])

    def tested(self, panel: Panel, forecasts: pd.DataFrame) -> pd.DataFrame:
        """Drop the steps that reach past the test segment."""
        if self.segments is None:
            return forecasts
        times = _calendar(panel)
        inside = forecasts["ds"].isin(times[locate(self.segments, times)["test"]])
        return forecasts[inside].reset_index(drop=True)


def _calendar(panel: Panel) -> pd.Index:
    # Series that start together share their times, so the longest of them stands for all.
    longest = pd.Series(panel.lengths).groupby(panel.clock.origins).idxmax().to_numpy()
    lengths = panel.lengths[longest]
    times = panel.clock.times(np.repeat(longest, lengths), spans(0 * lengths, lengths))
    return times.unique().sort_values()


def _points_before(panel: Panel, times: pd.Index, places: Any) -> np.ndarray:
    series, places = np.arange(len(panel)), np.asarray(places)
    last = times[np.maximum(places - 1, 0)].repeat(len(panel))
    seen = panel.clock.positions(np.tile(series, len(places)), last).reshape(len(places), -1) + 1
    return np.clip(seen * (places > 0)[:, None], 0, panel.lengths)


class ForecastModel(RunModel):
    """The model `forecaster`, which takes the options of `jt.forecast.train`.

    Attributes:
        forecaster: Once fitted or loaded, the `jt.forecast.Forecaster`.
    """

    forecaster: forecast.Forecaster

    def __init__(self, **options: Any) -> None:
        super().__init__(options)
        if misplaced := set(options) & set(vars(DataOptions())):
            raise InputError(f"{min(misplaced)} says how to read the data. Give it to the dataset.")
        has_start = options.get("load") is not None  # That run has a horizon.
        if has_its_parts(options):  # Another process can still load the fitted model.
            restored = restore_parts(self.options)
            check_options(restored if has_start else {"horizon": 1} | restored, None)
        if "horizon" not in options and not has_start:
            raise InputError("the key 'horizon' is missing. Add it.")
        self._allow_learnt = options.get("allow_learnt", False)

    @staticmethod
    def made_from(**options: Any) -> dict[str, Any]:
        return sources_of_model(options.get("model") or ForecastOptions.model, options)

    def fit(self, dataset: Series, *, workdir: Path, reweighter: Any = None, **more: Any) -> None:
        check_dataset(dataset, Series, "series")
        given = restore_parts(self.options) | dataset.columns | more
        panel = read_for_training(dataset.data, chosen := check_options(given, workdir), workdir)
        panel, implied = dataset.training(panel, chosen.horizon, is_multivariate(chosen))
        options = check_options(implied | given | {"weights": weights_from(reweighter)}, workdir)
        self.forecaster = train_on(panel, options, workdir)
        self._run, self._allow_learnt = self.forecaster.run, options.allow_learnt

    def check_testable(self, dataset: Any, **more: Any) -> None:
        """Raise, before any fitting, if the run to start from has learnt the test part."""
        start = start_to_check(self.options | more, forecast.load)
        if start is not None and isinstance(dataset, Series):
            panel = start.read(dataset.data, **dataset.columns)
            with refusing():
                origins = origins_of(
                    panel, dataset.cutoffs(panel, start.horizon, start.multivariate)
                )
                start.check_unlearnt(panel, origins)

    def predict(self, dataset: Any) -> pd.DataFrame:
        """Forecast a `Series`' test part, beside its actual `y`, or what follows any other data."""
        self.run  # noqa: B018  (It raises if there is none.)
        if not isinstance(dataset, Series):
            return self.forecaster.predict(dataset)
        panel = self.forecaster.read(dataset.data, **dataset.columns)
        lengths = dataset.cutoffs(panel, self.forecaster.horizon, self.forecaster.multivariate)
        origins = origins_of(panel, lengths)
        warn_of_absent(panel, origins.series)
        if not self._allow_learnt:
            self.forecaster.check_unlearnt(panel, origins)
        forecasts = self.forecaster.predict_at(panel, origins, Request(SCORED_LEVELS))
        return dataset.tested(panel, forecasts)

    def load(self, folder: Path) -> None:
        self.forecaster = forecast.load(folder)
        self._run = self.forecaster.run
