"""What a user gives as data sets, and reading each of them in pieces."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, some, warning_once
from jaxtrain.forecast._io._options import COVARIATE_ROLES, DataOptions
from jaxtrain.forecast._io._read import read_panel
from jaxtrain.forecast._io._streaming import read_in_pieces
from jaxtrain.forecast._pretraining._synthetic import Synthetic
from jaxtrain.forecast._series._panel import Panel


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class DataSet:
    """One data set with its own options, for `pretrain` and `windows`. Nothing is read yet.

    Args:
        data: Anything that `train` reads.
        name: What messages and a pretrained model's record call it. By default, its path.
        **columns: How to read it, such as `id`, `time`, `target` and `freq`.

    Examples:
        >>> table = pd.DataFrame({"sold": np.arange(30.0) % 7, "price": 2.0})
        >>> sales = jt.forecast.DataSet(table, name="sales", target="sold")
        >>> jt.forecast.windows(sales, horizon=4, context=8).data[0]["name"]
        'sales'
    """

    data: Any
    name: str | None
    columns: dict[str, Any]

    def __init__(self, data: Any, *, name: str | None = None, **columns: Any) -> None:
        if "together" in columns:
            raise InputError(
                "These windows are of lone series, so they take no `together`. For groups of "
                "series, give jt.forecast.train a multivariate network."
            )
        DataOptions.from_keywords(columns)
        if name is None and isinstance(data, str | os.PathLike):
            name = os.fspath(data)
        vars(self).update(data=data, name=name, columns=columns)


def data_sets_in(sources: Any, columns: Mapping[str, Any]) -> list[DataSet | Synthetic]:
    """Return the data sets, each with a name, and with `columns` where it has none of its own."""
    DataSet(None, **columns)  # It checks them, even if all the data is synthetic.
    several = isinstance(sources, list | tuple) and not _is_one_data_set(sources)
    found: list[DataSet | Synthetic] = []
    for number, source in enumerate(sources if several else [sources], start=1):
        own = source if isinstance(source, DataSet) else DataSet(source)
        if isinstance(own.data, Synthetic):
            found.append(own.data)
        else:
            name = own.name or f"data set {number}"
            found.append(DataSet(own.data, name=name, **{**columns, **own.columns}))
    if not found:
        raise InputError("The list of data sets is empty. Give at least one.")
    return found


def panels_of(data_set: DataSet) -> Iterator[Panel]:
    """Yield the series in pieces that fit in memory. Each series is whole, and in one of them."""
    data, name = data_set.data, str(data_set.name)
    options = DataOptions.from_keywords(data_set.columns)
    if isinstance(data, Panel):
        yield dataclasses.replace(data, name=name)
    elif isinstance(data, str | os.PathLike) and options.covariates:
        yield read_panel(data, options)
    elif isinstance(data, str | os.PathLike):
        with warning_once():
            yield from read_in_pieces(data, options)
    else:
        try:
            panel = read_panel(data, options)
        except InputError as error:  # It calls any of them "the data".
            raise type(error)(f"In {name}: {error}") from None
        yield dataclasses.replace(panel, name=name)


def _is_one_data_set(items: list | tuple) -> bool:
    """Whether a list is of numbers, of series or of GluonTS's records, as `train` reads one."""

    def is_a_series(item: Any) -> bool:
        if isinstance(item, list | tuple):
            return all(map(is_a_number, item))
        return isinstance(item, pd.Series) or getattr(item, "ndim", None) == 1

    def is_a_number(item: Any) -> bool:
        return item is None or isinstance(item, int | float | np.number)

    def is_a_record(item: Any) -> bool:
        return isinstance(item, Mapping) and "target" in item

    return len(items) > 0 and any(
        all(map(x, items)) for x in (is_a_number, is_a_series, is_a_record)
    )


def covariates_of(data_set: DataSet | Synthetic) -> list[str]:
    if isinstance(data_set, Synthetic):
        return []
    described = data_set.data
    if not isinstance(described, Panel):
        described = DataOptions.from_keywords(data_set.columns)
    return [name for role in COVARIATE_ROLES for name in getattr(described, role)]


def refuse_covariates(data_sets: Sequence[DataSet | Synthetic], subject: str) -> None:
    for each in data_sets:
        if isinstance(each, DataSet) and covariates_of(each):
            raise InputError(
                f"{each.name}: {subject} can't have covariates ({some(covariates_of(each))}). "
                "Leave them out, or use jt.forecast.train on this data set."
            )
