"""Running a trained network from any origins, in the data's own units."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxtrain._base import LOG, DivergedError, some
from jaxtrain._model import Model
from jaxtrain._parallel import DeviceChoice
from jaxtrain._train import Forward, members_of
from jaxtrain.forecast._buckets import buckets_of
from jaxtrain.forecast._calibration import Calibration
from jaxtrain.forecast._heads import NegativeBinomial
from jaxtrain.forecast._metrics import seasonal_naive
from jaxtrain.forecast._panel import Origins, Panel
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.forecast._windows import Batch, Cutter, features_of, movement

PATHS, MOST_PATHS = 100, 1_000_000
# A forecast is doubtful, or else absurd, at so many times the largest value of its history.
_DOUBTFUL, _ABSURD = 100, 100_000
_ROWS = 256  # For each accelerator, or for all CPU devices together.
_PATHS_PER_ACCELERATOR = 25_600
_PATHS_PER_CPU = 1200  # So that a step's gates stay in a core's cache.


class Cases:
    """The windows at some origins of a panel, which must reach a horizon past each of them.

    Everything about a window comes from values before its origin.
    """

    def __init__(self, panel: Panel, origins: Origins, recipe: Recipe, warn: bool = True) -> None:
        self.panel, self.origins, self._recipe = panel, origins, recipe
        self._features = features_of(panel, recipe, warn=warn)
        self._places = panel.offsets[origins.series] + origins.positions
        self.reference = panel.last_values(origins)
        lowest = panel.before(origins, lambda values: np.fmin.accumulate(values, axis=1))
        self._largest = panel.before(
            origins, lambda values: np.fmax.accumulate(abs(values), axis=1)
        )
        self._movement = np.nan_to_num(panel.before(origins, movement))
        self._unit = np.where(self._movement > 0, self._movement, 1)
        self.floor = np.where((lowest >= 0) & recipe.non_negative, 0, -np.inf)
        self._nearly_zero = np.zeros(len(lowest))
        if recipe.exact_zeros and (has_zeros := (lowest == 0) & recipe.non_negative).any():
            least = np.nan_to_num(panel.before(origins, _least_positive))
            self._nearly_zero = has_zeros * least / 2

    def __len__(self) -> int:
        return len(self._places)

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield self.batch(slice(start, start + size), self._recipe.spec.history)

    def batch(self, rows: Any, history: int) -> Batch:
        """Cut the windows that `rows` selects, each with `history` steps before its origin."""
        series, unit, offsets = self.origins.series[rows], self._unit[rows], self.panel.offsets
        reference = np.nan_to_num(self.reference[rows])
        cutter = Cutter(series, self._places[rows], offsets[series], offsets[series + 1])
        values = cutter.steps(self.panel.values, -history, history, np.nan)
        return Batch(
            history=((values - reference[:, None]) / unit[:, None]).astype(np.float32),
            future=None,
            movement=np.ones(len(series), np.float32),
            zero=(-reference / unit).astype(np.float32),
            unit=unit.clip(1e-30, 1e30).astype(np.float32),
            std=None,
            features=cutter.features(self._features, history, self._recipe.horizon),
        )

    def seeds(self, seed: int) -> np.ndarray:
        """Return two words for each window, which the other series in the panel don't affect."""
        names = np.array([zlib.crc32(name.encode(errors="replace")) for name in self.panel.ids])
        second = (seed * 1_000_003 + self.origins.positions) % 2**32
        return np.stack([names[self.origins.series], second], axis=1).astype(np.uint32)

    def in_data_units(self, values: np.ndarray) -> np.ndarray:
        """Convert (rows, a, b), in place if it is float64. A history that never moved stays."""
        values = np.asarray(values, float)
        values *= self._movement[:, None, None]
        values += self.reference[:, None, None]
        if isinstance(self._recipe.output_head, NegativeBinomial):
            np.round(values, out=values)
        np.maximum(values, self.floor[:, None, None], out=values)
        if self._nearly_zero.any():
            values[np.abs(values) < self._nearly_zero[:, None, None]] = 0
        values += 0.0  # No negative zeros.
        return values

    def seasonal_naive(self, levels: Sequence[float]) -> np.ndarray:
        """Return shape (rows, horizon, levels), in window units."""
        spec = self._recipe.spec
        values = seasonal_naive(self.panel, self.origins, spec.season, spec.horizon, levels)
        return (values - self.reference[:, None, None]) / self._unit[:, None, None]

    def share_beyond(self, medians: np.ndarray, factor: float) -> tuple[float, np.ndarray]:
        """Find the forecasts that stray by over `factor` times the largest value of their history.

        `medians` has shape (rows, horizon), in window units. Returns their share, and their rows.
        """
        reach = np.abs(medians).max(1) * self._movement
        moved = self._movement > 0
        rows = np.flatnonzero(moved & ~(reach <= factor * self._largest))
        return len(rows) / max(moved.sum(), 1), rows

    def check_sound(self, medians: np.ndarray) -> None:
        """Raise if most forecasts are absurd, and warn of any that are doubtful."""
        if self.share_beyond(medians, _ABSURD)[0] > 0.5:
            raise DivergedError(
                f"The forecasts for {self.panel.name} are not finite, or over {_ABSURD:,} times "
                "its values, so this model diverged in training. Train it with a lower --lr."
            )
        if len(rows := self.share_beyond(medians, _DOUBTFUL)[1]):
            names = [self.panel.ids[index] for index in np.unique(self.origins.series[rows])]
            LOG.warning(
                f"Don't trust the forecasts of {some(names)}: they are not finite, or over "
                f"{_DOUBTFUL} times any value that the series has had."
            )

    def in_window_units(self, values: np.ndarray) -> np.ndarray:
        """Convert (rows, steps). The result is NaN for a history that never moved."""
        movement = np.where(self._movement > 0, self._movement, np.nan)
        return (values - self.reference[:, None]) / movement[:, None]


