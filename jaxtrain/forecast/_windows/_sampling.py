"""Windows as a source of batches for `jt.fit`. The series stay on the device, and are cut there."""

import dataclasses
import math
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.data import Population, Resident, Rng, as_weights, checksum, in_batches
from jaxtrain.forecast._model._batch import Batch, Features
from jaxtrain.forecast._model._config import ForecasterConfig
from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._series._statistics import movement, scales_of
from jaxtrain.forecast._windows import _strata
from jaxtrain.forecast._windows._choosing import ends_of, training_places
from jaxtrain.forecast._windows._cutting import Cutter, features_of
from jaxtrain.forecast._windows._groups import GROUP, members_of_groups
from jaxtrain.zoo import ForecastSpec

_VALIDATION_ROWS, _VALIDATION_SERIES = 128, 1024  # In a batch, at most.
_RECENCY = 3.0  # A series' newest window is e to this power times as likely as its oldest.


class _Data(NamedTuple):
    """What stays on the device. Arrays of points are padded by a window at each end."""

    values: Any
    movement: Any
    features: Features
    starts: Any  # This and the next five have one value a series.
    ends: Any
    limits: Any  # No target is taken from here on.
    zero: Any
    unit: Any
    std: Any
    groups: Any = None  # For a multivariate network: each series' group,
    members: Any = None  # and each group's series.


