"""Finding the training data of a run that has no record of it, by the checksum of its windows."""

import bisect
from typing import Any

import numpy as np

from jaxtrain._base import InputError, without_warnings
from jaxtrain.data import checksum
from jaxtrain.forecast._model._config import ForecasterConfig
from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._transforms._cleaning import cleaned
from jaxtrain.forecast._transforms._transform import fit_and_apply
from jaxtrain.forecast._windows._choosing import training_lengths
from jaxtrain.forecast._windows._sampling import WindowSampler

_CUTS_TO_TRY = 3  # Neighbouring cuts may give equally many training windows.


def recognised_lengths(
    panel: Panel, config: ForecasterConfig, recorded: dict[str, Any]
) -> np.ndarray | None:
    """Return the lengths to which `panel` must be cut to be the run's data, or None if none do.

    Args:
        panel: Perhaps the run's series, each with equally many further steps.
        config: That of the run's network.
        recorded: The whole configuration of the run.
    """
    if "valid" not in recorded:
        return None

    def lengths_without(added: int) -> np.ndarray:
        return np.maximum(panel.observed_lengths() - added, 0)

    def windows_without(added: int) -> WindowSampler:
        with without_warnings():
            own = cleaned(panel.head(lengths_without(added)), config.season, config.holidays)
            own, _ = fit_and_apply(config.transforms, own)
            lengths = training_lengths(own, config.horizon, None)
            return WindowSampler.for_training(own, config, lengths)

    def is_cut_enough(added: int) -> bool:
        try:
            return len(windows_without(added)) <= recorded["train"]["windows"]
        except InputError:  # Too little is left to train on.
            return True

    def is_the_data(added: int) -> bool:
        windows = windows_without(added)
        return checksum(windows.at(windows.origins()).data) == recorded["valid"]["checksum"]

    try:
        if is_the_data(0):
            return panel.observed_lengths()
        first = bisect.bisect_left(range(panel.lengths.max()), True, key=is_cut_enough)
        for added in filter(is_the_data, range(first, first + _CUTS_TO_TRY)):
            return lengths_without(added)
    except InputError:  # Training would have refused these series.
        return None
    return None