def _least_positive(values: np.ndarray) -> np.ndarray:
    return np.fmin.accumulate(np.where(values > 0, values, np.nan), axis=1)


def _in_groups(cases: Cases, rows: np.ndarray, history: int) -> Batch:
    """Cut a batch whose arrays start with the shape of `rows`. A row of -1 has no values."""
    batch = cases.batch(rows.ravel(), history)
    batch.history[rows.ravel() < 0] = np.nan
    return jax.tree.map(lambda x: x.reshape(*rows.shape, *x.shape[1:]), batch)


class Predictor:
    """Keeps the compiled programs of one model, or of an ensemble's members.

    Attributes:
        calibrations: One for each member, or None where its head's own bands are used.
        trusted: The members that forecasts are made from.
    """

    def __init__(self, model: Model, recipe: Recipe, devices: DeviceChoice = None) -> None:
        self.models, self._head, self._devices = members_of(model), recipe.output_head, devices
        self._recipe = recipe
        self._parameters = Forward(
            self.models[0], lambda net, x: net.parameters(x), devices, by_row=True
        )
        chosen = self._parameters.devices
        self._rows = _ROWS if chosen.platform == "cpu" else _ROWS * len(chosen)
        self._samplers: dict[int, Forward] = {}
        self.calibrations: list[Calibration | None] = [None] * len(self.models)
        self.trusted = list(range(len(self.models)))

    def parameters(self, cases: Cases, model: Model, then: Callable = np.asarray) -> np.ndarray:
        """Return the head's parameters, shape (rows, horizon, parameters), in window units.

        `then` is applied to each batch of them, so that they need never all be in memory.
        """
        if self._recipe.is_pretrained:
            return self._bucket_by_bucket(cases, model, then)
        parts = self._parameters(cases.batches(self._rows), self._rows, model)
        return np.concatenate([then(np.asarray(part, float)) for part in parts])

    def _bucket_by_bucket(self, cases: Cases, model: Model, then: Callable) -> np.ndarray:
        found, order = [], []
        for bucket in buckets_of(
            cases.panel, cases.origins, self._recipe, self._parameters.devices
        ):
            batches = (_in_groups(cases, rows, bucket.history) for rows in bucket.batches)
            parts = self._parameters(batches, len(bucket.batches[0]), model)
            for rows, part in zip(bucket.batches, parts, strict=True):
                found.append(then(np.asarray(part[rows >= 0], float)))
                order.append(rows[rows >= 0])
        return np.concatenate(found)[np.argsort(np.concatenate(order))]

    def quantiles(
        self, cases: Cases, levels: Sequence[float], paths: int = PATHS, seed: int = 0
    ) -> np.ndarray:
        """Return the members' mean, shape (rows, horizon, levels)."""
        each = (
            self.quantiles_of(self.models[i], self.calibrations[i], cases, levels, paths, seed + i)
            for i in self.trusted
        )
        values = functools.reduce(np.add, each)
        values /= len(self.trusted)
        cases.check_sound(values[..., list(levels).index(0.5)])
        return cases.in_data_units(values)

    def quantiles_of(
        self,
        model: Model,
        calibration: Calibration | None,
        cases: Cases,
        levels: Sequence[float],
        paths: int = PATHS,
        seed: int = 0,
    ) -> np.ndarray:
        """Return one member's, in window units. `paths` is for autoregressive networks."""
        if model.module.is_autoregressive:
            drawn = self._draws(model, cases, paths, seed)
            return np.concatenate([np.moveaxis(np.quantile(x, levels, 1), 0, -1) for x in drawn])
        source: Any = calibration or self._head
        values = self.parameters(cases, model, lambda part: source.quantiles(part, levels))
        if calibration is not None and (share := calibration.naive_share):
            values += share * (cases.seasonal_naive(levels) - values)
        return values

    def samples(self, cases: Cases, paths: int, seed: int) -> np.ndarray:
        """Return shape (rows, paths, horizon). The members take turns."""
        each = -(-paths // len(self.trusted))
        drawn = [list(self._draws(self.models[i], cases, each, seed + i)) for i in self.trusted]
        mixed = np.stack([np.concatenate(parts) for parts in drawn], axis=2)
        values = mixed.reshape(len(cases), -1, mixed.shape[-1])[:, :paths]
        cases.check_sound(np.median(values[:, :9], axis=1))
        return cases.in_data_units(values)

    def _draws(self, model: Model, cases: Cases, paths: int, seed: int) -> Iterator[np.ndarray]:
        if paths not in self._samplers:
            self._samplers[paths] = Forward(
                self.models[0],
                lambda net, batch: net.sample(*batch, paths),
                self._devices,
                by_row=True,
            )
        devices = self._samplers[paths].devices
        at_once = _PATHS_PER_CPU if devices.platform == "cpu" else _PATHS_PER_ACCELERATOR
        size = min(max(at_once * len(devices) // paths, 1), self._rows)
        seeds = np.split(cases.seeds(seed), range(size, len(cases), size))
        return self._samplers[paths](zip(cases.batches(size), seeds, strict=True), size, model)
