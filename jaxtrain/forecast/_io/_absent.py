"""What a step without a row means: a missing value or, as in a till's export, a 0."""

import dataclasses

import numpy as np
import pandas as pd

from jaxtrain._base import LOG, InputError, check_memory
from jaxtrain.forecast._io._records import Records
from jaxtrain.forecast._series._panel import Covariate, Panel, offsets_of, spans

# A slow seller has at least this share of rows with its smallest sale: 1, or else one pack's.
_SHARE_OF_ONES, _SHARE_OF_PACKS = 0.05, 0.25
_MOST_ZEROS_A_ONE = 0.05  # A till does write a 0 where a return cancels a sale.
_MOST_ODD_ROWS = 0.1  # Returns and fractions, as a share of a slow seller's rows.
_ONES_TO_ASK, _ONES_TO_BE_SURE = 5, 20
_LARGE_SALE = 10  # An item that never sells less has no day without a sale by chance.
_LONGEST_SCALE, _ROWS_TO_MISS = 10, 10  # Of ratings, and beyond their top.
_EMPTY_STEPS_TO_WARN_OF = 4  # For each row.
_BYTES_A_POINT = 32


def meaning_of_absent(records: Records, positions: np.ndarray, clock_step: str) -> str | None:
    """Return "zero" for what is plainly a till's export, or None if it plainly is not one.

    Counts that are often 1 are sometimes 0. If a table has the ones and not the zeros, and its
    gaps are where it sells least, the zeros have been left out. Raises if that is only possible.

    Args:
        records: In order.
        positions: Each record's step in its series.
        clock_step: For the messages.
    """
    has_value = ~np.isnan(records.values)
    if records.times is None or not has_value.any():
        return None
    is_next = records.series[1:] == records.series[:-1]
    gaps = np.append(0, np.maximum(np.diff(positions) - 1, 0) * is_next) * has_value
    if not gaps.any():
        return None
    # Times at which no series has a row may be days on which the shop was shut.
    own_gaps = np.minimum(gaps, np.diff(records.times.codes, prepend=0) - 1).clip(0)
    columns = (records.series, records.values, gaps, own_gaps)
    items = _statistics(*(column[has_value] for column in columns))
    slow = items[_are_slow_sellers(items)]
    ones = slow["smallest_sales"].sum()
    is_sparse = slow["gaps"].sum() > 2 * slow["rows"].sum() and ones > 1
    if items["zeros"].sum() > _MOST_ZEROS_A_ONE * ones or not (ones >= _ONES_TO_ASK or is_sparse):
        _warn_if_sparse(records.name, len(gaps), int(gaps.sum()), clock_step)
        return None
    if _is_plainly_a_till(items, slow) and not _is_bounded(records.values[has_value]):
        return "zero"
    item = slow["gaps"].idxmax()
    record = int(np.argmax((records.series == item) & (gaps > 0)))
    raise InputError(
        f"{records.where(record)}: the step before {records.times.show(record)} has no row, and "
        f"nor have {gaps.sum() - 1:,} others. Small values are common and zeros are not, so these "
        "may be times without a sale. If they are, give --absent zero (absent='zero'). If they "
        "were not recorded, give --absent missing."
    )


def _statistics(
    series: np.ndarray, values: np.ndarray, gaps: np.ndarray, own_gaps: np.ndarray
) -> pd.DataFrame:
    """Return a row for each series that has records. Sales are counted in its smallest, `unit`."""
    starts = np.flatnonzero(np.diff(series, prepend=-1))
    rows = np.diff(starts, append=len(series))
    unit = np.fmin.reduceat(np.where(values > 0, values, np.nan), starts)
    are_whole = np.logical_and.reduceat(values % 1 == 0, starts)
    unit[are_whole & (unit <= 3)] = 1
    sales = np.round(values / np.repeat(unit, rows), 2)
    terms = {
        "gaps": gaps,
        "own_gaps": own_gaps,
        "after_a_gap": gaps > 0,
        "sold": np.nan_to_num(sales),
        "zeros": values == 0,
        "smallest_sales": sales == 1,
        "double_sales": sales == 2,
        "odd": (values < 0) | (sales % 1 > 0),
    }
    sums = {name: np.add.reduceat(term, starts, dtype=float) for name, term in terms.items()}
    return pd.DataFrame(sums | {"rows": rows, "unit": unit}, index=series[starts])


