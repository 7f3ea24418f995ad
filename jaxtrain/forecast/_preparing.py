"""What is done to the data around any network: wild values, holidays and new items."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtrain._base import InputError
from jaxtrain.forecast import _holidays
from jaxtrain.forecast._new_items import borrow_bands, learn_spreads
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._outliers import without_wild_histories, without_wild_values
from jaxtrain.forecast._panel import Origins, Panel
from jaxtrain.forecast._predictor import Cases
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.zoo import find_network, identify_network, trait

_RETURNS = 0.05  # With so few negative values, a holiday's effect is still a share of the usual.


def for_training(panel: Panel, options: ForecastOptions, *, warn: bool = True) -> Panel:
    """Return the panel that the network learns from. Its schema has what prediction will need."""
    code, known = options.holidays, panel.known
    if code:
        panel = _holidays.with_holidays(panel, code)
    panel = without_wild_values(panel, options.season or panel.clock.season, warn=warn)
    notes: dict[str, Any] = {"spreads": learn_spreads(panel, options.horizon)}
    reads_known = "known" in trait(find_network(options.model), "covariates")
    if code and _holidays.has_daily_steps(panel):
        relative = bool((panel.values < 0).sum() <= _RETURNS * (panel.values > 0).sum())
        shared = _holidays.learn_effects(panel, code, relative=relative)
        notes["holidays"] = {"shared": shared, "relative": relative}
        panel = _holidays.adjusted(panel, panel.lengths, code, **notes["holidays"]).panel
    elif code and not reads_known:
        raise InputError(
            f"With steps of {panel.clock.freq}, holidays are only a known covariate, which the "
            f"{identify_network(options.model)['model']} network can't use. Leave out --holidays, "
            "or use a network that can, such as the default."
        )
    known = panel.known if reads_known else known
    return dataclasses.replace(panel, known=known, schema=panel.schema | notes)


def forecast_of(
    panel: Panel,
    origins: Origins,
    recipe: Recipe,
    network: Callable[[Cases], np.ndarray],
    scores: Callable[[np.ndarray], np.ndarray],
    *,
    warn: bool,
) -> np.ndarray:
    """Show the network each history as training would, and finish what it returns.

    Args:
        network: Gives quantiles or draws, shape (windows, horizon, ...).
        scores: Gives the same for a standard normal distribution, for some of the windows.
    """
    if recipe.holidays:
        panel = _holidays.with_holidays(panel, recipe.holidays)
    panel, origins = without_wild_histories(panel, origins, recipe.season, warn=warn)
    adjusted = None
    if recipe.holidays and (effects := recipe.schema.get("holidays")):
        adjusted = _holidays.adjusted(
            panel, panel.first_origins(origins), recipe.holidays, **effects
        )
        panel = adjusted.panel
    cases = Cases(panel, origins, recipe, warn)
    values = network(cases)
    new = borrow_bands(values, scores, panel, origins, recipe.schema.get("spreads"))
    values[new] = np.maximum(values[new], cases.floor[new, None, None])
    if recipe.head == "negative-binomial":
        values[new] = values[new].round()
    return values if adjusted is None else adjusted.restored(values, origins)
