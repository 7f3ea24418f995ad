"""When do stratified batches, SCSG and SCott beat plain SGD, Adam and Adagrad?

Every method gets the same number of gradient evaluations, and the same search for its learning
rate: on a seed of its own, by the final training loss.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import jax
import numpy as np
import optax
import pandas as pd
from flax import nnx

import jaxtrain as jt
from jaxtrain.data._policies import label_rows
from jaxtrain.data._sources import Resident, in_batches
from jaxtrain.forecast._recipe import make_recipe
from jaxtrain.forecast._sources import Windows, training_lengths
from jaxtrain.forecast._train import check_options, objective, read_for_training
from jaxtrain.zoo import _registry

BATCH, POINTS, TUNING_SEED = 32, 6, 100
OPTIMIZERS = {"SGD": optax.sgd, "Adam": optax.adam, "Adagrad": optax.adagrad}
FIRST_GUESS = {"SGD": -3, "Adam": -5, "Adagrad": -2}  # Rates are 10 ** (notch / 2).
METHODS = [
    *((name, kind) for name in OPTIMIZERS for kind in ("plain", "stratified", "scott")),
    ("SGD", "scsg"),
    ("Adam", "cosine"),  # Plain, but with the decaying rate that a practitioner would use.
]


def exchange_rate(flags: argparse.Namespace) -> tuple[Any, int, dict[str, Any]]:
    """Return the data, the budget of gradient evaluations, and the options."""
    options = {"horizon": 1, "context": 8, "validation": 1517, "strata": "series,time:4"}
    network = {"model": "feedforward", "model_options": {"hidden": (40, 40, 40)}}
    return (
        harness.data(flags, "series/exchange_rate/exchange_rate.txt.gz"),
        480_000,
        options | network,
    )


def m4_hourly(flags: argparse.Namespace) -> tuple[Any, int, dict[str, Any]]:
    options = {"horizon": 48, "context": 96, "season": 24, "validation": 48, "strata": "cluster:16"}
    network = {"model": "nbeats", "model_options": {"blocks": 2, "width": 64}}
    return harness.data(flags, "series/m4_hourly/Hourly-train.csv"), 192_000, options | network


def synthetic(_: argparse.Namespace) -> tuple[Any, int, dict[str, Any]]:
    """Four wave forms, each with four periods."""
    rng, steps = np.random.default_rng(0), np.arange(2000)
    forms = (lambda x: np.sin(2 * np.pi * x), lambda x: 2 * x, lambda x: 2 * x**2, np.sqrt)
    phases = [steps / period % 1 for period in (7, 12, 19, 30)]
    series = [form(x) + rng.normal(0, 0.02, len(x)) for form in forms for x in phases]
    options = {"horizon": 24, "context": 72, "validation": 400, "strata": "series", "head": "mse"}
    network = {"model": "feedforward", "model_options": {"hidden": (64, 64, 4)}}
    return series, 320_000, options | network


def linear(flags: argparse.Namespace) -> tuple[Any, int, dict[str, Any]]:
    """A small convex problem, which is soon near its optimum."""
    series, budget, options = synthetic(flags)
    small = {"horizon": 1, "context": 8, "model": "dlinear", "model_options": {}}
    return series, budget, options | small


PROBLEMS = {x.__name__: x for x in (exchange_rate, m4_hourly, synthetic, linear)}


class Spent(Exception):
    """Ends a run that has used its budget."""


class Problem:
    """The windows and the network of `jt.forecast.train`, for runs that `jt.fit` makes directly."""

    def __init__(self, data: Any, budget: int, options: dict[str, Any]) -> None:
        chosen = check_options(options | {"progress": False}, None)
        panel = read_for_training(data, chosen)
        self.budget, self.recipe = budget, make_recipe(panel, chosen)
        lengths = training_lengths(panel, chosen.horizon, chosen.validation)
        windows = Windows(panel, self.recipe, lengths)
        self.windows = windows.training()
        everything = self.windows.in_order()
        labels = label_rows(everything.population(), chosen.strata)
        # The windows are labelled once, for all runs.
        self.population = dataclasses.replace(everything.population(), own=lambda _: labels)
        self.train_loss = mean_loss(everything)
        self.held_out_loss = mean_loss(windows.validation().in_order())

    def fit(self, seed: int, on_epoch: Callable, gradient: Any, optimizer: Any, steps: int) -> None:
        source = self.windows.sampled(BATCH, steps)
        network = _registry.find_network(**self.recipe.network)
        model = jt.forecast.Forecaster(self.recipe, network, seed).model
        with contextlib.suppress(Spent):
            jt.fit(
                model,
                objective,
                dataclasses.replace(source, population=lambda: self.population),
                optimizer=optimizer,
                gradient=gradient,
                strata=None if gradient == "plain" else [],
                clip_norm=10,
                epochs=10**6,
                seed=seed,
                on_epoch=functools.partial(on_epoch, model),
                progress=False,
            )

    def curve(self, method: tuple[str, str], rate: float, seed: int, points: int) -> list[dict]:
        """Train until the budget is spent. The clock stops for compiling and for measuring."""
        name, kind = method
        rule = OPTIMIZERS[name]
        if kind == "cosine":
            decay = optax.cosine_decay_schedule(1, self.budget // BATCH, 0.01)
            rule = lambda learning_rate: optax.chain(  # noqa: E731
                optax.adam(learning_rate), optax.scale_by_schedule(decay)
            )
        lines: list[dict[str, Any]] = []
        first, seconds, started = 0, 0.0, 0.0

        def on_epoch(model: jt.Model, line: dict[str, Any]) -> None:
            nonlocal first, seconds, started
            spent = line["gradient_evaluations"]
            seconds += time.perf_counter() - started if first else 0
            first = first or spent
            if spent >= self.budget * (len(lines) + 1) / points:
                # The first epoch includes compiling, so it is counted at the pace of the others.
                lines.append(
                    {
                        "evaluations": spent,
                        "seconds": seconds * spent / max(spent - first, 1),
                        "refreshes": line.get("anchor_refreshes", 0),
                        "steps": line["step"],
                        "train": self.train_loss(model),
                        "held_out": self.held_out_loss(model),
                    }
                )
            if len(lines) == points:
                raise Spent
            started = time.perf_counter()

        # As part of the state, the rate needs no compilation of its own.
        optimizer = optax.inject_hyperparams(lambda rate: rule(rate))(rate)
        # Timed epochs have about equal evaluations, so the host's pauses count alike for all.
        steps = 50 if kind in ("scsg", "scott") or seed == TUNING_SEED else 200
        with contextlib.suppress(FloatingPointError):
            self.fit(seed, on_epoch, "plain" if kind == "cosine" else kind, optimizer, steps)
        return lines

    def tuned_rate(self, method: tuple[str, str]) -> float:
        """Go in half decades to a rate that beats both of its neighbours."""

        @functools.cache
        def loss(notch: int) -> float:
            lines = self.curve(method, 10 ** (notch / 2), TUNING_SEED, 1)
            return np.nan_to_num(lines[-1]["train"], nan=math.inf) if lines else math.inf

        notch = FIRST_GUESS[method[0]]
        while (best := min(notch - 1, notch, notch + 1, key=loss)) != notch and abs(best) < 14:
            notch = best
        return 10 ** (notch / 2)

    def step_seconds(self, gradient: Any) -> float:
        """Return the median time of an Adam step, over 4 long epochs."""
        times = []

        def on_epoch(*_: Any) -> None:
            times.append(time.perf_counter())
            if len(times) > 4:
                raise Spent

        self.fit(0, on_epoch, gradient, optax.adam(1e-4), 500)
        return float(np.median(np.diff(times))) / 500


def mean_loss(source: Resident) -> Callable[[jt.Model], float]:
    """The history's `full_loss`, without the gradient that would triple the benchmark's time."""
    given = jax.device_put((source.data, in_batches(source.population().indices, 1024)))

    @functools.partial(jax.jit, static_argnums=0)
    def sums(graph: Any, state: Any, data: Any, plan: Any) -> jax.Array:
        def chunk(rows: tuple[jax.Array, jax.Array]) -> Any:
            loss = objective(nnx.merge(graph, state), source.gather(data, rows[0]))
            weights = loss.weights * rows[1][:, None]
            return (loss.values * weights).sum(), weights.sum()

        return jax.lax.map(chunk, plan)

    return lambda model: np.divide(*np.sum(sums(*nnx.split(model.module), *given), 1, float))


def plot(name: str, curves: pd.DataFrame, folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    axes = figure.subplots(2, 2, sharex="col", sharey="row")
    colours = {"SGD": "C0", "Adam": "C1", "Adagrad": "C2"}
    styles = {"plain": "-", "stratified": "--", "scott": "-o", "scsg": ":x", "cosine": "-.s"}
    means = curves.groupby(["optimizer", "gradient", "point"], sort=False).mean(numeric_only=True)
    for row, (y, loss) in zip(
        axes, [("train", "Full-batch training"), ("held_out", "Held-out")], strict=True
    ):
        for axis, x in zip(row, ("evaluations", "seconds"), strict=True):
            for (optimizer, kind), line in means.groupby(level=[0, 1], sort=False):
                looks = {"color": colours[optimizer], "linewidth": 1.2, "markersize": 3.5}
                axis.plot(line[x], line[y], styles[kind], label=f"{optimizer}, {kind}", **looks)
            axis.grid(alpha=0.3)
            axis.locator_params(nbins=5)
        row[0].set_ylabel(f"{loss} loss")
        low, high = means[y].min(), means[y].quantile(0.92)
        row[0].set_ylim(low - 0.04 * (high - low), high)
    axes[1, 0].set_xlabel("Gradient evaluations")
    axes[1, 1].set_xlabel("Seconds, without compilation")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(name)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"scott-{name}.png", dpi=80)


def measure(name: str, flags: argparse.Namespace, rates: dict[str, float]) -> list[dict[str, Any]]:
    problem, rows = Problem(*PROBLEMS[name](flags)), []
    for method in METHODS:
        if (key := " ".join([name, *method])) not in rates:
            rates[key] = problem.tuned_rate(method)
            print(key, f"{rates[key]:.2g}", file=sys.stderr, flush=True)
        for seed in flags.seeds:
            labels = {"data": name, "optimizer": method[0], "gradient": method[1], "seed": seed}
            lines = problem.curve(method, rates[key], seed, POINTS)
            if len(lines) < POINTS:
                print(f"{key} diverged with seed {seed}.")
            rows += [labels | {"rate": rates[key], "point": i} | x for i, x in enumerate(lines, 1)]
    if rows:
        one_anchor = jt.optim.Estimator("scott", refresh_every=10**6, gamma=0)
        ratios = [
            problem.step_seconds(one_anchor) / problem.step_seconds("plain") for _ in range(5)
        ]
        spread = f"{np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name}: a SCott step between refreshes costs {spread} plain steps.", flush=True)
        plot(name, pd.DataFrame(rows), flags.plots)
    return rows


def main() -> None:
    parser = harness.parser(__doc__, list(PROBLEMS), peer=False)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--rates", type=Path, help="keep the tuned rates in this file, for reuse")
    parser.add_argument("--plots", type=Path, default=Path(), help="the folder for the plots")
    flags = parser.parse_args()
    rates = json.loads(flags.rates.read_text()) if flags.rates and flags.rates.exists() else {}
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        for name in flags.only:
            rows += measure(name, flags, rates)
            if flags.rates:
                flags.rates.write_text(json.dumps(rates, indent=1))
    if rows:
        last = [row for row in rows if row["point"] == POINTS]
        harness.report(last, ["data", "optimizer", "gradient"], flags.json, saved=rows)


if __name__ == "__main__":
    main()
