"""Working out which columns of a table hold the ids, the times and the values."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from jaxtrain._base import InputError, some
from jaxtrain._tables import (
    MONTHS,
    UNNAMED,
    Table,
    are_numbered_dates,
    cell_kind,
    column_kind,
    fold,
    names_an_id,
)
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._io._time_columns import (
    are_whole_days,
    calendar_columns,
    clock_after,
    follow_one_another,
    hour_columns,
    named_after_units,
    unit_of,
)
from jaxtrain.forecast._series._frequency import Frequency

ID_NAMES = ("unique_id", "item_id", "series_id", "series_name", "series", "id")
_TIME_NAMES = ("ds", "timestamp", "datetime", "date", "time", "time_idx", "t", "step", "period")
_TARGET_NAMES = ("y", "target", "value")
_SECONDS_A_DAY = 86_400
_SHORTEST_MEAN_RUN = 4  # Of rows with the same id. A column of values may have shorter ones.
_SUMMARY = re.compile(r"(?<![a-z])((grand|sub)?totals?|sum|average|avg|mean|ytd)(?![a-z])")
_PERIOD = re.compile(r"year|quarter|month|week|season|period|phase|split|^fy$|^set$")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Columns by their role.

    Attributes:
        time: One column, or several that are read together, or none.
        target: In the rows layout, a column for each step.
        clock: The times of day that follow the dates, if they do. They are also in `time`.
    """

    kind: str
    id: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    target: tuple[str, ...] = ()
    every_number: bool = False
    clock: str | None = None


def work_out(
    table: Table, options: DataOptions, remembered: Mapping[str, Any], *, targets: bool = True
) -> Layout:
    """Obey `options`, then follow `remembered` where it fits, then go by names and contents."""
    survey = _Survey(table, options, remembered)
    return dataclasses.replace(survey.layout(targets), clock=survey.clock)


def year_in(column: str) -> str | None:
    """Return the year that a column is named after: 1990, or the World Bank's `1990 [YR1990]`."""
    match = re.fullmatch(r"((?:1[789]|20)\d\d)( \[YR\1\])?", column)
    return match[1] if match else None


