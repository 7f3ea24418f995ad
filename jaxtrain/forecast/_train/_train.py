"""`jt.forecast.train`: check the options, read the data, and hand each network to its method."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from jaxtrain._base import InputError, MissingFileError, PathLike, note, suggest, warning_once
from jaxtrain._parallel import on_leader, without_outer_mesh
from jaxtrain._run import Learnt, RunFolder
from jaxtrain.forecast._evaluate._metrics import METRICS
from jaxtrain.forecast._io._options import COVARIATE_ROLES
from jaxtrain.forecast._io._read import describe, read_panel
from jaxtrain.forecast._model._config import as_head
from jaxtrain.forecast._predict._forecaster import Forecaster
from jaxtrain.forecast._series._learnt import learnt_lengths
from jaxtrain.forecast._series._panel import Origins, Panel, sorted_by_id
from jaxtrain.forecast._series._weeks import FIRST_DAY, find_first_day, with_first_day
from jaxtrain.forecast._train import _fine_tuning, _from_scratch, _resuming, _saved, _updating
from jaxtrain.forecast._train._callbacks import HOST_METRICS
from jaxtrain.forecast._train._combining import combine
from jaxtrain.forecast._train._configuring import check_network, unusable_roles
from jaxtrain.forecast._train._holding_out import cut_by_group, with_validation_data
from jaxtrain.forecast._train._job import Job
from jaxtrain.forecast._train._options import ForecastOptions
from jaxtrain.forecast._windows._groups import check_has_clock
from jaxtrain.forecast._windows._strata import columns_in
from jaxtrain.zoo import PretrainedNet, find_network, networks_in, options_of, trait


def train(
    data: Any,
    *,
    horizon: int | None = None,
    workdir: PathLike | None = None,
    head: Any = None,
    transforms: Sequence[Any] | None = None,
    optimizer: Any = None,
    valid: Any = None,
    weights: Callable[[Any], Any] | None = None,
    evaluate: Callable[..., Mapping[str, Any]] | None = None,
    on_step: Callable[..., object] | None = None,
    on_epoch: Callable[..., object] | None = None,
    **options: Any,
) -> Forecaster:
    """Train a network, or several, on all the series in `data`, and return it ready to predict.

    Args:
        data: A path, a pandas frame or series, an array, or a list or dict of arrays.
        horizon: Steps to forecast. With `load=RUN` or `resume=True`, it is that run's.
        workdir: The run folder.
        head: A head's name, or a `jt.zoo.Head`. By default, the network's.
        transforms: Each a `jt.forecast.Transform`. They apply in order, after the built-in ones.
        optimizer: A name, or any Optax optimiser. That has its own rate, also in the refit.
        valid: Later steps of the series, or other series, to validate on in place of the ends of
            `data`. There is then no refit, unless `refit=True`.
        weights: Gives each training window's weight in the loss, from a frame with a row for
            each: `unique_id`, `ds` (its first forecast step) and any static columns.
        evaluate: Is given the validation forecasts after each epoch, as a frame like a backtest's,
            and returns a dict of metrics. `monitor="val_NAME"` stops on one of them.
        on_step: Called with the metrics of every `on_step_every` steps, also in the refit.
        on_epoch: Called with each epoch's record. If it raises `jt.Stop`, training ends as if the
            stopper had ended it. Each of these three functions may take a second argument called
            `forecaster`, which is the model as it is now. An `on_epoch` that does is also called in
            the refit.
        **options: The flags of `jaxtrain forecast train`, such as `model`, `season` and `known`.

    Examples:
        >>> sales = np.tile([10.0, 20.0, 30.0, 40.0], 16)
        >>> options = dict(season=4, model="seasonal-naive", epochs=1, progress=False)
        >>> forecaster = jt.forecast.train(sales, horizon=4, **options)
        >>> forecaster.predict(sales)["forecast"].round().tolist()
        [10.0, 20.0, 30.0, 40.0]
    """
    parts = {"head": head, "transforms": transforms, "optimizer": optimizer, "valid": valid}
    parts |= {"weights": weights, "evaluate": evaluate, "on_step": on_step, "on_epoch": on_epoch}
    given = {name: part for name, part in parts.items() if part is not None}
    chosen = check_options(options | given | {"horizon": horizon}, workdir)
    return train_on(read_for_training(data, chosen, workdir), chosen, workdir)


def _method(model: Any) -> ModuleType:
    """Return the module that trains this network, with `checked`, `unused_options` and `train`."""
    return _fine_tuning if issubclass(find_network(model), PretrainedNet) else _from_scratch


def check_options(keywords: dict[str, Any], workdir: PathLike | None) -> ForecastOptions:
    """Return the options with the network's defaults. Raises for what would stop training later."""
    check_optimizer(keywords)
    resumes = keywords.get("resume") or keywords.get("force_resume")
    folder = RunFolder(workdir) if workdir is not None and resumes else None
    resumed = _resuming.config_to_resume(folder)
    if folder is not None and resumed:
        keywords = _resuming.with_recorded(folder, resumed, keywords)
    elif keywords.get("load") is not None:
        keywords = _updating.with_model_of(keywords["load"], keywords)
    options = ForecastOptions.from_keywords(keywords)
    models = networks_in(options.model)
    if len(models) > 1:
        for index, member in enumerate(_options_of_members(options)):
            _checked(member).check(None)
            if not resumed:
                _with_base(member, index)  # It raises for an ensemble that would be sharded.
    else:
        options = dataclasses.replace(options, model=models[0])
        options = _checked(options if resumed else _with_base(options, 0))
    options.check(workdir)
    return options


