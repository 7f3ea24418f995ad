"""The training and validation windows of a panel, as sources for `jt.fit`."""

import dataclasses
import math
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError
from jaxtrain.data import Population, Resident, Rng, as_weights, checksum, in_batches
from jaxtrain.forecast import _strata
from jaxtrain.forecast._metrics import seasonal_errors
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._panel import Origins, Panel, blocks
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.forecast._windows import Batch, Cutter, Features, features_of, movement
from jaxtrain.zoo import ForecastSpec

_HORIZONS_TO_VALIDATE_ON = 200
VALIDATION_WINDOWS = 2048
_VALIDATION_BATCH = 128
_RECENCY = 3.0  # A series' newest window is e to this power times as likely as its oldest.
# A series that repeats almost exactly has a tiny MASE unit, and would drown out the others.
_SMALLEST_UNIT = 0.03


def training_lengths(panel: Panel, horizon: int, validation: int | None) -> np.ndarray:
    """Return how much of each series comes before its validation steps.

    Those are its last horizon, or more of a long series, most of all where there are few. Missing
    values at the very end don't count, and a short series keeps half for training.
    """
    lengths = panel.observed_lengths()
    if lengths.max() < max(horizon + 2, 4):
        longest = int(lengths.argmax())
        raise InputError(
            f"{panel.name}: no series is long enough for a horizon of {horizon}. The longest, "
            f"{panel.ids[longest]!r}, has {lengths[longest]} points, and training needs "
            f"{max(horizon + 2, 4)}. Shorten --horizon, or give longer series."
        )
    to_be_reliable = np.minimum(horizon * _HORIZONS_TO_VALIDATE_ON // len(panel), lengths // 5)
    to_be_varied = np.clip(lengths // 7, horizon, 4 * horizon)
    held_out = validation or np.maximum(to_be_reliable, to_be_varied)
    return lengths - np.minimum(held_out, lengths // 2)


class _Data(NamedTuple):
    """What stays on the device. Arrays of points are padded by a window at each end."""

    values: Any
    movement: Any
    features: Features
    starts: Any  # This and the rest have one value a series.
    ends: Any
    limits: Any  # No target is taken from here on.
    zero: Any
    unit: Any
    std: Any


class Windows:
    """A panel in the form that the step reads. `lengths` is the training part of each series."""

    def __init__(self, panel: Panel, recipe: Recipe, lengths: np.ndarray) -> None:
        self._panel, self._spec, self._lengths = panel, recipe.spec, lengths
        features = features_of(panel, recipe, warn=False)
        self._features = jax.tree.map(self._padded, features)._replace(static=features.static)

    def _padded(self, array: np.ndarray) -> np.ndarray:
        return np.pad(
            array, [(self._spec.history, self._spec.horizon)] + [(0, 0)] * (array.ndim - 1)
        )

    def _data(self, limits: np.ndarray) -> _Data:
        """Express each series in the MASE unit of its first `limits[i]` points."""
        panel = self._panel
        reference, unit, std = sizes_of(panel, limits, self._spec.season)

        def in_units(values: np.ndarray) -> np.ndarray:
            values /= np.repeat(unit, panel.lengths)
            return self._padded(values.astype(np.float32))

        offsets = (panel.offsets + self._spec.history).astype(np.int32)
        return _Data(
            values=in_units(panel.values - np.repeat(reference, panel.lengths)),
            movement=in_units(panel.running(movement)),
            features=self._features,
            starts=offsets[:-1],
            ends=offsets[1:],
            limits=(offsets[:-1] + limits).astype(np.int32),
            zero=(-reference / unit).astype(np.float32),
            unit=unit.clip(1e-30, 1e30).astype(np.float32),
            std=(std / unit).astype(np.float32),
        )

    def training(self, *, whole: bool = False) -> "Pool":
        """Return the windows whose targets lie before the validation steps, or else anywhere."""
        lengths = self._panel.observed_lengths() if whole else self._lengths
        # A forecast from the first few points of a long series is unlike any that will be wanted.
        first = np.maximum(np.minimum(lengths // 4, self._spec.context // 2), 1)
        pool = self._pool(first, lengths, lengths)
        if not len(pool.origins):
            raise InputError(
                f"{self._panel.name}: no series has two values to train on before its validation "
                "steps. Give longer series, or shorten --horizon or --validation."
            )
        return pool

    def validation(self, most: int = VALIDATION_WINDOWS, *, limit: float = math.inf) -> "Pool":
        """Return windows that start in the validation steps: about `most`, and of every series.

        If that makes more than `limit`, only some series have one.
        """
        lengths = self._panel.observed_lengths()
        last = np.maximum(lengths - self._spec.horizon, self._lengths)
        pool = self._pool(self._lengths, np.minimum(last + 1, lengths), lengths)
        if not len(pool.origins):
            raise InputError(
                f"{self._panel.name}: the ends of the series have too few values to validate on. "
                "Give longer series, or a longer --context or --validation."
            )
        if len(pool.origins) <= most:
            return pool
        firsts, stops = np.searchsorted(pool.origins, [pool.data.starts, pool.data.ends])
        sizes = stops - firsts
        counts = np.round(sizes * most / len(pool.origins)).astype(int).clip(1, sizes)
        series = np.repeat(np.arange(len(sizes)), counts)
        # Steps of the golden ratio are evenly spread, and never fall in line with a season.
        shares = np.arange(len(series)) * 0.6180339887498949 % 1
        chosen = np.unique(firsts[series] + (shares * sizes[series]).astype(int))
        if len(chosen) > limit:
            chosen = np.sort(np.random.default_rng(0).choice(chosen, int(limit), replace=False))
        return dataclasses.replace(pool, origins=pool.origins[chosen])

    def _pool(self, first: np.ndarray, stop: np.ndarray, limits: np.ndarray) -> "Pool":
        """Keep the origins in [first, stop) that have a value behind them and a target ahead."""
        data, spec = self._data(limits), self._spec
        kept = np.zeros(len(data.values), bool)
        for series, places in blocks(data.starts, limits):
            steps = np.arange(places.shape[1])
            seen = np.pad(np.cumsum(~np.isnan(data.values[places]), axis=1), [(0, 0), (1, 0)])
            behind = seen[:, :-1] > seen[:, np.maximum(steps - spec.history, 0)]
            ahead = seen[:, np.minimum(steps + spec.horizon, len(steps))] > seen[:, :-1]
            inside = (first[series, None] <= steps) & (steps < stop[series, None])
            kept[places] = behind & ahead & inside
        origins = np.flatnonzero(kept).astype(np.int32)
        # A history that never moved is forecast as constant, so it has nothing to teach.
        moved = data.movement[origins - 1] > 0
        return Pool(self._panel, data, spec, origins[moved] if moved.any() else origins)


@dataclasses.dataclass(frozen=True)
class Pool:
    """A set of windows."""

    panel: Panel
    data: _Data
    spec: ForecastSpec
    origins: np.ndarray

    def places(self) -> Origins:
        """Return each window's series, and the position of its origin within that series."""
        series = self._indices(self.origins)[:, 0]
        return Origins(series, self.origins - self.data.starts[series])

    def sampled(
        self, batch_size: int, steps: int, *, balanced: bool = False, weights: Any = None
    ) -> Resident:
        """Draw each epoch's windows with replacement: all equally often, or else `balanced`.

        `weights(frame)` makes each window that many times as likely.
        """
        settings: dict[str, Any] = {"batch_size": batch_size, "balanced": balanced}
        odds = cache(lambda: self._window_odds() if balanced else None)
        if weights is not None:
            frame = _strata.frame_of(self.panel, self.places())
            given = as_weights(weights(frame), len(frame), "training windows")
            settings["weights"] = checksum(given)
            odds = (given * (self._window_odds() if balanced else 1)).view
            edges = np.cumsum(odds())

        def plan(rng: Rng) -> tuple[np.ndarray, np.ndarray]:
            rng, shape = rng or np.random.default_rng(0), (steps, batch_size)
            if weights is not None:
                drawn = self.origins[edges.searchsorted(edges[-1] * rng.random(shape), "right")]
            else:
                drawn = self._balanced(rng, shape) if balanced else rng.choice(self.origins, shape)
            return self._indices(drawn), np.ones(shape, np.float32)

        return self._source(plan, steps, odds, **settings)

    def _balanced(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        """Draw a series whatever its length, and then a window of it, preferring recent ones."""
        firsts, stops, odds = self._series_odds
        series = rng.choice(len(odds), shape, p=odds)
        ages = -np.log1p(rng.random(shape) * np.expm1(-_RECENCY)) / _RECENCY
        return self.origins[stops[series] - 1 - (ages * (stops - firsts)[series]).astype(int)]

    @cached_property
    def _series_odds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return where each series' windows start and stop, and its chance in a balanced draw.

        MASE counts all series alike, while wQL counts the large ones more. The odds lie between.
        """
        firsts, stops = np.searchsorted(self.origins, [self.data.starts, self.data.ends])
        sizes = self.data.unit.astype(float)
        odds = (stops > firsts) * (1 + np.sqrt(sizes / sizes.mean()))
        return firsts, stops, odds / odds.sum()

    def _window_odds(self) -> np.ndarray:
        """Return each window's chance in a balanced draw."""
        firsts, stops, odds = (x[self.places().series] for x in self._series_odds)
        age, fading = stops - 1 - np.arange(len(stops)), -_RECENCY / (stops - firsts)
        return odds * np.exp(age * fading) * np.expm1(fading) / np.expm1(-_RECENCY)

    def _population(self, odds: np.ndarray | None) -> Population:
        panel, places, ends = self.panel, self.places(), self.data.limits - self.data.starts
        return Population(
            indices=self._indices(self.origins),
            odds=odds,
            fields=_strata.fields_of(panel, places, self.spec.season),
            features=lambda rows: _strata.shapes_of(
                panel, Origins(*(x[rows] for x in places)), ends, self.spec
            ),
            own=partial(_strata.own_labels, panel, places),
            hint="Any column with one value a series will also do.",
        )

    def in_order(self) -> Resident:
        steps = -(-len(self.origins) // _VALIDATION_BATCH)
        planned = in_batches(self._indices(self.origins), -(-len(self.origins) // steps))
        return self._source(lambda _: planned, steps)

    def _indices(self, origins: np.ndarray) -> np.ndarray:
        series = np.searchsorted(self.data.starts, origins, side="right") - 1
        return np.stack([series, origins], axis=-1, dtype=np.int32, casting="unsafe")

    def _source(self, plan: Any, steps: int, odds: Any = lambda: None, **settings: Any) -> Resident:
        return Resident(
            data=self.data,
            gather=partial(_gather, self.spec),
            plan=plan,
            steps=steps,
            population=cache(lambda: self._population(odds())),
            describe=lambda: {
                **settings,
                "windows": len(self.origins),
                "checksum": checksum(self.data),
            },
        )


def batches_of(pool: Pool, options: ForecastOptions, weights: Any) -> Resident:
    assert options.batch_size is not None and options.steps_per_epoch is not None
    balanced = options.sampling == "balanced"
    return pool.sampled(
        options.batch_size, options.steps_per_epoch, balanced=balanced, weights=weights
    )


def _gather(spec: ForecastSpec, data: _Data, indices: jax.Array) -> Batch:
    series, origins = jnp.unstack(indices, axis=-1)
    cutter = Cutter(series, origins, data.starts[series], data.ends[series])
    values = cutter.steps(
        data.values, -spec.history, spec.history + spec.horizon, np.nan, data.limits[series]
    )
    return Batch(
        history=values[:, : spec.history],
        future=values[:, spec.history :],
        movement=data.movement[origins - 1],
        zero=data.zero[series],
        unit=data.unit[series],
        std=data.std[series],
        features=cutter.features(data.features, spec.history, spec.horizon),
    )


def sizes_of(panel: Panel, limits: np.ndarray, season: int) -> np.ndarray:
    """Return the reference, unit and standard deviation of the first `limits[i]` points."""
    last, error, std = np.zeros((3, len(panel)))
    for series, places in blocks(panel.offsets[:-1], limits):
        values = panel.values[places]
        error[series] = seasonal_errors(values, season)[:, -1]
        is_seen = ~np.isnan(values)
        seen, counts = values[is_seen], is_seen.sum(1)
        for rows, own in blocks(np.cumsum(counts) - counts, counts):
            block = seen[own]
            last[series[rows]] = block[:, -1]
            std[series[rows]] = np.where(np.ptp(block, axis=1) > 0, block.std(1), 0)
    level = np.where(last != 0, np.abs(last), 1)  # The only size that a constant series has.
    unit = np.where(error > 0, np.maximum(error, _SMALLEST_UNIT * std), std)
    return np.array([last, np.where(std > 0, unit, level), np.where(std > 0, std, level)])
