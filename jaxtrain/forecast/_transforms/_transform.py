"""What a transform is, and how one is kept from seeing what follows a forecast's origin."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from jaxtrain._base import InputTypeError, check_memory, warning_once
from jaxtrain.forecast._series._cutoffs import rounds_of
from jaxtrain.forecast._series._panel import BYTES_A_POINT, Covariate, Origins, Panel, concatenate
from jaxtrain.forecast._transforms._checks import (
    check_keeps_steps_apart,
    checked_apply,
    checked_fit,
    checked_undo,
)

Undo = Callable[[np.ndarray], np.ndarray]
"""Maps forecasts of shape (windows, horizon, quantiles or paths) back. It may do so in place."""

NormalScores = Callable[[np.ndarray], np.ndarray]
"""Gives, for some of the windows, the forecasts of a standard normal distribution."""


class Transformed(NamedTuple):
    """The windows as the next transform, or the network, is to see them. They keep their order."""

    panel: Panel
    origins: Origins
    undo: Undo


def unchanged(forecasts: np.ndarray) -> np.ndarray:
    return forecasts


def scaling_back(panel: Panel, origins: Origins, factors: np.ndarray, shifts: np.ndarray) -> Undo:
    """Return the undo that gives each step its effects, which are laid out like `panel.values`."""
    starts = panel.offsets[origins.series] + origins.positions

    def undo(forecasts: np.ndarray) -> np.ndarray:
        places = starts[:, None, None] + np.arange(forecasts.shape[1])[:, None]
        return forecasts * factors[places] + shifts[places]

    return undo


class Transform:
    """Changes the series before a network sees them, and changes its forecasts back.

    Write one as a frozen dataclass. Its fields are its settings and what it has learnt, and a run
    stores them. Subclassing this only supplies a `fit` that learns nothing.

    Examples:
        >>> class Log(jt.forecast.Transform):
        ...     def apply(self, panel, origins=None):
        ...         return panel.with_values(np.log(panel.values)), np.exp
        >>> sales = np.tile([10.0, 20.0, 30.0, 40.0], 16)
        >>> options = dict(season=4, model="seasonal-naive", epochs=1, progress=False)
        >>> forecaster = jt.forecast.train(sales, horizon=4, transforms=[Log()], **options)
        >>> forecaster.predict(sales)["forecast"].round().tolist()
        [10.0, 20.0, 30.0, 40.0]
    """

    def fit(self, panel: Panel) -> Self:
        """Return a copy that has learnt from `panel`.

        That is the data before the validation steps. Before a refit, the copy is fitted again on
        all the data, and so it is when a run is updated.
        """
        return self

    def apply(self, panel: Panel, origins: Origins | None = None) -> tuple[Panel, Undo]:
        """Return the transformed series, with the same lengths, and the way back.

        Args:
            panel: Missing values are NaN. It may have only some of the series, or new ones.
            origins: Has one origin for each series, in order, or is None if nothing is held out.
                In prediction the values from there on are hidden. In training they are the
                validation steps: transform them too, but take no statistics from them.

        Returns:
            The panel, and a function that maps forecasts of shape (series, horizon, quantiles)
            back. It must keep their order, and treat each step by itself.
        """
        return panel, unchanged

    def apply_to_windows(self, panel: Panel, origins: Origins, normal: NormalScores) -> Transformed:
        """Call `apply` once for each cutoff, with all that follows the cutoff hidden.

        The built-in transforms override this, to do all windows at once.
        """
        copies, undos = _Copies(), []
        series = np.empty(len(origins.series), int)
        rounds = pd.Series(origins.series).groupby(rounds_of(panel, origins)).indices
        for _, rows in sorted(rounds.items(), reverse=True):  # The longest histories come first.
            own = Origins(np.arange(len(rows)), origins.positions[rows])
            history = panel.take(origins.series[rows]).hidden_from(own.positions)
            transformed, undo = checked_apply(self, history, own)
            series[rows] = copies.add(transformed, origins.take(rows))
            undos.append((rows, undo))

        def undo_each(forecasts: np.ndarray) -> np.ndarray:
            check_keeps_steps_apart(self, undos[0][1], forecasts[undos[0][0]])
            for rows, undo in undos:
                forecasts[rows] = checked_undo(self, undo, forecasts[rows])
            return forecasts

        return Transformed(concatenate(copies.panels), origins._replace(series=series), undo_each)


def check_transform(transform: Any) -> None:
    methods = [getattr(type(transform), name, None) for name in ("apply", "apply_to_windows")]
    if set(methods) <= {None, Transform.apply, Transform.apply_to_windows}:
        raise InputTypeError(
            f"A transform needs a method apply(panel, origins); got {transform!r:.60}. "
            "See jt.forecast.Transform."
        )


def fit_and_apply(
    transforms: Sequence[Any], panel: Panel, lengths: np.ndarray | None = None, *, fit: bool = True
) -> tuple[Panel, tuple[Any, ...]]:
    """Return the panel to train on, and the transforms as fitted to its first `lengths[i]` points.

    Without `lengths`, nothing is held out. Without `fit`, the transforms stay as they are.
    """
    origins = None if lengths is None else held_out_origins(panel, lengths)
    fitted, training = [], None
    for transform in transforms:
        if fit and hasattr(transform, "fit"):
            if training is None:
                training = _with_values(panel if lengths is None else panel.head(lengths))
            transform = checked_fit(transform, training)
        transformed, _ = checked_apply(transform, panel, origins)
        if transformed is not panel:
            panel, training = transformed, None
        fitted.append(transform)
    return panel, tuple(fitted)


def held_out_origins(panel: Panel, lengths: np.ndarray) -> Origins:
    """A series that is held out whole still needs a history, to take statistics of."""
    positions = np.where(lengths > 0, lengths, panel.observed_lengths() // 2)
    return Origins(np.arange(len(panel)), positions)


def _with_values(panel: Panel) -> Panel:
    has_values = panel.observed_lengths() > 0
    return panel if has_values.all() else panel.take(np.flatnonzero(has_values))


def transform_windows(
    transforms: Sequence[Any], panel: Panel, origins: Origins, normal: NormalScores
) -> Transformed:
    """Apply transforms in turn. The result's `undo` goes back through all of them."""
    undos = []
    for transform in transforms:
        method = getattr(type(transform), "apply_to_windows", Transform.apply_to_windows)
        with warning_once():
            panel, origins, undo = method(transform, panel, origins, normal)
        undos.append(undo)

    def undo_all(forecasts: np.ndarray) -> np.ndarray:
        for undo in reversed(undos):
            forecasts = undo(forecasts)
        return forecasts

    return Transformed(panel, origins, undo_all)


