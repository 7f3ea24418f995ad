"""What one date leaves open, settled over its column: the order of its parts, and its century."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._tables._date_forms import LAST_YEAR, ORDERS, parse_day, with_century
from jaxtrain._tables._table import Table, all_match, matches

ADVICE = "Correct it, remove the row, or give a pattern such as --date-format %d/%m/%Y."

Refuse = Callable[[np.ndarray, str], NoReturn]


def parse_each(texts: pa.Array, parse: Callable[..., int | None], *arguments: Any) -> np.ndarray:
    """Parse each distinct text once. The result is float64, and NaN where that failed."""
    encoded = pc.dictionary_encode(texts)
    parsed = [parse(text, *arguments) for text in encoded.dictionary.to_pylist()]
    return np.array(parsed, np.float64)[encoded.indices.to_numpy()]


def needs_an_order(texts: pa.Array) -> np.ndarray:
    """Flag the dates that start with two numbers, of which either could be the day."""
    return matches(texts, r"^\D*\d\d?\D+\d\d?\D+\d{2,4}\b")


def settle_order(table: Table, texts: pa.Array, refuse: Refuse) -> tuple[np.ndarray, str | None]:
    """Return the days, read in the one order of day and month that suits the whole column."""
    _refuse_days_without_years(texts, refuse)
    ordered = needs_an_order(texts)
    if table.given.date_format in ORDERS:
        orders = [table.given.date_format]
    elif all_match(texts, r"^\d\d-\d\d-\d\d$") or _suits_year_first(texts):
        orders = list(ORDERS)
    else:
        orders = list(ORDERS[: 2 if ordered.any() else 1])
    readings = {order: _days(texts, order) for order in orders}
    valid = {order: days for order, days in readings.items() if not np.isnan(days).any()}
    if not valid:
        wrong = min((np.isnan(days) for days in readings.values()), key=np.sum)
        kind = "a date in the order of the others" if ordered[wrong.argmax()] else "a date"
        refuse(wrong, f"is not {kind}. {ADVICE}")
    order, days = max(valid.items(), key=lambda reading: _fullness(reading[1]))
    rivals = [other for other in valid.values() if not np.array_equal(other, days)]
    if any(_fullness(other) > _fullness(days) / 4 or _fullness(days) < 0.5 for other in rivals):
        if table.usual.date_format in valid:
            order = table.usual.date_format
        elif all_match(texts, r"\.") and "day-first" in valid and "year-first" not in valid:
            order = "day-first"
        else:
            differing = days != rivals[0]
            one, other = (np.datetime64(int(x[differing][0]), "D") for x in (days, rivals[0]))
            refuse(
                differing,
                f"can be read in more than one way, as {one} or {other}, and no other date in the "
                "file settles it. Give --date-format day-first, month-first, or a pattern such as "
                "%y-%m-%d.",
            )
    proven = ordered.any() and (rivals or len(valid) == 1)
    return valid[order], order if proven else None


def last_year_of(years: Iterable[int]) -> int:
    """Return the latest year that two digits stand for, so that 49 and 50 stay neighbours."""
    usual = np.unique([with_century(year, LAST_YEAR) for year in set(years)])
    if not len(usual) or usual[0] + 100 - usual[-1] > 10:
        return LAST_YEAR
    return int(usual[np.diff(usual).argmax()])


def _days(texts: pa.Array, order: str) -> np.ndarray:
    days = parse_each(texts, parse_day, order)
    years = np.unique(days[~np.isnan(days)].astype(int).astype("M8[D]").astype("M8[Y]"))
    last = last_year_of(years.astype(int) + 1970)
    return days if last == LAST_YEAR else parse_each(texts, parse_day, order, last)


def _suits_year_first(texts: pa.Array) -> bool:
    """24/03/01 rarely starts with the year. It may if the rows then run in the smallest steps."""
    if not all_match(texts, r"^\d\d[/.]\d\d[/.]\d\d$"):
        return False
    *others, steps = (_step_of_rows(_days(texts.unique(), order)) for order in ORDERS)
    return steps < min(others)


def _step_of_rows(days: np.ndarray) -> float:
    """Return the usual step, or infinity unless the days rise or fall all the way."""
    steps = np.diff(days)
    in_order = len(steps) > 1 and ((steps > 0).all() or (steps < 0).all())
    return float(np.median(abs(steps))) if in_order else np.inf


def _refuse_days_without_years(texts: pa.Array, refuse: Refuse) -> None:
    if not all_match(texts, r"^\pL+\W+(0[1-9]|[12]\d|3[01])$"):
        return
    months = np.array(pc.utf8_slice_codeunits(texts.unique(), 0, 3).to_pylist())
    if (months[1:] == months[:-1]).any():
        refuse(
            np.ones(len(texts), bool),
            "could end in a day or a year. Add the years to the dates or, if these are years, "
            "give a pattern such as --date-format %b-%y.",
        )


def _fullness(days: np.ndarray) -> float:
    """Return the share of the points of a regular grid that `days` would fill."""
    gaps = np.diff(np.unique(days))
    return len(gaps) * gaps.min() / gaps.sum() if len(gaps) else 1.0
