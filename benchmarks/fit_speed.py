"""What do `jt.fit` and `jt.Step` cost on a small MLP, beside loops written by hand?

Rates are in steps a second. Every side shuffles, takes Adam steps and reads each epoch's loss.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
import race
from flax import nnx
from probe import Probe

import jaxtrain as jt

ROWS, FEATURES, WIDTH, BATCH = 64_000, 32, 128, 64
STEPS = ROWS // BATCH
ADAM = optax.adam(1e-3)
OWN_LOOP = "A step a call, width"


def errors(net: nnx.Module, batch: Any) -> jax.Array:
    return (net(batch["x"])[:, 0] - batch["y"]) ** 2


def with_fit(net: nnx.Module, data: Any, epochs: int, probe: Probe) -> None:
    batches, model = jt.data.arrays(data, batch_size=BATCH), jt.Model("mlp", net)
    jt.fit(model, lambda *given: jt.Loss(errors(*given)), batches, optimizer=ADAM, epochs=epochs)


def with_scan(net: nnx.Module, data: Any, epochs: int, probe: Probe) -> None:
    graph, params = nnx.split(net)

    def run_epoch(state: Any, data: Any, plan: jax.Array) -> Any:
        def step(state: Any, rows: jax.Array) -> Any:
            batch = jax.tree.map(lambda x: x[rows], data)
            loss, grads = jax.value_and_grad(lambda x: errors(nnx.merge(graph, x), batch).mean())(
                state[0]
            )
            updates, moments = ADAM.update(grads, state[1])
            return (optax.apply_updates(state[0], updates), moments), loss

        return jax.lax.scan(step, state, plan)

    run, state = jax.jit(run_epoch, donate_argnums=0), (params, ADAM.init(params))
    data = jax.device_put(data)
    for epoch in range(epochs):
        state, losses = run(state, data, plan_of(epoch))
        print(np.mean(np.asarray(losses)))
        probe.epoch_ends.append(time.time())


def with_nnx_jit(net: nnx.Module, data: Any, epochs: int, probe: Probe) -> None:
    @nnx.jit
    def step(net: nnx.Module, optimizer: nnx.Optimizer, batch: Any) -> jax.Array:
        loss, grads = nnx.value_and_grad(lambda net: errors(net, batch).mean())(net)
        optimizer.update(net, grads)
        return loss

    optimizer = nnx.Optimizer(net, ADAM, wrt=nnx.Param)
    for epoch in range(epochs):
        batches = ({name: x[rows] for name, x in data.items()} for rows in plan_of(epoch))
        print(np.mean([step(net, optimizer, batch) for batch in batches]))
        probe.epoch_ends.append(time.time())


def with_step(net: nnx.Module, data: Any, epochs: int, probe: Probe, **options: bool) -> None:
    step = jt.Step(jt.Model("mlp", net), lambda *given: jt.Loss(errors(*given)), ADAM, **options)
    by_hand(step, step.init(), data, epochs, probe)


def with_jit(net: nnx.Module, data: Any, epochs: int, probe: Probe) -> None:
    graph, params = nnx.split(net)

    def mean_error(params: Any, batch: Any) -> jax.Array:
        return errors(nnx.merge(graph, params), batch).mean()

    @jax.jit
    def step(state: Any, batch: Any) -> Any:
        params, moments = state
        loss, grads = jax.value_and_grad(mean_error)(params, batch)
        updates, moments = ADAM.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), {"loss": loss}

    by_hand(step, (params, ADAM.init(params)), data, epochs, probe)


def by_hand(step: Callable, state: Any, data: Any, epochs: int, probe: Probe) -> None:
    for epoch in range(epochs):
        losses = []
        for rows in plan_of(epoch):
            state, metrics = step(state, {name: x[rows] for name, x in data.items()})
            losses.append(metrics["loss"])
        print(np.mean(losses))
        probe.epoch_ends.append(time.time())


def plan_of(epoch: int) -> np.ndarray:
    return np.random.default_rng(epoch).permutation(ROWS).astype(np.int32).reshape(STEPS, BATCH)


LOOPS: dict[str, Callable] = {race.OURS: with_fit, "jit + scan": with_scan, "nnx.jit": with_nnx_jit}
OWN_LOOPS: dict[str, Callable] = {
    race.OURS: with_step,
    f"{race.OURS}, no skipping": functools.partial(with_step, skip_nonfinite=False),
    "jax.jit": with_jit,
}


def train(loop: Callable, width: int, epochs: int) -> None:
    probe, rngs = Probe(), nnx.Rngs(0)
    x = np.random.default_rng(0).standard_normal((ROWS, FEATURES), np.float32)
    net = nnx.Sequential(
        *(nnx.Linear(FEATURES, width, rngs=rngs), jax.nn.relu),
        *(nnx.Linear(width, width, rngs=rngs), jax.nn.relu),
        nnx.Linear(width, 1, rngs=rngs),
    )
    loop(net, {"x": x, "y": np.sin(x).sum(1)}, epochs, probe)
    probe.save()


def mlp(
    flags: argparse.Namespace, job: str, sides: Sequence[str], *settings: str, width: int = WIDTH
) -> race.Rows:
    for side in sides:
        epochs = 2 if flags.quick else 12
        command = sys.executable, __file__, "--train", job, side, width, epochs
        flop = 6 * BATCH * width * (FEATURES + width + 1)
        yield race.row(job, side, race.measure("env", *settings, *command), STEPS) | {"flop": flop}


def own_loops(flags: argparse.Namespace) -> race.Rows:
    for width in (16,) if flags.quick else (16, 128, 512):
        yield from mlp(flags, f"{OWN_LOOP} {width}", list(OWN_LOOPS), width=width)


PARTS = {
    "default": lambda flags: mlp(flags, "MLP", list(LOOPS)),
    # The two quick loops are both quicker so, since their kernels are too small to share out.
    "one-thread": lambda flags: mlp(flags, "MLP, one thread", list(LOOPS)[:2], "PJRT_NPROC=1"),
    "own-loop": own_loops,
}


def main() -> None:
    parser = race.parser(__doc__, list(PARTS), data=False, peer=False)
    parser.add_argument("--train", nargs=4, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.train:
        job, side, width, epochs = flags.train
        loops = OWN_LOOPS if job.startswith(OWN_LOOP) else LOOPS
        return train(loops[side], int(width), int(epochs))
    if flags.quick:  # Its code is that of `default`.
        flags.only = [part for part in flags.only if part != "one-thread"]
    return race.run(flags, PARTS)


if __name__ == "__main__":
    main()
