"""When do stratified batches, SCSG and SCott beat plain SGD, Adam and Adagrad?

Every method gets the same number of gradient evaluations, and the same search for its learning
rate: on a seed of its own, by the final training loss. Batches have 32 windows, or with
--one-window just one, as in SCott's reference code.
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
import scott_one_window
from flax import nnx
from scott_problems import PROBLEMS, TUNING_SEED, Problem, best_notch, mean_loss

import jaxtrain as jt
from jaxtrain.forecast._model._wrapper import objective

BATCH, POINTS = 32, 6
BUDGETS = {"exchange_rate": 480_000, "m4_hourly": 192_000, "synthetic": 320_000, "linear": 320_000}
ONE_WINDOW_PROBLEMS = ("exchange_rate", "synthetic", "repeats")
OPTIMIZERS = {"SGD": optax.sgd, "Adam": optax.adam, "Adagrad": optax.adagrad}
FIRST_GUESS = {"SGD": -3, "Adam": -5, "Adagrad": -2}  # Rates are 10 ** (notch / 2).
METHODS = [
    *((name, kind) for name in OPTIMIZERS for kind in ("plain", "stratified", "scott")),
    ("SGD", "scsg"),
    ("Adam", "cosine"),  # Plain, but with the decaying rate that a practitioner would use.
]


class Spent(Exception):
    """Ends a run that has used its budget."""


class Runs:
    """Runs of `jt.fit` on one problem, each with `budget` gradient evaluations."""

    def __init__(self, problem: Problem, budget: int) -> None:
        self.problem, self.budget = problem, budget
        self.train_loss = mean_loss(problem.windows)
        self.held_out_loss = mean_loss(problem.held_out)

    def fit(self, seed: int, on_epoch: Callable, gradient: Any, optimizer: Any, steps: int) -> None:
        source, model = self.problem.windows.sampled(BATCH, steps), self.problem.model(seed)
        with contextlib.suppress(Spent):
            jt.fit(
                model,
                objective,
                dataclasses.replace(source, population=lambda: self.problem.population),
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
                        "train": self.train_loss(*nnx.split(model.module)),
                        "held_out": self.held_out_loss(*nnx.split(model.module)),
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
        @functools.cache
        def loss(notch: int) -> float:
            lines = self.curve(method, 10 ** (notch / 2), TUNING_SEED, 1)
            return np.nan_to_num(lines[-1]["train"], nan=math.inf) if lines else math.inf

        return 10 ** (best_notch(loss, FIRST_GUESS[method[0]]) / 2)

    def step_seconds(self, gradient: Any) -> float:
        """Return the median time of an Adam step, over 4 long epochs."""
        times = []

        def on_epoch(*_: Any) -> None:
            times.append(time.perf_counter())
            if len(times) > 4:
                raise Spent

        self.fit(0, on_epoch, gradient, optax.adam(1e-4), 500)
        return float(np.median(np.diff(times))) / 500


def measure(name: str, flags: argparse.Namespace, rates: dict[str, float]) -> list[dict[str, Any]]:
    runs, rows = Runs(PROBLEMS[name](flags), BUDGETS[name]), []
    for method in METHODS:
        if (key := " ".join([name, *method])) not in rates:
            rates[key] = runs.tuned_rate(method)
            print(key, f"{rates[key]:.2g}", file=sys.stderr, flush=True)
        for seed in flags.seeds:
            labels = {"data": name, "optimizer": method[0], "gradient": method[1], "seed": seed}
            lines = runs.curve(method, rates[key], seed, POINTS)
            if len(lines) < POINTS:
                print(f"{key} diverged with seed {seed}.")
            rows += [labels | {"rate": rates[key], "point": i} | x for i, x in enumerate(lines, 1)]
    if rows:
        one_anchor = jt.optim.Estimator("scott", refresh_every=10**6, gamma=0)
        ratios = [runs.step_seconds(one_anchor) / runs.step_seconds("plain") for _ in range(5)]
        spread = f"{np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name}: a SCott step between refreshes costs {spread} plain steps.", flush=True)
    return rows


def compare_in_batches(names: list[str], flags: argparse.Namespace) -> None:
    rates = json.loads(flags.rates.read_text()) if flags.rates and flags.rates.exists() else {}
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        for name in names:
            rows += measure(name, flags, rates)
            if flags.rates:
                flags.rates.write_text(json.dumps(rates, indent=1))
    if rows:
        last = [row for row in rows if row["point"] == POINTS]
        harness.report(last, ["data", "optimizer", "gradient"], flags.json, saved=rows)


def compare_on_one_window(names: list[str], flags: argparse.Namespace) -> None:
    rows = []
    for name in names:
        rows += scott_one_window.measure(name, PROBLEMS[name](flags), flags.seeds)
    keys = ["data", "equal", "optimizer", "gradient"]
    harness.report(scott_one_window.summary(rows), keys, flags.json, saved=rows)


def main() -> None:
    parser = harness.parser(__doc__, list(PROBLEMS), peer=False)
    parser.add_argument("--one-window", action="store_true", help="take one window a step")
    parser.add_argument("--seeds", type=int, nargs="*", help="by default 3, or 5 with --one-window")
    parser.add_argument("--rates", type=Path, help="keep the tuned rates in this file, for reuse")
    flags = parser.parse_args()
    offered = ONE_WINDOW_PROBLEMS if flags.one_window else BUDGETS
    names = [name for name in flags.only if name in offered]
    if not names:
        parser.error(f"at this batch size, --only takes {', '.join(offered)}")
    if flags.seeds is None:
        flags.seeds = range(5 if flags.one_window else 3)
    if not flags.one_window:
        compare_in_batches(names, flags)
    elif flags.rates or not flags.seeds:
        parser.error("--one-window keeps no --rates, and needs at least one seed")
    else:
        compare_on_one_window(names, flags)


if __name__ == "__main__":
    main()
