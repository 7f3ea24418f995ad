"""Training a forecaster."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jaxtrain._base import InputError, MissingFileError, PathLike, note, suggest, warning_once
from jaxtrain._parallel import on_leader
from jaxtrain._run import Learnt, RunFolder
from jaxtrain.forecast import _resuming, _saved, _updating
from jaxtrain.forecast._combining import combine, options_of_members
from jaxtrain.forecast._fine_tuning import check_pretrained, take_up
from jaxtrain.forecast._fitting import train_network, usual_options
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._input._read import describe, read_panel
from jaxtrain.forecast._job import Job, is_update
from jaxtrain.forecast._metrics import METRICS
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._panel import Panel
from jaxtrain.forecast._recipe import choose_head
from jaxtrain.forecast._strata import columns_in
from jaxtrain.zoo import PretrainedNet, find_network, networks_in


def train(
    data: Any,
    *,
    horizon: int | None = None,
    workdir: PathLike | None = None,
    weights: Callable[[Any], Any] | None = None,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    **options: Any,
) -> Forecaster:
    """Train a network, or several, on all the series in `data`, and return it ready to predict.

    Args:
        data: A path, a pandas frame or series, an array, or a list or dict of arrays.
        horizon: Steps to forecast. With `load=RUN` or `resume=True`, it is that run's.
        workdir: The run folder.
        weights: Gives each training window's weight in the loss, from a frame with a row for
            each: `unique_id`, `ds` (its first forecast step) and any static columns.
        on_epoch: Called with each epoch's record, but not in the refit. If it raises `jt.Stop`,
            training ends as if the stopper had ended it.
        **options: The flags of `jaxtrain forecast train`, such as `model`, `season` and `known`.

    Examples:
        >>> sales = np.tile([10.0, 20.0, 30.0, 40.0], 16)
        >>> options = dict(season=4, model="seasonal-naive", epochs=1, progress=False)
        >>> forecaster = jt.forecast.train(sales, horizon=4, **options)
        >>> forecaster.predict(sales)["forecast"].round().tolist()
        [10.0, 20.0, 30.0, 40.0]
    """
    chosen = check_options(options | {"horizon": horizon}, workdir)
    return train_on(read_for_training(data, chosen, workdir), chosen, workdir, weights, on_epoch)


def check_options(keywords: dict[str, Any], workdir: PathLike | None) -> ForecastOptions:
    """Return the options with the network's defaults. Raises for what would stop training later."""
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
        for member in options_of_members(options):
            _checked(member).check(None)
    else:
        options = dataclasses.replace(options, model=models[0])
        options = _checked(options if resumed else _with_base(options, 0))
    options.check(workdir)
    return options


def _with_base(options: ForecastOptions, index: int) -> ForecastOptions:
    """Point `load` at one network of its run, and take that network's settings."""
    if options.load is None:
        return options
    folder, _ = _updating.networks_of(options.load)[index]
    return _updating.with_settings_of(dataclasses.replace(options, load=folder))


def _checked(options: ForecastOptions) -> ForecastOptions:
    if issubclass(find_network(options.model), PretrainedNet):
        check_pretrained(options)
    elif options.together > 1:
        raise InputError("--together is for a pretrained network, such as chronos-2. Leave it out.")
    else:
        # These two wait for the devices, which a process that only hands out tasks must not start.
        options = options.with_defaults(**usual_options(options) | {"batch_size": None, "lr": None})
    monitor = options.monitor if options.monitor == "loss" else options.monitor.removeprefix("val_")
    if monitor not in ("loss", "coverage_error", *METRICS):
        raise InputError(
            f"Can't monitor {options.monitor!r}.{suggest(monitor, METRICS)} "
            f"Choose loss, val_loss or one of {', '.join(METRICS)}."
        )
    if monitor != "loss":
        monitor = "coverage_error" if monitor == "coverage" else monitor
        options = dataclasses.replace(options, monitor=f"val_{monitor}")
    return dataclasses.replace(options, head=choose_head(options))


def read_for_training(
    data: Any, options: ForecastOptions, workdir: PathLike | None = None
) -> Panel:
    counts, groups = options.head == "negative-binomial", columns_in(options.strata)
    remembered = _how_it_was_read(options, workdir)
    panel = read_panel(
        data, options.data_options(), remembered=remembered, counts=counts, groups=groups
    )
    note(describe(panel), options.progress)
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


def train_on(
    panel: Panel,
    options: ForecastOptions,
    workdir: PathLike | None,
    weights: Any = None,
    on_epoch: Any = None,
) -> Forecaster:
    """Train with options that `check_options` has returned."""
    folder = None if workdir is None else RunFolder(workdir)
    resumed = _resuming.config_to_resume(folder) if options.resume else {}
    if len(networks_in(options.model)) == 1:
        return _train_one(panel, _job(options, folder, resumed, weights, on_epoch), folder)
    jobs = []
    for index, own in enumerate(options_of_members(options)):
        place = folder and folder.member(index)
        own_config = _resuming.config_to_resume(place) if resumed else {}
        if folder is not None and own_config:
            own = _resuming.member_options(own, options, folder, index)
        else:
            with _explaining_a_lost_base(options, is_resumed=bool(resumed)):
                own = _with_base(own, index)
        jobs.append(_job(_checked(own), place, own_config, weights, on_epoch))
    with _claimed(folder), warning_once():
        return combine(panel, options, jobs, folder, _train_one)


def _job(
    options: ForecastOptions,
    folder: RunFolder | None,
    resumed: dict[str, Any],
    weights: Any,
    on_epoch: Any,
) -> Job:
    """Read all that a network starts from, since training may be about to overwrite it."""
    start, learnt = None, Learnt()
    if folder is not None and resumed:
        _resuming.check_settings(options, resumed, folder)
        if is_update(options, resumed):
            learnt = Learnt.from_data(on_leader(lambda: Learnt.read(folder).as_data()))
    elif options.load is not None:
        start = _saved.load(options.load, devices=options.devices)
        if not start._is_untouched:
            learnt = start._learnt
    return Job(options, start, resumed, learnt, weights, on_epoch)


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


def _train_one(panel: Panel, job: Job, folder: RunFolder | None) -> Forecaster:
    with _claimed(folder):
        if issubclass(find_network(job.options.model), PretrainedNet):
            return take_up(panel, job, folder)
        return train_network(panel, job, folder)
