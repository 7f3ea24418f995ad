"""Batch sources for `jt.fit`."""

from jaxtrain.data._arrays import arrays
from jaxtrain.data._batches import as_batch, as_weights, checksum, count_rows
from jaxtrain.data._iterables import as_source
from jaxtrain.data._policies import DEFAULT_POLICY, label_rows, name_and_count, terms_of
from jaxtrain.data._sources import (
    Lazy,
    Population,
    Resident,
    Rng,
    Source,
    Stream,
    epoch_of,
    epoch_rng,
    in_batches,
)
from jaxtrain.data._strata import Strata, stratified, stratify

__all__ = ["arrays"]
