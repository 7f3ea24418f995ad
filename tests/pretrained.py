"""A tiny Chronos-2 with random weights, and what chronos-forecasting makes of it.

Run this file where chronos-forecasting is installed to write `zoo/chronos.npz` again.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy

EXPECTED = Path(__file__).parent / "zoo/chronos.npz"
LEVELS = [0.01, *(round(0.05 * step, 2) for step in range(1, 20)), 0.99]
WIDTH, HIDDEN, HEADS, HEAD_WIDTH, PATCH = 16, 32, 2, 6, 4
# It looks back 64 steps, and forecasts 8 in one pass.
USES = {
    "plain": {"lengths": [40, 40]},
    "gaps": {"lengths": [50, 33], "gaps": True},
    "short": {"lengths": [2, 3, 4, 5, 17]},
    "past its context": {"lengths": [150, 20]},
    "past its horizon": {"lengths": [60], "horizon": 19, "known": ["price"], "past": ["visits"]},
    "covariates": {"lengths": [50, 33], "gaps": True, "known": ["price"], "past": ["visits"]},
    "categories": {"lengths": [50, 33], "known": ["offer"], "past": ["weather"]},
    "together": {"lengths": [40, 21, 60], "known": ["price"], "together": 3},
}
REAL = {"lengths": [100, 70], "horizon": 20, "gaps": True, "known": ["price", "offer"]}


def write_model(folder, seed=0):
    inner = HEADS * HEAD_WIDTH
    shapes = {"shared.weight": (2, WIDTH), "encoder.final_layer_norm.weight": (WIDTH,)}
    for end, inputs, outputs in [("in", 3 * PATCH, WIDTH), ("out", WIDTH, len(LEVELS) * PATCH)]:
        layers = {"hidden": (HIDDEN, inputs), "output": (outputs, HIDDEN)}
        for name, shape in (layers | {"residual": (outputs, inputs)}).items():
            shapes[f"{end}put_patch_embedding.{name}_layer.weight"] = shape
            shapes[f"{end}put_patch_embedding.{name}_layer.bias"] = shape[:1]
    for block in ("encoder.block.0.layer", "encoder.block.1.layer"):
        shapes |= {f"{block}.{index}.layer_norm.weight": (WIDTH,) for index in range(3)}
        for index in range(2):
            shapes |= {f"{block}.{index}.self_attention.{x}.weight": (inner, WIDTH) for x in "qkv"}
            shapes[f"{block}.{index}.self_attention.o.weight"] = WIDTH, inner
        shapes[f"{block}.2.mlp.wi.weight"] = HIDDEN, WIDTH
        shapes[f"{block}.2.mlp.wo.weight"] = WIDTH, HIDDEN
    rng = np.random.RandomState(seed)  # Its stream never changes.
    tensors = {
        name: np.float32(("norm" in name) + rng.normal(0, 0.6 / shape[-1] ** 0.5, shape))
        for name, shape in shapes.items()
    }
    own = {"context_length": 64, "max_output_patches": 2, "quantiles": LEVELS}
    own |= dict.fromkeys(["input_patch_size", "input_patch_stride", "output_patch_size"], PATCH)
    own |= {"use_arcsinh": True, "use_reg_token": True}
    config = {"architectures": ["Chronos2Model"], "model_type": "t5", "chronos_config": own}
    config |= {"d_model": WIDTH, "d_ff": HIDDEN, "d_kv": HEAD_WIDTH, "num_heads": HEADS}
    config |= {"num_layers": 2, "rope_theta": 100.0}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def frames_of(use):
    """Return daily series with the covariates that a use names, and their future."""
    rng, past, future = np.random.RandomState(0), [], []
    for index, length in enumerate(use["lengths"]):
        steps = np.arange(length + use.get("horizon", 6))
        price, offer = rng.normal(5, 1, len(steps)), rng.randint(3, size=len(steps))
        y = 10**index * (50 + 9 * np.sin(steps) - 3 * price + 4 * offer**2)
        frame = pd.DataFrame({"unique_id": f"s{index}", "y": y, "price": price, "visits": y[::-1]})
        frame["ds"] = pd.date_range(end="2024-06-30", periods=len(steps))
        frame["offer"] = np.array(["none", "flyer", "radio"])[offer]
        frame["weather"] = rng.choice(["sun", "rain", "fog"], len(steps))
        if use.get("gaps"):
            frame.loc[[*range(9, 20), length - 2], "y"] = np.nan
            frame.loc[[3, 15, 25], ["price", "visits"]] = np.nan
        known = ["unique_id", "ds", *use.get("known", [])]
        past.append(frame[[*known, "y", *use.get("past", [])]][:length])
        future.append(frame[known][length:])
    return pd.concat(past), pd.concat(future) if "known" in use else None


def _theirs(repository, use):
    from chronos import Chronos2Pipeline

    frame = Chronos2Pipeline.from_pretrained(repository).predict_df(
        *frames_of(use),
        id_column="unique_id",
        timestamp_column="ds",
        target="y",
        freq="D",
        prediction_length=use.get("horizon", 6),
        quantile_levels=LEVELS,
        cross_learning="together" in use,
    )
    return frame[list(map(str, LEVELS))].to_numpy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiny = str(write_model(Path(scratch)))
        found = {name: _theirs(tiny, use) for name, use in USES.items()}
    np.savez_compressed(EXPECTED, real=_theirs("amazon/chronos-2", REAL), **found)
