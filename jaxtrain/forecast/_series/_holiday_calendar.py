"""The dates of a place's holidays, from the holidays package, and which of them are one holiday."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, suggest

_LABELS = ("observed_estimated_label", "observed_label_before", "observed_label", "estimated_label")
_FEWEST_YEARS = 20  # They tell holidays apart, and have an Easter in March.

HolidayDates = Mapping[str, Sequence[int]]
"""JSON data: for each holiday's name, its own dates as days since 1970.

One without dates is known only by the package's whole text for it, labels and all.
"""


def checked_code(code: str) -> str:
    """Return a country (`US`), a subdivision (`US-CA`) or a market (`NYSE`), spelt properly."""
    import holidays

    place, _, part = str(code).strip().replace("_", "-").partition("-")
    known = holidays.list_supported_countries() | holidays.list_supported_financial()
    place = place.upper()
    if place not in known:
        raise InputError(
            f"There are no holidays for {code!r}.{suggest(place, known)} Give an ISO country code "
            "such as US or DE, a subdivision such as US-CA, or a market such as NYSE."
        )
    parts = {name.upper(): name for name in known[place]}
    if part and part.upper() not in parts:
        raise InputError(
            f"{place} has no subdivision {part!r}. It has {', '.join(parts) or 'none'}."
        )
    return f"{place}-{parts[part.upper()]}" if part else place


def holidays_around(code: str, days: np.ndarray, known: HolidayDates | None = None) -> pd.DataFrame:
    """Return a row for each holiday on each of its dates, in the years around these days.

    The rows are in order of `date`, in days since 1970. `observed` is true of a day that stands in
    for the holiday's own. `name` is that of the holiday in `known` that had the same dates, if
    there is one, so that it stays the same when the package renames it.
    """
    table = _listed(code, _years(days.min() - 7, days.max() + 7))
    if not known:
        return table
    table["name"] = table["name"].replace(_matched_by_dates(code, known))
    undated = [name for name, dates in known.items() if not dates]
    for text in ("own_text", "text"):
        is_known = table[text].isin(undated)
        table.loc[is_known, "name"] = table[text]
        table.loc[is_known, "observed"] = False
    return table.drop_duplicates(["date", "name"])


def holiday_dates(code: str, days: np.ndarray) -> dict[str, list[int]]:
    """Return what `holidays_around` needs to know the holidays of these days again."""
    years = _years(min(days.min(), days.max() - 366 * _FEWEST_YEARS), days.max() + 7)
    table = _own_dates(code, years)
    return {name: dates.tolist() for name, dates in table.groupby("name")["date"]}


def check_covered(code: str, days: np.ndarray, name: str) -> None:
    """Raise if the calendar is empty in the last year of these days, or in most of their years."""
    years = _years(days.min(), days.max())
    dates = _listed(code, years)["date"].to_numpy("M8[D]")
    empty = np.setdiff1d(years, dates.astype("M8[Y]").astype(int) + 1970)
    if years[-1] in empty or 2 * len(empty) > len(years):
        first, last = empty[0], empty[-1]
        span = f"in {last}" if first == last else f"from {first} to {last}"
        raise InputError(
            f"{name}: the holidays package has no holidays for {code} {span}. Leave those years "
            "out, give --holidays a place that it covers then, or give the holidays as a --known "
            "column."
        )


def _matched_by_dates(code: str, known: HolidayDates) -> dict[str, str]:
    """Return, for each of today's names, the known holiday that had most of its dates."""
    then = pd.DataFrame(
        [(name, date) for name, dates in known.items() for date in dates], columns=["known", "date"]
    )
    if then.empty:
        return {}
    now = _own_dates(code, _years(then["date"].min(), then["date"].max()))
    pairs = now.merge(then).groupby(["name", "known"]).size().reset_index(name="common")
    pairs = pairs[2 * pairs["common"] > pairs["name"].map(now["name"].value_counts())]
    pairs["is_same"] = pairs["name"] == pairs["known"]
    pairs["share"] = pairs["common"] / pairs["known"].map(then["known"].value_counts())
    best = pairs.sort_values(["common", "share", "is_same"]).groupby("name").last()
    return best["known"].to_dict()


def _own_dates(code: str, years: range) -> pd.DataFrame:
    with warnings.catch_warnings(action="ignore"):  # Of years that the data may not have.
        table = _listed(code, years)
    return table.loc[~table["observed"], ["name", "date"]]


def _listed(code: str, years: range) -> pd.DataFrame:
    """`text` is the package's for the date, and `own_text` is one holiday's part of that."""
    import holidays

    place, _, part = code.partition("-")
    kind = getattr(holidays, place)
    found = kind(subdiv=part or None, years=years, language=kind().default_language)
    patterns = _label_patterns(found)
    rows = [
        (np.datetime64(date, "D").astype(int), *_unlabelled(own, patterns), own, found[date])
        for date in sorted(found)
        for own in found.get_list(date)
    ]
    kinds = {"date": int, "name": object, "observed": bool, "own_text": object, "text": object}
    table = pd.DataFrame(rows, columns=list(kinds)).astype(kinds)
    # Some releases list every Sunday. What comes week after week is no holiday.
    weekly = table.groupby(["name", table["date"] % 7, table["date"] // 364]).size() > 12
    return table[~table["name"].isin(weekly[weekly].index.get_level_values("name"))].copy()


def _label_patterns(calendar: Any) -> list[tuple[re.Pattern[str], bool]]:
    """Return a pattern for each label, such as "%s (estimated)", and whether it means observed."""
    patterns = []
    for attribute in _LABELS:
        before, _, after = calendar.tr(getattr(calendar, attribute, None) or "%s").partition("%s")
        if before or after:
            pattern = re.compile(f"{re.escape(before)}(.+){re.escape(after)}")
            patterns.append((pattern, attribute.startswith("observed")))
    return patterns


def _unlabelled(text: str, patterns: list[tuple[re.Pattern[str], bool]]) -> tuple[str, bool]:
    observed = False
    for pattern, means_observed in patterns:
        match = pattern.fullmatch(text)
        if match:
            text, observed = match[1], observed or means_observed
    return text, observed


def _years(first_day: int, last_day: int) -> range:
    first, last = np.array([first_day, last_day], "M8[D]").astype("M8[Y]").astype(int) + 1970
    return range(*np.clip([first, last], 1, 9998) + np.array([0, 1]))
