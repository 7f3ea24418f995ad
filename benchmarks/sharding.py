"""What does sharding save in memory, and what does it cost beside a `jax.jit` step written by hand?

The network is a stack of square layers, trained with AdamW. Without accelerators it uses eight CPU
devices. Memory is each device's, by XLA's analysis of `fit`'s step. The two sharded steps have the
same sharding, neither donates its state, and they take turns in one process.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxtrain as jt
from jaxtrain._train._calls import call_of
from jaxtrain._train._fit_step import FitStep
from jaxtrain.data import Lazy

ADAMW, TURNS, STEPS_IN_A_TURN = optax.adamw(1e-3), 7, 3


def network(flags: argparse.Namespace) -> nnx.Module:
    rngs = nnx.Rngs(0)
    layers = (nnx.Linear(flags.width, flags.width, rngs=rngs) for _ in range(flags.layers))
    return nnx.Sequential(*(part for layer in layers for part in (layer, jnp.tanh)))


def objective(net: nnx.Module, x: jax.Array) -> jt.Loss:
    return jt.Loss((net(x) - x) ** 2)


def batch_of(flags: argparse.Namespace, rows: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, flags.width), np.float32)


def memory(flags: argparse.Namespace) -> None:
    rows, batch = [], Lazy.of(batch_of(flags, flags.rows[0]))
    for shard in (False, True):
        step = FitStep(jt.Model("net", network(flags)), objective, ADAMW, shard=shard)
        state, call = step.init(), call_of(batch, batch.rows, step.devices, 1)
        found = analysis(step, state, call)
        held = {"state": found.argument_size_in_bytes, "scratch": found.temp_size_in_bytes}
        held["in all"] = sum(held.values())
        rows.append({"shard": shard} | {f"MB {name}": x / 1e6 for name, x in held.items()})
    harness.report(rows, ["shard"], None)


def analysis(step: FitStep, state: Any, call: Any) -> Any:
    program = jax.jit(step.program(call, training=True), donate_argnums=0)
    lowered = program.lower(state, step._read_only(), call)
    return lowered.compile(getattr(step.devices, "compiler_options", None)).memory_analysis()


def by_hand(model: jt.Model) -> tuple[Callable, Any]:
    """Return a step and its first state, split as the model is."""
    graph, params = nnx.split(model.module)
    mesh = next(iter(model.get_parameters().values())).sharding.mesh
    by_rows, whole = (jax.NamedSharding(mesh, x) for x in (jax.P(*mesh.axis_names), jax.P()))
    state = params, ADAMW.init(params)
    shardings = jax.tree.map(lambda x: x.sharding if x.ndim else whole, state)

    def step(state: Any, x: jax.Array) -> Any:
        params, moments = state
        loss, grads = jax.value_and_grad(
            lambda params: objective(nnx.merge(graph, params), x).values.mean()
        )(params)
        updates, moments = ADAMW.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), {"loss": loss}

    return jax.jit(step, in_shardings=(shardings, by_rows), out_shardings=(shardings, whole)), state


def speed(flags: argparse.Namespace) -> None:
    rows = []
    for size in flags.rows:
        model, batch = jt.Model("net", jt.sharded(lambda: network(flags))), batch_of(flags, size)
        ours = jt.Step(model, objective, ADAMW)
        sides = {"jt.Step": (ours, ours.init()), "jax.jit": by_hand(model)}
        losses = [float(step(state, batch)[1]["loss"]) for step, state in sides.values()]
        np.testing.assert_allclose(*losses, rtol=1e-3)
        turns = np.array([[seconds(*side, batch) for side in sides.values()] for _ in range(TURNS)])
        ratios = turns[:, 1] / turns[:, 0]
        row = {"rows": size} | dict(zip(sides, 1 / np.median(turns, axis=0), strict=True))
        rows.append(row | {"ratio": np.median(ratios), "least": min(ratios), "most": max(ratios)})
    print("Steps a second, and the ratio of each turn:")
    harness.report(rows, ["rows"], flags.json)


def seconds(step: Callable, state: Any, batch: np.ndarray) -> float:
    start = time.perf_counter()
    for _ in range(STEPS_IN_A_TURN):
        state, _ = step(state, batch)
    jax.block_until_ready(state)
    return (time.perf_counter() - start) / STEPS_IN_A_TURN


PARTS = {"memory": memory, "speed": speed}


def main() -> None:
    parser = harness.parser(__doc__, list(PARTS), data=False, peer=False)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--rows", type=int, nargs="+", default=[64, 1024], help="in a batch")
    flags = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    for part in flags.only:
        PARTS[part](flags)


if __name__ == "__main__":
    main()
