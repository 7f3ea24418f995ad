"""Training a forecaster."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jaxtrain._base import InputError, PathLike, note, suggest, warning_once
from jaxtrain._parallel import on_leader
from jaxtrain._run import RunFolder
from jaxtrain.forecast import _saved, _updating
from jaxtrain.forecast._combining import combine, options_of_members
from jaxtrain.forecast._fine_tuning import check_pretrained, take_up
from jaxtrain.forecast._fitting import train_network, usual_options
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._input._read import describe, read_panel
from jaxtrain.forecast._job import Job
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
        horizon: Steps to forecast. With `load=RUN`, it is that run's.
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
    if keywords.get("load") is not None:
        keywords = _updating.with_model_of(keywords["load"], keywords)
    options = ForecastOptions.from_keywords(keywords)
    if len(models := networks_in(options.model)) > 1:
        for member in _members_of(options):
            member.check(None)
    else:
        load = options.load and _updating.networks_of(options.load)[0][0]
        options = _checked(dataclasses.replace(options, model=models[0], load=load))
    options.check(workdir)
    return options


def _members_of(options: ForecastOptions) -> list[ForecastOptions]:
    members = options_of_members(options)
    if options.load is not None:
        pairs = zip(members, _updating.networks_of(options.load), strict=True)
        members = [dataclasses.replace(own, load=folder) for own, (folder, _) in pairs]
    return list(map(_checked, members))


def _checked(options: ForecastOptions) -> ForecastOptions:
    if options.load is not None:
        options = _updating.with_settings_of(options)
    if issubclass(find_network(options.model), PretrainedNet):
        check_pretrained(options)
    elif options.together > 1:
        raise InputError("--together is for a pretrained network, such as chronos-2. Leave it out.")
    else:
        # These two wait for the devices, which a process that only hands out tasks must not start.
        options = options.with_defaults(**usual_options(options) | {"batch_size": None, "lr": None})
    monitor = options.monitor if options.monitor == "loss" else options.monitor.removeprefix("val_")
    if monitor != "loss" and monitor not in METRICS:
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
    remembered = {}
    if options.load is not None:
        remembered = _updating.networks_of(options.load)[0][1]["task"]["notes"]
    elif options.resume and workdir is not None:
        remembered = on_leader(lambda: _saved.how_it_was_read(RunFolder(workdir)))
    panel = read_panel(
        data, options.data_options(), remembered=remembered, counts=counts, groups=groups
    )
    note(describe(panel), options.progress)
    return panel


def train_on(
    panel: Panel,
    options: ForecastOptions,
    workdir: PathLike | None,
    weights: Any = None,
    on_epoch: Any = None,
) -> Forecaster:
    """Train with options that `check_options` has returned."""
    folder = None if workdir is None else RunFolder(workdir)
    is_combination = len(networks_in(options.model)) > 1
    each = _members_of(options) if is_combination else [options]
    # Training may be about to overwrite the run that it starts from.
    starts = [own.load and _saved.load(own.load, devices=own.devices) for own in each]
    jobs = [Job(own, start, weights, on_epoch) for own, start in zip(each, starts, strict=True)]
    if not is_combination:
        return _train_one(panel, jobs[0], folder)
    with _claimed(folder), warning_once():
        return combine(panel, options, jobs, folder, _train_one)


@contextlib.contextmanager
def _claimed(folder: RunFolder | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if folder is not None:
            on_leader(lambda: stack.enter_context(folder.claim()))
            on_leader(lambda: _saved.check_free(folder))
        yield


def _train_one(panel: Panel, job: Job, folder: RunFolder | None) -> Forecaster:
    with _claimed(folder):
        if issubclass(find_network(job.options.model), PretrainedNet):
            return take_up(panel, job, folder)
        return train_network(panel, job, folder)
