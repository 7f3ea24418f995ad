"""Matplotlib figures that need neither pyplot nor a screen."""

import functools
import io
from collections.abc import Iterable
from typing import Any

from jaxtrain._base._errors import InputError
from jaxtrain._base._files import PathLike, local_path, write_whole

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp", "eps")


def new_figure(width: float, height: float) -> Any:
    """Return a figure of this size, in inches."""
    from matplotlib.figure import Figure

    figure: Any = Figure(figsize=(width, height), layout="constrained")
    # A notebook shows a figure by itself only once pyplot has been used.
    figure._repr_png_ = functools.partial(_encoded, figure, "png", 90)
    return figure


def add_legend(figure: Any, more: Iterable[tuple[str, Any]] = ()) -> None:
    """Give the figure one legend for all its axes, with each label once.

    `more` has further labels with their artists. They may be a user's text, and stay as they are.
    """
    labelled = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    labels, handles = zip(*labelled.items(), *more, strict=True)
    # Matplotlib drops a label that starts with an underscore, and reads $...$ as a formula.
    blanks = [" "] * len(labels)
    legend = figure.legend(handles, blanks, loc="outside lower center", ncols=6, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def format_of(file: PathLike) -> str:
    if (kind := local_path(file).suffix.lower().lstrip(".")) not in _FORMATS:
        raise InputError(f"{file}: a plot's name must end in .png, .svg, .pdf or .jpg.")
    return kind


def saved(figure: Any, file: PathLike | None) -> Any:
    """Return the figure, after writing it to `file` if there is one."""
    if file is not None:
        write_whole(local_path(file), _encoded(figure, format_of(file), 120))
    return figure


def _encoded(figure: Any, kind: str, dpi: int) -> bytes:
    figure.savefig(content := io.BytesIO(), format=kind, dpi=dpi)
    return content.getvalue()
