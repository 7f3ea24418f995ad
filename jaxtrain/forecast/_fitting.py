"""Training a network on a panel: its epochs, its calibration and its refit."""

import contextlib
import dataclasses
import functools
import logging
from typing import Any

import numpy as np

from jaxtrain._base import DivergedError, InputError, note
from jaxtrain._parallel import on_leader, short_run
from jaxtrain._run import REFIT, Run, RunFolder, has_blown_up, loss_of
from jaxtrain._train import EnsembleModel, fit
from jaxtrain.forecast import _saved, _updating
from jaxtrain.forecast._footprint import check_training_fits
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._held_out import HeldOut
from jaxtrain.forecast._job import Job, lengths_to_train_on
from jaxtrain.forecast._learnt import learnt_from
from jaxtrain.forecast._network import objective
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._panel import Panel
from jaxtrain.forecast._preparing import for_training
from jaxtrain.forecast._recipe import Recipe, make_recipe
from jaxtrain.forecast._sources import VALIDATION_WINDOWS, Windows, batches_of
from jaxtrain.forecast._totals import Errors, after_refit
from jaxtrain.zoo import find_network, trait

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


def usual_options(options: ForecastOptions) -> dict[str, Any]:
    return _DEFAULTS | dict(trait(find_network(options.model), "train_defaults"))


def train_network(panel: Panel, job: Job, folder: RunFolder | None) -> Forecaster:
    options = job.options.with_defaults_for_devices(usual_options(job.options), folder)
    with short_run() if _is_short(panel, options) else contextlib.nullcontext():
        return _train(panel, job, options, folder)


def _is_short(panel: Panel, options: ForecastOptions) -> bool:
    """Say whether optimising the code would take longer than it saves. Known only for `blend`."""
    assert options.epochs is not None and options.batch_size is not None
    in_an_epoch = options.batch_size * (options.steps_per_epoch or 2)
    windows = options.epochs * options.ensemble * max(len(panel.values), in_an_epoch)
    is_usual = options.model == "blend" and options.model_options.keys() <= {"robust"}
    longest = int(panel.lengths.max()) + options.horizon
    return is_usual and windows * longest < _SHORT_RUN


