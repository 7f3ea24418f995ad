"""The covariates of windows that all come from one data set in memory."""

import dataclasses
from typing import Any, Self

import numpy as np

from jaxtrain._base import InputError
from jaxtrain.forecast._features._covariates import (
    Columns,
    Encoding,
    count_numbers,
    embedding_shapes,
    encode,
    learn_encodings,
)
from jaxtrain.forecast._model._batch import Features
from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._windows._cutting import Cutter
from jaxtrain.zoo import Window

_MOST_CATEGORIES = 1000


@dataclasses.dataclass(frozen=True)
class Covariates:
    """Numbers are as the forecaster gives them. A category is one-hot, since nothing is learnt."""

    offsets: np.ndarray
    encodings: dict[str, Encoding]
    features: Features

    @classmethod
    def of(cls, panel: Panel, validation: int | None) -> Self:
        lengths = np.maximum(panel.observed_lengths() - (validation or 0), 0)
        encodings = learn_encodings(panel, lengths)
        for name, how in (pair for each in encodings.values() for pair in each.items()):
            if len(how.get("categories", ())) > _MOST_CATEGORIES:
                raise InputError(
                    f"{panel.name}: {name!r} has {len(how['categories']):,} categories, which is "
                    "too many for a column each. Leave it out, or use jt.forecast.train, which "
                    "embeds them."
                )
        columns = {role: encode(panel, role, each) for role, each in encodings.items()}
        return cls(panel.offsets, encodings, Features(None, **columns))

    @property
    def widths(self) -> dict[str, int]:
        return {
            role: count_numbers(each) + sum(count for count, _ in embedding_shapes(each))
            for role, each in self.encodings.items()
        }

    def added_to(self, window: Window, origins: np.ndarray) -> Window:
        """`origins` are the places of the windows' first forecast steps among the points."""
        series = self.offsets.searchsorted(origins, "right") - 1
        cutter = Cutter(series, origins, self.offsets[series], self.offsets[series + 1])
        history = window.target.shape[1]
        cut = cutter.features(self.features, history, window.known.shape[1] - history)
        fields = {role: _one_hot(getattr(cut, role), x) for role, x in self.encodings.items()}
        return window._replace(**fields)


def _one_hot(columns: Columns, encoding: Encoding) -> Any:
    flags = [
        columns.codes[..., index, None] == np.arange(1, count + 1)
        for index, (count, _) in enumerate(embedding_shapes(encoding))
    ]
    return np.concatenate([columns.numbers, *flags], axis=-1, dtype=np.float32)