def _are_slow_sellers(items: pd.DataFrame) -> pd.Series:
    """Find the series of small counts that have enough gaps to hold the zeros that they lack."""
    rows, mean = items["rows"], (items["sold"] / items["rows"]).clip(lower=1)
    # The chance of a step without a row, in a form for which one long outage counts only once.
    absent, smallest = items["after_a_gap"] / (rows - 1), items["smallest_sales"] / rows
    rate = np.minimum(2 * (mean - 1), mean)  # About that of Poisson counts, less their zeros.
    has_room = absent >= np.exp(-rate) / 3
    in_ones = (items["unit"] == 1) & (smallest >= _SHARE_OF_ONES)
    # So it is with an item that comes in sixes, or with takings in place of units.
    in_packs = (smallest >= _SHARE_OF_PACKS) & (items["double_sales"] > 0) & (absent > 0.25)
    are_counts = items["odd"] <= _MOST_ODD_ROWS * rows
    return (items["gaps"] > 0) & has_room & are_counts & (in_ones | in_packs)


def _is_plainly_a_till(items: pd.DataFrame, slow: pd.DataFrame) -> bool:
    """It takes several series to show that the gaps go with low sales, and not with chance."""
    ones = slow.loc[slow["unit"] == 1, "smallest_sales"].sum()
    unexplained = items.loc[items["unit"] > _LARGE_SALE, "own_gaps"].sum()
    if len(items) == 1 or ones < _ONES_TO_BE_SURE or unexplained > items["own_gaps"].sum() / 4:
        return False
    if 2 * ones > slow["rows"].sum():
        return True
    level = items["sold"] * items["unit"] / items["rows"]
    low, high = (items[side].sum() for side in (level < level.mean(), level >= level.mean()))
    return bool(low["own_gaps"] * high["rows"] > 2 * high["own_gaps"] * low["rows"])


def _is_bounded(values: np.ndarray) -> bool:
    """Whether the values stop short, as ratings do. Counts thin out no faster than Poisson's."""
    top = values.max()
    at_top, below = (values == top).sum(), (values == top - 1).sum()
    is_a_pack = at_top > 10 * below
    if top > _LONGEST_SCALE or top == 1 or is_a_pack:
        return False
    return bool(at_top**2 / below * top / (top + 1) > _ROWS_TO_MISS)


def _warn_if_sparse(name: str, rows: int, empty: int, step: str) -> None:
    if empty > max(_EMPTY_STEPS_TO_WARN_OF * rows, 50):
        LOG.warning(
            f"{name}: only {rows / (rows + empty):.0%} of the steps of {step} have a row, and the "
            "rest count as missing. If they are 0, give --absent zero. If the series are meant to "
            "have longer steps, space their times evenly."
        )


