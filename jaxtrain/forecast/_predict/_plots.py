"""Plots of forecasts."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxtrain._base import InputError, add_legend, new_figure, suggest
from jaxtrain.forecast._series._panel import Origins, Panel

LEVELS = (0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975)
_MOST_SERIES = 6
_COLOUR = "tab:blue"


def choose_series(panel: Panel, names: str | Sequence[str] | None) -> np.ndarray:
    """Return the indices of the named series, or by default of a few that are evenly spread."""
    if names is None:
        return np.unique(np.linspace(0, len(panel) - 1, _MOST_SERIES).round().astype(int))
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    wanted = [str(names)] if is_one else list(map(str, names))
    if not wanted:
        raise InputError("series is empty. Name a series to draw, or leave it out.")
    for name in wanted:
        if name not in panel.ids:
            raise InputError(f"{panel.name} has no series {name!r}.{suggest(name, panel.ids)}")
    return np.array([panel.ids.index(name) for name in wanted])


def draw(panel: Panel, origins: Origins, quantiles: np.ndarray, history: int) -> Any:
    """Return a Matplotlib figure with a plot for each origin. `quantiles` are at `LEVELS`."""
    from matplotlib import dates

    count, horizon = quantiles.shape[:2]
    columns = 1 if count < 4 else 2
    rows = -(-count // columns)
    figure = new_figure(5 + 4 * columns, 1.2 + 2.3 * rows)
    for place, (index, origin, bands) in enumerate(zip(*origins, quantiles, strict=True)):
        axes = figure.add_subplot(rows, columns, place + 1)
        steps = np.arange(max(origin - history, 0), origin + horizon)
        times = panel.clock.times(np.full(len(steps), index), steps)
        if panel.clock.dated:
            times = times.tz_localize(None)
            locator = dates.AutoDateLocator()
            axes.xaxis.set(
                major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator)
            )
        values, ahead = panel.series(index)[steps], times[-horizon:]
        marks: Any = {"marker": ".", "markersize": 2 if horizon > 3 else 7, "linewidth": 1}
        axes.plot(times[:-horizon], values[:-horizon], color="0.25", label="history", **marks)
        for band, label in enumerate(("95%", "80%", "50%")):
            low, high, shade = bands[:, band], bands[:, -1 - band], 0.12 + 0.08 * band
            if horizon == 1:
                axes.vlines(ahead, low, high, color=_COLOUR, alpha=shade, lw=8, label=label)
            else:
                axes.fill_between(ahead, low, high, color=_COLOUR, alpha=shade, lw=0, label=label)
        axes.plot(ahead, bands[:, LEVELS.index(0.5)], color=_COLOUR, label="median", **marks)
        if not np.isnan(values[-horizon:]).all():
            axes.plot(ahead, values[-horizon:], color="tab:orange", label="actual", **marks)
        axes.set_title(panel.ids[index], loc="left", fontsize="medium", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    add_legend(figure)
    return figure
