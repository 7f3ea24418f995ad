"""From a strata policy, such as `series,time:4`, to a label for each row."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrain._base import InputError, some, suggest
from jaxtrain.data._sources import Population

DEFAULT_POLICY = "cluster:16"
_COUNTED = ("time", "cluster")
_ROWS_TO_CLUSTER = 8192


def terms_of(policy: Any) -> list[Any]:
    """Split a policy into the terms of its product."""
    if isinstance(policy, str):
        return [term.strip() for term in policy.split(",")]
    is_product = isinstance(policy, tuple) and any(
        isinstance(term, Mapping) or callable(term) or np.ndim(term) for term in policy
    )
    return [term for part in policy for term in terms_of(part)] if is_product else [policy]


def name_and_count(term: str) -> tuple[str, int | None]:
    """Split `time:4`. Raises for a count that is missing or not a positive whole number."""
    name, colon, count = (part.strip() for part in term.partition(":"))
    if (colon or name.lower() in _COUNTED) and not (count.isdecimal() and int(count) > 0):
        raise InputError(
            f"The strata policy {term!r} needs a whole number of at least 1, such as {name}:4."
        )
    return name, int(count) if colon else None


def label_rows(population: Population, policy: Any) -> np.ndarray:
    """Return each row's stratum, as whole numbers from 0 without a gap."""
    labels = np.zeros(len(population.indices), np.int64)
    names = {"cluster", *population.fields}
    if isinstance(policy, list | tuple) and all(str(x).partition(":")[0] in names for x in policy):
        policy = ",".join(policy) or policy
    for term in terms_of(policy):
        values = _named(population, term) if isinstance(term, str) else population.own(term)
        for column in _columns(values, len(labels)):
            codes = _codes(column)
            labels = _codes(labels * (codes.max() + 1) + codes)
    return labels


def _named(population: Population, term: str) -> np.ndarray:
    name, count = name_and_count(term)
    if name.lower() == "cluster":
        return _clusters(population, count or 1)
    fields = population.fields
    field = fields.get(name) or {key.lower(): x for key, x in fields.items()}.get(name.lower())
    if field is None:
        valid = ["time:N", "cluster:N", *(key for key in fields if key not in _COUNTED)]
        raise InputError(
            f"There is no strata policy {name!r}.{suggest(name, [*fields, 'cluster'])} Choose "
            f"from {some(valid, 40)}, or join several with commas. {population.hint}".strip()
        )
    values = field()
    if count is None:
        return values
    if values.dtype.kind not in "iufb":
        raise InputError(f"Only numbers can be cut into {count} strata. Write {name} alone.")
    return _quantile_bins(values, count)


def _quantile_bins(values: np.ndarray, count: int) -> np.ndarray:
    """Cut into bins of about equal size. Equal values share a bin, and NaN has its own."""
    ordered = np.sort(values[values == values])
    count = min(count, len(ordered))
    edges = ordered[np.arange(1, count) * len(ordered) // max(count, 1)]
    return np.where(values == values, np.searchsorted(edges, values, side="right"), -1)


def _clusters(population: Population, count: int) -> np.ndarray:
    """Fit k-means to a sample of the rows, and give each row its nearest centre."""
    from scipy.cluster import vq

    def features(rows: np.ndarray) -> np.ndarray:
        return np.nan_to_num(population.features(rows).astype(float), posinf=0, neginf=0)

    rng, rows = np.random.default_rng(0), len(population.indices)
    size = min(rows, max(_ROWS_TO_CLUSTER, 4 * count))
    sample = features(rng.choice(rows, size, replace=False))
    centre, spread = sample.mean(0), np.where(np.ptp(sample, 0) > 0, sample.std(0), 1)
    sample = (sample - centre) / spread
    with warnings.catch_warnings(action="ignore"):  # Of empty clusters, which are dropped.
        count = min(count, len(np.unique(sample, axis=0)))
        centres, _ = vq.kmeans2(sample, count, minit="++" if count <= 64 else "points", seed=rng)
    parts = np.array_split(np.arange(rows), -(-rows // _ROWS_TO_CLUSTER))
    return np.concatenate([vq.vq((features(x) - centre) / spread, centres)[0] for x in parts])


def _columns(values: Any, rows: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape[:1] != (rows,):
        raise InputError(
            f"strata must give one label for each of the {rows} rows of train; "
            f"got shape {array.shape}."
        )
    return array.reshape(rows, -1).T


def _codes(values: np.ndarray) -> np.ndarray:
    import pandas as pd

    return pd.factorize(values, use_na_sentinel=False)[0]
