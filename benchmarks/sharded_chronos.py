"""Fine-tune Chronos-2 in full on 8 CPU devices, replicated and sharded, and compare their memory.

    python benchmarks/sharded_chronos.py data/series/m4_hourly/Hourly-train.csv

Each way runs in its own process. If the replicated run would take most of the free memory,
its step is only compiled, from abstract shapes, and a run on one device gives the losses instead.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from typing import Any
from unittest import mock

import jax
import jax.extend
import psutil

import jaxtrain as jt
from jaxtrain._train._fit_step import FitStep
from jaxtrain._train._loop import Loop

DEVICES = 8
SPARE = 1.25  # A process also holds the model, the best epoch, the data and the compiler.
MOST_OF_THE_FREE_MEMORY = 0.7
OPTIONS = {
    "model": "chronos-2",
    "fine_tune": "full",
    "horizon": 48,
    "context": 256,
    "batch_size": DEVICES,
    "epochs": 1,
    "validation_windows": DEVICES,
    "progress": False,
}
COLUMNS = {
    "state": "State",
    "arguments": "Step's arguments",
    "scratch": "Step's scratch",
    "step": "Step in all",
    "peak": "Peak of the process",
}


class Compiled(Exception):
    pass


def figures(state: Any, analysis: Any) -> dict[str, int]:
    """Return one device's bytes. The step's results take the place of its donated arguments."""
    shards = (
        jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype)
        for x in jax.tree.leaves(state)
    )
    arguments, scratch = analysis.argument_size_in_bytes, analysis.temp_size_in_bytes
    results = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return {
        "state": sum(x.size * x.dtype.itemsize for x in shards),
        "arguments": arguments,
        "scratch": scratch,
        "step": arguments + scratch + results,
    }


def trained(data: str, steps: int, **options: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    losses, train_call = [], FitStep.train_call

    def measuring(step: FitStep, *arguments: Any) -> Any:
        state, metrics = train_call(step, *arguments)
        programs = jax.extend.backend.get_backend().live_executables()
        analyses = [program.get_compiled_memory_stats() for program in programs]
        # Only the step writes over a whole state.
        found.update(figures(state, max(analyses, key=lambda x: x.alias_size_in_bytes)))
        return state, metrics

    with mock.patch.object(FitStep, "train_call", measuring):
        forecaster = jt.forecast.train(
            data,
            steps_per_epoch=steps,
            on_step=lambda record: losses.append(record["loss"]),
            **OPTIONS | options,
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    validated = [record["val_loss"] for record in forecaster.run.history]
    return found | {"peak": peak, "losses": losses, "val_losses": validated}


def compiled(data: str, steps: int) -> dict[str, Any]:
    """Compile the replicated step of the same job, for a state that is never made."""
    init = FitStep.init

    def abstract(step: FitStep, seed: int) -> Any:
        shapes, everywhere = jax.eval_shape(lambda: init(step, seed)), step.devices.replicated
        return jax.tree.map(lambda x: x.update(sharding=everywhere), shapes)

    def compile_step(loop: Loop) -> None:
        call = loop.train.example()
        step = jax.jit(loop.step.program(call, training=True), donate_argnums=0)
        program = step.lower(loop.state, loop.step._read_only(), call).compile()
        raise Compiled(figures(loop.state, program.memory_analysis()))

    try:
        with (
            mock.patch.object(FitStep, "init", abstract),
            mock.patch.object(Loop, "run", compile_step),
        ):
            jt.forecast.train(data, steps_per_epoch=steps, on_step=print, **OPTIONS)
    except Compiled as result:
        return result.args[0]
    raise AssertionError("The job took no step.")


WAYS = {
    "sharded": lambda data, steps: trained(data, steps, shard=True),
    "replicated": trained,
    "replicated, only compiled": compiled,
    "one device": lambda data, steps: trained(data, steps, devices=1),
}


def in_a_process(way: str) -> dict[str, Any]:
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES)}
    line = [sys.executable, *sys.argv, "--way", way]
    output = subprocess.run(line, env=environment, check=True, stdout=subprocess.PIPE).stdout
    found = json.loads(output.splitlines()[-1])
    print(f"{way}: {found}", file=sys.stderr)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="A file or folder of series.")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--way", choices=WAYS, help="Run only this one, in this process.")
    asked = parser.parse_args()
    if asked.way:
        print(json.dumps(WAYS[asked.way](asked.data, asked.steps)))
        return

    results = {way: in_a_process(way) for way in ("sharded", "replicated, only compiled")}
    needed = SPARE * DEVICES * results["replicated, only compiled"]["step"]
    free = psutil.virtual_memory().available
    other = "replicated" if needed < MOST_OF_THE_FREE_MEMORY * free else "one device"
    print(
        f"The replicated run needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free."
    )
    results[other] = in_a_process(other)

    print(
        f"\nMB, for each device but in the last column:\n\n| Way | {' | '.join(COLUMNS.values())} |"
    )
    print("|---" * (1 + len(COLUMNS)) + "|")
    for way, found in results.items():
        cells = [f"{found[name] / 1e6:,.0f}" if name in found else "" for name in COLUMNS]
        print(f"| {way} | {' | '.join(cells)} |")
    for name in ("losses", "val_losses"):
        print()
        for way in ("sharded", other):
            print(f"{name}, {way}: {' '.join(f'{x:.6f}' for x in results[way][name])}")


if __name__ == "__main__":
    main()
