"""Training a forecaster."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtrain._base import DivergedError, InputError, PathLike, note, suggest
from jaxtrain._parallel import on_leader, short_run
from jaxtrain._run import REFIT, Run, RunFolder, has_blown_up, loss_of
from jaxtrain._train import EnsembleModel, fit
from jaxtrain.forecast import _saved
from jaxtrain.forecast._combining import combine, options_of_members
from jaxtrain.forecast._fine_tuning import check_pretrained, take_up
from jaxtrain.forecast._footprint import check_training_fits
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._held_out import HeldOut
from jaxtrain.forecast._input._read import describe, read_panel
from jaxtrain.forecast._metrics import METRICS
from jaxtrain.forecast._network import objective
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._panel import Panel
from jaxtrain.forecast._recipe import FIRST_BLEND, choose_head, make_recipe
from jaxtrain.forecast._sources import VALIDATION_WINDOWS, Windows, batches_of, training_lengths
from jaxtrain.forecast._strata import columns_in
from jaxtrain.zoo import ForecastNet, PretrainedNet, find_network, networks_in, trait

_DEFAULTS = {
    "epochs": 30,
    "patience": 10,
    "batch_size": 128,
    "lr": 2e-3,
    "refit": True,
    "ema": 0.99,
    "validation_windows": VALIDATION_WINDOWS,
}
_MOST_STEPS_PER_EPOCH = 100
_REFIT_SHARE = 0.5  # Of the steps that led to the best epoch.
_REFIT_RATE = 0.5
_SHORT_RUN = 6e6  # The values in all of its windows, at most.
_MOST_VALIDATION_WINDOWS = 4  # Times those asked for, however many series there are.
_DOUBTFUL_LOSS = 5.0  # Every head's loss is in units that put a sound model near 1.
_LOG = logging.getLogger("jaxtrain")


def train(
    data: Any,
    *,
    horizon: int,
    workdir: PathLike | None = None,
    weights: Callable[[Any], Any] | None = None,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    **options: Any,
) -> Forecaster:
    """Train a network, or several, on all the series in `data`, and return it ready to predict.

    Args:
        data: A path, a pandas frame or series, an array, or a list or dict of arrays.
        horizon: Steps to forecast.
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
    return train_on(read_for_training(data, chosen), chosen, workdir, weights, on_epoch)


def check_options(keywords: dict[str, Any], workdir: PathLike | None) -> ForecastOptions:
    """Return the options with the network's defaults. Raises for what would stop training later."""
    options = ForecastOptions.from_keywords(keywords)
    if len(models := networks_in(options.model)) > 1:
        for member in options_of_members(options):
            _checked(member).check(None)
        options.check(workdir)
    else:
        options = _checked(dataclasses.replace(options, model=models[0]))
        options.check(workdir)
    return options


def _checked(options: ForecastOptions) -> ForecastOptions:
    if issubclass(find_network(options.model), PretrainedNet):
        check_pretrained(options)
    elif options.together > 1:
        raise InputError("--together is for a pretrained network, such as chronos-2. Leave it out.")
    else:
        # These two wait for the devices, which a process that only hands out tasks must not start.
        options = options.with_defaults(**_usual(options) | {"batch_size": None, "lr": None})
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


def _usual(options: ForecastOptions) -> dict[str, Any]:
    return _DEFAULTS | dict(trait(find_network(options.model), "train_defaults"))


def read_for_training(data: Any, options: ForecastOptions) -> Panel:
    counts, groups = options.head == "negative-binomial", columns_in(options.strata)
    panel = read_panel(data, options.data_options(), counts=counts, groups=groups)
    note(describe(panel), options.progress)
    return panel


