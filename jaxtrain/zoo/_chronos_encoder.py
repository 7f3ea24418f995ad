"""Chronos-2's transformer, built from its published files.

Each token is a patch of steps of one series. Tokens have shape (groups, series, patches, width).
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.layers import rotated
from jaxtrain.zoo._checkpoint import Tensors
from jaxtrain.zoo._hub import ModelFiles

ARCHITECTURE = "Chronos2Model"
_ACTIVATIONS = {"relu": jax.nn.relu, "silu": jax.nn.silu, "gelu_new": jax.nn.gelu}
# Settings for training from scratch, for tokens whose ids are fixed, and for parts of T5 that
# Chronos-2 does not have.
_OF_NO_EFFECT = (
    *("dropout_rate", "initializer_factor"),
    *("vocab_size", "pad_token_id", "reg_token_id", "eos_token_id", "decoder_start_token_id"),
    *("is_encoder_decoder", "num_decoder_layers", "classifier_dropout", "tie_word_embeddings"),
    *("n_positions", "relative_attention_max_distance", "relative_attention_num_buckets"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    levels: tuple[float, ...]
    context: int  # The most steps that it looks back.
    reach: int  # The most steps that it forecasts in one pass.
    patch: int
    time_scale: int
    arcsinh: bool
    has_separator: bool
    layers: int
    width: int
    hidden: int
    heads: int
    head_width: int
    activation: Any
    epsilon: float
    slowest_turn: float

    @classmethod
    def of(cls, files: ModelFiles) -> "Config":
        with files.settings(ARCHITECTURE) as settings:
            settings.choice("model_type", ["t5"])
            settings.choice("chronos_pipeline_class", ["Chronos2Pipeline"])
            settings.choice("is_gated_act", [False])
            settings.choice("is_decoder", [False])
            settings.ignore(*_OF_NO_EFFECT)
            patch = settings.take("chronos_config.output_patch_size")
            settings.choice("chronos_config.input_patch_size", [patch])
            settings.choice("chronos_config.input_patch_stride", [patch])
            context = settings.take("chronos_config.context_length")
            activation = settings.choice("feed_forward_proj", list(_ACTIVATIONS))
            activation = settings.choice("dense_act_fn", [activation, *_ACTIVATIONS])
            slowest_turn = settings.take("rope_theta", 10_000)
            settings.choice("rope_parameters.rope_theta", [slowest_turn])
            settings.choice("rope_parameters.rope_type", ["default"])
            return cls(
                levels=tuple(settings.take("chronos_config.quantiles")),
                context=context,
                reach=settings.take("chronos_config.max_output_patches", 1) * patch,
                patch=patch,
                time_scale=settings.take("chronos_config.time_encoding_scale", context),
                arcsinh=settings.take("chronos_config.use_arcsinh", False),
                has_separator=settings.take("chronos_config.use_reg_token", False),
                layers=settings.take("num_layers"),
                width=settings.take("d_model"),
                hidden=settings.take("d_ff"),
                heads=settings.take("num_heads"),
                head_width=settings.take("d_kv"),
                activation=_ACTIVATIONS[activation],
                epsilon=settings.take("layer_norm_epsilon", 1e-6),
                slowest_turn=slowest_turn,
            )


@dataclasses.dataclass(frozen=True)
class _Source:
    """Makes layers from the tensors whose names start with `prefix`."""

    config: Config
    tensors: Tensors
    rngs: nnx.Rngs
    prefix: str = ""

    def __truediv__(self, name: str) -> "_Source":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def read(self, name: str, *shape: int, change: Callable = np.asarray) -> jax.Array:
        return self.tensors.put(self.prefix + name, shape, change)

    def linear(self, inputs: int, outputs: int, *, bias: bool = False) -> nnx.Linear:
        return nnx.Linear(
            inputs,
            outputs,
            use_bias=bias,
            kernel_init=lambda *_: self.read("weight", outputs, inputs, change=np.transpose),
            bias_init=lambda *_: self.read("bias", outputs),
            rngs=self.rngs,
        )

    def norm(self) -> nnx.RMSNorm:
        return nnx.RMSNorm(
            self.config.width,
            epsilon=self.config.epsilon,
            scale_init=lambda *_: self.read("weight", self.config.width),
            rngs=self.rngs,
        )


class Encoder(nnx.Module):
    """Reads the patches of the past, a separator, and those of the future, which it fills in."""

    def __init__(self, config: Config, tensors: Tensors, *, remat: bool, rngs: nnx.Rngs) -> None:
        self.config, self.remat = config, remat
        source, outputs = _Source(config, tensors, rngs), len(config.levels) * config.patch
        self.embed = _Residual(source / "input_patch_embedding", 3 * config.patch, config.width)
        if config.has_separator:
            last = source.read("shared.weight", 2, config.width, change=lambda tokens: tokens[1:])
            self.separator = nnx.Param(last)
        else:
            tensors.ignore("shared.weight")  # It has only the padding token, which is never used.
        blocks = (source / f"encoder.block.{index}.layer" for index in range(config.layers))
        self.blocks = nnx.List(map(_Block, blocks))
        self.norm = (source / "encoder.final_layer_norm").norm()
        self.readout = _Residual(source / "output_patch_embedding", config.width, outputs)

    def __call__(self, past: jax.Array, future: jax.Array, present: jax.Array) -> jax.Array:
        """Map scaled series (groups, series, steps) to (groups, series, horizon, levels).

        `present` has shape (groups, series), and is False for a series that only fills its group.
        """
        patch, horizon = self.config.patch, future.shape[-1]
        before, after = -(-past.shape[-1] // patch), -(-horizon // patch)
        edges = (0, 0), (0, 0), (-past.shape[-1] % patch, -horizon % patch)
        values = jnp.pad(jnp.concatenate([past, future], -1), edges, constant_values=np.nan)
        values = values.reshape(*present.shape, before + after, patch)
        known = ~jnp.isnan(values)
        steps = np.arange(-before * patch, after * patch, dtype=np.float32).reshape(-1, patch)
        times = jnp.broadcast_to(steps / self.config.time_scale, values.shape)
        x = self.embed(jnp.concatenate([times, jnp.where(known, values, 0), known], axis=-1))
        visible = known.any(-1) | (np.arange(before + after) >= before)
        if self.config.has_separator:
            separator = jnp.broadcast_to(self.separator[...], x[:, :, :1].shape)
            x = jnp.concatenate([x[:, :, :before], separator, x[:, :, before:]], axis=2)
            visible = jnp.concatenate(
                [visible[..., :before], visible[..., -1:], visible[..., before:]], 2
            )
        visible &= present[..., None]

        for block in self.blocks:
            # Only the future's tokens are read out, so the last block need compute no others.
            kept = after if block is self.blocks[-1] else x.shape[2]

            def apply(x: jax.Array, block: _Block = block, kept: int = kept) -> jax.Array:
                return block(x, visible, kept)

            x = jax.checkpoint(apply)(x) if self.remat else apply(x)
        by_level = self.readout(self.norm(x)).reshape(*present.shape, after, -1, patch)
        return by_level.mT.reshape(*present.shape, after * patch, -1)[:, :, :horizon]


class _Block(nnx.Module):
    """Attention along each series, then across the series of a group, and then an MLP."""

    def __init__(self, source: _Source) -> None:
        self.config = config = source.config
        self.time_norm, self.group_norm, self.mlp_norm = (
            (source / f"{index}.layer_norm").norm() for index in range(3)
        )
        self.time = _Attention(source / "0.self_attention", has_positions=True)
        self.group = _Attention(source / "1.self_attention", has_positions=False)
        self.widen = (source / "2.mlp.wi").linear(config.width, config.hidden)
        self.narrow = (source / "2.mlp.wo").linear(config.hidden, config.width)

    def __call__(self, x: jax.Array, visible: jax.Array, kept: int) -> jax.Array:
        """Return the last `kept` tokens of each series."""
        x = x[:, :, -kept:] + self.time(self.time_norm(x), visible, kept)
        across = self.group_norm(x).swapaxes(1, 2)
        x += self.group(across, visible[..., -kept:].mT, x.shape[1]).swapaxes(1, 2)
        return x + self.narrow(self.config.activation(self.widen(self.mlp_norm(x))))


class _Attention(nnx.Module):
    def __init__(self, source: _Source, *, has_positions: bool) -> None:
        self.config, self.has_positions = source.config, has_positions
        width, inner = source.config.width, source.config.heads * source.config.head_width
        self.query, self.key, self.value = ((source / x).linear(width, inner) for x in "qkv")
        self.out = (source / "o").linear(inner, width)

    def __call__(self, x: jax.Array, visible: jax.Array, kept: int) -> jax.Array:
        """Let the last `kept` tokens of (..., tokens, width) attend to all the visible ones."""
        tokens = x.shape[-2]
        if tokens == 1:  # As for a series without covariates, which can attend only to itself.
            return self.out(self.value(x))

        def by_head(x: jax.Array) -> jax.Array:
            return _unfused(x).reshape(*x.shape[:-1], self.config.heads, -1).swapaxes(-2, -3)

        queries = by_head(self.query(x[..., -kept:, :]))
        keys, values = by_head(self.key(x)), by_head(self.value(x))
        if self.has_positions:
            queries = rotated(queries, self.config.slowest_turn, first=tokens - kept)
            keys = rotated(keys, self.config.slowest_turn)
        # As in T5, the scores are not divided by the root of the heads' width.
        scores = jnp.where(visible[..., None, None, :], (queries @ keys.mT).astype(float), -1e30)
        attended = jax.nn.softmax(scores).astype(values.dtype) @ values
        return self.out(jax.lax.collapse(attended.swapaxes(-2, -3), -2))


def _unfused(x: jax.Array) -> jax.Array:
    """XLA's GPU compiler would fuse the heads' transpose into a product, and fail to tile that."""

    def in_memory(x: jax.Array) -> jax.Array:  # Flat, or it would only choose another layout.
        return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)

    return jax.lax.platform_dependent(x, cuda=in_memory, default=lambda x: x)


class _Residual(nnx.Module):
    def __init__(self, source: _Source, inputs: int, outputs: int) -> None:
        self.config, hidden = source.config, source.config.hidden
        self.hidden = (source / "hidden_layer").linear(inputs, hidden, bias=True)
        self.output = (source / "output_layer").linear(hidden, outputs, bias=True)
        self.skip = (source / "residual_layer").linear(inputs, outputs, bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        """The result is float32 in mixed precision too, and so is the stream that it starts."""
        return self.output(self.config.activation(self.hidden(x))).astype(float) + self.skip(x)
