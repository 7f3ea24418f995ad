"""Plots of forecasts and of their explanations, with promotions and holidays marked."""

import dataclasses
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxtrain._base import InputError, add_legend, new_figure, suggest
from jaxtrain.forecast._predict._explaining import Explanation
from jaxtrain.forecast._series._panel import Covariate, Panel
from jaxtrain.forecast._series._targets import Targets, summed
from jaxtrain.forecast._series._usual import usual_values
from jaxtrain.forecast._transforms._holidays import holiday_names

LEVELS = (0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975)
_MOST_SERIES, _MOST_HOLIDAYS_NAMED = 6, 8
_COLOUR, _HOLIDAY_COLOUR = "tab:blue", "goldenrod"
_COVARIATE_COLOURS = ["tab:green", "tab:purple", "tab:red", "tab:cyan", "tab:brown", "tab:pink"]
_COVARIATE_COLOURS += ["navy", "tab:olive", "darkslategrey", "coral", "lime", "indigo"]
# Holidays have their names in the place's language, and Matplotlib's font has few scripts.
_DRAWABLE = re.compile("[ -\u052f\u1e00-\u206f]+")
_OFTEN_USUAL = 1 / 3  # A covariate is marked if it has its usual value on this share of the steps.
_ROW_OF_MARKS = 0.045  # Of a plot's height.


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


def draw_forecasts(
    targets: Targets, chosen: np.ndarray, quantiles: np.ndarray, history: int, holidays: str | None
) -> Any:
    """Return a figure with a plot for each chosen window. `quantiles` are at `LEVELS`."""
    figure, plots = _figure_of(targets, chosen, history)
    for plot, steps, own in zip(plots, targets.steps[chosen], quantiles[chosen], strict=True):
        axes, ahead, own = plot.axes, plot.origin + steps[steps >= 0], own[steps >= 0]
        past, times, values = np.arange(plot.first, plot.origin), plot.times(ahead), plot.values
        style = _line_style(len(ahead))
        axes.plot(plot.times(past), values[past], color="0.25", label="history", **style)
        for rank, label in enumerate(("95%", "80%", "50%")):
            low, high, shade = own[:, rank], own[:, -1 - rank], 0.12 + 0.08 * rank
            if len(ahead) == 1:
                axes.vlines(times, low, high, color=_COLOUR, alpha=shade, lw=8, label=label)
            else:
                axes.fill_between(times, low, high, color=_COLOUR, alpha=shade, lw=0, label=label)
        axes.plot(times, own[:, LEVELS.index(0.5)], color=_COLOUR, label="median", **style)
        if not np.isnan(values[ahead]).all():
            axes.plot(times, values[ahead], color="tab:orange", label="actual", **style)
    add_legend(figure, _mark(plots, holidays).items())
    return figure


