"""Turning covariates into standardised numbers and category codes, as they were in training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxtrain._base import LOG, InputError, some
from jaxtrain.forecast._series._panel import Covariate, Panel, spans

_MOST_DEVIATIONS = 20
_LARGEST_RAW = 1e17  # Sums of its square still fit in float32.

Encoding = Mapping[str, Mapping[str, Any]]
"""For each covariate of a role: its `categories`, or its `mean`, `std` and any `gaps`.

If an update has added categories, `size` is that of their embedding.
"""


class Columns(NamedTuple):
    """The covariates of one role. The first axes are points, or series for static ones."""

    numbers: Any  # float32, shape (..., count_numbers(encoding))
    codes: Any  # int32, shape (..., categorical covariates). 0 is missing or unseen.


def learn_encodings(panel: Panel, lengths: np.ndarray | None = None) -> dict[str, Encoding]:
    """Return, for each role, what `encode` needs. It is JSON data.

    A past covariate is scaled by its first `lengths[i]` points. The others are known in advance.
    """
    with_target, past = ~np.isnan(panel.values), {}
    for name, column in panel.past.items():
        past[name] = _learn(column, with_target)
        if column.categories is None and lengths is not None:
            earlier = _learn(column.take(spans(panel.offsets[:-1], lengths)), True)
            past[name] |= {"mean": earlier["mean"], "std": earlier["std"]}
    return {
        "known": {name: _learn(column, with_target) for name, column in panel.known.items()},
        "past": past,
        "static": {name: _learn(column, True) for name, column in panel.static.items()},
    }


def _learn(column: Covariate, matters: Any) -> dict[str, Any]:
    if column.categories is not None:
        used = np.unique(column.values)
        return {"categories": [column.categories[code] for code in used[used >= 0]]}
    missing = np.isnan(column.values)
    present = column.values[~missing] if not missing.all() else np.zeros(1)
    mean, std = float(present.mean()), float(present.std())
    varies = present.min() < present.max()
    return {"mean": mean, "std": std if varies else 0.0, "gaps": bool((missing & matters).any())}


def count_numbers(encoding: Encoding) -> int:
    return sum(1 + how["gaps"] for how in encoding.values() if "categories" not in how)


def embedding_shapes(encoding: Encoding) -> list[tuple[int, int]]:
    """Return each categorical covariate's number of categories, and the size of its vectors."""
    return [
        (len(how["categories"]), how.get("size", embedding_size(len(how["categories"]))))
        for how in encoding.values()
        if "categories" in how
    ]


def embedding_size(categories: int) -> int:
    return min(max(categories, 1), round(2 * categories**0.4) + 1, 16)


def encode(panel: Panel, role: str, encoding: Encoding) -> Columns:
    """Encode one role's covariates. A missing number is the mean, flagged if training had any."""
    rows = len(panel) if role == "static" else len(panel.values)
    numbers, codes, unseen = [], [], []
    for name, how in encoding.items():
        column = _as_in_training(panel, role, name, how)
        if column.categories is None:
            # A column that never varied has taught the network nothing.
            scaled = (column.values - how["mean"]) / (how["std"] or np.inf)
            numbers.append(np.nan_to_num(scaled).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS))
            numbers += [np.isnan(scaled)] * how["gaps"]
        else:
            trained = {label: code for code, label in enumerate(how["categories"], start=1)}
            table = np.array([*(trained.get(label, 0) for label in column.categories), 0])
            codes.append(table[column.values])
            new = np.unique(column.values[(codes[-1] == 0) & (column.values >= 0)])
            unseen += [f"{name}={column.categories[code]!r}" for code in new]
    if unseen:
        LOG.warning(
            "%s has %d unseen %s, which training did not have and which count as unknown: %s.",
            panel.name,
            len(unseen),
            "category" if len(unseen) == 1 else "categories",
            some(unseen),
        )
    return Columns(_side_by_side(numbers, rows, np.float32), _side_by_side(codes, rows, np.int32))


def encode_as_series(panel: Panel, role: str, encoding: Encoding) -> Columns:
    """Lay out one role's covariates for a pretrained network, to which no category is new.

    Each number is centred, and followed by 1 where it is there. Codes start at 1, for a missing
    category. The zeros that fill a window beyond its series are thus told from any value.
    """
    rows = len(panel) if role == "static" else len(panel.values)
    numbers, codes = [], []
    for name, how in encoding.items():
        column = _as_in_training(panel, role, name, how)
        if column.categories is None:
            centred = (column.values - how["mean"]).clip(-_LARGEST_RAW, _LARGEST_RAW)
            numbers += [np.nan_to_num(centred), ~np.isnan(centred)]
        else:
            codes.append(column.values + 2)
    return Columns(_side_by_side(numbers, rows, np.float32), _side_by_side(codes, rows, np.int32))


def _as_in_training(panel: Panel, role: str, name: str, how: Mapping[str, Any]) -> Covariate:
    column = getattr(panel, role)[name]
    if ("categories" in how) != (column.categories is not None):
        kind = "categories" if "categories" in how else "numbers"
        raise InputError(f"{panel.name}: column {name!r} must hold {kind}, as in training.")
    return column


def _side_by_side(columns: list[np.ndarray], rows: int, dtype: type) -> np.ndarray:
    return (
        np.stack(columns, 1, dtype=dtype, casting="unsafe")
        if columns
        else np.zeros((rows, 0), dtype)
    )
