"""What `evaluate` may return besides metrics, and the form in which TensorBoard shows each."""

import io
import sys
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain._base import InputError
from jaxtrain._parallel import whole_array

LONGEST_METRIC = 16  # A longer vector would swamp the history, and makes a histogram.
BINS = 30


class Histogram(NamedTuple):
    """The finite values of an array, counted in equal bins from the lowest to the highest."""

    low: Any
    high: Any
    total: Any
    squares: Any  # Their sum.
    counts: Any  # Shape (bins,).


class Png(NamedTuple):
    content: bytes
    width: int
    height: int


def entries(name: str, value: Any) -> dict[str, Any]:
    """Return a value as metrics and media, all `released`. A list of media gets keys `name/0`, ...

    Raises:
        InputError: The value is neither.
    """
    value = released(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUT":
        value = value.ravel().tolist()
    if isinstance(value, list | tuple):
        parts = [entries(f"{name}/{i}", x) for i, x in enumerate(value)]
        found = {key: x for part in parts for key, x in part.items()}
        figures = set(map(_figure_of, found.values()))
        if len(figures) == 1 and None not in figures:  # As with the axes of `plt.subplots`.
            return {name: figures.pop()}
        is_pair = isinstance(value, tuple) and len(value) == 2
        if is_pair and all(map(_is_numeric, value)) and np.size(value[1]) == 1:  # A weight.
            return {name: value}
        if any(map(is_media, found.values())):
            return found
    if is_media(value) and not isinstance(value, np.ndarray):
        is_valid = 0 not in getattr(value, "size", ())
    else:
        is_valid = _is_numeric(value) and not (is_media(value) and value.size == 0)
    if not is_valid:
        raise InputError(
            f"evaluate returned {value!r:.60} for {name!r}. Return real numbers, text, an image "
            "that is not empty, a figure, or a list of one of these."
        )
    return {name: value}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray):
        return np.can_cast(value.dtype, float, "same_kind")
    if is_media(value):
        return False
    try:
        np.asarray(value, float)
    except (TypeError, ValueError):
        return False
    return True


def released(value: Any) -> Any:
    """Return a value with no hold on the devices or in pyplot, which keeps its figures for ever.

    A figure that is closed can still be drawn. For a split array, all processes must call this.
    """
    if isinstance(value, jax.Array):
        return whole_array(value)
    figure = _figure_of(value)
    if figure is not None and "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close(figure)
    return value


def is_media(value: Any) -> bool:
    """Tell Markdown text, Pillow images, Matplotlib figures and large arrays from metrics."""
    if isinstance(value, np.ndarray):
        return value.size > LONGEST_METRIC or value.squeeze().ndim > 1
    is_image = type(value).__module__.startswith("PIL.")
    return isinstance(value, str) or is_image or _figure_of(value) is not None


def rendered(item: Any) -> Png | Histogram:
    """Return an image, a figure or an array as TensorBoard is to show it."""
    content, figure = io.BytesIO(), _figure_of(item)
    if figure is not None:
        figure.savefig(content, format="png", dpi="figure")
        return Png(content.getvalue(), *map(int, figure.bbox.size))
    if isinstance(item, np.ndarray):
        array = np.asarray(item).squeeze()
        if array.ndim != 2 and array.shape[2:] not in [(3,), (4,)]:
            return _histogram(array.astype(float))
        item = _image(array)
    elif item.mode in ("F", "I"):  # PNG has no such modes.
        item = _image(np.asarray(item))
    elif item.mode not in ("1", "L", "LA", "P", "I;16", "RGB", "RGBA"):
        item = item.convert({"La": "LA", "PA": "RGBA", "RGBa": "RGBA"}.get(item.mode, "RGB"))
    item.save(content, "PNG", compress_level=1)
    return Png(content.getvalue(), *item.size)


def _figure_of(value: Any) -> Any:
    """Return a figure, or that of some axes, or None. Matplotlib is slow to import."""
    if "matplotlib.figure" not in sys.modules:
        return None
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    if isinstance(value, Axes):
        return value.figure.figure  # The first may be a subfigure.
    return value if isinstance(value, Figure) else None


def _image(array: np.ndarray) -> Any:
    """Black is 0 and white is 1, unless some values lie outside. Those not finite are black."""
    from PIL import Image

    if array.dtype == np.uint8:
        return Image.fromarray(array)
    array = array.astype(float)
    is_finite = np.isfinite(array)
    finite, low, high = array[is_finite], 0.0, 1.0
    if ((finite < 0) | (finite > 1)).any():
        low, high = finite.min(), finite.max()
    shades = np.where(is_finite, array - low, 0) / (high - low or 1)
    return Image.fromarray(np.round(255 * shades).astype(np.uint8))


def _histogram(array: np.ndarray) -> Histogram:
    values = array[np.isfinite(array)]
    low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
    bins = np.minimum(BINS * (values - low) / (high - low or 1), BINS - 1).astype(int)
    return Histogram(low, high, values.sum(), values @ values, np.bincount(bins, minlength=BINS))
