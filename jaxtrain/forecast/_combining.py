"""Training the members of a combination, and weighing them on the validation steps."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxtrain._base import LOG, DivergedError, InputError, note, plain
from jaxtrain._parallel import from_all_hosts, on_leader
from jaxtrain._run import Learnt, RunFolder, recording_run
from jaxtrain.forecast import _saved
from jaxtrain.forecast._combination import Combination
from jaxtrain.forecast._fine_tuning import FROM_SCRATCH
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._held_out import (
    affordable_origins,
    count_horizons,
    errors_by_kind,
    loss_units,
)
from jaxtrain.forecast._input._options import COVARIATE_ROLES
from jaxtrain.forecast._job import Job, lengths_to_train_on
from jaxtrain.forecast._learnt import learnt_from
from jaxtrain.forecast._metrics import DECILES
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._outliers import without_wild_values
from jaxtrain.forecast._panel import Origins, Panel
from jaxtrain.forecast._totals import GRID, Errors, after_refit
from jaxtrain.forecast._weights import mixed, weigh
from jaxtrain.zoo import (
    PretrainedNet,
    find_network,
    identify_network,
    networks_in,
    options_of,
    trait,
)

_STEPS_TO_WEIGH_ON = 400_000

_LEVELS = sorted({*DECILES, *GRID})


def options_of_members(options: ForecastOptions) -> list[ForecastOptions]:
    """Give each member the options and the covariates that it can use."""
    members = [_for_member(options, model) for model in networks_in(options.model)]
    for name in options.model_options:
        if not any(name in each.model_options for each in members):
            raise InputError(
                f"No network of the combination has the option {name!r}. Leave it out."
            )
    for name in (*COVARIATE_ROLES, "together"):
        if all(getattr(each, name) != getattr(options, name) for each in members):
            raise InputError(f"No network of the combination can use --{name}. Leave it out.")
    return members


def _for_member(options: ForecastOptions, model: Any) -> ForecastOptions:
    network = find_network(model)
    unused: dict[str, Any] = dict.fromkeys(_roles_unread_by(network), ())
    unused |= FROM_SCRATCH if issubclass(network, PretrainedNet) else {"together": 1}
    own = options_of(network, options.model_options)
    return dataclasses.replace(
        options, model=model, model_options=own, resume=False, overwrite=False, **unused
    )


def _roles_unread_by(network: type) -> list[str]:
    return [role for role in COVARIATE_ROLES if role not in trait(network, "covariates")]


def combine(
    panel: Panel,
    options: ForecastOptions,
    jobs: list[Job],
    folder: RunFolder | None,
    train: Callable[[Panel, Job, RunFolder | None], Forecaster],
) -> Combination:
    each = [job.options for job in jobs]
    learnt = functools.reduce(operator.or_, [job.learnt for job in jobs])
    validation = _Validation(panel, options, learnt)
    learnt |= learnt_from(panel, validation.lengths)
    if folder is not None:
        learnt.record_in(folder)
    task = {
        "members": [identify_network(own.model) for own in each],
        "options": options.as_recorded(),
    }
    config = plain({"stopper": None, "task": task})
    ways = {"resume": options.resume, "overwrite": options.overwrite}
    networks, members = [find_network(own.model) for own in each], {}
    with recording_run(folder, _saved.KIND, config, **ways) as finish:
        # Pretrained members go first: they may be missing, and their cost limits the windows.
        for index in sorted(
            range(len(each)), key=lambda i: not issubclass(networks[i], PretrainedNet)
        ):
            unread: Any = {role: {} for role in _roles_unread_by(networks[index])}
            job = jobs[index]._replace(
                options=dataclasses.replace(each[index], resume=folder is not None),
                validated=functools.partial(validation.forecast, index),
            )
            try:
                own = dataclasses.replace(panel, **unread)
                members[index] = train(own, job, folder and folder.member(index))
            except DivergedError as error:
                LOG.warning(
                    "%s is left out of the combination. %s", networks[index].__name__, error
                )
        if not members:
            raise DivergedError("Every network of the combination diverged. Give a lower --lr.")
        members = dict(sorted(members.items()))
        weights = from_all_hosts(validation.weights_of(members))[0]
        if folder is not None:
            on_leader(lambda: _saved.finish(folder, "", [None], refits=False))
        runs = [member.run for member in members.values()]
        errors = validation.errors_of(members, weights)
        run = finish(
            runs,
            weights=dict(zip(map(str, members), weights, strict=True)),
            errors={kind: vars(own) for kind, own in errors.items()},
        )
    combination = Combination(list(members.values()), weights, run)
    combination._errors, combination._learnt = errors, learnt
    note(f"The validation steps give {combination}.", options.progress)
    return combination


class _Validation:
    """The members' forecasts of the same windows."""

    def __init__(self, panel: Panel, options: ForecastOptions, learnt: Learnt) -> None:
        self._panel, self._options = panel, options
        self._season = options.season or panel.clock.season
        self._clean = without_wild_values(panel, self._season, warn=False)
        self.lengths = lengths_to_train_on(self._clean, options, learnt, panel)
        self._origins: Origins | None = None
        self._forecasts: dict[int, np.ndarray] = {}

    def forecast(self, index: int, member: Forecaster) -> None:
        if self._origins is None:
            most = self._options.validation_windows
            self._origins = affordable_origins(
                self._clean, self.lengths, member._recipe, _STEPS_TO_WEIGH_ON, most
            )
        count = len(self._origins.series)
        note(f"Forecasting {count:,} validation windows.", self._options.progress)
        self._forecasts[index] = member._quantiles_at(
            self._panel, self._origins, _LEVELS, warn=False
        )

    def weights_of(self, members: dict[int, Forecaster]) -> list[float]:
        panel, origins, horizon = self._clean, self._origins, self._options.horizon
        assert origins is not None
        return weigh(
            self._at(DECILES, members),
            panel.ahead(origins, horizon),
            loss_units(panel, origins, self._season),
            count_horizons(origins, horizon),
            np.array([member._recipe.is_pretrained for member in members.values()]),
        ).tolist()

    def errors_of(self, members: dict[int, Forecaster], weights: list[float]) -> dict[str, Errors]:
        def measure() -> dict[str, Errors]:
            assert self._origins is not None
            together = mixed(self._at(_LEVELS, members), _LEVELS, np.array(weights))
            grid = together[..., np.searchsorted(_LEVELS, GRID)]
            return errors_by_kind(grid, self._clean, self._origins)

        def measure_again() -> dict[str, Errors]:
            for index, member in members.items():
                if member.refit_run is not None:
                    self.forecast(index, member)
            return measure()

        return after_refit(measure(), measure_again)

    def _at(self, levels: Sequence[float], members: Iterable[int]) -> np.ndarray:
        return np.array(
            [self._forecasts[i][..., np.searchsorted(_LEVELS, levels)] for i in members]
        )
