"""Writing a model that kraken 7 reads as jaxtrain does."""

import itertools
import json
import logging
import uuid
from typing import Any

import numpy as np
import safetensors.numpy
from flax import nnx

from jaxtrain._base import InputError, OccupiedError, PathLike, local_path, note, write_whole
from jaxtrain._migrations import FORMAT
from jaxtrain._model import Arrays
from jaxtrain._parallel import whole_array
from jaxtrain._run import Learnt, Run
from jaxtrain.ocr._codec import Codec
from jaxtrain.ocr._input._prepare import ImageSettings
from jaxtrain.ocr._kraken import _ppocr
from jaxtrain.ocr._kraken._weights import paths, to_kraken
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.zoo import USUAL_VARIANT, VGSL, Block, Group, PPOCRv6, Spec, blocks, find_network

Weights = dict[str, np.ndarray]

_LOG = logging.getLogger("jaxtrain")
# fmt: off
_TORCH_ATTRIBUTES = frozenset({
    "append", "apply", "buffers", "children", "compile", "cpu", "cuda", "double", "eval", "extend",
    "float", "forward", "half", "insert", "modules", "parameters", "pop", "to", "train", "training",
    "type",
})
# fmt: on
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # How Pillow makes grey of RGB.


def write_model(
    file: PathLike, recipe: Recipe, arrays: Arrays, run: Run | None, learnt: Learnt, overwrite: bool
) -> None:
    path = local_path(file)
    if path.suffix.lower() != ".safetensors":
        raise InputError(f"{file}: kraken 7's format is safetensors. End the name in .safetensors.")
    if path.exists() and not overwrite:
        raise OccupiedError(f"{file} exists. Pass --overwrite (overwrite=True) to replace it.")
    weights = {name: whole_array(x) for name, x in arrays.items()}
    if "spec" in recipe.network:
        described, tensors = _as_vgsl(recipe, weights)
    else:
        described, tensors = _as_ppocr(recipe, weights)
    _check_codec(recipe.codec)
    prefix = uuid.uuid5(uuid.NAMESPACE_OID, described.get("vgsl", _ppocr.KIND))
    content = safetensors.numpy.save(
        {f"{prefix}.{name}": array for name, array in tensors.items()},
        {"kraken_meta": json.dumps({str(prefix): described | _metadata(recipe, run, learnt)})},
    )
    write_whole(path, content)
    if flags := _flags_for_kraken(recipe):
        _LOG.warning("A kraken model can't record these settings, so give kraken: %s", flags)
    if recipe.image.band:
        note(
            "This model learnt from bands along the baselines. kraken cuts a page's lines by their "
            "polygons, which it reads less well. For kraken alone, train with --no-band."
        )


def _as_ppocr(recipe: Recipe, weights: Weights) -> tuple[dict[str, Any], Weights]:
    """Return the metadata that describe the network, and its tensors."""
    model = recipe.network["model"]
    if find_network(model, recipe.network.get("path")) is not PPOCRv6:
        raise _refusal(f"it builds only VGSL and PP-OCRv6 networks, and this is {model}")
    variant = recipe.network["options"].get("variant", USUAL_VARIANT)
    described = {
        "_kraken_min_version": "7.1.0",
        "_model": _ppocr.KIND,
        "variant": variant,
        "num_classes": recipe.classes,
        "height": recipe.image.height,
        "one_channel_mode": None,
    }
    return described, _ppocr.to_kraken(weights, variant)


def _as_vgsl(recipe: Recipe, weights: Weights) -> tuple[dict[str, Any], Weights]:
    """Return the metadata that describe the network, and its tensors."""
    spec = _checked_spec(recipe)
    if recipe.image.may_dewarp and not recipe.image.dewarp:
        spec, weights = _in_colour(spec, weights)
    _check_branches(spec.body)
    ours, spec = blocks(spec.body), Spec(spec.input, _respelt(spec.body))

    tensors: dict[str, np.ndarray] = {}
    for block, (_, place) in zip(ours, paths(spec.body), strict=True):
        start = f"layers/{block.name}/"
        own = {name.removeprefix(start): x for name, x in weights.items() if name.startswith(start)}
        tensors |= {f"{place}.{name}": array for name, array in to_kraken(block, own).items()}
    described = {
        "_kraken_min_version": "5.0.0",
        "_model": "TorchVGSLModel",
        "vgsl": str(spec),
        "one_channel_mode": None if spec.image[2] == 3 else "L",
    }
    return described, {name: np.array(x, np.float32, order="C") for name, x in tensors.items()}


def _checked_spec(recipe: Recipe) -> Spec:
    vgsl = recipe.network["spec"]
    network = nnx.eval_shape(lambda: VGSL(recipe.classes, vgsl=vgsl, rngs=nnx.Rngs(0)))
    for block in blocks(network.spec.body):
        if problem := _problem(block, network.layers[block.name].shape.height):
            raise _refusal(f"at {block}, {problem}")
    return network.spec


