"""Windows to predict from. They are cut on the host, and have units of their own."""

import zlib
from collections.abc import Sequence

import jax
import numpy as np

from jaxtrain.forecast._model._batch import Batch
from jaxtrain.forecast._model._config import ForecasterConfig
from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._series._smoothing import reverting_level
from jaxtrain.forecast._series._statistics import movement, seasonal_naive
from jaxtrain.forecast._windows._cutting import Cutter, features_of

SEASONAL_NAIVE, LEVEL = "seasonal naive", "a smoothed level"
FALLBACKS = {SEASONAL_NAIVE: seasonal_naive, LEVEL: reverting_level}


class PredictionWindows:
    """The windows at some origins of a panel, which must reach a horizon past each of them.

    Everything about a window comes from before its origin, even its units: they are the mean change
    so far, counted from the last value.
    """

    def __init__(self, panel: Panel, origins: Origins, config: ForecasterConfig) -> None:
        self.panel, self.origins, self._spec = panel, origins, config.spec
        self._features = features_of(panel, config)
        self._places = panel.offsets[origins.series] + origins.positions
        self._reference = panel.last_values(origins)
        self._largest = panel.before(origins, lambda x: np.fmax.accumulate(abs(x), axis=1))
        self._movement = np.nan_to_num(panel.before(origins, movement))
        # As in training, the only size that a constant has is its own.
        level = np.where(self._largest > 0, self._largest, 1)
        self._unit = np.where(self._movement > 0, self._movement, level)

    def __len__(self) -> int:
        return len(self._places)

    def batch(self, rows: np.ndarray, history: int) -> Batch:
        """Cut a batch whose arrays start with the shape of `rows`. A row of -1 has no values."""
        flat, offsets = rows.ravel(), self.panel.offsets
        series, unit = self.origins.series[flat], self._unit[flat]
        reference = np.nan_to_num(self._reference[flat])
        cutter = Cutter(series, self._places[flat], offsets[series], offsets[series + 1])
        values = cutter.steps(self.panel.values, -history, history, np.nan)
        values[flat < 0] = np.nan
        batch = Batch(
            history=((values - reference[:, None]) / unit[:, None]).astype(np.float32),
            future=None,
            movement=np.ones(len(series), np.float32),
            zero=(-reference / unit).astype(np.float32),
            unit=unit.clip(1e-30, 1e30).astype(np.float32),
            std=None,
            features=cutter.features(self._features, history, self._spec.horizon),
        )
        return jax.tree.map(lambda x: x.reshape(*rows.shape, *x.shape[1:]), batch)

    def seeds(self, seed: int) -> np.ndarray:
        """Return two words for each window, which the other series in the panel don't affect."""
        names = np.array([zlib.crc32(name.encode(errors="replace")) for name in self.panel.ids])
        second = (seed * 1_000_003 + self.origins.positions) % 2**32
        return np.stack([names[self.origins.series], second], axis=1).astype(np.uint32)

    def in_data_units(self, values: np.ndarray) -> np.ndarray:
        """Convert (rows, a, b), in place if it is float64. A history that never moved stays."""
        values = np.asarray(values, float)
        values *= self._movement[:, None, None]
        values += self._reference[:, None, None]
        return values

    def in_window_units(self, values: np.ndarray) -> np.ndarray:
        """Convert (rows, steps). The result is NaN for a history that never moved."""
        unit = np.where(self._movement > 0, self._movement, np.nan)
        return (values - self._reference[:, None]) / unit[:, None]

    def fallback(self, name: str, own: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        """Return one of `FALLBACKS` in window units, or the network's `own` where it has none."""
        spec = self._spec
        values = FALLBACKS[name](self.panel, self.origins, spec.season, spec.horizon, levels)
        values = (values - self._reference[:, None, None]) / self._unit[:, None, None]
        return np.where(np.isnan(values), own, values)

    def share_beyond(self, medians: np.ndarray, factor: float) -> tuple[float, np.ndarray]:
        """Find the forecasts that stray by over `factor` times the largest value of their history.

        `medians` has shape (rows, horizon), in window units. Returns their share, and their rows.
        """
        distances = np.abs(medians).max(1) * self._movement
        moved = self._movement > 0
        rows = np.flatnonzero(moved & ~(distances <= factor * self._largest))
        return len(rows) / max(moved.sum(), 1), rows
