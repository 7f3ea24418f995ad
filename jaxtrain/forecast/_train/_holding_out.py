"""Settling which steps validate: the user's own data, or else the end of each series or group."""

import dataclasses

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, check_memory, some
from jaxtrain._run import Learnt
from jaxtrain.forecast._io._absent import with_zeros
from jaxtrain.forecast._io._options import COVARIATE_ROLES
from jaxtrain.forecast._series._learnt import past_trained_steps
from jaxtrain.forecast._series._panel import (
    BYTES_A_POINT,
    Covariate,
    Panel,
    concatenate,
    offsets_of,
    spans,
)
from jaxtrain.forecast._train._options import ForecastOptions
from jaxtrain.forecast._windows._choosing import training_lengths
from jaxtrain.forecast._windows._groups import aligned, group_labels, group_maximum

_VALUES_TO_RECOGNISE = 16


def lengths_to_train_on(
    clean: Panel, raw: Panel, options: ForecastOptions, learnt: Learnt, given: np.ndarray | None
) -> np.ndarray:
    """Return how much of each series comes before its validation steps, none of them trained on.

    `raw` is the panel as it was read, and `given` are the lengths if they are settled already.
    """
    lengths = given
    if lengths is None:
        lengths = training_lengths(clean, options.horizon, options.validation)
    return lengths if options.allow_learnt else past_trained_steps(lengths, learnt, raw)


def cut_by_group(
    panel: Panel, options: ForecastOptions, learnt: Learnt, given: np.ndarray | None
) -> tuple[Panel, np.ndarray]:
    """Align the series of each group, and return them with lengths that end at one time."""
    labels, _ = group_labels(panel, options.together)
    panel, added = aligned(panel, labels)
    if given is None:
        lengths = training_lengths(panel, options.horizon, options.validation, labels)
    else:
        own = np.where(given > 0, given + added, 0)
        lengths = group_maximum(own, labels)
        _check_nothing_between(panel, own, lengths)
    lengths = lengths_to_train_on(panel, panel, options, learnt, lengths)
    return panel, group_maximum(lengths, labels)


def _check_nothing_between(panel: Panel, own: np.ndarray, shared: np.ndarray) -> None:
    """Raise if a series has validation values from before its group's training steps end."""
    seen, starts = offsets_of(~np.isnan(panel.values)), panel.offsets[:-1]
    early = np.flatnonzero(seen[starts + shared] > seen[starts + own])
    if len(early):
        raise InputError(
            f"--valid has values of {some(panel.ids[index] for index in early)} from times at "
            f"which {panel.name} trains on other series of the same group. Cut all series of a "
            "group at one time."
        )


def with_validation_data(panel: Panel, valid: Panel) -> tuple[Panel, np.ndarray]:
    """Return both as one panel, and how much of each series is from the first.

    A series that both have goes on in `valid`. One that only `valid` has is held out whole.
    """
    valid = _with_columns_of(panel, valid)
    same = pd.Index(panel.ids).get_indexer(valid.ids)
    if len(panel) == len(valid) == 1 and not panel.schema.get("id"):
        same = np.zeros(1, int)  # Its name is only that of a column.
    old, new = np.flatnonzero(same >= 0), np.flatnonzero(same < 0)
    series = np.append(np.arange(len(panel)), len(panel) + new)
    cuts = np.append(panel.observed_lengths(), np.zeros(len(new), int))

    # For each series of `valid`: its place in the result, and the position of its first point.
    places, starts = same.copy(), np.zeros(len(valid), int)
    places[new] = len(panel) + np.arange(len(new))
    starts[old] = _starts_within(panel, same[old], valid, old)
    skipped = np.maximum(cuts[places] - starts, 0)
    counts = np.maximum(valid.observed_lengths() - skipped, 0)
    if not counts.any():
        raise InputError(
            f"{valid.name} has no step after those that are trained on, so it can't validate. Give "
            "--valid later steps of the same series, or series with other ids."
        )
    lengths = cuts.copy()
    lengths[places] = np.where(counts > 0, starts + skipped + counts, cuts[places])
    check_memory(BYTES_A_POINT * lengths.sum(), f"The steps up to {valid.name}", "Check its times.")
    points, offsets = np.full(lengths.sum(), -1), offsets_of(lengths)
    own = cuts[: len(panel)]
    points[spans(offsets[: len(panel)], own)] = spans(panel.offsets[:-1], own)
    later = spans(len(panel.values) + valid.offsets[:-1] + skipped, counts)
    points[spans(offsets[places] + starts + skipped, counts)] = later
    joined = concatenate([panel, valid]).rearranged(series, points, lengths)
    if panel.schema.get("absent") == "zero" and len(old):  # Not every item sold on its first day.
        joined = with_zeros(joined, points >= 0)
    return joined, cuts


def _with_columns_of(panel: Panel, valid: Panel) -> Panel:
    if valid.clock.step != panel.clock.step:
        raise InputError(f"{valid.name} must have times like those of {panel.name}, to validate.")
    for role in COVARIATE_ROLES:
        for name, column in getattr(panel, role).items():
            other = getattr(valid, role).get(name)
            if other is None or (other.categories is None) != (column.categories is None):
                kind = "numbers" if column.categories is None else "categories"
                raise InputError(f"{valid.name} needs a column {name!r} of {kind}, to validate.")
    nothing = np.ones(len(valid), bool)
    groups = {
        name: valid.groups.get(
            name, Covariate(column.values[:1], column.categories).blanked(nothing)
        )
        for name, column in panel.groups.items()
    }
    return dataclasses.replace(valid, groups=groups)


def _starts_within(
    panel: Panel, series: np.ndarray, valid: Panel, theirs: np.ndarray
) -> np.ndarray:
    """Return the position in each of `series` at which its continuation in `valid` starts."""
    if not (panel.clock.dated or panel.schema.get("time")):
        pairs = zip(series, theirs, strict=True)
        return np.array([_start_by_values(panel.series(a), valid.series(b)) for a, b in pairs], int)
    distances = valid.clock.origins[theirs] - panel.clock.origins[series]
    steps, rest = np.divmod(distances, panel.clock.step.span)
    if rest.any():
        listing = some(panel.ids[index] for index in series[rest != 0])
        raise InputError(f"{valid.name}: the times of {listing} lie between those of {panel.name}.")
    return steps


def _start_by_values(earlier: np.ndarray, later: np.ndarray) -> int:
    """Without times, `later` follows the end, unless it evidently starts with earlier values."""
    if len(later) > len(earlier) and np.array_equal(later[: len(earlier)], earlier, equal_nan=True):
        return 0
    whole, start = earlier.tobytes(), later[:_VALUES_TO_RECOGNISE].tobytes()
    place = whole.find(start) // earlier.itemsize
    if place < 0 or whole.find(start) != whole.rfind(start) or len(set(later[:8])) < 4:
        return len(earlier)
    shared = min(len(earlier) - place, len(later))
    is_same = np.array_equal(earlier[place:][:shared], later[:shared], equal_nan=True)
    return place if is_same else len(earlier)
