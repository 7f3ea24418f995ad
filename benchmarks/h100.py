"""Compiling a JAX function for an NVIDIA H100 on a machine without one, and reading the result.

This is XLA's own GPU compiler, without autotuning. Nothing is run.
"""

import dataclasses
import importlib.metadata
import math
import re
import subprocess
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

_CARD = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
}
_TARGET = f"""
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version {{ major: 13 }}
    dnn_version_info {{ major: 9 minor: 12 }}
    gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _CARD.items())} }}
"""
# These only name memory.
_NO_KERNEL = {"after-all", "bitcast", "constant", "get-tuple-element", "parameter", "tuple"}
_CONTROL = ("while", "conditional", "call")
_COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
_RESULT = re.compile(r"%(\S+) = (.*?) [a-z][a-z0-9-]*\(")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_OPERATION = re.compile(r" = .*? ([a-z][a-z0-9-]*)\(")


@dataclasses.dataclass(frozen=True)
class Cost:
    """What one run of a program takes. A loop whose length is an argument counts as one turn."""

    launches: int
    megabytes: float  # Of its arguments, results and scratch space.


def use_compiler(folder: Path) -> None:
    """Make JAX find its CUDA plugin, which is put under `folder` on first use. It is 400 MB."""
    version = importlib.metadata.version("jaxlib")
    plugin = folder / f"cuda-{version}-python{sys.version_info[0]}.{sys.version_info[1]}"
    if not (plugin / "installed").exists():
        wheels = [f"jax-cuda13-{part}=={version}" for part in ("pjrt", "plugin")]
        options = "--quiet", "--no-deps", "--upgrade", "--target", plugin
        pip = [sys.executable, "-m", "pip", "install", *options, *wheels]
        subprocess.run(pip, check=True, stdout=sys.stderr)
        (plugin / "installed").touch()
    sys.path.insert(0, str(plugin))
    jax.config.update("jax_platforms", "cpu")


def cost(function: Callable, *arguments: Any) -> Cost:
    """Compile `function(*arguments)`, which may be pmapped over one device."""
    compiled = compile_for_cards(function, *arguments)
    memory = compiled.memory_analysis()
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return Cost(count_launches(compiled.as_text()), size / 1e6)


def count_launches(program: str) -> int:
    """Count the kernels and copies in optimised HLO."""
    return _total(program, lambda operation, _: operation not in _NO_KERNEL, _CONTROL)


def count_bytes_sent(program: str) -> int:
    """Count what each card sends in optimised HLO, by ring algorithms, or a little more."""
    sizes = {name: _bytes_of(shape) for name, shape in _RESULT.findall(program)}

    def sent(operation: str, line: str) -> int:
        kind = operation.removesuffix("-start")
        if kind not in _COLLECTIVES:
            return 0
        name, operands = re.search(rf"%(\S+) = .*? {operation}\((.*?)\)", line).groups()
        given = sum(sizes[x] for x in re.findall(r"%([\w.-]+)", operands))
        if kind in ("all-gather", "reduce-scatter"):
            result = sizes[name] - given * (kind != operation)  # A start also returns its input.
            return abs(result - given)
        return 2 * given if kind == "all-reduce" else given

    return _total(program, sent, (*_CONTROL, "async-start"))


def _bytes_of(shape: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) // 8 * math.prod(int(x) for x in sizes.split(",") if x)
        for bits, sizes in arrays
    )


def _total(program: str, cost: Callable[[str, str], int], callers: Collection[str]) -> int:
    """Add up `cost(operation, line)` over a run. A conditional counts as its dearest branch."""
    found = _COMPUTATION.findall(program)
    computations = {name: body.splitlines() for _, name, body in found}

    def of_computation(name: str) -> int:
        return sum(map(of_instruction, computations[name]))

    def of_instruction(line: str) -> int:
        operation = _OPERATION.search(line)[1]
        if operation not in callers:
            return cost(operation, line)
        inner = [of_computation(x) for x in re.findall(r"%([\w.-]+)", line) if x in computations]
        if operation != "while":
            return max(inner)
        turns = re.search(r'known_trip_count":\{"n":"(\d+)', line)
        # Where the count is known, the device need not evaluate the condition.
        return int(turns[1]) * max(inner) if turns else sum(inner)

    return of_computation(next(name for is_entry, name, _ in found if is_entry))


def compile_for_cards(function: Callable, *arguments: Any, donated: int = 0) -> Any:
    """Compile for as many H100s as the arguments' shardings have CPU devices, or else for one.

    The arguments may be abstract. The first `donated` of them may be written over.
    """
    leaves, structure = jax.tree.flatten(arguments)

    @jax.jit
    def of_leaves(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*structure.unflatten(leaves)))

    # Exporting cuts the program loose from the CPU devices that it names.
    exported = jax.export.export(of_leaves, platforms=["cuda"])(*leaves)
    topology = f"1x1x{exported.nr_devices}"
    cards = topologies.get_topology_desc(
        platform="cuda", topology=topology, target_config=_TARGET
    ).devices

    def on_cards(leaf: Any) -> jax.sharding.Sharding:
        if len(cards) == 1:
            return jax.sharding.SingleDeviceSharding(cards[0])
        mesh = leaf.sharding.mesh
        mesh = jax.sharding.Mesh(np.reshape(cards, mesh.axis_sizes), mesh.axis_names)
        return jax.NamedSharding(mesh, leaf.sharding.spec)

    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_cards(leaf))
        for x, leaf in zip(exported.in_avals, leaves, strict=True)
    ]
    donate = range(len(jax.tree.leaves(arguments[:donated])))
    return jax.jit(exported.call, donate_argnums=donate).lower(*shapes).compile()