def check_optimizer(keywords: dict[str, Any]) -> None:
    ForecastOptions.check_own_optimizer(keywords, "member_lr")


def _checked(options: ForecastOptions) -> ForecastOptions:
    """Check the options of one network."""
    check_network(options)
    options = _method(options.model).checked(options)
    if options.monitor == "loss":
        return options
    name = options.monitor.removeprefix("val_")
    if name == "coverage":
        name = "coverage_error"
    if name not in ("loss", "network_loss", *HOST_METRICS) and options.evaluate is None:
        raise InputError(
            f"Can't monitor {options.monitor!r}.{suggest(name, METRICS)} Choose loss, val_loss or "
            f"one of {', '.join(METRICS)}, or give the evaluate= that computes it."
        )
    return dataclasses.replace(options, monitor=f"val_{name}")


def _with_base(options: ForecastOptions, index: int) -> ForecastOptions:
    """Point `load` at one network of its run, and take that network's settings."""
    if options.load is None:
        return options
    folder, _ = _updating.networks_of(options.load)[index]
    return _updating.with_settings_of(dataclasses.replace(options, load=folder))


def _options_of_members(options: ForecastOptions) -> list[ForecastOptions]:
    """Give each member of a combination the options and the covariates that it can use."""
    members = []
    for model in networks_in(options.model):
        network = find_network(model)
        own: dict[str, Any] = dict.fromkeys(unusable_roles(network, options), ())
        own |= _method(model).unused_options(network)
        own |= {"model": model, "model_options": options_of(network, options.model_options)}
        if options.together == 1:  # Any network can forecast each series alone.
            own["together"] = 1
        members.append(dataclasses.replace(options, resume=False, overwrite=False, **own))
    for name in options.model_options:
        if not any(name in each.model_options for each in members):
            raise InputError(
                f"No network of the combination has the option {name!r}. Leave it out."
            )
    for name in (*COVARIATE_ROLES, "together"):
        if all(getattr(each, name) != getattr(options, name) for each in members):
            raise InputError(f"No network of the combination can use --{name}. Leave it out.")
    return members


def read_for_training(
    data: Any, options: ForecastOptions, workdir: PathLike | None = None
) -> Panel:
    remembered = _how_it_was_read(options, workdir)
    panel = _read(data, options, remembered, learns_hours=options.load is not None)
    note(describe(panel), options.progress)
    return panel


def _read(
    data: Any, options: ForecastOptions, remembered: dict[str, Any], *, learns_hours: bool = False
) -> Panel:
    panel = read_panel(
        data,
        options.data_options(),
        remembered=remembered,
        counts=options.head is not None and as_head(options.head).counts,
        groups=[*columns_in(options.strata), *options.grouping_columns],
        learns_hours=learns_hours,
    )
    if is_multivariate(options):
        check_has_clock(panel)
    return panel


def _how_it_was_read(options: ForecastOptions, workdir: PathLike | None) -> dict[str, Any]:
    """Return the schema of the run that is resumed, or else of the one that is updated."""
    if options.resume and workdir is not None:
        networks = _resuming.networks_to_resume(RunFolder(workdir))
        if networks:
            return networks[0]["task"]["notes"]
    if options.load is not None:
        return _updating.networks_of(options.load)[0][1]["task"]["notes"]
    return {}


def is_multivariate(options: ForecastOptions) -> bool:
    return any(trait(find_network(model), "multivariate") for model in networks_in(options.model))


