"""Cutting windows out of series, on the device for training and on the host for prediction.

A window is a series and an *origin*: the place of its first forecast step in the flat arrays.
Nothing is stored for each window, so memory grows with the data alone.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError
from jaxtrain.forecast._calendar import calendar_features
from jaxtrain.forecast._encoding import Columns, encode, keep_raw
from jaxtrain.forecast._panel import Panel, filled_forward
from jaxtrain.forecast._profiles import profile_of
from jaxtrain.forecast._recipe import Recipe


class Features(NamedTuple):
    """All but the target, for every point or for a batch of windows."""

    calendar: Any
    known: Columns
    past: Columns
    static: Columns
    profile: Any = None  # No array where there is none, since stored runs have their checksum.


class Batch(NamedTuple):
    """Windows in units that float32 holds well: a value is `(y - reference) / unit`."""

    history: Any  # (rows, history), NaN where missing.
    future: Any  # (rows, horizon), NaN where missing. None in prediction.
    movement: Any  # (rows,): the mean size of a change, over all of the series before the origin.
    zero: Any  # (rows,): `-reference / unit`.
    unit: Any  # (rows,)
    std: Any  # (rows,): of the series' training values. None in prediction.
    features: Features


def features_of(panel: Panel, recipe: Recipe, *, warn: bool = True) -> Features:
    if recipe.calendar and not panel.clock.dated:
        raise InputError(
            f"{panel.name} has no dates, but this model was trained with calendar features. "
            "Give the series with a time column."
        )
    convert: Any = keep_raw if recipe.is_pretrained else functools.partial(encode, warn=warn)
    columns = {role: convert(panel, role, each) for role, each in recipe.encodings.items()}
    profile = profile_of(panel, recipe.profile) if recipe.profile else None
    return Features(calendar_features(panel, recipe.calendar), **columns, profile=profile)


def movement(values: np.ndarray) -> np.ndarray:
    """Return the mean absolute change up to each step of `values`, shape (series, steps)."""
    changes = np.abs(np.diff(filled_forward(values), prepend=np.nan))
    sums = np.cumsum(np.where(np.isnan(changes), 0, changes), axis=1)
    return sums / np.maximum(np.cumsum(~np.isnan(values), axis=1) - 1, 1)


class Cutter(NamedTuple):
    """Cuts a batch of windows out of flat arrays, which may be NumPy's or JAX's."""

    series: Any  # (rows,)
    origins: Any  # (rows,)
    starts: Any  # (rows,): where each row's series starts.
    ends: Any

    def steps(self, array: Any, first: int, count: int, fill: float = 0, ends: Any = None) -> Any:
        """Return `count` steps from `origin + first`, with `fill` outside the series."""
        xp = np if isinstance(self.origins, np.ndarray) else jnp
        places = self.origins[:, None] + first + np.arange(count, dtype=np.int32)
        ends = self.ends if ends is None else ends
        inside = (places >= self.starts[:, None]) & (places < ends[:, None])
        if xp is np or not array.size:
            cut = array[places.clip(0, len(array) - 1)]
        else:
            # Slices are much quicker than a gather of single points, but need padded arrays.
            cut = jax.vmap(lambda at: jax.lax.dynamic_slice_in_dim(array, at, count))(places[:, 0])
        return xp.where(inside.reshape(inside.shape + (1,) * (cut.ndim - 2)), cut, fill)

    def features(self, features: Features, history: int, horizon: int) -> Features:
        def cut(tree: Any, count: int) -> Any:
            return jax.tree.map(lambda array: self.steps(array, -history, count), tree)

        return Features(
            calendar=cut(features.calendar, history + horizon),
            known=cut(features.known, history + horizon),
            past=cut(features.past, history),
            static=jax.tree.map(lambda array: array[self.series], features.static),
            profile=cut(features.profile, history + horizon),
        )
