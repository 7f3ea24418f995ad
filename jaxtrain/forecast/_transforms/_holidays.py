"""Public holidays: as a known covariate, and as an effect that is measured around any network.

A holiday comes once a year, which is too seldom for a network to learn much of it. So its effect is
measured against like steps without a holiday, taken out of the history, and put back into the
forecast, as seasonal adjustment does.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd

from jaxtrain._base import InputError
from jaxtrain.forecast._series._frequency import DAY, MINUTE, MONTHLY
from jaxtrain.forecast._series._holiday_calendar import (
    HolidayDates,
    check_covered,
    holiday_dates,
    holidays_around,
)
from jaxtrain.forecast._series._panel import Origins, Panel, spans
from jaxtrain.forecast._series._statistics import is_like_demand
from jaxtrain.forecast._series._weeks import WEEKLY, days_of_steps, wall_ticks
from jaxtrain.forecast._transforms._evidence import (
    agrees_with_median,
    chances_of_being_real,
    sparse_regression,
)
from jaxtrain.forecast._transforms._transform import (
    NormalScores,
    Transform,
    Transformed,
    Undo,
    scaling_back,
    unchanged,
)

COLUMN = "(holiday)"
_DAYS_AROUND = (0, -1, 1, -2, 2)  # Where two holidays claim a day, the earlier of these has it.
_DAYS_IN_WEEKS = (0, -1, 1, -2, 2, -3, 3)  # Each counts in the week that it falls in.
_BEFORE, _AROUND = (-1, -2, -3), (-1, 1, -2, 2, -3, 3)  # In weeks, or for months in years.
_LAST_RESORT = 1e-3  # The weight of a day that should count only if a holiday has no other.
# Each effect is of what those before it have left.
_EFFECTS = (
    ("day", "weekend"),
    ("day", "weekend", "minute"),
    ("name", "day"),
    ("name", "day", "weekend"),
    ("name", "day", "minute"),
    ("name", "day", "observed"),
)

Effects = list[dict[str, float]]
"""JSON data: for each of `_EFFECTS`, the effect that all series share, by its key."""


def shows_holiday_effects(panel: Panel) -> bool:
    """Whether a step has like ones without its holiday, against which an effect is measured."""
    return _steps_between_like_ones(panel) > 0


def without_holidays(panel: Panel, origins: Origins, code: str) -> Panel:
    """Return a panel that is forecast as if no holiday came from each series' origin on.

    It must already reach as far as the forecasts do, and `origins` has one origin a series.
    """
    column = HolidayCovariate(code).apply(panel)[0].known[COLUMN].values
    series, positions = panel.points()
    is_past = positions < panel.first_origins(origins)[series]
    return panel.with_known(COLUMN, np.where(is_past, column, -0.0))


def holiday_names(panel: Panel, code: str) -> np.ndarray:
    """Return the names of each step's holidays, or "" for none, laid out like `panel.values`."""
    edges = _edges(panel)
    calendar = holidays_around(code, edges)
    rows = calendar["date"].to_numpy().searchsorted(edges)
    names = calendar["name"].tolist()
    pairs = rows[0] * (len(names) + 1) + rows[1]
    _, firsts, codes = np.unique(pairs, return_index=True, return_inverse=True)
    texts = ["; ".join(dict.fromkeys(names[start:end])) for start, end in rows.T[firsts]]
    return np.array(texts, object)[codes]


@dataclasses.dataclass(frozen=True)
class HolidayCovariate(Transform):
    """Adds a known covariate: how many holidays a step has, or has right beside it.

    A panel that has the covariate keeps it. Where it is -0.0, which a network reads as 0, no
    holiday has an effect. A plain 0 can't say so, since a week without a holiday may have its eve.
    """

    code: str

    def apply(self, panel: Panel, origins: Origins | None = None) -> tuple[Panel, Undo]:
        if COLUMN in panel.known:
            return panel, unchanged
        if not panel.clock.dated:
            raise InputError(f"{panel.name} has no dates, and --holidays needs them. Give --time.")
        edges = _edges(panel)
        check_covered(self.code, edges[0], panel.name)
        calendar = holidays_around(self.code, edges).drop_duplicates("date")
        near = _holidays_near(panel, edges, calendar)
        column = np.bincount(near["place"], 0.25 ** near["day"].abs(), len(panel.values))
        return panel.with_known(COLUMN, column), unchanged

    def apply_to_windows(self, panel: Panel, origins: Origins, normal: NormalScores) -> Transformed:
        return Transformed(self.apply(panel)[0], origins, unchanged)