@without_outer_mesh
def train_on(panel: Panel, options: ForecastOptions, workdir: PathLike | None) -> Forecaster:
    """Train with options that `check_options` has returned."""
    folder = None if workdir is None else RunFolder(workdir)
    with warning_once():
        jobs = [_updating.for_opening_hours(job, panel) for job in _jobs(options, folder)]
    learnt = functools.reduce(operator.or_, [job.learnt for job in jobs])
    panel = with_first_day(panel, _first_day(panel, jobs))
    lengths: np.ndarray | None = None
    if options.valid is not None:
        panel, lengths = with_validation_data(panel, _read(options.valid, options, panel.schema))
    if not any(job.keeps_order for job in jobs):
        panel, order = sorted_by_id(panel)
        lengths = None if lengths is None else lengths[order]
    if is_multivariate(options):
        panel, lengths = cut_by_group(panel, options, learnt, lengths)
    jobs = [job._replace(lengths=lengths) for job in jobs]
    if len(jobs) == 1:
        return _train_one(panel, jobs[0], folder)
    with _claimed(folder), warning_once():
        return combine(panel, options, jobs, learnt, folder, _train_one)


def _first_day(panel: Panel, jobs: list[Job]) -> str | None:
    """A run that is resumed or updated keeps the weeks that its network has learnt."""
    for job in jobs:
        if job.resumed:
            return job.resumed["task"]["notes"].get(FIRST_DAY)
        if job.start is not None:
            return job.start.config.schema.get(FIRST_DAY)
    return find_first_day(panel, jobs[0].options.holidays)


def _train_one(panel: Panel, job: Job, folder: RunFolder | None) -> Forecaster:
    with _claimed(folder):
        return _method(job.options.model).train(panel, job, folder)


def _jobs(options: ForecastOptions, folder: RunFolder | None) -> list[Job]:
    """Read all that each network starts from, since training may be about to overwrite it."""
    resumed = _resuming.config_to_resume(folder) if options.resume else {}
    if len(networks_in(options.model)) == 1:
        return [_job(options, folder, resumed)]
    jobs = []
    for index, own in enumerate(_options_of_members(options)):
        place = folder and folder.member(index)
        own_config = _resuming.config_to_resume(place) if resumed else {}
        if folder is not None and own_config:
            own = _resuming.member_options(own, options, folder, index)
        else:
            with _explaining_a_lost_base(options, is_resumed=bool(resumed)):
                own = _with_base(own, index)
        jobs.append(_job(_checked(own), place, own_config))
    return jobs


def _job(options: ForecastOptions, folder: RunFolder | None, resumed: dict[str, Any]) -> Job:
    job = Job(options, None, resumed, Learnt())
    if folder is not None and resumed and job.is_update:
        recorded = on_leader(lambda: Learnt.read(folder).as_data())
        return job._replace(learnt=Learnt.from_data(recorded))
    if options.load is not None:
        start = _saved.load(options.load, **options.placement)
        return job._replace(start=start, learnt=start.learnt)
    return job._replace(learnt=_learnt_in_pretraining(options.model, options))


def _learnt_in_pretraining(model: Any, options: ForecastOptions) -> Learnt:
    if _method(model) is not _fine_tuning:
        return Learnt()
    network = find_network(model)
    return network.pin(**options_of(network, options.model_options)).learnt or Learnt()


@without_outer_mesh
def learnt_before(options: ForecastOptions, panel: Panel, origins: Origins) -> np.ndarray:
    """Return how many points of each series can't be scored, whatever training then adds."""
    if options.allow_learnt:
        return np.zeros(len(panel), int)
    if options.load is not None:
        try:
            start = _saved.load(options.load, **options.placement)
        except MissingFileError:
            if not options.resume:
                raise
            return np.zeros(len(panel), int)  # A run that has begun has that run's record.
        return start.learnt_lengths(panel, origins)
    each = [_learnt_in_pretraining(model, options) for model in networks_in(options.model)]
    return learnt_lengths(functools.reduce(operator.or_, each), panel)


@contextlib.contextmanager
def _explaining_a_lost_base(options: ForecastOptions, *, is_resumed: bool) -> Iterator[None]:
    try:
        yield
    except MissingFileError as error:
        if not is_resumed:
            raise
        raise MissingFileError(
            f"A network of this combination has not begun, and starts from {options.load}, which "
            "is missing. To resume, give --load the place where that run is now."
        ) from error


@contextlib.contextmanager
def _claimed(folder: RunFolder | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if folder is not None:
            on_leader(lambda: stack.enter_context(folder.claim()))
        yield