def rows_of(panel: Panel, series: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return which points of a panel came from these records."""
    has_row = np.zeros(len(panel.values), bool)
    has_row[panel.offsets[series] + positions] = True
    return has_row


def with_zeros(panel: Panel, has_row: np.ndarray, until: int | None = None) -> Panel:
    """Put a 0 at each step without a row, from a series' first value to the table's last.

    Args:
        panel: An item is taken to be launched at its first value. An empty cell stays missing.
        has_row: For each point.
        until: The tick of the last value, if the panel is only a part of the table.
    """
    observed, every = panel.observed_lengths(), np.arange(len(panel))
    until = _last(panel) if until is None else until
    if until is None:
        return panel
    ends = (panel.clock.locate(every, np.full(len(panel), until)) + 1) * (observed > 0)
    lengths = np.maximum(panel.lengths, ends)
    check_memory(
        _BYTES_A_POINT * lengths.sum() * (1 + len(panel.known) + len(panel.past)),
        f"The series of {panel.name}, each with zeros up to its last date,",
        "Check that date, or sum the rows into longer steps.",
    )
    points = np.full(lengths.sum(), -1)
    points[spans(offsets_of(lengths)[:-1], panel.lengths)] = np.arange(len(panel.values))
    panel = panel.rearranged(every, points, lengths)
    has_row = np.append(has_row, False)[points]
    series, positions = panel.points()
    has_begun = _last_present(panel, ~np.isnan(panel.values)) >= 0
    is_zero = ~has_row & has_begun & (positions < ends[series])
    panel = panel.with_values(np.where(is_zero, 0, panel.values))
    if not panel.known and not panel.past:
        return panel
    times = pd.factorize(panel.clock.ticks(series, positions))[0]
    known = {name: _shared(column, times, is_zero) for name, column in panel.known.items()}
    return dataclasses.replace(
        panel,
        known={name: _carried_on(column, panel, is_zero) for name, column in known.items()},
        past={name: _shared(column, times, is_zero) for name, column in panel.past.items()},
    )


def following_with_zeros(history: Panel, following: Panel, has_row: np.ndarray) -> Panel:
    """Do the same for the actuals that follow a history, from their first step on."""
    steps = int(following.lengths.max())
    # The step before them has the covariates to go on from, and a value to begin at.
    points = np.where(history.lengths > 0, history.offsets[1:] - 1, -1)
    last = history.rearranged(np.arange(len(history)), points, np.ones(len(history), int))
    last = dataclasses.replace(
        last,
        values=np.zeros(len(last)),
        clock=following.clock.advanced(np.full(len(last), -1)),
        known={name: last.known[name] for name in following.known},
        past={},
    )
    joined = last.extended(steps, following).head(following.lengths + 1)
    filled = with_zeros(joined, np.insert(has_row, following.offsets[:-1], True), _last(following))
    return filled.head(filled.lengths, 1)


def _last(panel: Panel) -> int | None:
    """Return the tick of the latest value, if there is any."""
    observed = panel.observed_lengths()
    series = np.flatnonzero(observed)
    return panel.clock.ticks(series, observed[series] - 1).max() if len(series) else None


def _last_present(panel: Panel, is_present: np.ndarray) -> np.ndarray:
    """Return the last of these points up to each point of the same series, or -1."""
    last = np.maximum.accumulate(np.where(is_present, np.arange(len(is_present)), -1))
    return np.where(last >= np.repeat(panel.offsets[:-1], panel.lengths), last, -1)


def _shared(column: Covariate, times: np.ndarray, wanted: np.ndarray) -> Covariate:
    """Fill in a covariate that all series share, such as the weather, from those that sold."""
    present = ~column.is_missing
    by_time = np.full(times.max() + 1, -1)
    by_time[times[present]] = np.flatnonzero(present)
    sources = by_time[times]
    repeated = present & (sources != np.arange(len(times)))
    own = column.values[repeated]
    if not len(own) or own.min() == own.max() or (own != column.values[sources[repeated]]).any():
        return column
    return _copied(column, sources, wanted)


def _carried_on(column: Covariate, panel: Panel, wanted: np.ndarray) -> Covariate:
    """A price stays as it was last seen. If it were missing, that would give the 0 away."""
    return _copied(column, _last_present(panel, ~column.is_missing), wanted)


def _copied(column: Covariate, sources: np.ndarray, wanted: np.ndarray) -> Covariate:
    return column.take(np.where(wanted & (sources >= 0), sources, np.arange(len(sources))))
