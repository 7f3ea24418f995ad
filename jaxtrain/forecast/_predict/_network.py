"""The predictor that runs a trained network, or the members of an ensemble."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrain._base import LOG, DivergedError, some
from jaxtrain._model import Model
from jaxtrain._parallel import DeviceChoice
from jaxtrain._train import Forward, members_of
from jaxtrain.forecast._model._config import ForecasterConfig
from jaxtrain.forecast._predict._calibration import Calibration
from jaxtrain.forecast._predict._paths import PATHS, check_paths_fit
from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._windows._buckets import buckets_of
from jaxtrain.forecast._windows._prediction import PredictionWindows

# A forecast is doubtful, or else absurd, at so many times the largest value of its history.
_DOUBTFUL, _ABSURD = 100, 100_000
_ROWS = 256  # For each accelerator, or for all CPU devices together.
_PATHS_PER_ACCELERATOR = 25_600
_PATHS_PER_CPU = 1200  # So that a step's gates stay in a core's cache.


class Member(NamedTuple):
    """One model of an ensemble, or the only one."""

    model: Model
    number: int = 0
    calibration: Calibration | None = None  # Or else the head's own quantiles are used.


class _Programs:
    """The compiled functions of a model, which serve any other with the same layers."""

    def __init__(self, model: Model, devices: DeviceChoice) -> None:
        self._model, self._choice = model, devices
        self.parameters = Forward(model, lambda net, x: net.parameters(x), devices, by_row=True)
        self.devices = self.parameters.devices
        self.rows = _ROWS if self.devices.platform == "cpu" else _ROWS * self.devices.total
        self._samplers: dict[int, Forward] = {}

    def sampler(self, paths: int) -> tuple[Forward, int]:
        """Return the function that draws so many paths, and the rows of its batches."""
        if paths not in self._samplers:
            self._samplers[paths] = Forward(
                self._model, lambda net, x: net.sample(*x, paths), self._choice, by_row=True
            )
        at_once = _PATHS_PER_CPU if self.devices.platform == "cpu" else _PATHS_PER_ACCELERATOR
        return self._samplers[paths], min(max(at_once * self.devices.total // paths, 1), self.rows)


@dataclasses.dataclass(frozen=True)
class NetworkPredictor:
    """Cuts windows, runs each member on them, and returns the mean in the panel's units."""

    config: ForecasterConfig
    members: tuple[Member, ...]
    programs: _Programs

    @classmethod
    def of(
        cls, config: ForecasterConfig, model: Model, devices: DeviceChoice
    ) -> "NetworkPredictor":
        models = members_of(model)
        members = tuple(Member(each, number) for number, each in enumerate(models))
        return cls(config, members, _Programs(models[0], devices))

    def with_members(self, members: Sequence[Member]) -> "NetworkPredictor":
        return dataclasses.replace(self, members=tuple(members))

    def calibrated(self, calibrations: Sequence[Calibration]) -> "NetworkPredictor":
        pairs = zip(self.members, calibrations, strict=True)
        return self.with_members([member._replace(calibration=own) for member, own in pairs])

    @property
    def needs_calibration(self) -> bool:
        """Whether training gives it calibrations."""
        return self.config.head.calibration is not None

    @property
    def horizon(self) -> int:
        return self.config.horizon

    @property
    def has_samples(self) -> bool:
        return self.is_autoregressive

    @property
    def is_autoregressive(self) -> bool:
        return self.members[0].model.module.is_autoregressive

    def quantiles(
        self,
        panel: Panel,
        origins: Origins,
        levels: Sequence[float],
        paths: int = PATHS,
        seed: int = 0,
    ) -> np.ndarray:
        if self.is_autoregressive:
            check_paths_fit(paths, 1, self.horizon)
        windows = PredictionWindows(panel, origins, self.config)
        each = (self.quantiles_of(x, windows, levels, paths, seed) for x in self.members)
        values = functools.reduce(np.add, each)
        values /= len(self.members)
        _check_sound(windows, values[..., np.abs(np.array(levels) - 0.5).argmin()])
        return windows.in_data_units(values)

    def sample(self, panel: Panel, origins: Origins, paths: int, seed: int = 0) -> np.ndarray:
        """The members take turns."""
        windows = PredictionWindows(panel, origins, self.config)
        each = math.ceil(paths / len(self.members))
        drawn = np.stack([self._draws(x, windows, each, seed) for x in self.members], axis=2)
        values = drawn.reshape(len(windows), -1, self.horizon)[:, :paths]
        _check_sound(windows, np.median(values[:, :9], axis=1))
        return windows.in_data_units(values).swapaxes(1, 2)

    def quantiles_of(
        self,
        member: Member,
        windows: PredictionWindows,
        levels: Sequence[float],
        paths: int = PATHS,
        seed: int = 0,
    ) -> np.ndarray:
        """Return one member's, in window units."""
        head, calibration, at = self.config.head, member.calibration, np.array(levels)

        def of_paths(drawn: np.ndarray) -> np.ndarray:
            # Only Hazen's have the mean of the draws. A calibration is fitted to those.
            method: Any = "hazen" if calibration else "linear"
            return np.moveaxis(np.quantile(drawn, levels, axis=1, method=method), 0, -1)

        if self.is_autoregressive:
            return self._draws(member, windows, paths, seed, of_paths)
        if calibration is None:
            return self.parameters_of(member, windows, lambda x: head.quantiles(x, at))
        values = self.parameters_of(member, windows, lambda x: calibration.quantiles(head, x, at))
        if calibration.naive_share:
            other = windows.fallback(calibration.fallback, values, levels)
            values += calibration.naive_share * (other - values)
        return values

    def parameters_of(
        self, member: Member, windows: PredictionWindows, then: Callable = np.asarray
    ) -> np.ndarray:
        """Return the head's parameters, shape (rows, horizon, parameters), in window units.

        `then` is applied to each batch of them, so that they need never all be in memory.
        """

        def finish(parameters: np.ndarray) -> np.ndarray:
            return np.asarray(then(np.asarray(parameters, float)), float)

        forward, rows = self.programs.parameters, self.programs.rows
        return self._in_batches(forward, member, windows, rows, windows.batch, finish)

    def _draws(
        self,
        member: Member,
        windows: PredictionWindows,
        paths: int,
        seed: int,
        then: Callable = np.asarray,
    ) -> np.ndarray:
        """Return calibrated paths, (rows, paths, horizon). `then` is as for `parameters_of`."""
        calibration = member.calibration
        # A stretch is around the median, which a few paths would not give.
        forward, rows = self.programs.sampler(max(paths, PATHS) if calibration else paths)
        seeds = windows.seeds(seed + member.number)

        def cut(indices: np.ndarray, history: int) -> Any:
            return windows.batch(indices, history), seeds[indices]

        def finish(drawn: np.ndarray) -> np.ndarray:
            if calibration is not None:
                drawn = calibration.paths(drawn)
            return then(drawn[:, :paths])

        return self._in_batches(forward, member, windows, rows, cut, finish)

    def _in_batches(
        self,
        forward: Forward,
        member: Member,
        windows: PredictionWindows,
        rows: int,
        cut: Callable[[np.ndarray, int], Any],
        then: Callable[[np.ndarray], np.ndarray],
    ) -> np.ndarray:
        found: Any = None
        for bucket in buckets_of(
            windows.panel, windows.origins, self.config, forward.devices, rows
        ):
            batches = (cut(indices, bucket.history) for indices in bucket.batches)
            results = forward(batches, bucket.rows, member.model)
            for indices, result in zip(bucket.batches, results, strict=True):
                part = then(result[indices >= 0])
                if found is None:
                    found = np.empty((len(windows), *part.shape[1:]), part.dtype)
                found[indices[indices >= 0]] = part
        return found


def _check_sound(windows: PredictionWindows, medians: np.ndarray) -> None:
    """Raise if most forecasts are absurd, and warn of any that are doubtful."""
    panel = windows.panel
    if windows.share_beyond(medians, _ABSURD)[0] > 0.5:
        raise DivergedError(
            f"The forecasts for {panel.name} are not finite, or over {_ABSURD:,} times "
            "its values, so this model diverged in training. Train it with a lower --lr."
        )
    _, rows = windows.share_beyond(medians, _DOUBTFUL)
    if len(rows):
        names = dict.fromkeys(panel.ids[index] for index in windows.origins.series[rows])
        LOG.warning(
            f"Don't trust the forecasts of {some(names)}: they are not finite, or over "
            f"{_DOUBTFUL} times any value that the series has had."
        )
