"""The part of scott.py that takes one window a step, as SCott's reference code does.

Each method is tuned and run twice: for a number of steps, and for a number of gradient evaluations.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scott_loop import BUDGETS, POINTS, Loop, Method
from scott_problems import TUNING_SEED, Problem, best_notch, mean_loss

# Above 1, every step refreshes. At exactly 1, rounding would decide.
GAMMAS, USUAL_GAMMA = (0, 0.25, 0.5, 0.75, 2), 0.25
FIRST_GUESS = {"SGD": -5, "Adam": -6, "Adagrad": -3}  # Rates are 10 ** (notch / 2).
SCORED_WINDOWS = 4096
TUNING_POINTS = 3  # The last loss alone is too noisy to choose by.


class Comparison:
    """The runs on one problem, for the budget in one `unit`."""

    def __init__(self, loop: Loop, losses: dict[str, Any], unit: str) -> None:
        self.loop, self.losses, self.unit = loop, losses, unit
        self.curve = functools.cache(self._curve)

    def _curve(self, method: Method, notch: int, seed: int) -> list[dict[str, float]]:
        """A run that has diverged has infinite losses."""
        lines = []
        for state in self.loop.run(method, self.unit, 10 ** (notch / 2), seed):
            line = {"steps": int(state.steps), "evaluations": int(state.evaluations)}
            for name, loss in self.losses.items():
                value = loss(self.loop.graph, state.params)
                line[name] = value if np.isfinite(value) else math.inf
            lines.append(line)
        return lines

    def tuning_loss(self, method: Method, notch: int) -> float:
        last = self.curve(method, notch, TUNING_SEED)[-TUNING_POINTS:]
        return float(np.mean([line["train"] for line in last]))

    def tuned(self, method: Method, first: int) -> int:
        notch = best_notch(functools.partial(self.tuning_loss, method), first)
        loss = self.tuning_loss(method, notch)
        evaluations = self.curve(method, notch, TUNING_SEED)[-1]["evaluations"]
        found = f"rate {10 ** (notch / 2):.2g}, loss {loss:.4g}, {evaluations} evaluations"
        print(f"Equal {self.unit}, {method}: {found}", file=sys.stderr, flush=True)
        return notch

    def contenders(self, plain: Method) -> Iterator[tuple[str, Method, int]]:
        """Yield each gradient for this optimiser, with its label and its tuned notch."""
        notch = self.tuned(plain, FIRST_GUESS[plain.optimizer])
        yield "plain", plain, notch
        others = {"stratified": {"gradient": "stratified"}, "SCSG": {"gradient": "scsg"}}
        if plain.cosine:
            others = {"plain, batches of B": {"batch_size": self.loop.strata_count}}
        for label, changes in others.items():
            method = dataclasses.replace(plain, **changes)
            yield label, method, self.tuned(method, notch)
        scotts = {}
        for gamma in GAMMAS:
            method = dataclasses.replace(plain, gradient="scott", gamma=gamma)
            notch = self.tuned(method, notch)
            scotts[gamma] = method, notch
        yield "SCott, γ = 0.25", *scotts[USUAL_GAMMA]
        yield "SCott, tuned γ", *min(scotts.values(), key=lambda pair: self.tuning_loss(*pair))


def measure(name: str, problem: Problem, seeds: Sequence[int]) -> list[dict[str, Any]]:
    """Return a row for each point of each seed's curves."""
    loop, rows = Loop(problem), []
    losses = {
        "train": mean_loss(problem.windows, SCORED_WINDOWS),
        "held_out": mean_loss(problem.held_out),
    }
    optimizers = {optimizer: Method(optimizer, "plain") for optimizer in FIRST_GUESS}
    optimizers["Adam, cosine decay"] = Method("Adam", "plain", cosine=True)
    for unit in BUDGETS:
        comparison = Comparison(loop, losses, unit)
        for optimizer, plain in optimizers.items():
            for label, method, notch in comparison.contenders(plain):
                labels = {"data": name, "equal": unit, "optimizer": optimizer, "gradient": label}
                labels |= {"rate": 10 ** (notch / 2), "gamma": method.gamma}
                for seed in seeds:
                    for point, line in enumerate(comparison.curve(method, notch, seed), 1):
                        rows.append(labels | {"seed": seed, "point": point} | line)
    return rows


def summary(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the medians of the last points over the seeds, and the range of the training loss."""
    last = pd.DataFrame(rows).query(f"point == {POINTS}").drop(columns=["seed", "point"])
    groups = last.groupby(["data", "equal", "optimizer", "gradient"], sort=False)
    table = groups.median().assign(lowest=groups.train.min(), highest=groups.train.max())
    return table.reset_index().to_dict("records")
