"""The forecasting problems on which scott.py compares gradient estimators."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import harness
import jax
import numpy as np
from flax import nnx
from forecast_setup import Setup

from jaxtrain.data._policies import label_rows
from jaxtrain.data._sources import in_batches
from jaxtrain.forecast._model._wrapper import objective
from jaxtrain.forecast._windows._sampling import WindowSampler

TUNING_SEED = 100
PERIODS = (7, 12, 19, 30)
# Stated, so that the problems stay the same when the forecaster's defaults change.
COMMON = {"season": 1, "scaling": "standard", "sampling": "uniform", "progress": False}


class Problem:
    """The windows and the network of `jt.forecast.train`, for runs that are made without it.

    Args:
        strides: For each series, keep only the windows that start at a multiple of this.
    """

    def __init__(self, data: Any, *, strides: np.ndarray | None = None, **options: Any) -> None:
        setup = Setup(data, **COMMON | options)
        self.config, self.model = setup.config, setup.model
        self.windows, self.held_out = setup.training, setup.validation()
        if strides is not None:
            self.windows = self._whole_windows(self.windows, strides)
            self.held_out = self._whole_windows(setup.validation(10**9), strides)
        population = self.windows.in_order().population()
        self.labels = label_rows(population, setup.options.strata)
        # The windows are labelled once, for all runs.
        self.population = dataclasses.replace(population, own=lambda _: self.labels)

    def _whole_windows(self, windows: WindowSampler, strides: np.ndarray) -> WindowSampler:
        series, positions = windows.origins()
        has_history = positions >= self.config.context
        has_future = windows.places + self.config.horizon <= windows.data.limits[series]
        kept = has_history & has_future & (positions % strides[series] == 0)
        return dataclasses.replace(windows, places=windows.places[kept])


def exchange_rate(flags: argparse.Namespace) -> Problem:
    data = harness.data(flags, "series/exchange_rate/exchange_rate.txt.gz")
    network = {"model": "feedforward", "model_options": {"hidden": (40, 40, 40)}}
    options = {"horizon": 1, "context": 8, "validation": 1517, "head": "student-t"}
    return Problem(data, strata="series,time:4", **options, **network)


def m4_hourly(flags: argparse.Namespace) -> Problem:
    data = harness.data(flags, "series/m4_hourly/Hourly-train.csv")
    network = {"model": "nbeats", "model_options": {"blocks": 2, "width": 64}}
    options = {"horizon": 48, "context": 96, "season": 24, "validation": 48, "head": "mae"}
    return Problem(data, strata="cluster:16", **options, **network)


def synthetic(_: argparse.Namespace) -> Problem:
    network = {"model": "feedforward", "model_options": {"hidden": (64, 64, 4)}}
    return _patterns(horizon=24, context=72, **network)


def linear(_: argparse.Namespace) -> Problem:
    """A small convex problem, which is soon near its optimum."""
    return _patterns(horizon=1, context=8, model="dlinear")


def repeats(_: argparse.Namespace) -> Problem:
    """As in SCott's own synthetic data, the windows of a stratum differ only by their noise."""
    network = {"model": "feedforward", "model_options": {"hidden": (1,)}}  # One linear map.
    return _patterns(horizon=24, context=72, strides=np.tile(PERIODS, 4), **network)


def _patterns(**options: Any) -> Problem:
    """Four wave forms, each with four periods."""
    rng, steps = np.random.default_rng(0), np.arange(2000)
    forms = (lambda x: np.sin(2 * np.pi * x), lambda x: 2 * x, lambda x: 2 * x**2, np.sqrt)
    phases = [steps / period % 1 for period in PERIODS]
    series = [form(x) + rng.normal(0, 0.02, len(x)) for form in forms for x in phases]
    return Problem(series, validation=400, strata="series", head="mse", **options)


PROBLEMS = {x.__name__: x for x in (exchange_rate, m4_hourly, synthetic, linear, repeats)}


def mean_loss(windows: WindowSampler, most: int | None = None) -> Callable[[Any, Any], float]:
    """Return the loss over all windows, or a fixed sample of `most`, given `nnx.split(network)`.

    This is the history's `full_loss`, without the gradient that would triple the benchmark's time.
    """
    source = windows.in_order()
    indices = source.population().indices
    if most is not None:
        indices = np.random.default_rng(0).permutation(indices)[:most]
    given = jax.device_put((source.data, in_batches(indices, 1024)))

    @functools.partial(jax.jit, static_argnums=0)
    def sums(graph: Any, state: Any, data: Any, plan: Any) -> jax.Array:
        def chunk(rows: tuple[jax.Array, jax.Array]) -> Any:
            loss = objective(nnx.merge(graph, state), source.gather(data, rows[0]))
            weights = loss.weights * rows[1][:, None]
            return (loss.values * weights).sum(), weights.sum()

        return jax.lax.map(chunk, plan)

    return lambda graph, state: np.divide(*np.sum(sums(graph, state, *given), 1, float))


def best_notch(loss: Callable[[int], float], first: int) -> int:
    """Go in half decades to a rate, 10 ** (notch / 2), that beats both of its neighbours."""
    notch = first
    while (best := min(notch - 1, notch, notch + 1, key=loss)) != notch and abs(best) < 14:
        notch = best
    return notch
