"""From the series that were read to those that a network learns from."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxtrain._base import LOG, InputError, note, some, without_warnings
from jaxtrain.forecast._io._options import COVARIATE_ROLES
from jaxtrain.forecast._model._config import ForecasterConfig, as_head
from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._train._holding_out import lengths_to_train_on
from jaxtrain.forecast._train._job import Job
from jaxtrain.forecast._train._options import ForecastOptions
from jaxtrain.forecast._transforms._cleaning import cleaned
from jaxtrain.forecast._transforms._effects._effects import CovariateEffects, unchosen
from jaxtrain.forecast._transforms._holidays import COLUMN, HolidayEffects, shows_holiday_effects
from jaxtrain.forecast._transforms._new_items import NewItems
from jaxtrain.forecast._transforms._slow_sellers import SlowSellers
from jaxtrain.forecast._transforms._support import Support
from jaxtrain.forecast._transforms._transform import fit_and_apply, held_out_origins
from jaxtrain.forecast._windows._groups import with_slots
from jaxtrain.zoo import PretrainedNet, find_network, identify_network, trait


class TrainingData(NamedTuple):
    raw: Panel  # As it was read.
    clean: Panel  # Without outliers. Validation scores against these values.
    panel: Panel  # After all the transforms, as the network sees it.
    lengths: np.ndarray  # How much of each series comes before its validation steps.
    transforms: tuple[Any, ...]  # Those from `clean` to `panel`, as they were fitted.
    own: int  # How many of them, the last, are the user's.

    def in_slots(self, config: ForecasterConfig) -> "TrainingData":
        """Give each series its place in a multivariate network's window."""
        if config.slots is None:
            return self
        clean = with_slots(self.clean, config.together, config.slots)
        return self._replace(
            clean=clean, panel=dataclasses.replace(self.panel, groups=clean.groups)
        )


def prepare(raw: Panel, job: Job, support: Support, *, validates: bool = True) -> TrainingData:
    """Clean the series, hold their ends out, and fit the transforms to the rest.

    Args:
        raw: The series.
        job: A run that has begun keeps its transforms, and an update fits its start's again.
        support: What a new run allows its forecasts to be.
        validates: False if nothing is trained, and so nothing is held out.
    """
    options = job.options
    clean = cleaned(raw, options.season or raw.clock.season, options.holidays)
    if not validates:
        panel, fitted = fit_and_apply(_chosen(_new(clean, options, support), clean, options), clean)
        return TrainingData(
            raw, clean, panel, np.zeros(len(raw), int), fitted, len(options.transforms)
        )
    lengths = lengths_to_train_on(clean, raw, options, job.learnt, job.lengths)
    if job.resumed:
        config = ForecasterConfig.from_json(job.resumed["task"])
        seen = None if config.fitted_on_validation else lengths
        panel, fitted = fit_and_apply(config.transforms, clean, seen, fit=False)
    else:
        transforms = unchosen(job.start.transforms) if job.start else _new(clean, options, support)
        panel, fitted = fit_and_apply(_chosen(transforms, clean, options), clean, lengths)
    data = TrainingData(raw, clean, panel, lengths, fitted, len(options.transforms))
    if data.own:
        _check_usable(data, options)
        _check_covariates_dont_leak(data, options.horizon)
    return data


def _new(panel: Panel, options: ForecastOptions, support: Support) -> list[Any]:
    """Return those of a new run, in order. The user's own are nearest to the network."""
    _check_blanks(panel)
    transforms: list[Any] = []
    reads_known = "known" in trait(find_network(options.model), "covariates")
    if options.effects and panel.known.keys() - {COLUMN}:
        season = options.season or panel.clock.season
        may_add = bool(options.holidays) or not reads_known  # A holiday is measured in the rest.
        # A pretrained network's forecasts stay those of its makers' code, unless there is cause.
        ties_add = reads_known and issubclass(find_network(options.model), PretrainedNet)
        transforms.append(CovariateEffects(options.horizon, season, may_add, ties_add=ties_add))
    if options.holidays and shows_holiday_effects(panel):
        transforms.append(HolidayEffects(options.holidays))
    elif options.holidays and not reads_known:
        raise InputError(
            f"With steps of {panel.clock.freq}, holidays are only a known covariate, which the "
            f"{identify_network(options.model)['model']} network can't use. Leave out --holidays, "
            "or use a network that can, such as the default."
        )
    if transforms:  # Rounding a scaled forecast would change its mean, so only a floor follows.
        transforms.insert(0, Support(support.non_negative))
    transforms += [support, NewItems(options.horizon)]
    if trait(find_network(options.model), "falls_back"):
        transforms.append(SlowSellers(options.season or panel.clock.season))
    return [*transforms, *options.transforms]


