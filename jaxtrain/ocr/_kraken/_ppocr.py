"""Converting the weights of a PP-OCRv6 network between jaxtrain's names and shapes and kraken's."""

from collections.abc import Mapping

import numpy as np

from jaxtrain._base import InputError, some
from jaxtrain.zoo import PPOCR_VARIANTS

KIND = "PPOCRv6Model"

Weights = Mapping[str, np.ndarray]

# Our path of a layer, and kraken's. A convolution's `kernel` is in `conv`, and its `norm` in `bn`.
_PLAIN_STEM = {"stem/first": "backbone.conv1.conv1", "stem/second": "backbone.conv1.conv2"}
_BRANCHED_STEM = {
    "stem/first": "backbone.conv1.stem1",
    "stem/narrow": "backbone.conv1.stem2a",
    "stem/widen": "backbone.conv1.stem2b",
    "stem/second": "backbone.conv1.stem3",
    "stem/project": "backbone.conv1.stem4",
}
_BLOCK = {
    "spatial": "token_mixer.dw_conv",
    "expand": "channel_mixer.expand",
    "project": "channel_mixer.compress",
}
_BLOCK_WITH_SHORTCUTS = _BLOCK | {"spatial": "token_mixer.rep_dw.conv"}

# The same, for the layers that kraken names one by one.
_OTHERS_IN_BLOCK = {
    "centre": "token_mixer.rep_dw.conv1",
    "norm": "token_mixer.rep_dw.bn",
    "gate/squeeze": "token_mixer.se.conv1",
    "gate/excite": "token_mixer.se.conv2",
}
_LOCAL_NECK = {
    "neck/local": "head.guide_layer.block.0",
    "neck/local/norm": "head.guide_layer.block.1",
    "neck/mix": "head.guide_layer.block.3",
    "neck/mix/norm": "head.guide_layer.block.4",
    "neck/bottleneck": "head.fc1",
    "output": "head.fc2",
}
_TRANSFORMER_BLOCK = {
    "attention_norm": "norm1",
    "project": "mixer.qkv",
    "merge": "mixer.proj",
    "hidden_norm": "norm2",
    "expand": "mlp.fc1",
    "contract": "mlp.fc2",
}
_ATTENTION_NECK = {
    "neck/shortcut": "neck.skip_conv.conv",
    "neck/shortcut/norm": "neck.skip_conv.norm",
    "neck/reduce": "neck.conv_reduce.conv",
    "neck/reduce/norm": "neck.conv_reduce.norm",
    "neck/local": "neck.local_conv.0",
    "neck/local/norm": "neck.local_conv.1",
    "neck/norm": "neck.norm",
    "output": "head.fc",
} | {
    f"neck/blocks/{index}/{ours}": f"neck.svtr_block.{index}.{theirs}"
    for index in range(2)
    for ours, theirs in _TRANSFORMER_BLOCK.items()
}
_PARTS = {"kernel": "weight", "bias": "bias"}
_NORM_PARTS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_COUNTER = "num_batches_tracked"  # Of a batch norm. Nothing depends on it.


def to_kraken(ours: Weights, variant: str) -> dict[str, np.ndarray]:
    """Return the tensors of kraken's model."""
    names, theirs = _names(variant), {}
    for name, array in ours.items():
        theirs[names[name]] = _in_their_shape(array, names[name]).astype(np.float32, order="C")
        if name.endswith("/mean"):
            theirs[names[name].replace("running_mean", _COUNTER)] = np.zeros((), np.int64)
    return theirs


def from_kraken(theirs: Weights, variant: str) -> dict[str, np.ndarray]:
    """Return the variables of jaxtrain's network. Raises for a tensor that it has no place for."""
    names = {their_name: name for name, their_name in _names(variant).items()}
    tensors = {name: x for name, x in theirs.items() if not name.endswith(_COUNTER)}
    if lost := sorted(tensors.keys() - names.keys()):
        raise InputError(
            f"It has weights that a {variant} PP-OCRv6 network has no place for: {some(lost)}. "
            "Give a model that kraken 7.1 opens."
        )
    return {names[name]: _in_our_shape(x.astype(np.float32)) for name, x in tensors.items()}


def _names(variant: str) -> dict[str, str]:
    """Return kraken's name for each variable that a network's layers may have."""
    return {
        f"{layer}/{ours}": f"nn.{place}.{theirs}"
        for layer, place in _layers(variant).items()
        for ours, theirs in (_NORM_PARTS if layer.endswith("norm") else _PARTS).items()
    }


def _layers(variant: str) -> dict[str, str]:
    """Return kraken's path for each layer of a network."""
    if variant == "tiny":
        layers = _convolutions(_PLAIN_STEM) | _LOCAL_NECK
    else:
        layers = _convolutions(_BRANCHED_STEM) | _ATTENTION_NECK
    stages = PPOCR_VARIANTS[variant].stages
    for number, stage in enumerate(stages):
        for index in range(stage.blocks):
            widens = index == 0 and stage.channels != stages[max(number - 1, 0)].channels
            inside = _convolutions(_BLOCK if widens else _BLOCK_WITH_SHORTCUTS) | _OTHERS_IN_BLOCK
            block, place = f"stages/{number}/{index}", f"backbone.blocks{number + 2}.{index}"
            layers |= {f"{block}/{ours}": f"{place}.{theirs}" for ours, theirs in inside.items()}
    return layers


def _convolutions(layers: Mapping[str, str]) -> dict[str, str]:
    kernels = {ours: f"{theirs}.conv" for ours, theirs in layers.items()}
    return kernels | {f"{ours}/norm": f"{theirs}.bn" for ours, theirs in layers.items()}


def _in_their_shape(array: np.ndarray, place: str) -> np.ndarray:
    """PyTorch has (outputs, inputs), and then a convolution's height and width, or its width."""
    if array.ndim == 1:
        return array
    if array.ndim == 2:  # A matrix is a kernel of 1 by 1.
        array = array[None, None]
    elif array.ndim == 3:  # Each output of a depthwise kernel has one input.
        array = array[:, :, None]
    array = array.transpose(3, 2, 0, 1)
    if ".guide_layer." in place:
        return array[:, :, 0]
    if ".svtr_block." in place or ".head." in place:
        return array[:, :, 0, 0]
    return array


def _in_our_shape(array: np.ndarray) -> np.ndarray:
    if array.ndim < 2:
        return array
    outputs, inputs, *size = array.shape
    height, width = [1, 1, *size][-2:]
    kernel = array.reshape(outputs, inputs, height, width).transpose(2, 3, 1, 0)
    if inputs == 1:
        return kernel[:, :, 0]
    return kernel[0, 0] if height == width == 1 else kernel
