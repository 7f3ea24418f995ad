"""jaxtrain's jobs in `accelerator.py`. Each is a process of its own.

Usage: accelerator_jobs.py JOB ARGUMENTS, where the arguments are a JSON object.
"""

# ruff: noqa: E402
from jaxtrain._cli._process import tune_process

tune_process()  # As the command line does, before JAX is imported.

import dataclasses
import hashlib
import json
import math
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.extend.core import jaxprs_in_params
from peers.turns import tell, wait_for_turn

import jaxtrain as jt
from jaxtrain._model import assign

FORECASTERS = ("deepar", "blend")
CLASSES, SEASON = 100, 24
CLIP_NORM, RATE, WEIGHT_DECAY = 10.0, 1e-3, 0.01
STEPS_TO_CHECK = 3
BATCHES_FOR_TWIN = 8
EPOCHS_OF_A_RUN, EPOCH_TO_DIE_IN = 6, 3
# The makers' figures for dense 16-bit products, in TFLOP/s. The first name that fits is used.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
}


@dataclasses.dataclass(frozen=True)
class Sizes:
    spec: str
    lines: int  # In a batch.
    width: int
    labels: int  # In a line.
    line_steps: int  # In an epoch.
    windows: int  # In a batch.
    horizon: int
    window_steps: int


@dataclasses.dataclass(frozen=True)
class Case:
    """A network and its made-up data, which are the same in every process."""

    model: jt.Model
    objective: Callable
    rows: int  # In a batch.
    checked: Any  # The batches of the steps that are compared with the CPU's.
    timed: Any  # Those of the steps that are timed. They have the same shapes.
    predict: Callable[[], np.ndarray]
    forward: Callable  # `forward(net, batch)` runs the network, for counting its products.
    batches: Callable[[], list[Any]]  # Some like the timed ones, for the twin.
    settings: dict[str, Any]  # What the twin can't tell from the parameters.

    def fit(self, batches: Any, **options: Any) -> None:
        optimizer = jt.optim.named("adamw", lr=RATE, weight_decay=WEIGHT_DECAY)
        options |= {"optimizer": optimizer, "clip_norm": CLIP_NORM, "devices": 1, "progress": False}
        jt.fit(self.model, self.objective, batches, **options)


def recognition(network: str, sizes: Sizes) -> Case:
    """Lines come from the host, as in `jt.ocr.train`. Only the checked ones have padding."""
    from jaxtrain.ocr._ctc import read
    from jaxtrain.zoo import find_network

    def objective(net: Any, batch: dict[str, Any]) -> jt.Loss:
        return net.loss(batch["images"] / 255, batch["widths"], batch["labels"])

    if network == "recognizer":
        net = jt.zoo.VGSL(CLASSES, vgsl=sizes.spec, rngs=nnx.Rngs(0))
        stem, settings = net, {}
    else:
        kind = find_network(network)
        net = kind(jt.zoo.RecognizerSpec(kind.height, kind.channels, CLASSES), rngs=nnx.Rngs(0))
        stem, settings = net.stem, {"heads": net.blocks[0].attention.heads}
        settings["frames"] = sizes.width // 4
    settings["vgsl"] = dataclasses.asdict(stem.spec.body)
    rng, rows = np.random.default_rng(0), sizes.lines

    def lines(shares: np.ndarray) -> dict[str, np.ndarray]:
        widths = (shares * sizes.width).astype(np.int32)
        images = rng.integers(256, size=(rows, net.height, sizes.width, 1), dtype=np.uint8)
        images *= (np.arange(sizes.width) < widths[:, None])[:, None, :, None]
        labels = rng.integers(1, CLASSES, (rows, sizes.labels), np.int32)
        labels *= np.arange(sizes.labels) < shares[:, None] * sizes.labels
        return {"images": images, "widths": widths, "labels": labels}

    model = jt.Model(network, net)
    padded = [lines(np.linspace(1, 0.5, rows)) for _ in range(STEPS_TO_CHECK)]
    full = [lines(np.ones(rows)) for _ in range(sizes.line_steps)]

    def predict() -> np.ndarray:
        logits, frames = jt.predict(model, read, padded[:1], devices=1)
        return logits[np.arange(logits.shape[1]) < frames[:, None]]

    some = full[:BATCHES_FOR_TWIN]
    return Case(model, objective, rows, padded, full, predict, read, lambda: some, settings)


