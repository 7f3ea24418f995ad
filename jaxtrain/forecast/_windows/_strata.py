"""What the training windows can be stratified by."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, some
from jaxtrain.data import name_and_count, terms_of
from jaxtrain.forecast._series._panel import Covariate, Origins, Panel
from jaxtrain.zoo import ForecastSpec

_CALENDAR: dict[str, Callable[[pd.DatetimeIndex], Any]] = {
    "minute": lambda times: times.minute,
    "hour": lambda times: times.hour,
    "weekday": lambda times: times.day_of_week,
    "day": lambda times: times.day,
    "week": lambda times: times.isocalendar()["week"].astype(int),
    "month": lambda times: times.month,
    "quarter": lambda times: times.quarter,
    "season": lambda times: times.month % 12 // 3,  # December to February, and so on.
    "year": lambda times: times.year,
}
_BUILT_IN = {"series", "time", "cluster", "phase", *_CALENDAR}
_LAGS_TO_CLUSTER, _STEPS_TO_CLUSTER = 16, 8


def columns_in(policy: Any) -> list[str]:
    """Return the names in a policy that can only be columns of the data."""
    names = [name_and_count(term)[0] for term in terms_of(policy) if isinstance(term, str)]
    return [name for name in names if name.lower() not in _BUILT_IN]


def fields_of(panel: Panel, origins: Origins, season: int) -> dict[str, Callable[[], np.ndarray]]:
    """Each function gives a value for each window. Times are those of its first forecast step."""

    def calendar(name: str) -> np.ndarray:
        if not panel.clock.dated:
            raise InputError(
                f"{panel.name} has no dates, so it can't be stratified by {name}. "
                "Use phase, the step within the cycle of --season, or time:N."
            )
        places, times = pd.factorize(panel.clock.times(*origins))
        return np.asarray(_CALENDAR[name](times))[places]

    columns = panel.static | panel.groups
    return {
        "series": lambda: origins.series,
        "time": lambda: panel.clock.ticks(*origins),
        "phase": lambda: origins.positions % season,
        **{name: partial(calendar, name) for name in _CALENDAR},
        **{name: partial(_by_window, column, origins) for name, column in columns.items()},
    }


def frame_of(panel: Panel, origins: Origins) -> pd.DataFrame:
    """Describe each window to a user's function: its series, first forecast time and constants."""
    columns = {name: _by_window(x, origins) for name, x in (panel.static | panel.groups).items()}
    names = panel.unique_ids.take(origins.series)
    return pd.DataFrame({"unique_id": names, "ds": panel.clock.times(*origins), **columns})


def own_labels(panel: Panel, origins: Origins, given: Any) -> Any:
    """Label the windows by a function of their frame, or by a label for each series."""
    if callable(given):
        return given(frame_of(panel, origins))
    if isinstance(given, Mapping | pd.Series) and not _is_numbered(given, panel):
        named = {str(name): label for name, label in given.items()}
        if missing := [name for name in panel.ids if name not in named]:
            raise InputError(f"strata has no label for the series {some(missing)}. Add them.")
        given = pd.Series([named[name] for name in panel.ids])
    if np.shape(given)[:1] != (len(panel),):
        raise InputError(
            f"strata must be a policy, a function, or a label for each of the {len(panel)} series; "
            f"got {given!r:.60}."
        )
    return np.asarray(given)[origins.series]


def shapes_of(panel: Panel, origins: Origins, ends: np.ndarray, spec: ForecastSpec) -> np.ndarray:
    """Return some steps of each window, on the scale of its history, from before `ends`."""
    lags = np.unique(np.geomspace(1, spec.context, _LAGS_TO_CLUSTER).round().astype(int))
    ahead = np.unique(np.linspace(0, spec.horizon - 1, _STEPS_TO_CLUSTER).astype(int))
    places = origins.positions[:, None] + np.r_[-lags, ahead]
    inside = (places >= 0) & (places < ends[origins.series, None])
    values = panel.values[panel.offsets[origins.series, None] + places * inside]
    values = np.ma.masked_array(values, ~inside | np.isnan(values))
    history = values[:, : len(lags)]
    scaled = (values - history.mean(1, keepdims=True)) / history.std(1, keepdims=True)
    # Without the squashing, a few outliers would take clusters of their own.
    return np.arcsinh(scaled.filled(0))


def _by_window(column: Covariate, origins: Origins) -> np.ndarray:
    if column.categories is None:
        return column.values[origins.series]
    return np.array([*column.categories, None], object)[column.values[origins.series]]


def _is_numbered(given: Any, panel: Panel) -> bool:
    """Tell a pandas series that only lists its labels from one that is indexed by the ids."""
    index = getattr(given, "index", None)
    return isinstance(index, pd.RangeIndex) and set(panel.ids) != set(index.astype(str))
