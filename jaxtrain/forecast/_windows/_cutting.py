"""Cutting windows out of series, on the device for training and on the host for prediction.

A window is a series and an *origin*: the place of its first forecast step in the flat arrays.
Nothing is stored for each window, so memory grows with the data alone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError
from jaxtrain.forecast._features._calendar import calendar_features
from jaxtrain.forecast._features._covariates import encode, encode_as_series
from jaxtrain.forecast._features._profiles import profile_of
from jaxtrain.forecast._model._batch import Features
from jaxtrain.forecast._model._config import ForecasterConfig
from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._series._weeks import FIRST_DAY


def features_of(panel: Panel, config: ForecasterConfig) -> Features:
    if config.calendar and not panel.clock.dated:
        raise InputError(
            f"{panel.name} has no dates, but this model was trained with calendar features. "
            "Give the series with a time column."
        )
    convert = encode_as_series if config.covariates_as_series else encode
    columns = {role: convert(panel, role, each) for role, each in config.encodings.items()}
    profile = profile_of(panel, config.profile) if config.profile else None
    calendar = calendar_features(panel, config.calendar, config.schema.get(FIRST_DAY))
    return Features(calendar, **columns, profile=profile)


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
