"""Reweighters, each of which gives a weight for every row of a frame of samples."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaxtrain._base import InputError, check_number, some


@dataclasses.dataclass(frozen=True)
class Recency:
    """The reweighter `recency`: the weight halves with every `half_life` dates back in time."""

    half_life: float

    def __post_init__(self) -> None:
        check_number("half_life", self.half_life, 0, strict=True)

    def reweight(self, samples: Any) -> Any:
        times = _column(samples, "ds" if "ds" in samples else "date")
        return 0.5 ** ((times.rank(method="dense", ascending=False) - 1) / self.half_life)


@dataclasses.dataclass(frozen=True)
class ByValue:
    """The reweighter `by-value`: a sample has the weight listed for its value of `column`."""

    column: str
    weights: Mapping[str, float]
    default: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.weights, Mapping):
            raise InputError(f"weights must map values to numbers; got {self.weights!r:.60}.")
        for weight in (*self.weights.values(), self.default):
            check_number("A weight", weight, 0)

    def reweight(self, samples: Any) -> Any:
        values, keys = _column(samples, self.column), pd.Index(list(self.weights))
        if values.dtype.kind in "iuf":  # A task's keys are always text.
            keys = pd.to_numeric(keys, errors="coerce")
        else:
            values = values.astype(str)
        found = values.map(dict(zip(keys, self.weights.values(), strict=True))).astype(float)
        if found.isna().all():
            raise InputError(
                f"No sample's {self.column} is among the reweighter's values, so it would change "
                f"nothing. Correct its weights: the samples have {some(values.unique())}."
            )
        return found.fillna(self.default)


def _column(samples: Any, name: str) -> Any:
    if name not in samples:
        raise InputError(f"The reweighter needs {name!r}, but samples have {', '.join(samples)}.")
    return samples[name]