def forecasting(network: str, sizes: Sizes) -> Case:
    """Windows are cut on the device, as in `jt.forecast.train`."""
    from forecast_setup import Setup

    from jaxtrain.forecast._model._wrapper import objective

    data = waves()
    setup = Setup(data, model=network, horizon=sizes.horizon, season=SEASON)
    source = setup.training.sampled(sizes.windows, sizes.window_steps)
    forecaster = setup.forecaster()

    def predict() -> np.ndarray:
        return forecaster.predict(data).drop(columns=["unique_id", "ds"]).to_numpy()

    def batches() -> list[Any]:
        indices, _ = source.plan(np.random.default_rng(0))
        gather = jax.jit(source.gather)
        return [gather(source.data, rows) for rows in indices[:BATCHES_FOR_TWIN]]

    settings = dataclasses.asdict(setup.config.spec)
    if network == "deepar":
        from jaxtrain.zoo._deepar import lags

        settings["lags"] = lags(SEASON).tolist()
    model, rows = forecaster.model, sizes.windows
    return Case(model, objective, rows, source, source, predict, objective, batches, settings)


def waves() -> np.ndarray:
    """Return 32 series of 1,000 points, in columns, with a cycle and a few gaps."""
    rng, steps = np.random.default_rng(0), np.arange(1000)[:, None]
    cycles = np.sin(2 * np.pi * (steps / SEASON + rng.random(32)))
    values = 10 + cycles + rng.normal(0, 0.2, cycles.shape)
    return np.where(rng.random(values.shape) < 0.01, np.nan, values)


def make_case(network: str, sizes: dict[str, Any]) -> Case:
    build = forecasting if network in FORECASTERS else recognition
    case, rng = build(network, Sizes(**sizes)), np.random.default_rng(1)
    # A layer that starts at zero would hide any mistake before it.
    moved = {
        name: np.asarray(x) + rng.normal(0, 0.02, x.shape).astype(np.float32)
        for name, x in sorted(case.model.get_parameters().items())
    }
    assign(case.model, case.model.get_parameters(grad_only=False) | moved)
    case.model.eval()
    return case


def first_results(case: Case, precision: str, file: str) -> None:
    """Save the predictions, and then each of the first steps' loss and gradient norm."""
    found, records = {}, []
    if precision == "float32":  # Nothing is predicted in any other.
        found["predictions"] = case.predict()
    case.fit(case.checked, steps=STEPS_TO_CHECK, precision=precision, on_step=records.append)
    np.savez(file, **found, **{x: [each[x] for each in records] for x in ("loss", "grad_norm")})


