"""Features and a label, by date and instrument."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, check_count
from jaxtrain._tables import UNNAMED, Notation, Table, is_number, read_numbers, read_times
from jaxtrain._text import check_encoding
from jaxtrain.experiments._builtin._sources import files_of_table
from jaxtrain.experiments._segments import check_segments, locate
from jaxtrain.forecast import open_source

_USUAL_NAMES = {
    "date": ("date", "datetime", "ds", "time", "timestamp"),
    "instrument": ("instrument", "ticker", "symbol", "unique_id", "id"),
}
_SPANS = (1, 2, 5, 10, 20, 60)
KEYS, OUTCOMES = ["date", "instrument"], ["label", "next_return"]


class _Content(NamedTuple):
    frame: pd.DataFrame
    halts: pd.MultiIndex


class CrossSection:
    """The dataset `cross-section`.

    Args:
        data: A table with a row for each date and instrument, or a folder with a file for each
            instrument.
        segments: The dates to train, validate and test on.
        label: The column to predict. Or else give `price`.
        features: Columns that are known on their row's date. With `label` and without `price`,
            the default is every other column of numbers.
        price: A column from which to derive features, and the label unless that is given: the
            return from the next date's price to the price `horizon` dates after that.
        volume: A column from which to derive further features.
        horizon: 1 by default. With `label`, how many dates that looks ahead.
        next_return: The column of what a trade on the row's score earns in one period. By default
            it comes from `price`, or else is the label.
        date, instrument: Their columns, if they are not called that.
        decimal, date_format, sheet, encoding: How the table is written.
    """

    def __init__(
        self,
        data: Any,
        segments: Any,
        *,
        label: str | None = None,
        features: Sequence[str] | None = None,
        price: str | None = None,
        volume: str | None = None,
        horizon: int | None = None,
        next_return: str | None = None,
        date: str | None = None,
        instrument: str | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
    ) -> None:
        check_count("horizon", 1 if horizon is None else horizon)
        self.data, self.segments, self.horizon = data, check_segments(segments), horizon
        self._features = [features] if isinstance(features, str) else features
        label = label or (None if price else "label")
        if {label, next_return} & set(self._features or ()):
            raise InputError("The label and next_return look ahead, so they can't be features.")
        numbers = {"label": label, "next_return": next_return, "price": price, "volume": volume}
        self._numbers = {role: column for role, column in numbers.items() if column}
        self._keys = {"date": date, "instrument": instrument}
        check_encoding(encoding)
        self._notation = Notation(decimal, date_format, sheet, encoding)

    @staticmethod
    def made_from(data: Any, **_: Any) -> dict[str, Any]:
        return files_of_table(data)

    @property
    def label_horizon(self) -> int:
        """How many dates' return a label is."""
        return self.horizon or 1

    @property
    def return_horizon(self) -> int:
        """How many dates' return `next_return` is. It is more than one only as the label's copy."""
        is_the_label = self._frame["next_return"].equals(self._frame["label"])
        return self.label_horizon if is_the_label else 1

    def calendar(self) -> pd.Index:
        return pd.Index(self._frame["date"].unique())

    def segment(self, part: str) -> pd.DataFrame:
        """Return a part's rows: `date`, `instrument`, the features, `label` and `next_return`.

        Rows are left out of a part if their label reaches into the next one.
        """
        times = self.calendar()
        parts = locate(self.segments, times)
        places = parts.get(part, range(0))
        later = [other.start for other in parts.values() if other.start >= places.stop]
        reach = (self.horizon or 0) if "label" in self._numbers else (self.horizon or 1) + 1
        if later:
            places = range(places.start, min(places.stop, later[0] - reach))
        return self._frame[self._frame["date"].isin(times[places])].reset_index(drop=True)

    def outcomes(self) -> pd.DataFrame:
        """Return the test segment without its features."""
        return self.segment("test")[[*KEYS, *OUTCOMES]]

    def halts(self) -> pd.MultiIndex:
        """Return the dates and instruments whose score can't be traded on, for want of a price."""
        return self._content.halts

    @property
    def _frame(self) -> pd.DataFrame:
        return self._content.frame

    @functools.cached_property
    def _content(self) -> _Content:
        table = open_source(self.data, self._notation, Notation())
        if not isinstance(table, Table):
            raise InputError("A cross-section's data must be a table, or a folder of tables.")
        keys = {role: _key_column(table, role, given) for role, given in self._keys.items()}
        named = {role: table.require(x, f"named by {role}") for role, x in self._numbers.items()}
        features = [table.require(name, "named by features") for name in self._features or ()]
        if self._features is None and "price" not in named:
            features = _number_columns(table, but={*keys.values(), *named.values()})
        index = _index(table, **keys)
        given = {role: pd.Series(read_numbers(table, x), index) for role, x in named.items()}
        columns = {name: pd.Series(read_numbers(table, name), index) for name in features}
        halts = index[:0]
        if "price" in given:
            halts = index[_stacked(_is_halted(given["price"]), index).to_numpy()]
            derived = _from_prices(given["price"], given.get("volume"), self.horizon or 1)
            columns |= {name: _stacked(x, index) for name, x in derived.items()}
        columns |= {role: given[role] for role in OUTCOMES if role in given}
        columns.setdefault("next_return", columns["label"])
        if len(columns) == len(OUTCOMES):
            raise InputError(
                f"{table.name} has no features. Name some, or a price. {table.listing()}"
            )
        return _Content(pd.DataFrame(columns).sort_index().reset_index(), halts)


