"""Does `fit`'s sharded step for a transformer of 7 billion parameters fit on eight H100s?

The step is compiled from abstract shapes with XLA's own GPU compiler. Nothing is run, and no card
is needed. It gives each card's memory, and the bytes that each sends in a step.
"""

import dataclasses
from typing import Any

import h100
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

CARDS, HEAD_WIDTH = 8, 128
LAYOUTS = ("shard", "scanned", "mesh")


@dataclasses.dataclass(frozen=True)
class Sizes:
    """By default those of Llama 2 7B."""

    layers: int = 32
    width: int = 4096
    hidden: int = 11008
    tokens: int = 32000


def linear(inputs: int, outputs: int, axes: tuple, rngs: nnx.Rngs) -> nnx.Linear:
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), axes, eager_sharding=False)
    return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        width, hidden, columns, rows = sizes.width, sizes.hidden, (None, "model"), ("model", None)
        self.query, self.key, self.value = (linear(width, width, columns, rngs) for _ in range(3))
        self.gate, self.up = (linear(width, hidden, columns, rngs) for _ in range(2))
        self.out, self.down = linear(width, width, rows, rngs), linear(hidden, width, rows, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = normalised(x)
        heads = (
            f(y).reshape(*x.shape[:2], -1, HEAD_WIDTH) for f in (self.query, self.key, self.value)
        )
        x += self.out(jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))
        y = normalised(x)
        return x + self.down(jax.nn.silu(self.gate(y)) * self.up(y))


def normalised(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + 1e-6)


class Transformer(nnx.Module):
    """Its code reads every size from its parameters, so a tiny one can stand for the large one."""

    def __init__(self, sizes: Sizes, *, scanned: bool) -> None:
        rngs, self.scanned = nnx.Rngs(0), scanned
        self.embedding = nnx.Param(jax.random.normal(rngs(), (sizes.tokens, sizes.width)))
        self.head = linear(sizes.width, sizes.tokens, (None, "model"), rngs)
        if scanned:
            keys = jax.random.split(rngs(), sizes.layers)
            stack = nnx.vmap(
                lambda key: Block(sizes, nnx.Rngs(key)),
                transform_metadata={nnx.PARTITION_NAME: None},
            )
            self.blocks = stack(keys)
        else:
            self.blocks = nnx.List([Block(sizes, rngs) for _ in range(sizes.layers)])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, apply = self.embedding[tokens], nnx.remat(lambda x, block: block(x))
        if self.scanned:
            x = nnx.scan(
                apply,
                in_axes=(nnx.Carry, 0),
                out_axes=nnx.Carry,
                transform_metadata={nnx.PARTITION_NAME: None},
            )(x, self.blocks)
        else:
            for block in self.blocks:
                x = apply(x, block)
        return self.head(normalised(x)).astype(jnp.float32)


def next_token(net: Transformer, tokens: jax.Array) -> jt.Loss:
    logits = net(tokens[:, :-1])
    return jt.Loss(optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]))


def compiled_step(layout: str, sizes: Sizes, rows: int, length: int) -> tuple[Any, int]:
    """Return the program that `fit` would run, and the count of parameters."""
    tiny = dataclasses.replace(sizes, width=HEAD_WIDTH, hidden=16, tokens=16)
    model = jt.Model("tiny", Transformer(tiny, scanned=layout == "scanned"))
    mesh = jax.make_mesh((CARDS // 2, 2), ("data", "model")) if layout == "mesh" else None
    options = {"clip_norm": 1.0, "precision": "bfloat16", "devices": mesh, "shard": True}
    step = FitStep(model, next_token, optax.adamw(3e-4), **options)
    devices, state = step.devices, step.init()

    large = nnx.eval_shape(lambda: Transformer(sizes, scanned=layout == "scanned"))
    variables = {"/".join(map(str, at)): x for at, x in nnx.to_flat_state(nnx.state(large))}
    params = {name: x.get_raw_value() for name, x in variables.items()}
    for name, variable in variables.items() if mesh else ():
        devices.follow(
            name, params[name].shape, jax.P(*variable.get_metadata().get("out_sharding", ()))
        )
    state = state._replace(params=params, optimizer=jax.eval_shape(step.optimizer.init, params))
    state = jax.tree.map(abstract, state, devices.shardings_of(state))

    call = call_of(Lazy.of(np.zeros((rows, length + 1), np.int32)), rows, devices, 1)
    program = step.program(call, training=True)
    call = jax.tree.map(
        lambda x: abstract(x, devices.by_rows if np.ndim(x) else devices.replicated), call
    )
    compiled = h100.compile_for_cards(program, state, step._read_only(), call, donated=1)
    return compiled, sum(x.size for x in params.values())


def abstract(x: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def main() -> None:
    parser = harness.parser(__doc__, LAYOUTS, data=False)
    parser.add_argument("--layers", type=int, default=Sizes.layers)
    parser.add_argument("--rows", type=int, default=CARDS, help="in a batch")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a row")
    flags = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", CARDS)
    h100.use_compiler(flags.peers)
    rows = []
    for layout in flags.only:
        compiled, count = compiled_step(layout, Sizes(flags.layers), flags.rows, flags.length)
        memory = compiled.memory_analysis()
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        held = {
            "state": memory.argument_size_in_bytes,
            "scratch": memory.temp_size_in_bytes + results,
        }
        held |= {"in all": sum(held.values()), "sent": h100.count_bytes_sent(compiled.as_text())}
        rows.append(
            {"layout": layout, "parameters": count} | {f"GB {x}": y / 1e9 for x, y in held.items()}
        )
    harness.report(rows, ["layout"], flags.json)


if __name__ == "__main__":
    main()
