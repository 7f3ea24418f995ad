"""Refusing a training or a draw that would not fit in memory. The estimates err on the low side."""

import math

import jax
from flax import nnx

from jaxtrain._base import InputError, check_memory
from jaxtrain.forecast._network import Forecasting
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._panel import Panel
from jaxtrain.forecast._recipe import Recipe

_CONTEXT_FOR_ANY_DATA = 100_000
_BYTES_A_PARAMETER = 24  # With its gradient, Adam's moments, and the best and latest copies.
_BYTES_A_WINDOW_VALUE = 24  # As it is cut, masked and scaled, and for the gradient.
_BYTES_A_PLANNED_WINDOW = 24
_ROWS_TO_VALIDATE = 128
_BYTES_A_DRAWN_VALUE, _BYTES_A_PATH = 24, 2000


def check_training_fits(
    panel: Panel, recipe: Recipe, options: ForecastOptions, network: type
) -> None:
    spec, rows, members = recipe.spec, options.batch_size or 1, options.ensemble
    if spec.context > (most := max(_CONTEXT_FOR_ANY_DATA, int(panel.lengths.max()))):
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
    if members > 1 or options.model_options or spec.history * spec.horizon > 100_000:
        shapes = nnx.eval_shape(lambda: Forecasting(recipe, network, nnx.Rngs(0)))
        count = sum(math.prod(x.shape) for x in jax.tree.leaves(nnx.state(shapes, nnx.Param)))
        check_memory(
            _BYTES_A_PARAMETER * members * count,
            f"Training {members * count:,} parameters",
            "Give a smaller --context, --ensemble or --model-option.",
        )


def check_paths_fit(paths: int, series: int, horizon: int) -> None:
    """`series` is how many have their paths kept at once."""
    check_memory(
        paths * (_BYTES_A_PATH + _BYTES_A_DRAWN_VALUE * series * horizon),
        f"{paths:,} sample paths",
        "Ask for fewer with --samples or --paths, or give fewer series.",
    )
