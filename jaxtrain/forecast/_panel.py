"""A set of series on a regular time grid."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.forecast._clock import Clock


@dataclasses.dataclass(frozen=True)
class Covariate:
    """Numbers (float64, NaN if missing), or int32 indices into `categories` (-1 if missing)."""

    values: np.ndarray
    categories: tuple[str, ...] | None = None

    def take(self, rows: np.ndarray) -> "Covariate":
        return Covariate(self.values[rows], self.categories)


class Origins(NamedTuple):
    """Forecasts to make. Each sees the first `positions[i]` points of series `series[i]`."""

    series: np.ndarray
    positions: np.ndarray

    def by_series(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each series that has origins, with their indices."""
        order = np.argsort(self.series, kind="stable")
        series, firsts = np.unique(self.series[order], return_index=True)
        return zip(series, np.split(order, firsts[1:]), strict=False)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Panel:
    """Series laid end to end. Series `i` is `values[offsets[i] : offsets[i + 1]]`.

    Attributes:
        name: The file, or "the data", for messages.
        values: float64, NaN where missing.
        clock: Gives the time of any position of any series.
        known: Covariates that are known in advance, laid out like `values`.
        past: Covariates that are known only once their time has passed.
        static: Covariates with one value a series.
        groups: Columns like those, which only strata use.
        schema: The `DataOptions` that were given or worked out, as JSON data.
    """

    name: str
    ids: tuple[str, ...]
    offsets: np.ndarray
    values: np.ndarray
    clock: Clock
    known: dict[str, Covariate] = dataclasses.field(default_factory=dict)
    past: dict[str, Covariate] = dataclasses.field(default_factory=dict)
    static: dict[str, Covariate] = dataclasses.field(default_factory=dict)
    groups: dict[str, Covariate] = dataclasses.field(default_factory=dict)
    schema: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def series(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def observed_lengths(self) -> np.ndarray:
        """Return the length of each series up to its last value."""
        ends = [
            np.flatnonzero(~np.isnan(self.series(index)))[-1:] + 1 for index in range(len(self))
        ]
        return np.array([end.sum() for end in ends])

    def ahead(self, origins: Origins, horizon: int) -> np.ndarray:
        """Return the values from each origin on, shape (origins, horizon). NaN past the end."""
        places = (self.offsets[origins.series] + origins.positions)[:, None] + np.arange(horizon)
        inside = places < self.offsets[origins.series + 1, None]
        return np.where(inside, self.values[places.clip(max=len(self.values) - 1)], np.nan)

    def last_and_lowest(self, origins: Origins) -> tuple[np.ndarray, np.ndarray]:
        """Return the last and the lowest value before each origin, or NaN where there is none."""
        last, lowest = np.full((2, len(origins.series)), np.nan)
        for index, rows in origins.by_series():
            values = self.series(index)
            places = np.flatnonzero(~np.isnan(values))
            seen = np.concatenate([[np.nan], values[places]])
            counts = np.searchsorted(places, origins.positions[rows])
            last[rows], lowest[rows] = seen[counts], np.fmin.accumulate(seen)[counts]
        return last, lowest

    def extended(self, steps: int, following: "Panel | None" = None) -> "Panel":
        """Add `steps` points to each series: those of `following`, or else missing ones."""
        offsets = offsets_of(self.lengths + steps)
        counts = np.minimum(following.lengths, steps) if following else np.zeros(len(self), int)
        old, new = spans(offsets[:-1], self.lengths), spans(offsets[1:] - steps, counts)
        taken = spans(following.offsets[:-1], counts) if following else new

        def join(first: Covariate, second: Covariate | None) -> Covariate:
            values = np.full(offsets[-1], np.nan if first.categories is None else -1)
            values[old] = first.values
            if second is None:
                return Covariate(values, first.categories)
            if first.categories is None or second.categories is None:
                values[new] = second.values[taken]
                return Covariate(values)
            codes = {label: code for code, label in enumerate(first.categories)}
            table = [codes.setdefault(label, len(codes)) for label in second.categories]
            values[new] = np.array([*table, -1])[second.values[taken]]
            return Covariate(values, tuple(codes))

        more = following.known if following else {}
        target = Covariate(following.values) if following else None
        return dataclasses.replace(
            self,
            offsets=offsets,
            values=join(Covariate(self.values), target).values,
            known={name: join(column, more.get(name)) for name, column in self.known.items()},
            past={name: join(column, None) for name, column in self.past.items()},
        )

    def head(self, lengths: np.ndarray, skip: Any = 0) -> "Panel":
        """Return the first `lengths[i]` points of each series, without the first `skip[i]`."""
        lengths = np.maximum(lengths - skip, 0)
        rows = spans(self.offsets[:-1] + skip, lengths)
        return dataclasses.replace(
            self,
            clock=self.clock.advanced(skip),
            offsets=offsets_of(lengths),
            values=self.values[rows],
            known={name: column.take(rows) for name, column in self.known.items()},
            past={name: column.take(rows) for name, column in self.past.items()},
        )


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return `arange(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