class _Survey:
    def __init__(self, table: Table, options: DataOptions, remembered: Mapping[str, Any]) -> None:
        self.table, self.options, self.remembered = table, options, remembered
        self.kind = functools.cache(functools.partial(column_kind, table))
        self.count = functools.cache(table.count)
        self.ids = self._chosen("id", options.id)
        self.targets = self._chosen("target", options.target)
        self.time = self._chosen("time", self._time_columns(options.time))
        self.clock: str | None = None
        self.summaries = _summaries_among(list(table.columns)[1:])
        taken = {*self.ids, *self.targets, *self.time, *map(table.find, options.covariates)}
        self.free = [column for column in table.columns if column not in taken]

    def layout(self, targets: bool) -> Layout:
        kind = self.options.layout
        if kind == "rows" or (kind is None and targets and self._has_a_series_a_row()):
            return self._rows()
        if kind != "matrix":
            self.time = self.time or self._find_time()
        self.time += self._find_hours()
        if kind in (None, "long"):
            self.ids = self.ids or self._unless_batches(self._find_ids())
        elif self.options.id:
            self._refuse(f"the {kind} layout has no id column. Leave out --id or --layout")
        else:
            self.ids = ()
        if kind == "wide" and not self.time:
            self._refuse("no column holds dates. Name the time column with --time")
        kind = "long" if self.ids else kind or ("wide" if self.time else "matrix")
        if not targets:
            return Layout(kind, self.ids, self.time)
        if kind == "matrix":
            self._refuse_labelled_matrix()
        if kind == "long":
            return Layout(kind, self.ids, self.time, self._find_target())
        if self.targets:
            return Layout(kind, (), self.time, self.targets)
        if self.time and fold(self.time[0]) == "ds" and (found := self._named(["y"])):
            return Layout(kind, (), self.time, (found,))
        return Layout(kind, (), self.time, self._find_series(), every_number=True)

    def _chosen(self, role: str, given: Iterable[str]) -> tuple[str, ...]:
        if given:
            return tuple(self.table.require(name, f"named by --{role}") for name in given)
        names = self.remembered.get(role) or []
        found = [
            self.table.find(name)
            for name in (self._time_columns(names) if role == "time" else names)
        ]
        present = tuple(column for column in found if column)
        return present if role == "target" or len(present) == len(found) else ()

    def _time_columns(self, name: Any) -> list[str]:
        if not name:
            return []
        return [name] if self.table.find(name) else name.split("+")

    def _named(self, names: Iterable[str]) -> str | None:
        folded = {fold(column): column for column in self._rest()}
        return next((folded[name] for name in names if name in folded), None)

    def _rest(self, *kinds: str) -> list[str]:
        rest = [column for column in self.free if column not in (*self.time, *self.ids)]
        return [column for column in rest if not kinds or self.kind(column) in kinds]

    def _refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self.table.name}: {problem}. {self.table.listing()}")

    def _has_a_series_a_row(self) -> bool:
        columns = [column for column in self.table.columns if column not in self.summaries]
        if self.time or self.targets or len(columns) < 2 or self._named(_TIME_NAMES):
            return False
        if sum(map(bool, map(year_in, columns))) > 2:
            labels = {self.kind(column) for column in columns if not year_in(column)}
            if "text" in labels and "date" not in labels:
                return True
        if not self.table.headed:
            steps = columns[1:]
        else:
            dated = set(_dated_among(columns))
            others = [column for column in columns if column not in dated]
            if 0 < len(others) <= len(dated) and not any(map(self._may_be_time, others)):
                return True
            steps = list(itertools.takewhile(_names_a_step, reversed(columns[1:])))[::-1]
            if len(steps) > 1 and all(cell_kind(step) == "date" for step in steps):
                return True
        labels_and_a_step = columns[: len(columns) - len(steps) + 1]
        if not steps or any(self.kind(column) == "date" for column in labels_and_a_step):
            return False
        if self.ids or self.kind(columns[0]) == "text":
            return len(steps) > 1 and (
                bool(self.ids) or self.count(columns[0]) > len(self.table) / 2
            )
        if len(steps) > 1 and names_an_id(columns[0]) and not any(map(unit_of, columns)):
            return self.count(columns[0]) == len(self.table)
        return self.remembered.get("numeric_rows", False)

    def _may_be_time(self, column: str) -> bool:
        return unit_of(column) is not None or self.kind(column) == "date"

    def _refuse_labelled_matrix(self) -> None:
        """In `Ware,1,2,3`, the first column is no series. It may hold ids or times."""
        first, *others = self.table.columns
        others = [column for column in others if column not in self.summaries]
        if self.options.layout or self.targets or self.remembered.get("layout") == "matrix":
            return
        is_label = first in self.free and not _names_a_step(first) and not first.startswith(UNNAMED)
        if is_label and len(others) > 2 and all(map(str.isdecimal, others)):
            self._refuse(
                f"it is not plain what {first!r} is. If each row is a series, give --id {first}. "
                f"If each column is, give --time {first}"
            )

    def _rows(self) -> Layout:
        rest = [column for column in self._rest() if column not in self.summaries]
        dated = _dated_among(rest)
        if len(dated) > 2 or (dated and not any(map(_names_a_step, {*rest} - {*dated}))):
            rest = dated
        elif self.table.headed and len(named := [c for c in rest if _names_a_step(c)]) > 1:
            years = [column for column in named if year_in(column)]
            rest = (
                years
                if len(years) > 2 and not any(map(str.isdecimal, {*named} - {*years}))
                else named
            )
        unused = {*self.free} - {*rest} - self.summaries
        labels = [column for column in self.free if column in unused]
        first = self._named(ID_NAMES) or next(iter(self.table.columns))
        if year_in(first) and labels:
            first = labels[0]
        is_key = first in labels and self.count(first) == len(self.table)
        if not self.ids and (self.kind(first) == "text" or is_key or self._numbers_the_rows(first)):
            self.ids = self._telling_rows_apart(first, labels)
        rest = [column for column in rest if column not in self.ids]
        steps = tuple(itertools.dropwhile(lambda column: self.kind(column) == "text", rest))
        if not steps:
            self._refuse("no column holds values. Check --layout and --id")
        if all(re.fullmatch(r"(?i)[a-z]{1,6}[ _.]?(19|20)\d\d", step) for step in steps):
            steps = tuple(sorted(steps, key=lambda step: step[-4:]))  # FY2024 may come first.
        return Layout("rows", self.ids, (), steps, every_number=True)

    def _telling_rows_apart(self, first: str, labels: list[str]) -> tuple[str, ...]:
        """An export of several indicators has a row for each, under the same country."""
        ids: tuple[str, ...] = (first,)
        for label in () if self.options.duplicates else labels:
            if self.count(*ids) < len(self.table) and self.count(*ids, label) > self.count(*ids):
                ids += (label,)
        return ids

    def _numbers_the_rows(self, column: str) -> bool:
        if fold(column) in ID_NAMES or column.startswith(UNNAMED) or names_an_id(column):
            return True
        cells = self.table.sample(column)
        whole = len(cells) > 2 and all(cell.isdecimal() for cell in cells)
        return whole and all(int(b) == int(a) + 1 for a, b in itertools.pairwise(cells))

    def _find_time(self) -> tuple[str, ...]:
        if found := self._named(["ds"]):
            return (found,)
        rest = self._rest()
        # In a table of hundreds of series, the times are at one end.
        dates = [c for c in dict.fromkeys(rest[:40] + rest[-5:]) if self.kind(c) == "date"]
        if dates:
            return (max(dates, key=self.count) if len(dates) > 1 else dates[0],)
        parts = named_after_units(self.table, rest)
        found = self._named(_TIME_NAMES)
        if found and not (len(parts) > 2 and self.kind(found) == "time of day"):
            return (found,)
        if parts and self.count(*parts) < len(self.table):  # A covariate may be one of the parts.
            parts += [c for c in map(self.table.find, self.options.known) if c and unit_of(c)]
        if len(parts) > 1:
            return calendar_columns(parts) or self._refuse_split_time(parts)
        return tuple(parts)

    def _find_hours(self) -> tuple[str, ...]:
        """Return the columns that give the dates their times of day."""
        if not are_whole_days(self.table, self.time):
            return ()
        clock = clock_after(self.table, self.time[-1], self.ids)
        if clock and (self._tell_rows_apart((clock,)) or self._belongs_to_the_dates(clock)):
            self.clock = clock
            return (clock,)
        others = [c for c in self.table.columns if c not in (*self.time, *self.ids, *self.targets)]
        hours = hour_columns(self.table, others)
        if not hours or not self._tell_rows_apart(hours):
            return ()
        if not self.options.duplicates:
            return hours
        if not self.options.time and not self.remembered.get("time"):
            days = "+".join(self.time)
            self._refuse(
                "--duplicates could combine each day's hours, or only equal ones. Give --time "
                f"{days} for days, or --time {'+'.join((days, *hours))} for hours"
            )
        return ()

    def _tell_rows_apart(self, hours: tuple[str, ...]) -> bool:
        """The time of sunrise, or of each day's peak, does not."""
        keys = self.ids or [c for c in self._rest()[:40] if self._may_be_id(c) and c not in hours]
        return self.count(*self.time, *keys) < self.count(*self.time, *keys, *hours)

    def _belongs_to_the_dates(self, clock: str) -> bool:
        """Whether times of day are part of the time, though no series has two on a date."""
        if clock not in self.free or clock in self.remembered.get("ignored", ()):
            return False
        freq = self.options.freq or self.remembered.get("freq")
        step = Frequency.parse(freq) if freq else None
        is_under_a_day = step and step.unit != "number" and step.seconds < _SECONDS_A_DAY
        return bool(is_under_a_day) or self.count(clock) == 1

    def _may_be_id(self, column: str) -> bool:
        return fold(column) in ID_NAMES or column in self.table.keys or self.kind(column) == "text"

    def _refuse_split_time(self, parts: list[str]) -> NoReturn:
        self._refuse(
            f"the time seems to be split over {some(parts)}. Name the right ones, as in --time "
            "year+month, and those that tell series apart with --id"
        )

    def _find_ids(self) -> tuple[str, ...]:
        rest, rows = self._rest(), len(self.table)
        named = self._named(ID_NAMES)
        if named and named in self.table.pieces and self.table.parts and self.time:
            return self._ids_in_files(named)
        if named and (fold(named) != "id" or self.count(named) < rows):
            return (named,)
        times = self.count(*self.time) if self.time else 0
        if keys := self._ids_among_keys():
            return keys
        if times == rows:
            if successive := self._successive_ids():
                return successive
            first = next(iter(self.table.columns))
            lone = first in rest and self.kind(first) == "text" and self.count(first) == 1
            return (first,) if lone else ()
        texts = [column for column in self._rest("text") if self.count(column) > 1]
        if self.time and not texts and (self.targets or self._rest("number")):
            texts = [column for column in self._rest("percent") if self.count(column) > 1]
        if not self.time:
            if texts:
                self._refuse(
                    f"no column holds dates, and it is not plain what {texts[0]!r} is. Name the "
                    "columns with --time, --id and --target, or give --layout"
                )
            return ()
        # A column of numbers that is not the target could be an id too.
        spare = len(rest) - len(texts) > (0 if self.targets else 1)
        pairs = times * self.count(texts[0]) if len(texts) == 1 else times
        crowded = pairs <= rows / 2 and spare and not self.options.duplicates
        if crowded or len(texts) > 1:
            self._refuse(
                "times repeat, so there seem to be several series. Name the columns that tell "
                "them apart with --id, once for each, and the values with --target"
            )
        return tuple(texts)

    def _ids_in_files(self, file: str) -> tuple[str, ...]:
        """The column `file` names each row's file. A column of text may name its series."""
        texts = [x for x in self._rest("text") if x != file and self.count(x) > 1]
        points = self.count(*self.time, file)
        within = [x for x in texts if self.count(*self.time, file, x) > points]
        if not within:
            return self._id_of_several_files(file, texts) or (file,)
        own, rows = within[0], len(self.table)
        in_each_file = self.count(*self.time, file, own)
        spans_files = self.count(*self.time, own) == in_each_file
        spare = len(self._rest("number")) > (0 if self.targets else 1)
        crowded = in_each_file <= rows / 2 and spare and not self.options.duplicates
        if len(within) > 1 or crowded or (in_each_file < rows and not spans_files):
            self._refuse(
                "times repeat within its files, so these seem to have several series. Name the "
                f"columns that tell them apart with --id, once for each ({file} is the file's name)"
            )
        return (own,) if spans_files else (file, own)

    def _id_of_several_files(self, file: str, texts: list[str]) -> tuple[str, ...]:
        """A folder may have a file for each store and month."""
        files, points = self.count(file), self.count(*self.time, file)
        for column in texts:
            groups_files = self.count(column) < files == self.count(file, column)
            if groups_files and self.count(*self.time) < self.count(*self.time, column) == points:
                return (column,)
        return ()

    def _successive_ids(self) -> tuple[str, ...]:
        """No time repeats where a product replaces another, and yet they are two series."""
        rest = [c for c in self._rest()[:40] if c not in self.remembered.get("ignored", ())]
        if len(rest) + len(self.targets) < 2:
            return ()
        for column in sorted(filter(self._may_name_series, rest), key=names_an_id, reverse=True):
            has_runs = 1 < self.count(column) <= len(self.table) / _SHORTEST_MEAN_RUN
            if not has_runs or not follow_one_another(self.table, self.time, column):
                continue
            if names_an_id(column):
                return (column,)
            self._refuse(
                f"each value of {column!r} has a period of its own. If each is a series, give "
                f"--id {column}. If they are one, give --layout wide"
            )
        return ()

    def _may_name_series(self, column: str) -> bool:
        if _PERIOD.search(fold(column)):
            return False
        if names_an_id(column) or fold(column).endswith("_id"):
            return True
        is_month = any(cell.lower() in MONTHS for cell in self.table.sample(column, 1))
        is_first = column == next(iter(self.table.columns))
        return is_first and self.kind(column) == "text" and not is_month

    def _unless_batches(self, ids: tuple[str, ...]) -> tuple[str, ...]:
        """Files or partitions whose times follow one another may be the batches of one series."""
        if not self.time or self.options.layout:
            return ids
        for column in (x for x in ids if x in self.table.pieces and self.count(x) > 1):
            is_named_as_id = fold(column) in ID_NAMES and not self.table.parts
            others = [other for other in ids if other != column]
            if is_named_as_id or not follow_one_another(self.table, self.time, column):
                continue
            if not others and self.remembered.get("layout") == "wide":
                return ()
            joined = " ".join(f"--id {other}" for other in others) or "--layout wide"
            if self.count(*self.time, *ids) < len(self.table):
                joined = f"--id for each column that tells series apart, or else {joined}"
            self._refuse(
                "its parts follow one another in time, so they may be of the same series. If "
                f"they are, give {joined}. If each has its own, give --id {' --id '.join(ids)}"
            )
        return ids

    def _ids_among_keys(self) -> tuple[str, ...]:
        """A folder may be partitioned by its times, or by a region that has several series."""
        keys = tuple(key for key in self.table.keys if key in self._rest())
        if not self.time:
            return keys
        keys = tuple(key for key in keys if not self._repeats_the_time(key))
        if not keys or self.options.duplicates or {*self._rest("text")} <= {*keys}:
            return keys
        return keys if self.count(*self.time, *keys) == len(self.table) else ()

    def _repeats_the_time(self, column: str) -> bool:
        times = self.count(*self.time)
        return self._may_be_time(column) and self.count(*self.time, column) == times

    def _find_target(self) -> tuple[str, ...]:
        if len(self.targets) > 1:
            self._refuse("a table with ids has one column of values. Give --target once")
        if self.targets:
            return self.targets
        if named := self._named(_TARGET_NAMES):
            return (named,)
        earlier = self.remembered.get("target")
        if earlier and list(self.ids) == self.remembered.get("id"):
            self._refuse(f"the target {earlier[0]!r} is missing. Add it, or give --target")
        rest = self._values()
        numbers = [column for column in rest if self.kind(column) == "number"] or rest
        if "forecast" in numbers:  # Our own output, with its quantiles.
            numbers = [column for column in numbers if not re.fullmatch(r"q0\.\d+", column)]
        if len(numbers) != 1:
            self._refuse("it is not plain which column to forecast. Name it with --target")
        return (numbers[0],)

    def _values(self) -> list[str]:
        """Return the columns that may hold values."""
        rest = [c for c in self._rest() if not c.startswith(UNNAMED) and c not in self.table.keys]
        return [c for c in rest if not (len(self.time) > 1 and not self.clock and unit_of(c))]

    def _find_series(self) -> tuple[str, ...]:
        rest = self._values()
        kinds = ("number", "empty") if "number" in map(self.kind, rest) else ("percent", "empty")
        series = [column for column in rest if self.kind(column) in kinds]
        if self.time and len(series) > 1:
            series = [c for c in series if fold(c) not in ("id", "index")]
        if not series and len(rest) != 1:
            self._refuse("no column holds numbers to forecast. Name one with --target")
        earlier = self.remembered.get("target")
        passed_over = [x for x in series or rest if x in self.remembered.get("ignored", ())]
        if earlier and passed_over and not self.options.layout:
            self._refuse(
                f"the target {some(earlier)} is missing. Add it or, to forecast "
                f"{some(passed_over, 3)} instead, give --target"
            )
        return tuple(series or rest)


def _summaries_among(columns: list[str]) -> set[str]:
    """Return the few columns that are named as the totals or means of the others."""
    found = {column for column in columns if _SUMMARY.search(fold(column))}
    return found if 2 * len(found) < len(columns) else set()


def _dated_among(columns: list[str]) -> list[str]:
    """Return the columns that are named after dates, in words or as numbers such as 202403."""
    dates = [column for column in columns if cell_kind(column) == "date"]
    if len(dates) > 1:
        return dates
    numbers = [x for x in columns if cell_kind(x) == "number" and not year_in(x)]
    return numbers if are_numbered_dates(numbers) else []


def _names_a_step(column: str) -> bool:
    numbered = re.fullmatch(rf"(?i)([a-z]{{0,6}}[ _.]?|{UNNAMED})\d+", column)
    return bool(numbered or year_in(column)) or cell_kind(column) == "date"