class _Copies:
    """The transformed series of all cutoffs. One that only repeats a later cutoff's is dropped."""

    def __init__(self) -> None:
        self.panels: list[Panel] = []
        self._latest: dict[int, tuple[Panel, int, int]] = {}  # With its place there and overall.
        self._series = self._points = 0

    def add(self, panel: Panel, origins: Origins) -> np.ndarray:
        """Add one series for each of `origins`, and return their numbers among all copies."""
        numbers = np.empty(len(panel), int)
        new: list[int] = []
        for index, (series, position) in enumerate(zip(*origins, strict=True)):
            later = self._latest.get(series)
            if later and _same_history(panel, index, later[0], later[1], position):
                numbers[index] = later[2]
            else:
                numbers[index] = self._series + len(new)
                new.append(index)
        if new:
            kept = panel.take(np.array(new))
            self.panels.append(kept)
            for place, index in enumerate(new):
                self._latest[origins.series[index]] = kept, place, numbers[index]
            self._series += len(kept)
            self._points += len(kept.values)
            check_memory(
                BYTES_A_POINT * self._points,
                "The histories, which a transform makes different for each window,",
                "Use fewer windows, or have the transform take its statistics in fit.",
            )
        return numbers


def _same_history(first: Panel, index: int, second: Panel, other: int, position: int) -> bool:
    """Whether two series give the same window at `position`."""

    def columns(panel: Panel, series: int) -> list[np.ndarray]:
        start, end = panel.offsets[series : series + 2]
        past = [Covariate(panel.values), *panel.past.values()]
        return [
            *(column.values[start : start + position] for column in past),
            *(column.values[start:end] for column in panel.known.values()),
            *(column.values[series] for column in panel.static.values()),
        ]

    pairs = zip(columns(first, index), columns(second, other), strict=True)
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)
