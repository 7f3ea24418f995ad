"""Joining a history with the steps to forecast: their known covariates, and any actuals."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxtrain._base import LOG, InputError, some
from jaxtrain.forecast._series._panel import Origins, Panel, offsets_of

# A future frame may span twice the horizon, and so many more steps or days.
_SPARE_STEPS, _SPARE_DAYS = 14, 10
_MOST_HORIZONS = 200  # Each of them is one more forecast.


class Targets(NamedTuple):
    """The steps that are to be forecast. The panel reaches as far as they do.

    Attributes:
        steps: Each one's steps from its origin, shape (windows, horizon), and then any -1s. They
            count up from 0, unless a future frame skips some.
    """

    panel: Panel
    origins: Origins
    steps: np.ndarray

    @classmethod
    def of(cls, panel: Panel, origins: Origins, horizon: int) -> "Targets":
        return cls(
            panel, origins, np.broadcast_to(np.arange(horizon), (len(origins.series), horizon))
        )

    @property
    def skips(self) -> bool:
        return bool((self.steps != np.arange(self.steps.shape[1])).any())

    def are_new(self) -> np.ndarray:
        """Return which windows have no value before them."""
        return np.isnan(self.panel.last_values(self.origins))

    def have_plans(self) -> np.ndarray:
        """Return which windows have any value of a known covariate from their origin on."""
        series, positions = self.origins
        found = np.zeros(len(series), bool)
        for column in self.panel.known.values():
            seen, offsets = offsets_of(~column.is_missing), self.panel.offsets
            found |= seen[offsets[series + 1]] > seen[offsets[series] + positions]
        return found

    def take(self, windows: np.ndarray) -> "Targets":
        """Return these windows, each with its own series and with no others."""
        series, positions = self.origins.take(windows)
        origins = Origins(np.arange(len(series)), positions)
        return Targets(self.panel.take(series), origins, self.steps[windows])

    def check_totals(self, total: int) -> None:
        """Raise if a future's rows make no sum of `total` steps for a series, or too few."""
        rows = (self.steps >= 0).sum(1)
        most = max(rows.max() // total, 1)
        short = np.flatnonzero(rows < most * total)
        if total > 1 and len(short):
            listing = some(
                f"{self.panel.ids[self.origins.series[i]]!r} has {rows[i]}" for i in short
            )
            raise InputError(
                f"The future has too few rows for totals of {total}. Each series needs "
                f"{most * total}, but {listing}. Add the steps that are missing."
            )
        if total > 1 and most < self.steps.shape[1] // total:
            LOG.warning(f"The future has rows for only {most} of the totals of {total} steps.")

    def warn_of_unscored(self, total: int) -> None:
        """Name the series that have no actual value, or no whole sum of `total` of them."""
        lacking = self.origins.series[np.isnan(summed(self.actuals(), total)).all(1)]
        if 0 < len(lacking) < len(self.steps):
            listing = some(self.panel.ids[index] for index in lacking)
            LOG.warning(f"{len(lacking)} series lack actuals, and are not scored: {listing}.")

    def actuals(self) -> np.ndarray:
        values = self.panel.ahead(self.origins, int(self.steps.max()) + 1)
        return np.where(self.steps >= 0, np.take_along_axis(values, self.steps, axis=1), np.nan)


def with_future(
    history: Panel,
    horizon: int,
    target: Panel | None = None,
    known: Panel | None = None,
    *,
    together: bool = False,
) -> Targets:
    """Return a forecast from the end of each series.

    Args:
        history: If nothing else gives its known covariates, its last rows without a target do.
        horizon: Steps to forecast.
        target: The actuals that follow the history, perhaps with known covariates.
        known: The known covariates that follow it. Its values are NaN where it has no row.
        together: The series see each other, so even one that is not scored needs its covariates.
    """
    targets = Targets.of(history, Origins(np.arange(len(history)), history.lengths), horizon)
    if known is not None:
        targets = targets._replace(steps=_steps_in(known, horizon))
    length = horizon * (int(targets.steps.max()) // horizon + 1)
    panel, origins = history.extended(length, target), targets.origins
    if known is not None:
        panel = dataclasses.replace(panel, known=history.extended(length, known).known)
    elif history.known and target is None:
        origins = origins._replace(positions=history.observed_lengths())
        if (origins.positions == history.lengths).all():
            raise InputError(
                f"This model needs the known covariates {', '.join(history.known)} for the "
                f"{horizon} steps after the end of {history.name}. Give them with --future FILE "
                "(future=frame), or as further rows with an empty target."
            )
    targets = targets._replace(panel=panel, origins=origins)
    # A step that is not scored needs nothing. A new item without a plan has those of its peers.
    needed = ~np.isnan(targets.actuals()) if target and not together else targets.steps >= 0
    needed = needed & ((history.observed_lengths() > 0) | targets.have_plans())[:, None]
    _check_known(targets, needed, (known or target or history).name)
    return targets


def _steps_in(future: Panel, horizon: int) -> np.ndarray:
    """Return each series' first rows, or all steps if those end too soon or lie too far off."""
    spare = _SPARE_STEPS
    if future.clock.dated:
        spare = max(spare, int(_SPARE_DAYS * 86_400 / future.clock.step.seconds))
    limit = min(2 * horizon + spare, _MOST_HORIZONS * horizon)
    starts = Origins(np.arange(len(future)), np.zeros(len(future), int))
    has_row = ~np.isnan(future.ahead(starts, int(np.clip(future.lengths.max(), horizon, limit))))
    steps = np.argsort(~has_row, axis=1, kind="stable")[:, :horizon]
    steps = np.where(np.take_along_axis(has_row, steps, axis=1), steps, -1)
    is_cut_off = (steps[:, -1] < 0) & (future.lengths > limit)
    skips = (steps.max(1) >= horizon - 1) & ~is_cut_off
    return np.where(skips[:, None], steps, np.arange(horizon))


def _check_known(targets: Targets, needed: np.ndarray, name: str) -> None:
    panel, origins, steps = targets
    places = (panel.offsets[:-1] + origins.positions)[:, None] + steps
    for label, column in panel.known.items():
        missing = needed & column.take(places).is_missing
        if missing.any():
            series, row = np.argwhere(missing)[:1].T
            position = origins.positions[series] + steps[series, row]
            time = panel.clock.format(panel.clock.times(series, position))
            raise InputError(
                f"{name}: series {panel.ids[series[0]]!r} has no value of the known covariate "
                f"{label!r} for {time[0]} ({missing.sum()} such values are missing). Give each "
                f"series all {steps.shape[1]} steps ahead, in --future FILE (future=frame)."
            )


def summed(values: np.ndarray, total: int) -> np.ndarray:
    """Add up each `total` steps of (windows, horizon, ...), and drop any that are left over."""
    count = values.shape[1] // total
    return values[:, : count * total].reshape(len(values), count, total, *values.shape[2:]).sum(2)