def save_for_twin(network: str, case: Case, batches: list[Any], file: str) -> None:
    """Save all that makes the twin, and the results that it must give."""
    graph, params, rest = nnx.split(case.model.module, nnx.Param, ...)

    def loss(params: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
        net = nnx.merge(graph, params, rest, copy=True)
        if network in FORECASTERS:
            net.deterministic = False  # Score the same steps as in training. Dropout stays off.
        found = case.objective(net, batch)
        weighted = found.values * found.weights
        return weighted.sum() / found.weights.sum(), weighted.reshape(case.rows, -1).sum(1)

    grads, losses = jax.jit(jax.grad(loss, has_aux=True))(params, batches[0])
    arrays = {"losses": losses, "grad_norm": math.hypot(*map(norm, jax.tree.leaves(grads)))}
    arrays |= {f"parameters/{name}": x for name, x in case.model.get_parameters().items()}
    fields = [x._asdict() if network in FORECASTERS else x for x in batches]
    for name in {"images", "labels", "history", "future", "movement", "zero"} & set(fields[0]):
        arrays[f"batches/{name}"] = np.stack([each[name] for each in fields])
    training = {"clip_norm": CLIP_NORM, "rate": RATE, "weight_decay": WEIGHT_DECAY}
    training["dropout"] = {
        "/".join(map(str, path)): x.rate
        for path, x in nnx.iter_graph(case.model.module)
        if isinstance(x, jt.layers.Dropout | nnx.Dropout)
    }
    np.savez(file, **arrays, settings=json.dumps({"network": network} | case.settings | training))


def norm(x: jax.Array) -> float:
    return float(np.linalg.norm(np.asarray(x, np.float64).ravel()))


def count_products(jaxpr: Any) -> int:
    """Count the multiplications in matrix products and convolutions, as an accelerator has them."""
    total = 0
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            left, right, result = (x.aval.shape for x in (*equation.invars, *equation.outvars))
            numbers = settings["dimension_numbers"]
            if name == "dot_general":
                terms = math.prod(left[axis] for axis in numbers[0][0])
            else:
                terms = math.prod(right) // right[numbers.rhs_spec[0]]
            total += terms * math.prod(result)
        inner = list(jaxprs_in_params(settings))
        if name == "cond":  # Among back ends, the default is last.
            inner = inner[-1:]
        total += sum(map(count_products, inner)) * (settings["length"] if name == "scan" else 1)
    return total


def measured_peak(platform: str) -> float:
    size, dtypes = (1024, ["float32"]) if platform == "cpu" else (8192, ["float16", "bfloat16"])
    square, seconds = jax.jit(lambda x: x @ x), []
    for dtype in dtypes:
        x = jax.random.normal(jax.random.key(0), (size, size)).astype(dtype)
        for _ in range(8):
            start = time.perf_counter()
            square(x).block_until_ready()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


# The jobs.


def device() -> None:
    """Describe the machine, and the most that its device can do."""
    import harness

    first = jax.devices()[0]
    known = [x for name, x in PEAKS.items() if re.search(rf"\b{name}\b", first.device_kind)]
    tell(
        **harness.machine(),
        platform=first.platform,
        peak=known[0] * 1e12 if known else measured_peak(first.platform),
        peak_is="the maker's, for dense 16-bit products" if known else "a measured matrix product",
    )


def reference(network: str, sizes: dict[str, Any], file: str, for_twin: str | None) -> None:
    """On a CPU, count the work, and make the results that the device and the twin must match."""
    case = make_case(network, sizes)
    batches, (graph, state) = case.batches(), nnx.split(case.model.module)
    forward = jax.make_jaxpr(lambda x: case.forward(nnx.merge(graph, state, copy=True), x))
    # A product is two operations, and has two more products in its gradient.
    tell(flop=6 * count_products(forward(batches[0]).jaxpr) / case.rows)
    if for_twin is not None:
        save_for_twin(network, case, batches, for_twin)
    first_results(case, "float32", file)


def train(network: str, sizes: dict[str, Any], precision: str, file: str, seconds: float) -> None:
    """Save the first results, and then time the same program, over whole epochs."""
    case, start = make_case(network, sizes), time.perf_counter()
    first_results(case, precision, file)
    tell(first_steps=time.perf_counter() - start)
    marks: list[tuple[float, int]] = []

    def on_epoch(record: dict[str, Any]) -> None:
        if not marks:
            wait_for_turn()
        marks.append((time.perf_counter(), record["step"] * case.rows))
        if not math.isfinite(record["loss"]):
            raise FloatingPointError(f"The loss of epoch {record['epoch']} is not finite.")
        # One epoch wakes the device up again.
        if len(marks) > 2 and marks[-1][0] - marks[1][0] >= seconds:
            raise jt.Stop

    case.fit(case.timed, epochs=10**6, precision=precision, on_epoch=on_epoch)
    elapsed, rows = np.diff(marks[1:], axis=0).T
    memory = jax.devices()[0].memory_stats() or {}
    tell(rate=rows.sum() / elapsed.sum(), memory=memory.get("peak_bytes_in_use"))


def run(network: str, sizes: dict[str, Any], folder: str, out: str, die: bool) -> None:
    """Start or resume a whole run, with its dropout, validation and any augmentation and refit."""
    import faults

    from jaxtrain._run._folder import RunFolder
    from jaxtrain._run._series import numbers_in

    workdir, epochs = Path(folder, out), []

    def on_epoch(record: dict[str, Any]) -> None:
        epochs.append(record["epoch"])
        # A kill before the first checkpoint would test only a fresh start.
        if die and record["epoch"] == EPOCH_TO_DIE_IN:
            while not numbers_in(RunFolder(workdir).snapshots):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"workdir": workdir, "resume": True, "epochs": EPOCHS_OF_A_RUN, "devices": 1}
    options |= {"on_epoch": on_epoch, "progress": False}
    if network in FORECASTERS:
        options |= {"horizon": sizes["horizon"], "season": SEASON, "validation_windows": 64}
        jt.forecast.train(waves(), model=network, batch_size=32, steps_per_epoch=8, **options)
    else:
        if not (lines := Path(folder, "lines")).exists():
            jt.ocr.synth(["a quick", "brown", "fox"], lines, count=18)
        options |= {"spec": sizes["spec"]} if network == "recognizer" else {"model": network}
        jt.ocr.train(lines, batch_size=4, **options)
    digest = hashlib.sha256(repr(faults.fingerprint(workdir)).encode()).hexdigest()
    tell(fingerprint=digest, first_epoch=epochs[0])


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (device, reference, train, run)}
    jobs[sys.argv[1]](**json.loads(sys.argv[2]))