@dataclasses.dataclass(frozen=True)
class HolidayEffects(Transform):
    """Takes the holidays' effects out of the series, and puts them back into the forecasts.

    Attributes:
        code: Names the holidays.
        shared: The effects that all series show. Each series adds what its own history shows.
        relative: Whether an effect is a share of the usual value, or an amount.
        dates: Of each holiday that `shared` may name. They identify it, whatever it is called now.
        joint: Whether effects are judged together, and a week has the days around a holiday too.
            It is false in runs before format 7.
    """

    code: str
    shared: Effects = dataclasses.field(default_factory=list)
    relative: bool = True
    dates: HolidayDates = dataclasses.field(default_factory=dict)
    joint: bool = True

    def fit(self, panel: Panel) -> Self:
        relative = is_like_demand(panel)
        dates = holiday_dates(self.code, _edges(panel))
        fitted = dataclasses.replace(self, relative=relative, dates=dates)
        days = _Days.of(panel, fitted)
        terms, shared = days.terms(panel.lengths), []
        for fields in _EFFECTS:
            effects = days.estimate(terms, fields)
            shared.append(dict(zip(days.keys(fields), effects.tolist(), strict=True)))
        return dataclasses.replace(fitted, shared=shared)

    def apply(self, panel: Panel, origins: Origins | None = None) -> tuple[Panel, Undo]:
        if origins is None:
            origins = Origins(np.arange(len(panel)), panel.lengths)
        seen = panel.first_origins(origins)
        days = _Days.of(panel, self)
        effects, values = self._effects(days, seen), panel.values.copy()
        if COLUMN in panel.known:
            column = panel.known[COLUMN].values
            effects *= (column >= 0) & ~np.signbit(column)
        factors, shifts = np.ones(len(values)), np.zeros(len(values))
        if self.relative:
            factors += np.maximum(effects, -1)
            places = np.flatnonzero(effects)
            own, factor = values[places], factors[places]
            # Only earlier steps are used, so that no later value reaches a forecast.
            usual = days.usual(panel.lengths, _BEFORE)[places]
            usual = np.where(np.isnan(usual), own / np.maximum(factor, 0.1), usual)
            values[places] = np.maximum(own - (factor - 1) * usual, np.where(own < 0, -np.inf, 0))
        else:
            shifts = effects * np.repeat(days.sizes(seen), panel.lengths)
            values -= shifts
        return panel.with_values(values), scaling_back(panel, origins, factors, shifts)

    def apply_to_windows(self, panel: Panel, origins: Origins, normal: NormalScores) -> Transformed:
        """A series' own effects are measured once, before the first of its windows."""
        adjusted, undo = self.apply(panel, origins)
        return Transformed(adjusted, origins, undo)

    def _effects(self, days: "_Days", seen: np.ndarray) -> np.ndarray:
        """Return the effect at each point, as the first `seen[i]` points of its series show it."""
        terms, effects = days.terms(seen), np.zeros(len(days.labels))
        for fields, table in zip(_EFFECTS, self.shared, strict=True):
            effects += days.keys(fields).map(table).fillna(0).to_numpy(float)
        days.take_out(terms, effects)
        for fields in _EFFECTS:
            effects += days.estimate(terms, ("series", *fields))
        return days.combined(effects)


