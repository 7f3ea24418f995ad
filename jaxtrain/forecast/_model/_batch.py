"""A batch of windows, as it reaches the device."""

from typing import Any, NamedTuple

from jaxtrain.forecast._features._covariates import Columns


class Features(NamedTuple):
    """All but the target, for every point or for a batch of windows."""

    calendar: Any
    known: Columns
    past: Columns
    static: Columns
    profile: Any = None  # No array where there is none, since stored runs have their checksum.


class Batch(NamedTuple):
    """Windows in units that float32 holds well: a value is `(y - reference) / unit`.

    Where series are forecast in groups, each array has an axis of series after the rows.
    """

    history: Any  # (rows, history), NaN where missing.
    future: Any  # (rows, horizon), NaN where missing. None in prediction.
    movement: Any  # (rows,): the mean size of a change, over all of the series before the origin.
    zero: Any  # (rows,): `-reference / unit`.
    unit: Any  # (rows,)
    std: Any  # (rows,): of the series' training values. None in prediction.
    features: Features