def draw_explanation(
    targets: Targets, chosen: np.ndarray, explanation: Explanation, total: int, holidays: str | None
) -> Any:
    """Return a figure in which each step's parts are stacked on its baseline, or hang below it."""
    horizon = targets.steps.shape[1]
    figure, plots = _figure_of(targets, chosen, total * max(horizon // total, 8))
    # The covariates' parts come first, in their order, and any other is the holidays'.
    colours = [*_colours_of(targets.panel).values(), _HOLIDAY_COLOUR]
    bars = {}
    for row, plot in zip(chosen, plots, strict=True):
        axes, kept = plot.axes, explanation.steps[row] >= 0
        ends = plot.origin + explanation.steps[row, kept]
        left, right = plot.edges(ends - total + 1), plot.edges(ends + 1)
        style = _line_style(len(ends))
        starts = np.arange(plot.origin - total, plot.first - 1, -total)[::-1]
        seen = summed(plot.values[None, plot.origin - total * len(starts) : plot.origin], total)[0]
        middles = (plot.edges(starts) + plot.edges(starts + total)) / 2
        axes.plot(middles, seen, color="0.45", label="history", **style)
        baseline = explanation.baseline[row, kept]
        top, bottom, middles = baseline, baseline, (left + right) / 2
        for (name, parts), colour in zip(explanation.parts.items(), colours, strict=False):
            part = parts[row, kept]
            base = np.where(part >= 0, top, bottom)
            bars[name] = axes.bar(middles, part, 0.8 * (right - left), base, color=colour, lw=0)
            top, bottom = top + np.maximum(part, 0), bottom + np.minimum(part, 0)
        axes.hlines(baseline, left, right, color=_COLOUR, lw=2, label="baseline")
        style |= {"markersize": np.clip(200 / max(len(ends), 1), 2, 8), "linewidth": 0.6}
        values = explanation.values[row, kept]
        axes.plot(middles, values, color="black", label=explanation.name, **style)
        usual = ", ".join(f"{name} {_as_text(value)}" for name, value in plot.usual.items())
        if usual:
            text = textwrap.shorten(f"baseline: {usual}", 60, placeholder="...")
            axes.set_title(text, loc="right", fontsize="small", color="0.35", parse_math=False)
        if total > 1:
            axes.set_ylabel(f"total of {total} steps")
    _mark(plots, holidays)  # The bars have the same colours, and serve as their legend.
    add_legend(figure, bars.items())
    return figure


@dataclasses.dataclass(frozen=True)
class _Plot:
    """The axes of one window, which show its series from position `first` to before `stop`."""

    axes: Any
    panel: Panel  # It has only that series.
    first: int
    origin: int
    stop: int
    usual: dict[str, Covariate]

    @property
    def values(self) -> np.ndarray:
        return self.panel.values

    def times(self, positions: np.ndarray) -> Any:
        times = self.panel.clock.times(np.zeros(len(positions), int), positions)
        return times.tz_localize(None) if self.panel.clock.dated else times

    def edges(self, positions: np.ndarray) -> np.ndarray:
        """Return the places on the axis that are half a step before these."""
        from matplotlib import dates

        both = self.times(positions - 1), self.times(positions)
        return np.mean([dates.date2num(x) if self.panel.clock.dated else x for x in both], axis=0)

    def spans(self, where: np.ndarray) -> list[tuple[float, float]]:
        """Return the start and the width of each run of the shown steps for which it is true."""
        changes = np.diff(where[self.first : self.stop], prepend=False, append=False)
        edges = self.edges(self.first + np.flatnonzero(changes))
        return list(zip(edges[::2], edges[1::2] - edges[::2], strict=True))

    def departures(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield where each covariate is not as usual, if it is a flag or else is often as usual."""
        shown = slice(self.first, self.stop)
        for name, column in self.panel.known.items():
            given = ~column.is_missing
            differs = given & (column.values != self.usual[name].values)
            is_flag = len(np.unique(column.values[given])) <= 2
            is_often_usual = differs[shown].sum() <= (1 - _OFTEN_USUAL) * given[shown].sum()
            if differs[shown].any() and (is_flag or is_often_usual):
                yield name, differs


def _figure_of(targets: Targets, chosen: np.ndarray, history: int) -> tuple[Any, list[_Plot]]:
    from matplotlib import dates

    panel, origins, steps = targets
    usual = usual_values(panel, origins)
    columns = 1 if len(chosen) < 4 else 2
    rows = -(-len(chosen) // columns)
    figure, plots = new_figure(5 + 4 * columns, 1.2 + 2.3 * rows), []
    for place, window in enumerate(chosen):
        index, origin = origins.series[window], origins.positions[window]
        axes = figure.add_subplot(rows, columns, place + 1)
        if panel.clock.dated:
            locator = dates.AutoDateLocator()
            axes.xaxis.set(
                major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator)
            )
        axes.set_title(panel.ids[index], loc="left", fontsize="medium", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.use_sticky_edges = False  # Or a bar's foot would end the axis.
        first, stop = max(origin - history, 0), origin + steps[window].max() + 1
        own = {name: column.take(window[None]) for name, column in usual.items()}
        plots.append(_Plot(axes, panel.take(index[None]), first, origin, stop, own))
    return figure, plots


def _mark(plots: Sequence[_Plot], holidays: str | None) -> dict[str, Any]:
    """Mark promotions under each series, and shade holidays. Return the legend's entries."""
    entries = {}
    for plot in plots:
        axes, colours, marked = plot.axes, _colours_of(plot.panel), dict(plot.departures())
        low, high = axes.get_ylim()
        height = _ROW_OF_MARKS * (high - low)
        for row, (name, where) in enumerate(marked.items(), start=1):
            place = (low - row * height, 0.7 * height)
            entries[name] = axes.broken_barh(plot.spans(where), place, color=colours[name], lw=0.5)
        axes.set_ylim(low - height * (len(marked) + 0.3), high)
        if holidays:
            entries |= _shade_holidays(plot, holiday_names(plot.panel, holidays))
    return entries


def _shade_holidays(plot: _Plot, names: np.ndarray) -> dict[str, Any]:
    axes, spans = plot.axes, plot.spans(names != "")
    if not spans:
        return {}
    across = axes.get_xaxis_transform()
    style = {"color": _HOLIDAY_COLOUR, "alpha": 0.2, "lw": 0.5, "zorder": 0}
    shades = [axes.axvspan(start, start + width, **style) for start, width in spans]
    if len(spans) <= _MOST_HOLIDAYS_NAMED:
        runs = itertools.groupby(names[plot.first : plot.stop], key=bool)
        texts = ["; ".join(dict.fromkeys(run)) for is_holiday, run in runs if is_holiday]
        style = {"rotation": 90, "ha": "right", "va": "top", "fontsize": "x-small", "color": "0.35"}
        for (start, _), text in zip(spans, texts, strict=True):
            text = textwrap.shorten(text, 32, placeholder="...")
            if _DRAWABLE.fullmatch(text):
                axes.text(start, 0.99, text, transform=across, parse_math=False, **style)
    return {"public holiday": shades[0]}


def _colours_of(panel: Panel) -> dict[str, str]:
    return dict(zip(panel.known, itertools.cycle(_COVARIATE_COLOURS), strict=False))


def _line_style(steps: int) -> dict[str, Any]:
    return {"marker": ".", "markersize": 2 if steps > 3 else 7, "linewidth": 1}


def _as_text(usual: Covariate) -> str:
    value = usual.values[0]
    return f"{value:.4g}" if usual.categories is None else [*usual.categories, "unknown"][value]
