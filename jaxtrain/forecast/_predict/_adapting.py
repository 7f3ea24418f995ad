"""Intervals that follow a model's errors on the steps that have come since it was trained."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxtrain._base import without_warnings
from jaxtrain._run import Learnt
from jaxtrain.forecast._predict._calibration import distances_of, trusted
from jaxtrain.forecast._predict._paths import PATHS
from jaxtrain.forecast._predict._predictors import Predictor
from jaxtrain.forecast._series._learnt import learnt_lengths
from jaxtrain.forecast._series._panel import Origins, Panel, offsets_of, spans
from jaxtrain.forecast._transforms._support import Support

_LEVELS = (0.1, 0.5, 0.9)
_STEPS_AT_ONCE = 1 << 22


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """Calibrates each series' intervals again, on its latest steps before the origin.

    Only steps that follow the learnt ones count, since the errors on those flatter the model. So a
    forecast straight after training is the inner one, and costs no more. Medians never change.

    Attributes:
        horizons: How far back from an origin the errors count.
        support: What a forecast may be.
    """

    inner: Predictor
    learnt: Learnt
    horizons: int
    support: Support

    @property
    def horizon(self) -> int:
        return self.inner.horizon

    @property
    def has_samples(self) -> bool:
        return self.inner.has_samples

    def quantiles(
        self,
        panel: Panel,
        origins: Origins,
        levels: Sequence[float],
        paths: int = PATHS,
        seed: int = 0,
    ) -> np.ndarray:
        if list(levels) == [0.5]:
            return self.inner.quantiles(panel, origins, levels, paths, seed)
        needed = list(levels) if 0.5 in levels else sorted([*levels, 0.5])
        values = self.inner.quantiles(panel, origins, needed, paths, seed)
        self._stretch(values, lambda rows: values[rows, :, needed.index(0.5)], panel, origins)
        return values if 0.5 in levels else values[..., np.searchsorted(needed, levels)]

    def sample(self, panel: Panel, origins: Origins, paths: int, seed: int = 0) -> np.ndarray:
        def medians(rows: np.ndarray) -> np.ndarray:
            enough = max(paths, PATHS)
            with without_warnings():
                return self.inner.quantiles(panel, origins.take(rows), [0.5], enough, seed)[..., 0]

        values = self.inner.sample(panel, origins, paths, seed)
        self._stretch(values, medians, panel, origins)
        return values

    def _stretch(
        self, values: np.ndarray, medians: Callable, panel: Panel, origins: Origins
    ) -> None:
        """Move `values`, shape (windows, horizon, any), in place around `medians(rows)`."""
        learnt = learnt_lengths(self.learnt, panel)
        since = learnt[origins.series]
        rows = np.flatnonzero((since > 0) & (origins.positions > since))
        if not len(rows):
            return
        origins, own, median = origins.take(rows), values[rows], medians(rows)[..., None]
        stretches = self._stretches(panel, origins, learnt)[:, None, None]
        # A forecast of exactly 0 is of no sales, which a narrower interval must still allow.
        moved = np.where(own == 0, 0, median + stretches * (own - median))
        undo = self.support.apply_to_windows(panel, origins, lambda _: np.zeros(0)).undo
        values[rows] = undo(moved)

    def _stretches(self, panel: Panel, origins: Origins, learnt: np.ndarray) -> np.ndarray:
        """Return each window's factor, from the one with which 80% would have been covered.

        Back-to-back forecasts cover each series from its learnt steps on, and windows share them.
        """
        horizon, (series, positions) = self.horizon, origins
        earliest = np.maximum(positions - self.horizons * horizon, learnt[series])
        first = panel.first_origins(Origins(series, earliest))
        first -= (first - learnt) % horizon
        last = first.copy()
        np.maximum.at(last, series, positions)
        counts = -((first - last) // horizon)
        owners = np.repeat(np.arange(len(panel)), counts)
        earlier = Origins(owners, first[owners] + horizon * spans(0 * counts, counts))

        at_once = max(len(series), _STEPS_AT_ONCE // horizon)
        parts = (earlier.take(slice(x, x + at_once)) for x in range(0, len(owners), at_once))
        distances = np.concatenate([self._distances(panel, part) for part in parts])
        starts = (horizon * offsets_of(counts)[:-1] - first)[series] + earliest
        return _stretches_within(distances, starts, positions - earliest, horizon)

    def _distances(self, panel: Panel, origins: Origins) -> np.ndarray:
        """Return `distances_of` what followed these origins, shape (windows * horizon, 2)."""
        with without_warnings():
            quantiles = self.inner.quantiles(panel, origins, _LEVELS)
        ends = np.where(quantiles[..., ::2] == 0, np.nan, quantiles[..., ::2])
        distances = distances_of(panel.ahead(origins, self.horizon), quantiles[..., 1], ends)
        return distances.reshape(-1, 2).astype(np.float32)


def without_adapting(predictor: Predictor) -> Predictor:
    return predictor.inner if isinstance(predictor, Adaptive) else predictor


def _stretches_within(
    distances: np.ndarray, starts: np.ndarray, lengths: np.ndarray, horizon: int
) -> np.ndarray:
    """Return a stretch for each run of `lengths[i]` distances from `starts[i]`."""
    steps, stretches = np.arange(lengths.max()), np.empty(len(starts))
    at_once = _STEPS_AT_ONCE // len(steps) + 1
    for start in range(0, len(starts), at_once):
        rows = slice(start, start + at_once)
        own = distances.take(starts[rows, None] + steps, axis=0, mode="clip")
        own[steps >= lengths[rows, None]] = np.nan
        own = np.sort(own.reshape(len(own), -1))
        counts = (~np.isnan(own)).sum(1)
        found = own[np.arange(len(own)), (_LEVELS[-1] * counts).astype(int)]
        stretches[rows] = trusted(np.where(counts > 0, found, 1), counts / (2 * horizon))
    return stretches
