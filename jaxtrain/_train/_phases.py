"""Making a source ready for the step: its data on the devices, its strata and its calls."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtrain._base import InputError
from jaxtrain._train._feed import Feed
from jaxtrain._train._gradient import Sample
from jaxtrain._train._step import Step, Tables
from jaxtrain._train._sweeps import Sweep
from jaxtrain.data import DEFAULT_POLICY, Resident, Source, Stream, label_rows, stratified, stratify
from jaxtrain.optim import Estimator, has_anchor

_LOG = logging.getLogger("jaxtrain")


@dataclasses.dataclass(frozen=True)
class Phase:
    """Training or validation: the batches, their data on the devices, and the compiled step."""

    feed: Feed
    tables: Tables
    run: Callable
    sweep: Sweep


def label_strata(source: Source, estimator: Estimator, policy: Any) -> np.ndarray | None:
    """Return each training row's stratum, or None if the estimator needs none."""
    if estimator.name == "plain":
        if policy is not None:
            if isinstance(source, Resident):
                label_rows(source.population(), policy)  # A mistake is still reported.
            _LOG.warning("The plain gradient does not use strata. Choose stratified or scott.")
        return None
    if not isinstance(source, Resident):
        raise InputError(
            f"The {estimator.name} gradient draws from data on the device, but train is streamed "
            "from the host. Use jt.data.arrays(..., resident=True), or the plain gradient."
        )
    return label_rows(source.population(), DEFAULT_POLICY if policy is None else policy)


def check_ensemble(estimator: Estimator, source: Source | None = None) -> None:
    if estimator.name != "plain":
        raise InputError(
            f"An ensemble can't use the {estimator.name} gradient. Use the plain one, or train "
            "the members one by one."
        )
    if isinstance(source, Stream):
        raise InputError(
            "An ensemble's members draw their batches on the device, but train is streamed from "
            "the host. Use jt.data.arrays(..., resident=True)."
        )


def prepare(
    step: Step, feed: Feed, *, training: bool, labels: np.ndarray | None = None, rates: Any = None
) -> tuple[Phase, dict[str, Any]]:
    """Put a source's data on the devices and map the step. Also returns blank metrics."""
    tables = step.devices.replicate(Tables(feed.data, rates=rates), copy=False)
    example = feed.example()
    cost, sums = step.probe(feed.gather, tables.rows, example, training=training)
    sweep = Sweep(step, feed, tables.rows, cost.rows_to_sweep(example.weights.shape[-1]))
    platform, passes, sample = step.devices.platform, feed.micro_batches * (step.members or 1), None
    may_loop = cost.may_loop(platform)
    if labels is not None:
        feed, tables, sample = _with_strata(step, feed, tables, labels, sweep.loss_weights())
    if sample is not None:
        passes *= 2 + sample.batches // step.estimator.refresh_every
        if not may_loop:
            _LOG.warning("Anchors are slow on a CPU for a network with convolutions.")
    if may_loop and isinstance(feed.source, Resident):
        room = max(cost.steps_per_call(platform) // passes, 1)
        feed = dataclasses.replace(feed, room=min(room, feed.source.steps))
    run = step.pmapped(feed.gather, training=training, may_loop=may_loop, sample=sample)
    metrics = {name: np.zeros(x.shape) for name, (x, _) in sums.items()}
    return Phase(feed, tables, run, sweep), metrics


def _with_strata(
    step: Step, feed: Feed, tables: Tables, labels: np.ndarray, weights: np.ndarray | None
) -> tuple[Feed, Tables, Sample | None]:
    source = feed.source
    assert isinstance(source, Resident)
    population, batch_size = source.population(), source.plan(None)[1].shape[1]
    strata = stratify(population, labels, weights)
    if not has_anchor(step.estimator):
        return (
            dataclasses.replace(feed, source=stratified(source, strata, batch_size)),
            tables,
            None,
        )
    sample = Sample(len(strata.shares), batch_size, feed.micro_batches)
    if step.estimator.name == "scsg":
        strata = stratify(population, np.zeros_like(labels), weights)
    return feed, tables._replace(strata=step.devices.replicate(strata, copy=False)), sample