@dataclasses.dataclass(frozen=True)
class _Days:
    """The holidays of a panel's points. `labels` has a row for each holiday of each point."""

    panel: Panel
    labels: pd.DataFrame
    relative: bool
    joint: bool

    @classmethod
    def of(cls, panel: Panel, effects: HolidayEffects) -> "_Days":
        edges = _edges(panel)
        calendar = holidays_around(effects.code, edges, effects.dates)
        if panel.clock.step == MONTHLY:  # A holiday that keeps to its month is part of the season.
            moving = [name for name, days in effects.dates.items() if _count_months(days) > 1]
            calendar = calendar[calendar["name"].isin(moving) & ~calendar["observed"]]
        labels = _holidays_near(panel, edges, calendar, around_weeks=effects.joint)
        # A week may have both a holiday and its observed day, which makes one day off.
        same = ["place", "name", "day"]
        labels["weekend"] = labels.groupby(same)["weekend"].transform("all")
        is_repeat = labels["observed"] & labels.duplicated(same, keep=False)
        labels = labels[~is_repeat].reset_index(drop=True)
        points = panel.points().take(labels["place"].to_numpy())
        minutes = wall_ticks(panel, *points) % DAY // MINUTE * _has_daily_steps(panel)
        labels = labels.assign(series=points.series, minute=minutes)
        return cls(panel, labels, effects.relative, effects.joint)

    @property
    def places(self) -> np.ndarray:
        return self.labels["place"].to_numpy()

    def groups(self, fields: tuple[str, ...]) -> np.ndarray:
        """Number the rows, so that those that agree in these fields have one number."""
        return self.labels.groupby(list(fields)).ngroup().to_numpy()

    def keys(self, fields: tuple[str, ...]) -> pd.Series:
        """Return each row's fields as one text."""
        groups = self.groups(fields)
        firsts = self.labels.iloc[np.unique(groups, return_index=True)[1]]
        texts = ["|".join(map(str, row)) for row in firsts[list(fields)].to_numpy(object)]
        return pd.Series(np.array(texts, object)[groups], dtype=object)

    def combined(self, effects: np.ndarray) -> np.ndarray:
        """Return each point's effect: the strongest on a day, and the sum in a longer step."""
        if not _has_daily_steps(self.panel):
            return np.bincount(self.places, effects, len(self.panel.values)).astype(float)
        lowest, highest = np.zeros((2, len(self.panel.values)))
        np.minimum.at(lowest, self.places, effects)
        np.maximum.at(highest, self.places, effects)
        return np.where(highest > -lowest, highest, lowest)

    def _mean_at(self, seen: np.ndarray, distances: Sequence[int]) -> np.ndarray:
        """Return each point's mean over the ordinary points that are so many like steps from it."""
        series, positions = self.panel.points()
        values = np.where(positions < seen[series], self.panel.values, np.nan)
        level = np.full(len(values), float(self.relative))
        if self.panel.clock.step == MONTHLY:  # Years differ in their levels.
            level = pd.Series(values).rolling(12).mean().where(positions >= 11).to_numpy()
        ordinary = values / np.where(level > 0, level, np.nan) if self.relative else values - level
        ordinary[self.places] = np.nan
        others = {}
        for lag in _steps_between_like_ones(self.panel) * np.array(distances):
            inside = (positions + lag >= 0) & (positions + lag < seen[series])
            others[lag] = np.where(inside, np.roll(ordinary, -lag), np.nan)
        mean = pd.DataFrame(others).mean(axis=1).to_numpy()
        return mean * level if self.relative else mean + level

    def usual(self, seen: np.ndarray, distances: Sequence[int]) -> np.ndarray:
        """Return each point's usual value. Amid weeks that all have a holiday, look further."""
        usual = self._mean_at(seen, distances)
        if self.joint and self.panel.clock.step == WEEKLY:
            further = self._mean_at(seen, [each + 3 * np.sign(each) for each in distances])
            usual = np.where(np.isnan(usual), further, usual)
        return usual

    def sizes(self, seen: np.ndarray) -> np.ndarray:
        """Return each series' own unit, so that large ones don't outvote the rest."""
        series, positions = self.panel.points()
        values = pd.Series(np.where(positions < seen[series], self.panel.values, np.nan))
        sizes = values.groupby(series).agg("mean" if self.relative else "std")
        return np.nan_to_num(sizes.reindex(range(len(self.panel))).to_numpy())

    def terms(self, seen: np.ndarray) -> pd.DataFrame:
        """For each row: its point's excess, its variance by chance, its scale, the effect taken."""
        series, positions = self.panel.points()
        sizes = self.sizes(seen)
        sizes = np.where(sizes > 0, sizes, np.nan)[series]
        usual = self.usual(seen, _AROUND)
        excess = np.where(positions < seen[series], (self.panel.values - usual) / sizes, np.nan)
        squares = excess**2
        squares[self.places] = np.nan
        variance = pd.Series(squares).groupby(series).transform("mean").to_numpy()
        scale = usual / sizes if self.relative else np.ones(len(usual))
        terms = pd.DataFrame({"excess": excess, "variance": variance, "scale": scale})
        terms = terms.iloc[self.places].reset_index(drop=True).assign(taken=0.0)
        return terms.where(terms.notna().all(axis=1), 0, axis=0)

    def estimate(self, terms: pd.DataFrame, fields: tuple[str, ...]) -> np.ndarray:
        """Return each row's effect, from the rows with the same fields, and take it out of `terms`.

        One that stands clear of chance counts in full, as when a shop is shut, and a faint one
        hardly. An observed day has the effect of the holiday's own, and adds what it shows itself.
        """
        is_idle = "minute" in fields and not self.labels["minute"].any()
        if self.panel.clock.step == MONTHLY:  # Its few holidays have nothing in common.
            is_idle |= "name" not in fields
        if self.labels.empty or (self.joint and is_idle):
            return np.zeros(len(self.labels))
        units = self.labels["series"].to_numpy() * ("series" in fields)
        if self.joint and fields[-2:] == ("name", "day") and not _has_daily_steps(self.panel):
            effects = self._regressed(terms, fields, units)
        else:
            effects = self._averaged(terms, fields, units)
        self.take_out(terms, effects)
        return effects.round(5)

    def _regressed(
        self, terms: pd.DataFrame, fields: tuple[str, ...], units: np.ndarray
    ) -> np.ndarray:
        """A week or a month has the sum of several days' effects, which other years tell apart."""
        groups, observed = self.groups(fields), self.labels["observed"].to_numpy()
        prior = 0.5 ** self.labels["day"].abs().to_numpy()
        effects = sparse_regression(terms, self.places, 2 * groups + observed, units, prior)
        counts = np.bincount(groups, ~observed).clip(1)
        return (np.bincount(groups, effects * ~observed) / counts)[groups]

    def _averaged(
        self, terms: pd.DataFrame, fields: tuple[str, ...], units: np.ndarray
    ) -> np.ndarray:
        observed, is_own_day = self.labels["observed"].to_numpy(), self.labels["day"].eq(0).values
        sharers = np.bincount(self.places)[self.places]
        weights = np.where(observed, _LAST_RESORT, 1)
        if "observed" in fields:
            weights = observed * 1.0
        if _has_daily_steps(self.panel):  # A shared day can't tell which holiday had the effect.
            weights, sharers = weights * np.where(sharers > 1, _LAST_RESORT, 1), 1
        else:  # Only the regression tells the days around a holiday from its own.
            weights = weights * is_own_day
            sharers = np.bincount(self.places, is_own_day)[self.places]
        if self.joint and self.relative:  # What raises a value raises its noise too.
            shown = terms["taken"] + (terms["excess"] / terms["scale"]).fillna(0).clip(upper=0)
            terms = terms.assign(variance=terms["variance"] * (1 + shown.clip(lower=0)) ** 2)
        terms = terms.assign(scale=terms["scale"] * sharers)
        groups = self.groups(fields)
        if self.joint and "name" not in fields:
            weights = weights * self._are_typical(terms, fields, weights)
        effects, squares = _means(terms, groups, weights)
        effects *= squares**2 / (squares**2 + 2**4)  # It counts half at two standard errors.
        if self.joint:
            families, tried = np.zeros(len(effects), int), squares > 0
            families[groups] = 2 * units + is_own_day
            effects[tried] *= chances_of_being_real(squares[tried], families[tried])
        return effects[groups]

    def _are_typical(
        self, terms: pd.DataFrame, fields: tuple[str, ...], weights: np.ndarray
    ) -> np.ndarray:
        """Whether each row's holiday is like most, so that it shows what they have in common."""
        holidays = self.groups((*fields, "name"))
        effects, squares = _means(terms, holidays, weights)
        families = np.zeros(len(effects), int)
        families[holidays] = self.groups(fields)
        is_measured = np.bincount(holidays, weights * terms["scale"]) > 0
        families[~is_measured] = families.max() + 1
        errors = np.abs(effects) / np.sqrt(squares + 1e-12)
        # One holiday's eve says nothing of another's.
        has_others = (np.bincount(families)[families] > 1)[holidays] | self.labels["day"].eq(0)
        return agrees_with_median(effects, errors, families)[holidays] & has_others.to_numpy()

    def take_out(self, terms: pd.DataFrame, effects: np.ndarray) -> None:
        if not _has_daily_steps(self.panel):
            effects = self.combined(effects)[self.places]
        terms["excess"] -= effects * terms["scale"]
        terms["taken"] += effects


