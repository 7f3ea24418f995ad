"""Batch sources for `jt.fit`, and the strata that variance reduction draws from."""

from jaxtrain.data._arrays import arrays, take_rows
from jaxtrain.data._batches import (
    as_batch,
    as_weights,
    can_go_as_it_is,
    check_rounding,
    check_rows,
    checksum,
    count_rows,
    padded_sizes,
)
from jaxtrain.data._loader import Loader, Source, as_source, keeping_position, read_again
from jaxtrain.data._policies import DEFAULT_POLICY, label_rows, name_and_count, terms_of
from jaxtrain.data._sources import (
    Lazy,
    Population,
    Resident,
    Rng,
    Stream,
    epoch_of,
    epoch_rng,
    in_batches,
)
from jaxtrain.data._strata import Strata, stratified, stratify

__all__ = ["arrays"]
