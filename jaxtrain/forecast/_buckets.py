"""Batching windows for a pretrained network: by length, in a few shapes, and perhaps in groups."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtrain._parallel import Devices
from jaxtrain.data import padded_sizes
from jaxtrain.forecast._panel import Origins, Panel
from jaxtrain.forecast._recipe import Recipe

_ABOUT_MOST_SHAPES = 5
_LENGTH_STEP = 16
# Steps of all the series in one device's batch. A CPU gains nothing from more.
_STEPS_ON_A_CPU, _STEPS_ON_AN_ACCELERATOR = 16_384, 262_144
_BATCHES_PER_COMPILATION = 3  # It takes about as long as so many.


class Bucket(NamedTuple):
    """Windows that share a compiled program."""

    history: int
    # Their indices, shape (rows,), or (groups, series) with -1 where a group is not full.
    batches: list[np.ndarray]


def buckets_of(
    panel: Panel, origins: Origins, recipe: Recipe, devices: Devices
) -> Iterator[Bucket]:
    spec = recipe.spec
    lengths = np.clip(origins.positions, 1, spec.history)
    lengths = np.minimum(-(-lengths // _LENGTH_STEP) * _LENGTH_STEP, spec.history)
    steps = _STEPS_ON_A_CPU if devices.platform == "cpu" else _STEPS_ON_AN_ACCELERATOR
    for rows in _groups(panel, origins, recipe.together):
        series = rows.shape[1] * (1 + spec.known + spec.past)
        longest = np.where(rows >= 0, lengths[rows], 0).max(1)
        compiling = _BATCHES_PER_COMPILATION * steps * len(devices) / series
        for history, chosen in _by_padded_size(longest, compiling):
            at_once = max(steps // (series * (history + spec.horizon)), 1) * len(devices)
            own = rows[chosen] if rows.shape[1] > 1 else rows[chosen, 0]
            yield Bucket(history, np.array_split(own, -(-len(own) // at_once)))


def rounds_of(panel: Panel, origins: Origins) -> np.ndarray:
    """Number the windows, so that those with one number may see each other's histories.

    A later window's history would give away an earlier one's future.
    """
    series, positions = origins
    steps_left = panel.observed_lengths()[series] - positions
    if (steps_left <= 0).all():  # They are all of the future.
        return np.zeros(len(series), int)
    by_time = pd.factorize(panel.clock.times(series, positions), sort=True)[0]
    by_end = pd.factorize(-steps_left, sort=True)[0]
    # Series without dates are cut at the same steps, or else each from its own end.
    return by_time if panel.clock.dated or by_time.max() <= by_end.max() else by_end


def _groups(panel: Panel, origins: Origins, most: int) -> Iterator[np.ndarray]:
    """Yield the windows' indices, as arrays of shape (groups, series), for a few sizes of group."""
    indices = np.arange(len(origins.series))
    if most == 1:
        yield indices[:, None]
        return
    rounds = pd.Series(indices).groupby(rounds_of(panel, origins)).indices.values()
    groups = [part for own in rounds for part in np.split(own, range(most, len(own), most))]
    for size, chosen in _by_padded_size(np.array([len(group) for group in groups]), 1):
        padded = [np.pad(groups[i], (0, size - len(groups[i])), constant_values=-1) for i in chosen]
        yield np.array(padded)


def _by_padded_size(sizes: np.ndarray, least_penalty: float) -> Iterator[tuple[int, np.ndarray]]:
    padded = padded_sizes(sizes, max(least_penalty, sizes.sum() / _ABOUT_MOST_SHAPES**2))
    places = np.searchsorted(padded, sizes)
    return ((int(size), np.flatnonzero(places == place)) for place, size in enumerate(padded))