def _check_codec(codec: Codec) -> None:
    codes = sorted((labels, entry) for entry, labels in codec.labels.items())
    for (first, entry), (second, other) in itertools.pairwise(codes):
        if second[: len(first)] == first:
            raise _refusal(
                f"the labels of {other!r} start with those of {entry!r}. Change the codec"
            )


def _problem(block: Block, height: int) -> str | None:
    if block.kind == "G":
        return "it builds an LSTM for G. Train with L"
    if block.kind == "L" and block.letters[0] == "r":
        return "it ignores r and runs forwards. Train with f or b"
    if block.kind == "L" and "x" in block.letters and (height > 1 or "s" in block.letters):
        return "it runs along x only at height 1, without summarising. Reduce the height first"
    if block.kind == "C" and block.letters == "s":
        return "it leaves out the sigmoid. Train with another activation"
    if block.kind == "S" and block.numbers[0] == 2:
        return "it miscounts the frames once the width is split. Use a stride or pooling"
    return None


def _check_branches(body: Group) -> None:
    """kraken takes the width for 1 from the first `S` on, and then finds branches unequal."""
    order = [block.kind for block in blocks(body)]

    def check(group: Group, start: int) -> None:
        inside = [block.kind for block in blocks(group)]
        if group.parallel and ("S" in inside or ("Mp" in inside and "S" in order[:start])):
            raise _refusal(f"it can't size the branches of {group}. Keep S after them")
        for item in group.items:
            if isinstance(item, Group):
                check(item, start)
            start += len([*blocks(item)])

    check(body, 0)


def _respelt(group: Group) -> Group:
    """Write the same network without the spellings that kraken can't parse or takes otherwise."""

    def respell(item: Block | Group) -> Block | Group:
        if isinstance(item, Group):
            return respell(item.items[0]) if len(item.items) == 1 else _respelt(item)
        name = f"{item.name}_layer" if item.name in _TORCH_ATTRIBUTES else item.name
        return Block(item.kind, item.letters, item.arguments.replace("a", ""), name)

    return Group(tuple(map(respell, group.items)), group.parallel)


def _refusal(reason: str) -> InputError:
    return InputError(f"kraken would misread this model, so it was not exported: {reason}.")


def _in_colour(spec: Spec, weights: Weights) -> tuple[Spec, Weights]:
    """Make the network take RGB and turn it grey itself, since kraken dewarps every grey line."""
    height, items, first = spec.image[0], spec.body.items, spec.body.items[0]
    if spec.input[1] != height:
        items = Block("S", "", "1(1x0)1,3", "jaxtrain_columns"), *items
    if isinstance(first, Block) and first.kind == "C" and spec.input[1] == height:
        name = f"layers/{first.name}/kernel"
        changes = {name: weights[name] * _LUMA}
    else:
        items = Block("C", "l", "1,1,1", "jaxtrain_grey"), *items
        changes = {"layers/jaxtrain_grey/kernel": _LUMA[None, None]}
        changes["layers/jaxtrain_grey/bias"] = np.zeros(1, np.float32)
    return Spec((spec.input[0], height, 0, 3), Group(items)), weights | changes


def _metadata(recipe: Recipe, run: Run | None, learnt: Learnt) -> dict[str, Any]:
    """kraken takes the last accuracy for the model's own, so the history ends at the best epoch."""
    history = [x for x in run.history if x["epoch"] <= (run.best_epoch or 0)] if run else []
    validated = [x for x in history if "val_cer" in x]
    scores = [
        {"val_accuracy": 1 - x["val_cer"], "val_word_accuracy": 1 - x["val_wer"]} for x in validated
    ]
    return {
        "_tasks": ["recognition"],
        "model_type": ["recognition"],
        "codec": recipe.codec.labels,
        "seg_type": "baselines" if recipe.image.black_surround else "bbox",
        "legacy_polygons": False,
        "accuracy": [[x["step"], 1 - x["val_cer"]] for x in validated],
        "metrics": [[x["step"], score] for x, score in zip(validated, scores, strict=True)],
        "hyper_params": {"completed_epochs": history[-1]["epoch"] if history else 0},
        "jaxtrain": {
            "format": FORMAT,
            "padding": recipe.image.padding,
            "band": recipe.image.band,
            "clip_band": recipe.image.clip_band,
            "text": vars(recipe.text),
            "learnt": {"lines": sorted(learnt.lines), "is_complete": learnt.is_complete},
        },
    }


def _flags_for_kraken(recipe: Recipe) -> str:
    image, text = recipe.image, recipe.text
    flags = {
        f"--pad {image.padding}": image.padding != ImageSettings.padding,
        "--no-reorder": not text.reorder,
        f"--base-dir {text.base_dir}": text.reorder and text.base_dir != "auto",
    }
    return " ".join(flag for flag, needed in flags.items() if needed)
