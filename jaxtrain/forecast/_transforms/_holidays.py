"""Public holidays: as known covariates, and as an effect that is measured around any network.

A holiday comes once a year, which is too seldom for a network to learn much of it. So its effect is
measured against the same time of the weeks around it, taken out of the history, and put back into
the forecast, as seasonal adjustment does.
"""

import dataclasses
from collections.abc import Iterator
from typing import Self

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, suggest
from jaxtrain.forecast._series._frequency import DAY, MINUTE
from jaxtrain.forecast._series._panel import Origins, Panel
from jaxtrain.forecast._transforms._transform import (
    NormalScores,
    Transform,
    Transformed,
    Undo,
    unchanged,
)

COLUMN = "(holiday)"
_DAYS_AROUND = (2, -2, 1, -1, 0)  # Where two holidays claim a day, the later of these has it.
_WEEKS = (1, 2, 3)
_RETURNS = 0.05  # With so few negative values, a holiday's effect is still a share of the usual.
# Each effect is of what those before it have left.
_EFFECTS = (
    ("day", "weekend"),
    ("day", "weekend", "minute"),
    ("name", "day"),
    ("name", "day", "weekend"),
    ("name", "day", "minute"),
)

Effects = list[dict[str, float]]
"""JSON data: for each of `_EFFECTS`, the effect that all series share, by its key."""


def checked_code(code: str) -> str:
    """Return a country (`US`), a subdivision (`US-CA`) or a market (`NYSE`), spelt properly."""
    import holidays

    place, _, part = str(code).strip().replace("_", "-").partition("-")
    known = holidays.list_supported_countries() | holidays.list_supported_financial()
    if (place := place.upper()) not in known:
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


def has_daily_steps(panel: Panel) -> bool:
    """Whether the steps are days or parts of them, so that a holiday's own effect shows."""
    return _steps_in_a_week(panel) > 1


def without_holidays(panel: Panel, origins: Origins, code: str) -> Panel:
    """Return a panel that is forecast as if no holiday came from each series' origin on.

    It must already reach as far as the forecasts do, and `origins` has one origin a series.
    """
    column = HolidayCovariate(code).apply(panel)[0].known[COLUMN].values
    series, positions = panel.points()
    return panel.with_known(COLUMN, column * (positions < panel.first_origins(origins)[series]))


