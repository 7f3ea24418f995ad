"""A set of series on a regular time grid."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain.forecast._series._clock import Clock

BYTES_A_POINT = 64  # With the statistics that training and prediction keep of it.
_POINTS_IN_A_BLOCK = 1 << 18
_DIGITS = 20  # Numbers in ids are padded to this many, to be sorted as text.


@dataclasses.dataclass(frozen=True)
class Covariate:
    """Numbers (float64, NaN if missing), or int32 indices into `categories` (-1 if missing)."""

    values: np.ndarray
    categories: tuple[str, ...] | None = None

    @property
    def is_missing(self) -> np.ndarray:
        return np.isnan(self.values) if self.categories is None else self.values < 0

    def take(self, rows: np.ndarray) -> "Covariate":
        return Covariate(self.values[rows], self.categories)

    def blanked(self, where: np.ndarray) -> "Covariate":
        """Return it with missing values wherever `where` is true."""
        missing = np.nan if self.categories is None else -1
        return Covariate(np.where(where, missing, self.values), self.categories)


class Origins(NamedTuple):
    """Where forecasts start. Each sees the first `positions[i]` points of series `series[i]`.

    Examples:
        >>> origins = jt.forecast.Origins(series=np.array([0, 0, 1]), positions=np.array([8, 9, 9]))
        >>> origins.take(origins.series == 0).positions.tolist()
        [8, 9]
    """

    series: np.ndarray
    positions: np.ndarray

    def take(self, rows: Any) -> "Origins":
        """Return those that an index or a mask selects."""
        return Origins(self.series[rows], self.positions[rows])


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Panel:
    """Series laid end to end. Series `i` is `values[offsets[i] : offsets[i + 1]]`.

    Attributes:
        name: The file, or "the data", for messages.
        ids: Each series' name. It is text whatever the source had, so that it is the same in all.
        has_integer_ids: Whether the source had the ids as whole numbers.
        values: float64, NaN where missing.
        clock: Gives the time of any position of any series.
        known: Covariates that are known in advance. Each is laid out like `values`.
        past: Covariates that are known only once their time has passed.
        static: Covariates with one value a series.
        groups: Columns like those, which only strata and groups of series use.
        schema: The `DataOptions` that were given or worked out, as JSON data.

    Examples:
        >>> panel = jt.forecast.read({"a": [1.0, 2.0, 3.0], "b": [4.0, 6.0]})
        >>> panel.ids, panel.lengths.tolist(), panel.series(1).tolist()
        (('a', 'b'), [3, 2], [4.0, 6.0])
        >>> means = np.array([panel.series(i).mean() for i in range(len(panel))])
        >>> panel.with_values(panel.values - np.repeat(means, panel.lengths)).values.tolist()
        [-1.0, 0.0, 1.0, -1.0, 1.0]
    """

    name: str
    ids: tuple[str, ...]
    has_integer_ids: bool = False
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
        """The number of points of each series."""
        return np.diff(self.offsets)

    @property
    def unique_ids(self) -> pd.Index:
        """The ids for a frame's `unique_id` column: whole numbers where the source had those."""
        if self.has_integer_ids:
            return pd.Index([int(name) for name in self.ids])
        return pd.Index(self.ids)

    def series(self, index: int) -> np.ndarray:
        """Return the values of one series."""
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def points(self) -> Origins:
        """Return the series and the position of each point, as `clock.times` takes them."""
        series = np.repeat(np.arange(len(self)), self.lengths)
        return Origins(series, np.arange(len(series)) - self.offsets[series])

    def with_values(self, values: Any) -> "Panel":
        """Return the same series with other values, laid out like `values`."""
        return dataclasses.replace(self, values=np.asarray(values, float))

    def with_known(self, name: str, values: Any) -> "Panel":
        """Return it with one more known covariate, of numbers that are laid out like `values`."""
        column = Covariate(np.asarray(values, float))
        return dataclasses.replace(self, known=self.known | {name: column})

    def with_past(self, name: str, values: Any) -> "Panel":
        """Like `with_known`, for a covariate that is known only afterwards, as the target is."""
        column = Covariate(np.asarray(values, float))
        return dataclasses.replace(self, past=self.past | {name: column})

    def hidden_from(self, positions: np.ndarray) -> "Panel":
        """Return it without the target and the past covariates, from each series' position on."""
        points = self.points()
        where = points.positions >= positions[points.series]
        past = {name: column.blanked(where) for name, column in self.past.items()}
        return dataclasses.replace(self, values=np.where(where, np.nan, self.values), past=past)

    def observed_lengths(self) -> np.ndarray:
        """Return the length of each series up to its last value."""
        if not (missing := np.isnan(self.values)).any():
            return self.lengths
        seen = np.append(-1, np.flatnonzero(~missing))
        return np.maximum(seen[seen.searchsorted(self.offsets[1:]) - 1] + 1 - self.offsets[:-1], 0)

    def running(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return a value for each point. `function` maps (series, steps) to the same shape."""
        result = np.empty(len(self.values))
        for _, places in blocks(self.offsets[:-1], self.lengths):
            result[places] = function(self.values[places])
        return result

    def before(self, origins: Origins, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return what `running` gives at the last point before each origin, or else NaN."""
        positions = np.minimum(origins.positions, self.lengths[origins.series])
        found = self.running(function)[self.offsets[origins.series] + positions - 1]
        return np.where(positions > 0, found, np.nan)

    def ahead(self, origins: Origins, horizon: int) -> np.ndarray:
        """Return the values from each origin on, shape (origins, horizon). NaN past the end."""
        places = (self.offsets[origins.series] + origins.positions)[:, None] + np.arange(horizon)
        inside = places < self.offsets[origins.series + 1, None]
        return np.where(inside, self.values[places.clip(max=len(self.values) - 1)], np.nan)

    def behind(self, origins: Origins, steps: int) -> np.ndarray:
        """Return the values before each origin, shape (origins, steps). NaN before the start."""
        positions = origins.positions[:, None] - np.arange(steps, 0, -1)
        places = self.offsets[origins.series, None] + np.maximum(positions, 0)
        return np.where(positions >= 0, self.values[places], np.nan)

    def last_values(self, origins: Origins) -> np.ndarray:
        """Return the last value before each origin, or NaN where there is none."""
        return self.before(origins, filled_forward)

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

    def reaching(self, origins: Origins, horizon: int) -> "Panel":
        """Return it with enough missing points added to reach a horizon past each origin."""
        lacking = (origins.positions + horizon - self.lengths[origins.series]).max(initial=0)
        return self.extended(int(lacking)) if lacking else self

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

    def first_origins(self, origins: Origins) -> np.ndarray:
        """Return how many points of each series come before all of its windows: 0 without any."""
        first = np.full(len(self), np.iinfo(int).max)
        np.minimum.at(first, origins.series, origins.positions)
        return np.where(first > self.lengths, 0, first)

    def take(self, series: np.ndarray) -> "Panel":
        """Return these series, in this order. One may come twice."""
        lengths = self.lengths[series]
        return self.rearranged(series, spans(self.offsets[series], lengths), lengths)

    def rearranged(self, series: np.ndarray, points: np.ndarray, lengths: np.ndarray) -> "Panel":
        """Return `series` with other points: indices into `values`, or -1 for a missing one."""
        missing = points < 0

        def laid_out(column: Covariate) -> Covariate:
            taken = column.take(points)
            return taken.blanked(missing) if missing.any() else taken

        return dataclasses.replace(
            self,
            ids=tuple(self.ids[index] for index in series),
            offsets=offsets_of(lengths),
            values=laid_out(Covariate(self.values)).values,
            clock=dataclasses.replace(self.clock, origins=self.clock.origins[series]),
            known={name: laid_out(column) for name, column in self.known.items()},
            past={name: laid_out(column) for name, column in self.past.items()},
            static={name: column.take(series) for name, column in self.static.items()},
            groups={name: column.take(series) for name, column in self.groups.items()},
        )


def sorted_by_id(panel: Panel) -> tuple[Panel, np.ndarray]:
    """Return the series in the order of their ids, with `s9` before `s10`, and their old places.

    Whatever draws or thins out series does so from this order, so that a file's has no say.
    """
    ids = pa.array([name.encode(errors="replace") for name in panel.ids], pa.large_binary())
    padded = pc.replace_substring_regex(ids, r"(\d+)", "0" * _DIGITS + r"\1")
    padded = pc.replace_substring_regex(padded, rf"0*(\d{{{_DIGITS},}})", r"\1")
    table = pa.table({"padded": padded, "id": ids})
    order = pc.sort_indices(table, [("padded", "ascending"), ("id", "ascending")])
    order = order.to_numpy().astype(int)
    if (np.diff(order) > 0).all():
        return panel, order
    return panel.take(order), order


def concatenate(panels: Sequence[Panel]) -> Panel:
    """Return the series of several panels, which have the same step and the same covariates."""
    first = panels[0]
    columns: dict[str, Any] = {}
    for role in ("known", "past", "static", "groups"):
        each = [getattr(panel, role) for panel in panels]
        columns[role] = {name: joined([own[name] for own in each]) for name in each[0]}
    starts = np.concatenate([panel.clock.origins for panel in panels])
    return dataclasses.replace(
        first,
        ids=tuple(name for panel in panels for name in panel.ids),
        has_integer_ids=all(panel.has_integer_ids for panel in panels),
        offsets=offsets_of(np.concatenate([panel.lengths for panel in panels])),
        values=np.concatenate([panel.values for panel in panels]),
        clock=dataclasses.replace(first.clock, origins=starts),
        **columns,
    )


def joined(columns: Sequence[Covariate]) -> Covariate:
    """Return them end to end, with the categories of all."""
    if columns[0].categories is None:
        return Covariate(np.concatenate([column.values for column in columns]))
    codes: dict[str, int] = {}
    parts = []
    for column in columns:
        table = [codes.setdefault(label, len(codes)) for label in column.categories or ()]
        parts.append(np.array([*table, -1], np.int32)[column.values])
    return Covariate(np.concatenate(parts), tuple(codes))


def blocks(starts: np.ndarray, lengths: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield some series of one length, and the places of their points, shape (series, length).

    A block is worked on with array operations, and gives each series just what it would get alone.
    """
    order = np.argsort(lengths, kind="stable")
    sizes, firsts = np.unique(lengths[order], return_index=True)
    for size, same in zip(sizes, np.split(order, firsts[1:]), strict=False):
        rows = _POINTS_IN_A_BLOCK // max(size, 1) + 1
        for series in np.split(same, range(rows, len(same), rows)) if size else ():
            yield series, starts[series, None] + np.arange(size)


def filled_forward(values: np.ndarray) -> np.ndarray:
    """Replace each NaN with the last value before it on axis 1, where there is one."""
    if not (missing := np.isnan(values)).any():
        return values
    steps = np.arange(values.shape[1]).reshape(-1, *[1] * (values.ndim - 2))
    return np.take_along_axis(values, np.maximum.accumulate(~missing * steps, axis=1), axis=1)


def rounded_down(lengths: np.ndarray) -> np.ndarray:
    """Leave out up to a sixteenth of each history, so that nearby windows can share statistics."""
    return lengths - lengths % 2 ** np.maximum(np.frexp(lengths)[1] - 5, 0)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return `arange(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