def _key_column(table: Table, role: str, given: str | None) -> str:
    usual = next(filter(None, map(table.find, _USUAL_NAMES[role])), role)
    return table.require(given or usual, f"name the right one with {role}=")


def _number_columns(table: Table, but: set[str]) -> list[str]:
    others = [x for x in table.columns if x not in but and not x.startswith(UNNAMED)]
    # Mostly numbers will do, so that a stray text is reported, and does not drop a feature.
    return [x for x in others if np.mean([is_number(y) for y in table.sample(x)] or [False]) > 0.5]


def _index(table: Table, date: str, instrument: str) -> pd.MultiIndex:
    times, (codes, names) = read_times(table, date), table.labels(instrument)
    dates = (times.wall.astype("M8[us]") if times.dated else times.wall)[times.codes]
    if "" in names:
        place = table.place(int((codes == names.index("")).argmax()))
        raise InputError(f"{table.name}, {place}: column {instrument!r} is empty. Fill it in.")
    index = pd.MultiIndex.from_arrays([dates, np.array(names, object)[codes]], names=KEYS)
    if index.has_duplicates:
        row = int(index.duplicated().argmax())
        raise InputError(
            f"{table.name}, {table.place(row)}: {index[row][1]!r} has a second row for "
            f"{times.show(row)}. Remove one."
        )
    return index


def _from_prices(price: pd.Series, volume: pd.Series | None, horizon: int) -> dict[str, Any]:
    """Return frames of dates by instruments. Only the outcomes look past their own date."""
    quoted = price.where(price > 0).unstack().sort_index()
    latest = quoted.ffill()
    traded = latest.where(quoted.bfill().notna())
    changes, long = np.log(latest).diff(), [span for span in _SPANS if span >= 5]
    columns = {f"return_{n}": latest / latest.shift(n) - 1 for n in _SPANS}
    columns |= {f"volatility_{n}": changes.rolling(n).std() for n in long}
    columns |= {f"over_mean_{n}": latest / latest.rolling(n).mean() - 1 for n in long}
    if volume is not None:
        busy = np.log1p(volume.clip(lower=0).unstack().sort_index())
        columns |= {f"volume_{n}": busy - busy.rolling(n, min_periods=1).mean() for n in long}
    columns["label"] = traded.shift(-1 - horizon) / quoted.shift(-1) - 1
    # A holding can't be sold on dates without a row, so the row before them earns their move.
    entry, has_row = traded.shift(-1), price.isna().unstack().sort_index().notna()
    leaving = entry.where(has_row).shift(-1).bfill().fillna(traded.shift(-2))
    columns["next_return"] = leaving / entry - 1
    return columns


def _is_halted(price: pd.Series) -> pd.DataFrame:
    """Say, by date and instrument, whether the next date has no price to trade at."""
    return price.where(price > 0).unstack().sort_index().isna().shift(-1, fill_value=False)


def _stacked(wide: pd.DataFrame, index: pd.MultiIndex) -> pd.Series:
    rows, columns = (
        axis.get_indexer(index.get_level_values(i)) for i, axis in enumerate(wide.axes)
    )
    return pd.Series(wide.to_numpy()[rows, columns], index)