def holiday_names(panel: Panel, code: str) -> np.ndarray:
    """Return the names of each step's holidays, or "" for none, laid out like `panel.values`."""
    series, positions = panel.points()
    first, stop = (_wall_ticks(panel, series, positions + more) // DAY for more in (0, 1))
    if has_daily_steps(panel):
        stop = first + 1
    names = _names(code, np.append(first, stop))
    spans = np.array(list(names)).searchsorted([first, stop])
    spans, codes = np.unique(spans, axis=1, return_inverse=True)
    texts = ["; ".join(list(names.values())[start:end]) for start, end in spans.T]
    return np.array(texts, object)[codes.ravel()]


@dataclasses.dataclass(frozen=True)
class HolidayCovariate(Transform):
    """Adds a known covariate: how many holidays a step has, or has right beside it.

    A panel that has the covariate keeps it, and no holiday has an effect where it is 0.
    """

    code: str

    def apply(self, panel: Panel, origins: Origins | None = None) -> tuple[Panel, Undo]:
        if COLUMN in panel.known:
            return panel, unchanged
        if not panel.clock.dated:
            raise InputError(f"{panel.name} has no dates, and --holidays needs them. Give --time.")
        series, positions = panel.points()
        starts = _wall_ticks(panel, series, positions) // DAY
        if has_daily_steps(panel):
            column = 0.25 ** np.abs(_labels(self.code, starts)["day"].to_numpy(float))
        else:
            edges = np.array([starts, _wall_ticks(panel, series, positions + 1) // DAY])
            if panel.clock.step.unit == "month":  # A date in a month stands for that month.
                edges = edges.astype("M8[D]").astype("M8[M]").astype("M8[D]").astype(int)
            days = np.array(sorted(_names(self.code, edges.ravel())))
            column = np.diff(days.searchsorted(edges), axis=0)[0]
        return panel.with_known(COLUMN, np.nan_to_num(column)), unchanged

    def apply_to_windows(self, panel: Panel, origins: Origins, normal: NormalScores) -> Transformed:
        return Transformed(self.apply(panel)[0], origins, unchanged)


@dataclasses.dataclass(frozen=True)
class HolidayEffects(Transform):
    """Takes the holidays' effects out of the series, and puts them back into the forecasts.

    Attributes:
        code: Names the holidays.
        shared: The effects that all series show. Each series adds what its own history shows.
        relative: Whether an effect is a share of the usual value, or an amount.
    """

    code: str
    shared: Effects = dataclasses.field(default_factory=list)
    relative: bool = True

    def fit(self, panel: Panel) -> Self:
        relative = bool((panel.values < 0).sum() <= _RETURNS * (panel.values > 0).sum())
        days = _Days.of(panel, self.code, relative=relative)
        terms = days.terms(panel.lengths)
        shared = [_estimate(terms, _keys(days.labels, fields)) for fields in _EFFECTS]
        return dataclasses.replace(self, shared=shared, relative=relative)

    def apply(self, panel: Panel, origins: Origins | None = None) -> tuple[Panel, Undo]:
        if origins is None:
            origins = Origins(np.arange(len(panel)), panel.lengths)
        seen = panel.first_origins(origins)
        days = _Days.of(panel, self.code, relative=self.relative)
        effects, values = self._effects(days, seen), panel.values.copy()
        if COLUMN in panel.known:
            effects *= panel.known[COLUMN].values[days.places] > 0
        factors, shifts = np.ones(len(values)), np.zeros(len(values))
        if self.relative:
            effects = np.maximum(effects, -1)
            factors[days.places] += effects
            # Only earlier weeks are used, so that no later value reaches a forecast.
            usual = days.usual(panel.lengths, [-week for week in _WEEKS])[days.places]
            own = values[days.places]
            usual = np.where(np.isnan(usual), own / np.maximum(1 + effects, 0.1), usual)
            values[days.places] = np.maximum(own - effects * usual, np.where(own < 0, -np.inf, 0))
        else:
            shifts[days.places] = effects * days.sizes(seen)[days.labels["series"]]
            values -= shifts
        starts = panel.offsets[origins.series] + origins.positions

        def undo(forecasts: np.ndarray) -> np.ndarray:
            places = starts[:, None, None] + np.arange(forecasts.shape[1])[:, None]
            return forecasts * factors[places] + shifts[places]

        return panel.with_values(values), undo

    def apply_to_windows(self, panel: Panel, origins: Origins, normal: NormalScores) -> Transformed:
        """A series' own effects are measured once, before the first of its windows."""
        adjusted, undo = self.apply(panel, origins)
        return Transformed(adjusted, origins, undo)

    def _effects(self, days: "_Days", seen: np.ndarray) -> np.ndarray:
        """Return the effect at each of `days`, as the first `seen[i]` points show it."""
        terms, effects = days.terms(seen), np.zeros(len(days.labels))
        for fields, table in zip(_EFFECTS, self.shared, strict=True):
            effects += _keys(days.labels, fields).map(table).fillna(0).to_numpy(float)
        terms["excess"] -= effects * terms["scale"]
        for fields in _EFFECTS:
            keys = _keys(days.labels, ("series", *fields))
            effects += keys.map(_estimate(terms, keys)).to_numpy(float)
        return effects


@dataclasses.dataclass(frozen=True)
class _Days:
    """The points of a panel that lie on or around a holiday."""

    panel: Panel
    places: np.ndarray
    labels: pd.DataFrame
    relative: bool

    @classmethod
    def of(cls, panel: Panel, code: str, *, relative: bool) -> "_Days":
        series, positions = panel.points()
        days, ticks = np.divmod(_wall_ticks(panel, series, positions), DAY)
        labels = _labels(code, days)
        labels = labels.assign(series=series, minute=ticks // MINUTE, weekend=(days + 3) % 7 > 4)
        places = np.flatnonzero(labels["name"].notna())
        return cls(panel, places, labels.iloc[places].reset_index(drop=True), relative)

    def usual(self, seen: np.ndarray, weeks: list[int]) -> np.ndarray:
        """Return each point's mean over the ordinary points that are so many weeks from it."""
        (series, positions), week = self.panel.points(), _steps_in_a_week(self.panel)
        ordinary = np.where(positions < seen[series], self.panel.values, np.nan)
        ordinary[self.places] = np.nan

        def others() -> Iterator[np.ndarray]:
            for lag in week * np.array(weeks):
                inside = (positions + lag >= 0) & (positions + lag < seen[series])
                yield np.where(inside, np.roll(ordinary, -lag), np.nan)

        return pd.DataFrame(dict(enumerate(others()))).mean(axis=1).to_numpy()

    def sizes(self, seen: np.ndarray) -> np.ndarray:
        """Return each series' own unit, so that large ones don't outvote the rest."""
        series, positions = self.panel.points()
        values = pd.Series(np.where(positions < seen[series], self.panel.values, np.nan))
        sizes = values.groupby(series).agg("mean" if self.relative else "std")
        return np.nan_to_num(sizes.reindex(range(len(self.panel))).to_numpy())

    def terms(self, seen: np.ndarray) -> pd.DataFrame:
        """For each of these points: its excess, the variance of that by chance, and its scale."""
        series, positions = self.panel.points()
        sizes = self.sizes(seen)
        sizes = np.where(sizes > 0, sizes, np.nan)[series]
        usual = self.usual(seen, [sign * week for week in _WEEKS for sign in (-1, 1)])
        excess = np.where(positions < seen[series], (self.panel.values - usual) / sizes, np.nan)
        squares = excess**2
        squares[self.places] = np.nan
        variance = pd.Series(squares).groupby(series).transform("mean").to_numpy()
        scale = usual / sizes if self.relative else np.ones(len(usual))
        terms = pd.DataFrame({"excess": excess, "variance": variance, "scale": scale})
        terms = terms.iloc[self.places].reset_index(drop=True)
        return terms.where(terms.notna().all(axis=1), 0, axis=0)


def _estimate(terms: pd.DataFrame, keys: pd.Series) -> dict[str, float]:
    """Return the effect for each key, and take it out of `terms`.

    One that stands clear of chance counts in full, as when a shop is shut, and a faint one hardly.
    """
    sums = terms.groupby(keys).sum()
    evidence = (sums["excess"] ** 2 / (sums["variance"] + 1e-12)) ** 2
    effects = (sums["excess"] / sums["scale"].where(sums["scale"] > 0)).fillna(0)
    effects *= evidence / (evidence + 2**4)  # It counts half at two standard errors.
    terms["excess"] -= keys.map(effects).astype(float) * terms["scale"]
    return effects.round(5).to_dict()


def _keys(labels: pd.DataFrame, fields: tuple[str, ...]) -> pd.Series:
    first, *rest = (labels[field].astype(str) for field in fields)
    return first.str.cat(rest, sep="|")


def _labels(code: str, days: np.ndarray) -> pd.DataFrame:
    """Return, for days since 1970, the `name` of any holiday nearby, and the `day` from it."""
    names = _names(code, days)
    near = {day + gap: (name, gap) for gap in _DAYS_AROUND for day, name in names.items()}
    table = pd.DataFrame(list(near.values()), list(near), ["name", "day"]).astype({"day": float})
    return table.reindex(days).reset_index(drop=True)


def _names(code: str, days: np.ndarray) -> dict[int, str]:
    import holidays

    place, _, part = code.partition("-")
    first, last = np.array([days.min() - 7, days.max() + 7], "M8[D]").astype("M8[Y]").astype(int)
    kind, years = getattr(holidays, place), range(max(1970 + first, 1), min(1971 + last, 9999))
    # The names are keys of what a run stores, so they must not follow the machine's language.
    found = kind(subdiv=part or None, years=years, language=kind().default_language)
    return {int(np.datetime64(date, "D").astype(int)): found[date] for date in sorted(found)}


def _wall_ticks(panel: Panel, series: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return panel.clock.times(series, positions).tz_localize(None).as_unit("us").asi8


def _steps_in_a_week(panel: Panel) -> int:
    """Return 0 if a week is not a whole number of them."""
    step = panel.clock.step
    if step.unit in ("number", "month") or step.seconds > 86_400:
        return 0
    week = np.diff(step.to_axis(np.array([0, 7 * DAY])))[0]
    return 0 if week % step.span else int(week // step.span)
