"""Finding the training data of a run that has no record of it, by the checksum of its windows."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtrain._base import InputError
from jaxtrain.data import checksum
from jaxtrain.forecast._panel import Panel
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.forecast._sources import Windows, training_lengths

_CUTS_TO_TRY = 3  # Neighbouring cuts may give equally many training windows.


def recognised_lengths(
    panel: Panel,
    recipe: Recipe,
    config: dict[str, Any],
    prepare: Callable[[Panel], Panel],
) -> np.ndarray | None:
    """Return the lengths to which `panel` must be cut to be the run's data, or None if none do.

    Args:
        panel: Perhaps the run's series, each with equally many further steps.
        recipe: The run's.
        config: The run's configuration.
        prepare: Does to a panel what training did.
    """
    if "valid" not in config:
        return None

    def lengths_without(added: int) -> np.ndarray:
        return np.maximum(panel.observed_lengths() - added, 0)

    def windows_without(added: int) -> Windows:
        own = prepare(panel.head(lengths_without(added)))
        return Windows(own, recipe, training_lengths(own, recipe.horizon, None))

    def is_cut_enough(added: int) -> bool:
        try:
            return len(windows_without(added).training().origins) <= config["train"]["windows"]
        except InputError:  # Too little is left to train on.
            return True

    def is_the_data(added: int) -> bool:
        return checksum(windows_without(added).validation().data) == config["valid"]["checksum"]

    try:
        if is_the_data(0):
            return panel.observed_lengths()
        first = bisect.bisect_left(range(panel.lengths.max()), True, key=is_cut_enough)
        for added in filter(is_the_data, range(first, first + _CUTS_TO_TRY)):
            return lengths_without(added)
    except InputError:  # Training would have refused these series.
        return None
    return None
