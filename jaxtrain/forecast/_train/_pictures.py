"""Small pictures of forecasts, for TensorBoard. Matplotlib would take longer than an epoch."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxtrain.forecast._series._panel import Origins, Panel

LEVELS = (0.1, 0.5, 0.9)
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 520, 180, 64, 10
_HORIZONS_OF_HISTORY, _LEAST_HISTORY = 3, 24


def pictures(panel: Panel, origins: Origins, quantiles: np.ndarray) -> dict[str, Image.Image]:
    """Return one for each window, by its tag. `quantiles` has shape (windows, horizon, LEVELS)."""
    horizon = quantiles.shape[1]
    histories = panel.behind(origins, max(_HORIZONS_OF_HISTORY * horizon, _LEAST_HISTORY))
    actuals, times = panel.ahead(origins, horizon), panel.clock.times(*origins)
    found = {}
    for row, series in enumerate(origins.series):
        tag = f"forecast/{panel.ids[series]} from {times[row]}".removesuffix(" 00:00:00")
        history = histories[row, -origins.positions[row] :]
        found[tag.encode(errors="replace").decode()] = _draw(history, actuals[row], quantiles[row])
    return found


def _draw(history: np.ndarray, actuals: np.ndarray, quantiles: np.ndarray) -> Image.Image:
    """The scale is the data's alone, so that it is the same in every epoch."""
    values = np.concatenate([history, actuals])
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    spare = 0.2 * (high - low or abs(high) or 1)

    def heights(y: np.ndarray) -> np.ndarray:
        return _HEIGHT * np.clip((high + spare - y) / (high - low + 2 * spare), -1, 2)

    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default()
    places = np.linspace(_LEFT, _WIDTH - _MARGIN, len(values))
    past, ahead = places[: len(history)], places[len(history) :]
    lower, median, upper = heights(quantiles).T
    if np.isfinite([lower, upper]).all():
        outline = [*zip(ahead, lower, strict=True), *zip(ahead[::-1], upper[::-1], strict=True)]
        pen.polygon(outline, fill="lightsteelblue")
    _curve(pen, past, heights(history), "dimgrey")
    _curve(pen, ahead, heights(actuals), "darkorange")
    _curve(pen, ahead, median, "royalblue")
    for value in {low, high}:
        if np.isfinite(value):
            pen.text((4, float(heights(value)) - 6), f"{value:.5g}", "black", font)
    return image


def _curve(pen: ImageDraw.ImageDraw, x: np.ndarray, y: np.ndarray, colour: str) -> None:
    """Leave gaps at missing values, and draw a lone value as a dot."""
    edges = np.flatnonzero(np.diff(np.isfinite(y), prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2):
        points = list(zip(x[start:stop], y[start:stop], strict=True))
        if len(points) == 1:
            pen.circle(points[0], 2, fill=colour)
        else:
            pen.line(points, fill=colour, width=2)