def train_on(
    panel: Panel,
    options: ForecastOptions,
    workdir: PathLike | None,
    weights: Any = None,
    on_epoch: Any = None,
    validated: Callable[[Forecaster], None] = lambda _: None,
) -> Forecaster:
    """`validated` is shown the forecaster while it has not yet learnt from the validation steps."""
    folder = None if workdir is None else RunFolder(workdir)
    with contextlib.ExitStack() as stack:
        if folder is not None:  # Until the refit is done.
            on_leader(lambda: stack.enter_context(folder.claim()))
            on_leader(lambda: _saved.check_free(folder))
            if (
                options.resume
                and options.model == "blend"
                and on_leader(lambda: _saved.has_first_blend(folder))
            ):
                options = dataclasses.replace(options, model=FIRST_BLEND)
        if len(networks_in(options.model)) > 1:
            member = functools.partial(_train_member, weights=weights, on_epoch=on_epoch)
            return combine(panel, options, folder, member)
        if issubclass(find_network(options.model), PretrainedNet):
            validated(forecaster := take_up(panel, options, folder, weights, on_epoch))
            return forecaster
        options = options.with_defaults_for_devices(_usual(options), folder)
        if _is_short(panel, options):
            stack.enter_context(short_run())
        return _train(panel, options, folder, weights, on_epoch, validated)


def _train_member(panel: Panel, options: ForecastOptions, folder: Any, **more: Any) -> Forecaster:
    return train_on(panel, _checked(options), folder, **more)


def _is_short(panel: Panel, options: ForecastOptions) -> bool:
    """Say whether optimising the code would take longer than it saves. Known only for `blend`."""
    assert options.epochs is not None and options.batch_size is not None
    in_an_epoch = options.batch_size * (options.steps_per_epoch or 2)
    windows = options.epochs * options.ensemble * max(len(panel.values), in_an_epoch)
    is_usual = options.model in ("blend", FIRST_BLEND) and not options.model_options
    longest = int(panel.lengths.max()) + options.horizon
    return is_usual and windows * longest < _SHORT_RUN


