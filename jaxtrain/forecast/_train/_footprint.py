"""Refusing a training that would not fit in memory. The estimates err on the low side."""

import math

import jax
from flax import nnx

from jaxtrain._base import InputError, check_memory
from jaxtrain._model import devices_for
from jaxtrain.forecast._model._config import ForecasterConfig
from jaxtrain.forecast._model._wrapper import Wrapper
from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._train._options import ForecastOptions

_CONTEXT_FOR_ANY_DATA = 100_000
_BYTES_TO_TRAIN_A_PARAMETER = 16  # With its gradient and Adam's moments.
_BYTES_TO_KEEP_A_PARAMETER = 8  # The best and the latest copy.
_BYTES_A_WINDOW_VALUE = 24  # As it is cut, masked and scaled, and for the gradient.
_BYTES_A_PLANNED_WINDOW = 24
_ROWS_TO_VALIDATE = 128


def check_training_fits(
    panel: Panel, config: ForecasterConfig, options: ForecastOptions, network: type
) -> None:
    spec, rows, members = config.spec, options.batch_size or 1, options.ensemble
    most = max(_CONTEXT_FOR_ANY_DATA, int(panel.lengths.max()))
    if spec.context > most:
        raise InputError(
            f"context can be at most {most:,} for {panel.name}; got {spec.context:,}. "
            "Give a smaller --context."
        )
    check_memory(
        _BYTES_A_PLANNED_WINDOW * members * rows * (options.steps_per_epoch or 1),
        f"An epoch of {options.steps_per_epoch or 1:,} batches of {rows:,} windows",
        "Give a smaller --batch-size or --steps-per-epoch.",
    )
    steps = spec.history + spec.horizon
    values = steps * (1 + spec.known + spec.past + spec.calendar)
    at_once = max(rows // options.accumulate, _ROWS_TO_VALIDATE)
    check_memory(
        _BYTES_A_WINDOW_VALUE * members * at_once * values,
        f"{members * at_once:,} windows of {steps:,} steps",
        "Give a smaller --batch-size, --context, --season or --ensemble.",
    )
    if config.slots:
        check_memory(
            _BYTES_A_WINDOW_VALUE * members * rows * spec.series * max(values, spec.series),
            f"{members * rows:,} windows of {spec.series:,} series",
            "Give a smaller --batch-size, or make smaller groups with --together COLUMN.",
        )
    if (
        config.slots
        or members > 1
        or options.model_options
        or spec.history * spec.horizon > 100_000
    ):
        shapes = nnx.eval_shape(lambda: Wrapper(config, network, nnx.Rngs(0)))
        count = sum(math.prod(x.shape) for x in jax.tree.leaves(nnx.state(shapes, nnx.Param)))
        _check_parameters_fit(members * count, options)


def _check_parameters_fit(count: int, options: ForecastOptions) -> None:
    """Count one accelerator's share of the state. A CPU's devices all draw on the same memory."""
    devices = devices_for(nnx.Module(), options.devices, shard=options.shard, all_hosts=True)
    copies = len(devices) if devices.platform == "cpu" else 1
    if devices.is_sharded:
        share = count / (devices.count if options.shard else devices.count / devices.total)
        needed = (_BYTES_TO_TRAIN_A_PARAMETER + _BYTES_TO_KEEP_A_PARAMETER) * copies * share
    else:
        needed = (_BYTES_TO_TRAIN_A_PARAMETER * copies + _BYTES_TO_KEEP_A_PARAMETER) * count
    mend = "Give a smaller --context, --ensemble or --model-option."
    if not options.shard and options.ensemble == 1:
        mend += " Or split the network over several devices, with --shard."
    check_memory(needed, f"Training {count:,} parameters", mend)