def _chosen(transforms: list[Any], panel: Panel, options: ForecastOptions) -> list[Any]:
    """Like the best epoch, the kind of effect is chosen with the validation steps in view."""
    built_in = len(transforms) - len(options.transforms)
    for place, each in enumerate(transforms[:built_in]):
        if isinstance(each, CovariateEffects):
            transforms[place] = each.fit(panel)
            regression = transforms[place].regression
            if regression and regression.proportional:
                names = some(sorted({term.name for term in regression.terms}))
                note(f"The effects of {names} are in proportion to the target.", options.progress)
    return transforms


def _check_blanks(panel: Panel) -> None:
    """If a blank means "no promotion", a 0 in a plan would be read as one."""
    has_target = ~np.isnan(panel.values)
    for name, column in panel.known.items():
        values = column.values[has_target]
        given = values[~np.isnan(values)]
        is_never_0 = column.categories is None and 0 < len(given) < len(values) and given.min() > 0
        if is_never_0 and (2 * len(given) < len(values) or (given == 1).all()):
            raise InputError(
                f"{panel.name}: the known covariate {name!r} is never 0, and is blank in "
                f"{1 - len(given) / len(values):.0%} of the rows. If a blank means none, write 0 "
                "there. If it means unchanged, fill in the last value."
            )


def _check_usable(data: TrainingData, options: ForecastOptions) -> None:
    """Check that the head and the network can use what the user's transforms have made."""
    reads, panel = trait(find_network(options.model), "covariates"), data.panel
    for role in set(COVARIATE_ROLES) - set(reads):
        added = getattr(panel, role).keys() - getattr(data.clean, role).keys()
        if added:
            name = identify_network(options.model)["model"]
            LOG.warning(f"{name} reads no {role} covariates, so it ignores {some(sorted(added))}.")
    if not as_head(options.head).counts:
        return
    # Taking effects out leaves some fractions, which the head rounds.
    before, _ = fit_and_apply(data.transforms[: -data.own], data.clean, data.lengths, fit=False)
    values = panel.values[before.values % 1 == 0]
    if np.any((values < 0) | (values % 1 > 0)):
        raise InputError(
            f"{panel.name}: the transforms leave values that are not counts, and the head is for "
            "counts. Choose another head, or leave the transforms out."
        )


def _check_covariates_dont_leak(data: TrainingData, horizon: int) -> None:
    """Training transforms whole series, so a covariate could give its windows their own targets."""
    made = [
        (role, name)
        for role in ("known", "past")
        for name, column in getattr(data.panel, role).items()
        if column is not getattr(data.clean, role).get(name)
    ]
    if not made:
        return
    cuts = held_out_origins(data.clean, data.lengths).positions
    with without_warnings():
        hidden, _ = fit_and_apply(data.transforms, data.clean.hidden_from(cuts), cuts, fit=False)
    series, positions = data.panel.points()
    for role, name in made:
        is_read = positions < cuts[series] + (horizon if role == "known" else 0)
        seen, unseen = (getattr(x, role)[name].values[is_read] for x in (data.panel, hidden))
        tolerance = 1e-6 * np.nanstd(seen)  # Not relative to the level, which may be high.
        if not np.allclose(seen, unseen, rtol=1e-12, atol=tolerance, equal_nan=True):
            raise InputError(
                f"A transform makes the {role} covariate {name!r} from values that a forecast "
                f"won't have, so training would see the future. A known one may use the target of "
                f"{horizon} steps before, or earlier. One made by with_past may use its own step's."
            )