def _means(
    terms: pd.DataFrame, groups: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's mean effect, and the square of its z-score."""
    excess = np.bincount(groups, weights * terms["excess"])
    variance = np.bincount(groups, weights**2 * terms["variance"])
    scale = np.bincount(groups, weights * terms["scale"])
    effects = np.divide(excess, scale, out=np.zeros(len(scale)), where=scale > 0)
    return effects, excess**2 / (variance + 1e-12)


def _holidays_near(
    panel: Panel, edges: np.ndarray, calendar: pd.DataFrame, *, around_weeks: bool = False
) -> pd.DataFrame:
    """Return a row for each holiday in each step. A day without one has those nearest to it.

    `place` is the step's index in the panel's values, and `day` counts from the holiday.
    """
    dates, places, found = calendar["date"].to_numpy(), np.arange(edges.shape[1]), []
    is_daily = _has_daily_steps(panel)
    days: Sequence[int] = _DAYS_AROUND if is_daily else (0,)
    if around_weeks and panel.clock.step == WEEKLY:
        days = _DAYS_IN_WEEKS
    for day in days:
        first, stop = dates.searchsorted(edges[:, places] - day)
        rows = calendar[["name", "date", "observed"]].iloc[spans(first, stop - first)]
        weekend = (rows["date"] + day + 3) % 7 > 4
        found.append(
            rows.assign(place=places.repeat(stop - first), day=float(day), weekend=weekend)
        )
        if is_daily:
            places = places[first == stop]
        else:  # Only a holiday's own date has days around it.
            calendar = calendar[~calendar["observed"]]
            dates = calendar["date"].to_numpy()
    return pd.concat(found, ignore_index=True)


def _edges(panel: Panel) -> np.ndarray:
    """Return the first day of each step and the day after its last, shape (2, points)."""
    if _has_daily_steps(panel):
        return wall_ticks(panel, *panel.points()) // DAY + np.array([[0], [1]])
    return days_of_steps(panel)


def _count_months(days: Sequence[int]) -> int:
    return len(np.unique(np.array(days, "M8[D]").astype("M8[M]").astype(int) % 12))


def _has_daily_steps(panel: Panel) -> bool:
    """Whether the steps are days or parts of them."""
    return panel.clock.step != MONTHLY and _steps_between_like_ones(panel) > 1


def _steps_between_like_ones(panel: Panel) -> int:
    """Return those of a week, or for months of a year. It is 0 if there is no whole number."""
    step = panel.clock.step
    if step in (WEEKLY, MONTHLY):
        return 1 if step == WEEKLY else 12
    if step.unit in ("number", "month") or step.seconds > 86_400:
        return 0
    week = np.diff(step.to_axis(np.array([0, 7 * DAY])))[0]
    return 0 if week % step.span else int(week // step.span)