def _train(raw: Panel, job: Job, options: ForecastOptions, folder: RunFolder | None) -> Forecaster:
    start, weights = job.start, job.weights
    panel = for_training(raw, options)
    lengths = lengths_to_train_on(panel, options, job.learnt, raw)
    recipe = _recipe_of(job, panel)
    network = find_network(options.model)
    check_training_fits(panel, recipe, options, network)
    windows = Windows(panel, recipe, lengths)
    assert options.batch_size is not None and options.validation_windows is not None
    training = windows.training()
    limit = _MOST_VALIDATION_WINDOWS * max(options.validation_windows, VALIDATION_WINDOWS)
    if job.resumed:
        limit = max(limit, job.resumed["valid"]["windows"])
    validation = windows.validation(options.validation_windows, limit=limit)
    steps = min(len(training.origins) // options.batch_size, _MOST_STEPS_PER_EPOCH)
    options = options.with_defaults(steps_per_epoch=max(steps, trait(network, "fewest_steps")))
    options = options.with_defaults(warmup=options.steps_per_epoch)

    forecaster = Forecaster(recipe, network, options.seed, options.devices, options.ensemble)
    forecaster._learnt = job.learnt | learnt_from(raw, lengths)
    if folder is not None:
        forecaster._learnt.record_in(folder)
    if start:
        _warn_of_unknown_training(start, len(training.origins), options)
        _updating.copy_parameters(start, forecaster.model)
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
        evaluate_first=job.is_update,
        on_epoch=job.on_epoch,
        workdir=folder,
        config=recipe.as_config(job.options),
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
    if not any(x.best for x in run.members or [run]) and not options.monitor.endswith("loss"):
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
    forecaster._errors = _errors_of(forecaster, raw, lengths)
    job.validated(forecaster)
    refits = bool(options.refit) and options.quit != "fixed"
    if folder is not None:
        on_leader(lambda: _saved.finish(folder, source, predictor.calibrations, refits=refits))
    _saved.store_errors(folder, forecaster)
    if refits:
        batches = batches_of(windows.training(whole=True), options, weights)
        with contextlib.suppress(DivergedError):
            refit = _refit(forecaster, batches, options, folder, job.is_update)
            if not _has_diverged(forecaster, refit, held_out):
                forecaster._set_runs(run, refit)
                measure = functools.partial(_errors_of, forecaster, raw, lengths)
                forecaster._errors = after_refit(forecaster._errors, measure)
                _saved.store_errors(folder and folder.refit, forecaster)
                return forecaster
        _LOG.warning("The refit diverged, so the validated model is used.")
        run.restore(forecaster.model)
        if folder is not None:
            on_leader(folder.refit.mark_failed)
    return forecaster


def _errors_of(forecaster: Forecaster, panel: Panel, lengths: np.ndarray) -> dict[str, Errors]:
    """Where this finds none, they are measured when they are first needed."""
    if not forecaster._predictor.models[0].module.is_autoregressive:  # Its paths take too long.
        with contextlib.suppress(InputError, DivergedError):
            return forecaster._measure_errors(panel, lengths)
    return {}


def _calibrated(held_out: HeldOut, models: list[Any], may_fall_back: bool) -> list[Any]:
    calibrations = [held_out.calibration(model, may_fall_back=may_fall_back) for model in models]
    if share := np.mean([calibration.naive_share for calibration in calibrations]):
        _LOG.warning(
            f"Seasonal naive did better than the network alone on the validation steps, so it "
            f"makes {share:.0%} of each forecast."
        )
    return calibrations


def _recipe_of(job: Job, panel: Panel) -> Recipe:
    if job.resumed:
        recipe = Recipe.from_config(job.resumed["task"])
        return dataclasses.replace(recipe, schema=recipe.schema | panel.schema)
    if job.start:
        return _updating.updated_recipe(job.start, panel)
    return make_recipe(panel, job.options)


def _warn_of_unknown_training(start: Forecaster, windows: int, options: ForecastOptions) -> None:
    """With as much data as the run had, or more, validation comes after what it was trained on."""
    has_less_data = windows < start.run.config["train"]["windows"]
    if has_less_data and not start._learnt.is_complete and not options.allow_learnt:
        _LOG.warning(
            "%s has no record of its training data, and had more of it than this update. If it "
            "was trained on the steps that validate the update, val_loss and the bands flatter it.",
            options.load,
        )


def _has_diverged(forecaster: Forecaster, run: Run, held_out: HeldOut) -> bool:
    """Whether each member's loss has blown up, or its forecasts are absurd."""

    def has_diverged(own: Run, model: Any) -> bool:
        if not own.history:
            return False
        is_doubtful = not loss_of(own.best or own.history[-1]) < _DOUBTFUL_LOSS
        is_doubtful |= own.skipped_steps > 0
        return has_blown_up(own.history) or (is_doubtful and held_out.is_absurd(model))

    return all(map(has_diverged, run.members or [run], forecaster._predictor.models))


def _fewest_refit_epochs(recipe: Recipe, folder: RunFolder | None) -> int:
    """Return what an update noted as it began, or else what its refit has recorded."""

    def recorded(refit: RunFolder) -> int:
        return refit.read_info()["config"]["epochs"] if refit.has_progress() else 1

    if "refit_epochs" in recipe.schema or folder is None:
        return recipe.schema.get("refit_epochs", 1)
    return on_leader(lambda: recorded(folder.refit))


def _refit(
    forecaster: Forecaster,
    batches: Any,
    options: ForecastOptions,
    folder: RunFolder | None,
    is_update: bool,
) -> Run:
    """Go on from the best epoch, now with the validation steps, which are the most recent."""
    runs = forecaster.run.members or [forecaster.run]
    fewest = _fewest_refit_epochs(forecaster._recipe, folder) if is_update else 1
    lengths = [max(round(_REFIT_SHARE * (run.best_epoch or 1)), fewest) for run in runs]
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
