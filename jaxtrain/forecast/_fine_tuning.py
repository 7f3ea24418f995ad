"""Taking up a pretrained network: as it is, or fine-tuned."""

import dataclasses
from typing import Any

import numpy as np

from jaxtrain._base import LOG, InputError, note, plain
from jaxtrain._parallel import on_leader
from jaxtrain._run import Run, RunFolder, recording_run
from jaxtrain._train import fit
from jaxtrain.forecast import _saved, _updating
from jaxtrain.forecast._encoding import learn_encodings
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._held_out import HeldOut, affordable_origins
from jaxtrain.forecast._job import Job, lengths_to_train_on
from jaxtrain.forecast._learnt import learnt_from
from jaxtrain.forecast._network import objective
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._panel import Panel
from jaxtrain.forecast._preparing import for_training
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.forecast._sources import Windows, batches_of
from jaxtrain.zoo import Pinned, find_network, identify_network, trait

_DEFAULTS = {"patience": 3, "steps_per_epoch": 20, "ema": 0}
_RATES = {"lora": 2e-4, "full": 1e-5}
_LONGEST_TRAINING_HISTORY = 1024  # Unless the user gives a context.
_STEPS_IN_A_BATCH = 16_384  # Of all its series. Chronos-2 then trains in under 4 GB.
_MOST_ROWS = 64
_STEPS_TO_VALIDATE_ON = 250_000
# Options that are for training from scratch, and the value of each that asks for nothing.
FROM_SCRATCH: dict[str, Any] = {"head": None, "ensemble": 1, "member_lr": (), "refit": None}


def check_pretrained(options: ForecastOptions) -> None:
    given = dataclasses.replace(
        options,
        head=None if options.head == "quantiles" else options.head,
        refit=options.refit or None,
    )
    for name, nothing in FROM_SCRATCH.items():
        if getattr(given, name) != nothing:
            raise InputError(
                f"{identify_network(options.model)['model']} is pretrained, and takes no "
                f"--{name.replace('_', '-')}. Leave it out."
            )


def take_up(raw: Panel, job: Job, folder: RunFolder | None) -> Forecaster:
    options, network = job.options, find_network(job.options.model)
    pinned = network.pin(**options.model_options)
    panel = for_training(raw, options)
    if job.resumed:
        recipe = _resumed_recipe(Recipe.from_config(job.resumed["task"]), panel, options, pinned)
    else:
        recipe = _recipe(panel, options, pinned)
    if job.start:
        recipe = dataclasses.replace(
            recipe, schema=_updating.updated_recipe(job.start, panel).schema
        )
    lengths = np.zeros(len(panel), int)
    if options.epochs is not None:
        lengths = lengths_to_train_on(panel, options, job.learnt, raw)
    forecaster = Forecaster(recipe, network, options.seed, options.devices)
    forecaster._learnt = job.learnt | learnt_from(raw, lengths)
    if folder is not None:
        forecaster._learnt.record_in(folder)
    if job.start and options.epochs:
        _updating.copy_parameters(job.start, forecaster.model)
    if options.epochs is None:
        if options.lr or options.steps_per_epoch or options.fine_tune != "lora" or job.weights:
            LOG.warning(
                "%s is used as it is. To fine-tune it, give --epochs.", recipe.network["model"]
            )
        note(f"Using {forecaster} as it is.", options.progress)
        config = plain({"stopper": None, "task": recipe.as_config(options)})
        ways = {"resume": options.resume, "overwrite": options.overwrite}
        with recording_run(folder, _saved.KIND, config, **ways) as finish:
            run = finish()
    else:
        run = _fine_tune(forecaster, panel, lengths, job, pinned, folder)
    forecaster._set_runs(run)
    if folder is not None:
        on_leader(lambda: _saved.finish(folder, "", [None], refits=False))
    job.validated(forecaster)
    return forecaster


def _resumed_recipe(
    recorded: Recipe, panel: Panel, options: ForecastOptions, pinned: Pinned
) -> Recipe:
    """Make the recipe again, so that a setting or a checkpoint which has changed is noticed."""
    options = options.with_defaults(context=recorded.context, season=recorded.season)
    recipe = _recipe(panel, options, pinned)
    if options.model_options == recorded.model_options:  # They were pinned already.
        recipe = dataclasses.replace(recipe, model_options=recorded.model_options)
    schema = recorded.schema | panel.schema
    return dataclasses.replace(recipe, network=recorded.network, schema=schema)


def _recipe(panel: Panel, options: ForecastOptions, pinned: Pinned) -> Recipe:
    if (options.context or 0) > pinned.context:
        raise InputError(
            f"This network sees at most {pinned.context:,} steps; got a context of "
            f"{options.context:,}. Give a smaller --context."
        )
    has_lora = options.epochs is not None and options.fine_tune == "lora"
    return Recipe(
        network=identify_network(options.model),
        model_options=pinned.options,
        head="quantiles",
        scaling=options.scaling,
        horizon=options.horizon,
        context=options.context or pinned.context,
        lookback=0,
        season=options.season or panel.clock.season,
        calendar=[],
        encodings=learn_encodings(panel),
        non_negative=False,  # Its forecasts are left as its makers' code gives them.
        schema=panel.schema,
        holidays=options.holidays,
        levels=list(pinned.levels),
        together=options.together,
        lora_rank=options.lora_rank if has_lora else None,
    )


def _fine_tune(
    forecaster: Forecaster,
    panel: Panel,
    lengths: np.ndarray,
    job: Job,
    pinned: Pinned,
    folder: RunFolder | None,
) -> Run:
    """Train on short windows, and validate by forecasting just as `predict` will."""
    recipe, options = forecaster._recipe, job.options
    most = recipe.context if recipe.context < pinned.context else _LONGEST_TRAINING_HISTORY
    history = min(
        most if job.is_update else options.context or most, recipe.context, int(lengths.max())
    )
    shorter = dataclasses.replace(
        recipe, context=history, horizon=min(recipe.horizon, pinned.reach)
    )
    training, spec = Windows(panel, shorter, lengths).training(), shorter.spec
    steps = (1 + spec.known + spec.past) * (spec.history + spec.horizon)
    rows = int(np.clip(_STEPS_IN_A_BATCH // steps, 1, _MOST_ROWS))
    usual = _DEFAULTS | {
        "batch_size": rows,
        "lr": _RATES[options.fine_tune],
        "sampling": "balanced",
    }
    usual |= trait(find_network(options.model), "train_defaults")
    options = options.with_defaults_for_devices(usual, folder, affordable=_MOST_ROWS)
    options = options.with_defaults(warmup=(options.steps_per_epoch or 0) // 4)
    origins = affordable_origins(
        panel, lengths, recipe, _STEPS_TO_VALIDATE_ON, options.validation_windows
    )
    note(
        f"Fine-tuning {forecaster} on {len(training.origins):,} windows of {history:,} steps, and "
        f"validating on {len(origins.series):,}.",
        options.progress,
    )
    held_out = HeldOut(forecaster._predictor, recipe, panel, origins)
    run = fit(
        forecaster.model,
        objective,
        batches_of(training, options, job.weights),
        evaluate=held_out.metrics,
        evaluate_first=True,
        on_epoch=job.on_epoch,
        workdir=folder,
        config=recipe.as_config(job.options) | {"validation_windows": len(origins.series)},
        kind=_saved.KIND,
        **options.fit_keywords(),
    )
    if run.best_epoch == 0:
        LOG.warning(
            "Fine-tuning did not improve %s on the validation steps, so it is used as it was.",
            recipe.network["model"],
        )
    return run
