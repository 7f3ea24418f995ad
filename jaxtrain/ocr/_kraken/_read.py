"""Opening a kraken model so that it computes what it does in kraken."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from jaxtrain._base import InputError, JaxtrainError, check_choice, check_limit, some
from jaxtrain._migrations import migrate_exported
from jaxtrain._run import Learnt
from jaxtrain.ocr._codec import Codec
from jaxtrain.ocr._input._prepare import ImageSettings
from jaxtrain.ocr._kraken import _ppocr
from jaxtrain.ocr._kraken._coreml import read_coreml
from jaxtrain.ocr._kraken._weights import from_kraken, to_kraken
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._text import TextSettings, form_of_alphabet
from jaxtrain.zoo import PPOCR_VARIANTS, USUAL_VARIANT, Block, PPOCRv6, Spec, blocks, parse

_VGSL = "TorchVGSLModel"
_MOST_HEIGHT = 1024


class _Network(NamedTuple):
    described: dict[str, Any]  # As in a recipe.
    classes: int
    image: ImageSettings
    arrays: dict[str, np.ndarray]


def read_model(file: Path) -> tuple[Recipe, dict[str, np.ndarray], Learnt]:
    """Return the recipe, weights and learnt lines of a `.safetensors` or `.mlmodel` file."""
    try:
        with file.open("rb") as stream:
            is_safetensors = stream.read(9)[8:] == b"{" or file.suffix.lower() == ".safetensors"
        metadata, tensors = _read_safetensors(file) if is_safetensors else read_coreml(file)
        return _convert(metadata, tensors, file)
    except JaxtrainError as error:
        if str(file) in str(error):
            raise
        raise InputError(f"{file} can't be used. {error}") from error
    except (
        safetensors.SafetensorError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        RecursionError,
    ) as error:
        raise InputError(
            f"{file} is damaged, or is not a kraken model ({type(error).__name__}: {error}). "
            "Give a run folder, or a .safetensors or .mlmodel file that kraken opens."
        ) from error


def _read_safetensors(file: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with safetensors.safe_open(file, framework="numpy") as tensors:
        models = dict(json.loads((tensors.metadata() or {})["kraken_meta"]))
        # A file can hold several models, such as a segmenter and a recogniser.
        prefix = max(models, key=lambda key: "recognition" in (models[key]["_tasks"] or ()))
        start = f"{prefix}."
        names = [name for name in tensors.keys() if name.startswith(start)]  # noqa: SIM118
        arrays = {name.removeprefix(start): tensors.get_tensor(name) for name in names}
    return models[prefix] | {"model_type": models[prefix]["_tasks"]}, arrays


def _convert(
    metadata: dict[str, Any], tensors: dict[str, np.ndarray], file: Path
) -> tuple[Recipe, dict[str, np.ndarray], Learnt]:
    if "recognition" not in (metadata["model_type"] or "recognition"):
        raise InputError(f"{file} is not a recogniser: it is for {metadata['model_type']}.")
    kind = metadata.get("_model", _VGSL)
    if kind not in (_VGSL, _ppocr.KIND):
        raise InputError(f"{file} holds a {kind}. Only VGSL and PP-OCRv6 models can be read.")
    if kind == _VGSL:
        network, classes, image, arrays = _from_vgsl(metadata, tensors, file)
    else:
        network, classes, image, arrays = _from_ppocr(metadata, tensors)

    if not metadata.get("codec"):
        raise InputError(f"{file} has no codec, so it can't give text. Give a trained recogniser.")
    entries = metadata["codec"]
    codec = Codec(json.loads(entries) if isinstance(entries, str) else entries)
    # It may have labels that the network has no output for, and so never predicts.
    codec = Codec(
        {entry: labels for entry, labels in codec.labels.items() if max(labels) < classes}
    )
    text = TextSettings(form_of_alphabet(codec.labels))
    learnt = Learnt(is_complete=False)
    if metadata.get("jaxtrain"):
        settings: dict[str, Any] = migrate_exported(metadata["jaxtrain"])
        cut = {name: settings[name] for name in ("padding", "band", "clip_band")}
        image, text = dataclasses.replace(image, **cut), TextSettings(**settings["text"])
        lines = frozenset(map(str, settings["learnt"]["lines"]))
        learnt = Learnt(lines=lines, is_complete=settings["learnt"]["is_complete"])
    return Recipe(network, codec, classes, image, text), arrays, learnt


def _from_ppocr(metadata: dict[str, Any], tensors: dict[str, np.ndarray]) -> _Network:
    """Where the metadata are silent, the values are kraken's defaults."""
    variant, height = metadata.get("variant", USUAL_VARIANT), metadata.get("height", PPOCRv6.height)
    check_choice("variant", variant, PPOCR_VARIANTS)
    check_limit("height", height, _MOST_HEIGHT)
    has_baselines = metadata.get("seg_type", "baselines") == "baselines"
    image = ImageSettings(height, 0, PPOCRv6.channels, black_surround=has_baselines)
    network = {"model": "ppocrv6", "options": {"variant": variant, "height": height}}
    arrays = _ppocr.from_kraken(tensors, variant)
    return _Network(network, len(arrays["output/bias"]), image, arrays)


def _from_vgsl(metadata: dict[str, Any], by_path: dict[str, np.ndarray], file: Path) -> _Network:
    tensors = {".".join(name.split(".")[-3:]): array for name, array in by_path.items()}
    if len(tensors) < len(by_path):
        raise InputError(f"{file} has several tensors for one part of a layer. Export it again.")
    stated = parse(metadata["vgsl"])
    last = stated.body.items[-1]
    if not isinstance(last, Block) or last.kind != "O":
        raise InputError(f"{file} does not end in an output layer, so it is not a recogniser.")
    classes = last.numbers[-1]
    spec = Spec(stated.input, stated.body.map(_as_kraken_builds_it)).with_output(classes)

    arrays: dict[str, np.ndarray] = {}
    unused = set(tensors)
    for block, written in zip(blocks(spec.body), blocks(stated.body), strict=True):
        start = f"{block.name}."
        own = {key.removeprefix(start): x for key, x in tensors.items() if key.startswith(start)}
        wide = {key: array.astype(np.float32) for key, array in own.items()}
        converted = from_kraken(written if block.kind == "O" else block, wide)
        arrays |= {f"layers/{block.name}/{name}": array for name, array in converted.items()}
        unused -= {start + name for name in to_kraken(block, converted)}
    # Pretraining leaves layers beside the network, which kraken does not use to read either.
    beside = tuple(json.loads(metadata.get("aux_layers") or "{}"))
    if lost := sorted(name for name in unused if not name.startswith(beside)):
        raise InputError(
            f"{file} has weights that the network in its VGSL spec has no place for: {some(lost)}. "
            "It may be from a newer kraken. Give a model of kraken 7.1 or earlier."
        )

    image = ImageSettings(*spec.image, black_surround=metadata.get("seg_type") == "baselines")
    image = dataclasses.replace(image, dewarp=image.may_dewarp)
    return _Network({"spec": str(spec)}, classes, image, arrays)


def _as_kraken_builds_it(block: Block) -> Block:
    """kraken makes an LSTM of `G`, runs `r` forwards, and leaves out the sigmoid of `Cs`."""
    if block.kind in ("L", "G"):
        return dataclasses.replace(block, kind="L", letters=block.letters.replace("r", "f"))
    if block.kind == "C" and block.letters == "s":
        return dataclasses.replace(block, letters="l")
    if block.kind == "O":
        return dataclasses.replace(block, arguments=f"{block.numbers[0]}c{block.numbers[1]}")
    return block