@dataclasses.dataclass(frozen=True)
class WindowSampler:
    """A set of windows. `places` has each one's origin, as an index into `data.values`."""

    panel: Panel
    spec: ForecastSpec
    data: _Data
    places: np.ndarray

    @classmethod
    def for_training(
        cls, panel: Panel, config: ForecasterConfig, lengths: np.ndarray | None = None
    ) -> Self:
        """Return the windows whose targets lie in the first `lengths[i]` points, or anywhere."""
        spec = config.spec
        lengths = ends_of(panel) if lengths is None else lengths
        places = training_places(panel, spec, lengths) + spec.history
        features = features_of(panel, config)
        padded = jax.tree.map(partial(_padded, spec), features)._replace(static=features.static)
        return cls(panel, spec, _data_of(panel, spec, padded, lengths), places.astype(np.int32))

    def at(self, origins: Origins) -> Self:
        """Return other windows of the same series, whose targets may lie anywhere."""
        data = _data_of(self.panel, self.spec, self.data.features, ends_of(self.panel))
        places = (data.starts[origins.series] + origins.positions).astype(np.int32)
        return dataclasses.replace(self, data=data, places=places)

    def __len__(self) -> int:
        return len(self.places)

    def origins(self) -> Origins:
        series = self._indices(self.places)[:, 0]
        return Origins(series, self.places - self.data.starts[series])

    def sampled(
        self, batch_size: int, steps: int, *, balanced: bool = False, weights: Any = None
    ) -> Resident:
        """Draw each epoch's windows with replacement: all equally often, or else `balanced`.

        `weights(frame)` makes each window that many times as likely.
        """
        settings: dict[str, Any] = {"batch_size": batch_size, "balanced": balanced}
        odds = cache(lambda: self._window_odds() if balanced else None)
        if weights is not None:
            frame = _strata.frame_of(self.panel, self.origins())
            given = as_weights(weights(frame), len(frame), "training windows")
            settings["weights"] = checksum(given)
            odds = (given * (self._window_odds() if balanced else 1)).view
            edges = np.cumsum(odds())

        def plan(rng: Rng) -> tuple[np.ndarray, np.ndarray]:
            rng, shape = rng or np.random.default_rng(0), (steps, batch_size)
            if weights is not None:
                drawn = self.places[edges.searchsorted(edges[-1] * rng.random(shape), "right")]
            elif balanced:
                drawn = self._balanced(rng, shape)
            else:
                drawn = rng.choice(self.places, shape)
            return self._indices(drawn), np.ones(shape, np.float32)

        return self._source(plan, steps, odds, **settings)

    def in_order(self) -> Resident:
        """Give each window once."""
        rows = min(_VALIDATION_ROWS, math.ceil(_VALIDATION_SERIES / self.spec.series))
        steps = math.ceil(len(self) / rows)
        planned = in_batches(self._indices(self.places), math.ceil(len(self) / steps))
        return self._source(lambda _: planned, steps)

    def _balanced(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        """Draw a series whatever its length, and then a window of it, preferring recent ones."""
        firsts, stops, odds = self._series_odds
        series = rng.choice(len(odds), shape, p=odds)
        ages = -np.log1p(rng.random(shape) * np.expm1(-_RECENCY)) / _RECENCY
        return self.places[stops[series] - 1 - (ages * (stops - firsts)[series]).astype(int)]

    @cached_property
    def _series_odds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return where each series' windows start and stop, and its chance in a balanced draw.

        MASE counts all series alike, while wQL counts the large ones more. The odds lie between.
        """
        firsts, stops = np.searchsorted(self.places, [self.data.starts, self.data.ends])
        sizes = self.data.unit.astype(float)
        has_size = (stops > firsts) | (self.data.zero != 0)  # Zeros alone have an arbitrary unit.
        odds = (stops > firsts) * (1 + np.sqrt(sizes / sizes[has_size].mean()))
        return firsts, stops, odds / odds.sum()

    def _window_odds(self) -> np.ndarray:
        """Return each window's chance in a balanced draw."""
        series = self.origins().series
        firsts, stops, odds = (x[series] for x in self._series_odds)
        age, fading = stops - 1 - np.arange(len(stops)), -_RECENCY / (stops - firsts)
        return odds * np.exp(age * fading) * np.expm1(fading) / np.expm1(-_RECENCY)

    def _population(self, odds: np.ndarray | None) -> Population:
        panel, origins, ends = self.panel, self.origins(), self.data.limits - self.data.starts
        return Population(
            indices=self._indices(self.places),
            odds=odds,
            fields=_strata.fields_of(panel, origins, self.spec.season),
            features=lambda rows: _strata.shapes_of(panel, origins.take(rows), ends, self.spec),
            own=partial(_strata.own_labels, panel, origins),
            hint="Any column with one value a series will also do.",
        )

    def _indices(self, places: np.ndarray) -> np.ndarray:
        series = np.searchsorted(self.data.starts, places, side="right") - 1
        return np.stack([series, places], axis=-1, dtype=np.int32, casting="unsafe")

    def _source(self, plan: Any, steps: int, odds: Any = lambda: None, **settings: Any) -> Resident:
        return Resident(
            data=self.data,
            gather=partial(_gather, self.spec),
            plan=plan,
            steps=steps,
            population=cache(lambda: self._population(odds())),
            describe=lambda: {**settings, "windows": len(self), "checksum": checksum(self.data)},
        )


def _padded(spec: ForecastSpec, array: np.ndarray) -> np.ndarray:
    return np.pad(array, [(spec.history, spec.horizon)] + [(0, 0)] * (array.ndim - 1))


def _data_of(panel: Panel, spec: ForecastSpec, features: Features, lengths: np.ndarray) -> _Data:
    """Express each series in the MASE unit of its first `lengths[i]` points."""
    reference, unit, std = scales_of(panel, lengths, spec.season)

    def in_units(values: np.ndarray) -> np.ndarray:
        values /= np.repeat(unit, panel.lengths)
        return _padded(spec, values.astype(np.float32))

    offsets = (panel.offsets + spec.history).astype(np.int32)
    data = _Data(
        values=in_units(panel.values - np.repeat(reference, panel.lengths)),
        movement=in_units(panel.running(movement)),
        features=features,
        starts=offsets[:-1],
        ends=offsets[1:],
        limits=(offsets[:-1] + lengths).astype(np.int32),
        zero=(-reference / unit).astype(np.float32),
        unit=unit.clip(1e-30, 1e30).astype(np.float32),
        std=(std / unit).astype(np.float32),
    )
    if GROUP not in panel.groups:
        return data
    groups = panel.groups[GROUP].values.astype(np.int32)
    return data._replace(groups=groups, members=members_of_groups(panel, spec.series))


def _gather(spec: ForecastSpec, data: _Data, indices: jax.Array) -> Batch:
    series, places = jnp.unstack(indices, axis=-1)
    if data.members is None:
        return _cut(spec, data, series, places)
    # The series of a group are aligned, so one position is the same time in all of them.
    members = data.members[data.groups[series]]
    own = jnp.where(members >= 0, members, series[:, None])
    places = data.starts[own] + (places - data.starts[series])[:, None]
    rows = _cut(spec, data, own.ravel(), places.ravel())
    batch = jax.tree.map(lambda x: x.reshape(*own.shape, *x.shape[1:]), rows)
    is_present = (members >= 0) & ~jnp.isnan(batch.history).all(-1)
    # A history that never moved is forecast as constant, so it has nothing to teach.
    has_moved = is_present & (batch.movement > 0)
    teaches = jnp.where(has_moved.any(1, keepdims=True), has_moved, is_present)
    return batch._replace(
        history=jnp.where(is_present[..., None], batch.history, np.nan),
        future=jnp.where(teaches[..., None], batch.future, np.nan),
    )


def _cut(spec: ForecastSpec, data: _Data, series: jax.Array, places: jax.Array) -> Batch:
    cutter = Cutter(series, places, data.starts[series], data.ends[series])
    values = cutter.steps(
        data.values, -spec.history, spec.history + spec.horizon, np.nan, data.limits[series]
    )
    return Batch(
        history=values[:, : spec.history],
        future=values[:, spec.history :],
        movement=data.movement[places - 1],
        zero=data.zero[series],
        unit=data.unit[series],
        std=data.std[series],
        features=cutter.features(data.features, spec.history, spec.horizon),
    )
