"""Plots of a run's history."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrain._base import InputError, add_legend, new_figure, suggest
from jaxtrain._run._history import Record

_KINDS = {"training": ("", "tab:blue"), "validation": ("val_", "tab:orange")}
_RANGE_FOR_A_LOG_SCALE = 30
_MOST_DOTS = 40

Member = tuple[Sequence[Record], Record | None]
"""A history, and its best record."""


def draw_curves(members: Sequence[Member], metrics: Sequence[str], monitor: str | None) -> Any:
    """Return a figure with a plot for each metric, of its training and its validation values."""
    seen = members[0][0][0] | members[0][0][-1]
    known = [x for x in seen if x not in ("epoch", "step") and np.ndim(seen[x]) == 0]
    names = list(dict.fromkeys(name.removeprefix("val_") for name in metrics))
    for name in names:
        if name not in known and f"val_{name}" not in known:
            raise InputError(
                f"The run has no scalar metric {name!r}.{suggest(name, known)} "
                f"It has {', '.join(known)}."
            )
    # With `eval_every`, an epoch can have several records.
    along = (
        "epoch" if all(len({x["epoch"] for x in own}) == len(own) for own, _ in members) else "step"
    )
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure = new_figure(2.5 + 3.5 * columns, 0.6 + 3 * rows)
    for place, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, columns, place)
        for member in members:
            _draw_member(axes, member, name, along, monitor, alone=len(members) == 1)
        low, high = axes.dataLim.intervaly
        if 0 < low < high / _RANGE_FOR_A_LOG_SCALE:
            axes.set_yscale("log")
        axes.set_xlabel(along)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.set_title(name, loc="left", fontsize="medium", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    add_legend(figure)
    return figure


def _draw_member(
    axes: Any, member: Member, name: str, along: str, monitor: str | None, *, alone: bool
) -> None:
    history, best = member
    places = [record[along] for record in history]
    style = {"marker": "." if len(places) <= _MOST_DOTS else "", "alpha": 1 if alone else 0.6}
    for label, (prefix, colour) in _KINDS.items():
        if prefix + name in history[0] | history[-1]:
            values = np.ma.masked_invalid([record.get(prefix + name, np.nan) for record in history])
            axes.plot(places, values, color=colour, label=label, **style)
    if best is None:
        return
    label = f"best {along}: {best[along]}" if alone else f"each member's best {along}"
    if alone:
        axes.axvline(best[along], color="0.4", linestyle=":", label=label)
    if monitor in (name, f"val_{name}"):
        axes.plot(
            best[along], best[monitor], "ko", fillstyle="none", label=None if alone else label
        )
