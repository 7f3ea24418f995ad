"""Short training runs that share one compiled loop, for scott_one_window.py.

`jt.fit` would trace again for each optimiser and γ, which takes longer than such a run. Here they
are arguments of the loop. The anchors, strata and batches are jaxtrain's own.
"""

import dataclasses
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from scott_problems import Problem

from jaxtrain.data import Strata, stratified, stratify
from jaxtrain.forecast._model._wrapper import objective
from jaxtrain.optim import Anchor, aged, corrected, first_anchor, global_norm, refresh

BUDGETS = {"steps": 5_000, "evaluations": 20_000}
REFRESH_EVERY, POINTS = 20, 20
RULES = {"SGD": optax.sgd(1.0), "Adam": optax.adam(1.0), "Adagrad": optax.adagrad(1.0)}


@dataclasses.dataclass(frozen=True)
class Method:
    """How to train, apart from the rate. `gamma` 0 never refreshes early."""

    optimizer: str
    gradient: str
    _: dataclasses.KW_ONLY
    gamma: float = 0.0
    cosine: bool = False
    batch_size: int = 1


class Settings(NamedTuple):
    """What differs between the runs of one compiled loop."""

    rule: int  # A place in RULES.
    rate: float
    last_share: float  # Of the rate, after a cosine decay. 1 keeps it constant.
    gamma: float
    counts_steps: bool  # Or else evaluations, against the budget.
    budget: int
    key: jax.Array
    plan: Any  # The indices and weights of each step's windows.
    strata: Strata | None  # What anchors draw from. None for a run without them.


class State(NamedTuple):
    params: nnx.State
    optimizers: tuple[optax.OptState, ...]  # One for each of RULES.
    anchor: Anchor
    steps: jax.Array
    evaluations: jax.Array


class Loop:
    """Trains one problem's network, without clipping."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.source = problem, problem.windows.in_order()
        self.data = jax.device_put(self.source.data)
        self.graph = nnx.graphdef(problem.model(0).module)
        self.first_params = functools.cache(lambda seed: nnx.state(problem.model(seed).module))
        population, labels = problem.population, problem.labels
        weights = self._loss_weights()
        self.strata = stratify(population, labels, weights)
        self.strata_count = len(self.strata.shares)
        one_stratum = stratify(population, np.zeros_like(labels), weights)
        self.anchor_strata = jax.device_put({"scott": self.strata, "scsg": one_stratum})
        self.advance = jax.jit(self._advance)

    def run(self, method: Method, unit: str, rate: float, seed: int) -> Iterator[State]:
        """Yield the state at POINTS even shares of the budget, which is in `unit`."""
        source = self.problem.windows.sampled(method.batch_size, max(BUDGETS.values()))
        if method.gradient == "stratified":
            source = stratified(source, self.strata, method.batch_size)
        settings = Settings(
            rule=list(RULES).index(method.optimizer),
            rate=rate,
            last_share=0.01 if method.cosine else 1.0,
            gamma=float(method.gamma),
            counts_steps=unit == "steps",
            budget=BUDGETS[unit],
            key=jax.random.key(seed),
            plan=jax.device_put(source.plan(np.random.default_rng(seed))),
            strata=self.anchor_strata.get(method.gradient),
        )
        params, zero = self.first_params(seed), jnp.int32(0)
        optimizers = tuple(rule.init(params) for rule in RULES.values())
        state = State(params, optimizers, first_anchor(params), zero, zero)
        for point in range(1, POINTS + 1):
            state = self.advance(state, settings, self.data, settings.budget * point // POINTS)
            yield state

    def _loss_weights(self) -> np.ndarray:
        """Return each window's weight in the loss, which is less where its future is cut short."""

        def weigh(params: nnx.State, data: Any, indices: jax.Array) -> jax.Array:
            return self._losses(params, data, indices).weights.sum(1)

        indices = self.problem.population.indices
        return np.asarray(jax.jit(weigh)(self.first_params(0), self.data, indices), float)

    def _losses(self, params: nnx.State, data: Any, indices: jax.Array) -> Any:
        return objective(nnx.merge(self.graph, params), self.source.gather(data, indices))

    def _advance(self, state: State, settings: Settings, data: Any, until: int) -> State:
        # An Estimator refuses a traced γ. SCSG is SCott with one stratum and γ = 0.
        estimator: Any = types.SimpleNamespace(
            name="scott", refresh_every=REFRESH_EVERY, gamma=settings.gamma
        )

        @jax.grad
        def gradient(params: nnx.State, indices: jax.Array, row_weights: jax.Array) -> jax.Array:
            loss = self._losses(params, data, indices)
            weights = loss.weights * row_weights[:, None]
            return (loss.values * weights).sum() / weights.sum()

        def spent(state: State) -> jax.Array:
            return jnp.where(settings.counts_steps, state.steps, state.evaluations)

        def step(state: State) -> State:
            indices, weights = (x[state.steps] for x in settings.plan)
            grads = gradient(state.params, indices, weights)
            anchor, evaluations = state.anchor, len(indices)
            if (strata := settings.strata) is not None:
                size = self.strata_count * len(indices)

                def precise() -> nnx.State:
                    key = jax.random.fold_in(settings.key, state.steps)
                    return gradient(state.params, *strata.draw(key, 0, size))

                evaluations = 2 * len(indices) + anchor.due * size
                anchor = refresh(estimator, anchor, state.params, precise)
                grads = corrected(anchor, grads, gradient(anchor.params, indices, weights))
                anchor = aged(estimator, anchor, global_norm(grads))
            updates, optimizers = _update(settings.rule, grads, state.optimizers)
            fading = (1 + jnp.cos(jnp.pi * spent(state) / settings.budget)) / 2
            rate = settings.rate * (settings.last_share + (1 - settings.last_share) * fading)
            params = optax.tree.add_scale(state.params, rate, updates)
            return State(
                params, optimizers, anchor, state.steps + 1, state.evaluations + evaluations
            )

        return jax.lax.while_loop(lambda state: spent(state) < until, step, state)


def _update(chosen: int, grads: nnx.State, states: tuple) -> tuple[nnx.State, tuple]:
    """Apply the chosen one of RULES, at a rate of 1."""

    def apply(place: int, rule: optax.GradientTransformation) -> tuple[nnx.State, tuple]:
        updates, state = rule.update(grads, states[place])
        return updates, (*states[:place], state, *states[place + 1 :])

    branches = [functools.partial(apply, *each) for each in enumerate(RULES.values())]
    return jax.lax.switch(chosen, branches)