def _train(
    panel: Panel,
    options: ForecastOptions,
    folder: RunFolder | None,
    weights: Any,
    on_epoch: Any,
    validated: Callable[[Forecaster], None],
) -> Forecaster:
    lengths = training_lengths(panel, options.horizon, options.validation)
    recipe = make_recipe(panel, options)
    network = find_network(options.model)
    check_training_fits(panel, recipe, options, network)
    windows = Windows(panel, recipe, lengths)
    assert options.batch_size is not None and options.validation_windows is not None
    training = windows.training()
    earlier = _resumed_config(options, folder)
    validation = windows.validation(options.validation_windows, limit=_limit(options, earlier))
    steps = min(len(training.origins) // options.batch_size, _MOST_STEPS_PER_EPOCH)
    fewest = trait(network, "fewest_steps")
    if earlier.get("train", {}).get("steps") == max(steps, ForecastNet.fewest_steps):
        fewest = ForecastNet.fewest_steps  # A run that began with those keeps them.
    options = options.with_defaults(steps_per_epoch=max(steps, fewest))
    options = options.with_defaults(warmup=options.steps_per_epoch)

    forecaster = Forecaster(recipe, network, options.seed, options.devices, options.ensemble)
    if isinstance(forecaster.model, EnsembleModel):
        forecaster.model.learning_rates = options.member_lr or None
    note(
        f"Training {forecaster} on {len(training.origins):,} windows, and validating on "
        f"{len(validation.origins):,}.",
        options.progress,
    )
    if recipe.found_season:
        note(
            f"It uses a season of {recipe.found_season}, at which the values repeat.",
            options.progress,
        )
    held_out = HeldOut(forecaster._predictor, recipe, panel, validation.places())
    run = fit(
        forecaster.model,
        objective,
        batches_of(training, options, weights),
        validation.in_order(),
        evaluate=None if options.monitor.endswith("loss") else held_out.metrics,
        on_epoch=on_epoch,
        workdir=folder,
        config=recipe.as_config(),
        kind=_saved.KIND,
        **options.fit_keywords(),
    )
    forecaster._set_runs(run)
    if _has_diverged(forecaster, run, held_out):
        if folder is not None:
            on_leader(folder.mark_failed)
        raise DivergedError(
            f"Training diverged: the loss ended at {run.history[-1]['loss']:.3g}, and the "
            f"validation loss at {run.history[-1]['val_loss']:.3g}. Give a lower --lr."
        )
    if not any(x.best_epoch for x in run.members or [run]) and not options.monitor.endswith("loss"):
        _LOG.warning(
            "%s is undefined on the validation steps of %s, so it chose no epoch. "
            "Use another --monitor, such as val_loss.",
            options.monitor,
            panel.name,
        )

    predictor, source = forecaster._predictor, _saved.fingerprint(forecaster.model)
    if not recipe.output_head.has_samples:
        # Seasonal naive would ignore a plan that differs from the past.
        may_fall_back = trait(network, "falls_back") and not panel.known
        predictor.calibrations = _calibrated(held_out, predictor.models, may_fall_back)
    validated(forecaster)
    refits = bool(options.refit) and options.quit != "fixed"
    if folder is not None:
        on_leader(lambda: _saved.finish(folder, source, predictor.calibrations, refits=refits))
    if refits:
        batches = batches_of(windows.training(whole=True), options, weights)
        with contextlib.suppress(DivergedError):
            refit = _refit(forecaster, batches, options, folder)
            if not _has_diverged(forecaster, refit, held_out):
                forecaster._set_runs(run, refit)
                return forecaster
        _LOG.warning("The refit diverged, so the validated model is used.")
        run.restore(forecaster.model)
        if folder is not None:
            on_leader(folder.refit.mark_failed)
    return forecaster


def _calibrated(held_out: HeldOut, models: list[Any], may_fall_back: bool) -> list[Any]:
    calibrations = [held_out.calibration(model, may_fall_back=may_fall_back) for model in models]
    if share := np.mean([calibration.naive_share for calibration in calibrations]):
        _LOG.warning(
            f"Seasonal naive did better than the network alone on the validation steps, so it "
            f"makes {share:.0%} of each forecast."
        )
    return calibrations


def _resumed_config(options: ForecastOptions, folder: RunFolder | None) -> dict[str, Any]:
    if not options.resume or folder is None:
        return {}
    return on_leader(lambda: folder.read_info()["config"] if folder.holds_run() else {})


def _limit(options: ForecastOptions, earlier: dict[str, Any]) -> float:
    """Return the most validation windows. A run that is resumed keeps as many as it had."""
    limit = _MOST_VALIDATION_WINDOWS * max(options.validation_windows or 0, VALIDATION_WINDOWS)
    return math.inf if earlier.get("valid", {}).get("windows", 0) > limit else limit


def _has_diverged(forecaster: Forecaster, run: Run, held_out: HeldOut) -> bool:
    """Whether each member's loss has blown up, or its forecasts are absurd."""

    def has_diverged(own: Run, model: Any) -> bool:
        if not own.history:
            return False
        is_doubtful = not loss_of(own.best or own.history[-1]) < _DOUBTFUL_LOSS
        is_doubtful |= own.skipped_steps > 0
        return has_blown_up(own.history) or (is_doubtful and held_out.is_absurd(model))

    return all(map(has_diverged, run.members or [run], forecaster._predictor.models))


def _refit(
    forecaster: Forecaster, batches: Any, options: ForecastOptions, folder: RunFolder | None
) -> Run:
    """Go on from the best epoch, now with the validation steps, which are the most recent."""
    runs = forecaster.run.members or [forecaster.run]
    lengths = [max(round(_REFIT_SHARE * (run.best_epoch or 1)), 1) for run in runs]
    epochs, rates = max(lengths), tuple(_REFIT_RATE * rate for rate in options.member_lr)
    if isinstance(forecaster.model, EnsembleModel):
        forecaster.model.epochs, forecaster.model.learning_rates = lengths, rates or None
    note(f"Refitting on all the data for {epochs} epochs.", options.progress)
    assert options.lr is not None
    options = dataclasses.replace(
        options,
        epochs=epochs,
        lr=_REFIT_RATE * options.lr,
        schedule="cosine",
        warmup=(options.warmup or 0) // 2,
        seed=(options.seed + 2**31) % 2**32,
        member_lr=rates,
        keep_every=None,
        profile=False,
        resume=folder is not None,
        overwrite=False,
        strata=None if options.gradient == "plain" else options.strata,
    )
    keywords: dict[str, Any] = options.fit_keywords() | {"stopper": None}
    return fit(
        forecaster.model,
        objective,
        batches,
        workdir=folder and folder.refit,
        config={"source": _saved.fingerprint(forecaster.model)},
        kind=REFIT,
        **keywords,
    )
