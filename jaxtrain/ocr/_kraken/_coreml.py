"""The weights and metadata in a kraken `.mlmodel` file."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain._base import missing_extra

_GATES = ("inputGate", "forgetGate", "blockInput", "outputGate")


def read_coreml(file: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the metadata, and the arrays by `layer.part` in PyTorch's layout."""
    from google.protobuf.message import DecodeError

    try:
        model = _schema(file).Model.FromString(file.read_bytes())
    except DecodeError as error:
        raise ValueError(error) from error
    fields = dict(model.description.metadata.userDefined)
    metadata = json.loads(fields.pop("kraken_meta", "{}")) | fields
    # Models from before kraken 3 say neither, and all of them read dewarped boxes.
    metadata.setdefault("model_type", "recognition")
    layers = model.neuralNetwork.layers
    return metadata, {name: array for layer in layers for name, array in _arrays(layer)}


def _schema(file: Path) -> Any:
    # Outside macOS, the import warns of every part that can't run there. None is needed to read.
    log = logging.getLogger("coremltools")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        from coremltools.proto import Model_pb2
    except ImportError as error:
        raise missing_extra(f"Reading {file}", "coreml") from error
    finally:
        log.setLevel(level)
    return Model_pb2


def _arrays(layer: Any) -> Iterator[tuple[str, np.ndarray]]:
    kind = layer.WhichOneof("layer")
    part = getattr(layer, kind)
    if kind == "convolution":
        name, shape = layer.name.removesuffix("_conv"), (part.outputChannels, -1, *part.kernelSize)
        yield f"{name}.co.weight", _values(part.weights).reshape(shape)
        yield f"{name}.co.bias", _values(part.bias)
    elif kind == "innerProduct":
        name = layer.name.removesuffix("_lin")
        yield f"{name}.lin.weight", _values(part.weights).reshape(part.outputChannels, -1)
        yield f"{name}.lin.bias", _values(part.bias)
    elif kind == "custom" and part.className == "groupnorm":
        yield f"{layer.name}.layer.weight", _values(part.weights[0])
        yield f"{layer.name}.layer.bias", _values(part.weights[1])
    elif kind in ("uniDirectionalLSTM", "biDirectionalLSTM"):
        name, rows = layer.name.removesuffix("_transposed"), 4 * part.outputVectorSize
        both = part.weightParams if kind.startswith("bi") else [part.weightParams]
        for ending, weights in zip(("l0", "l0_reverse"), both, strict=False):
            given, hidden, bias = (
                np.concatenate([_values(getattr(weights, gate + what)) for gate in _GATES])
                for what in ("WeightMatrix", "RecursionMatrix", "BiasVector")
            )
            yield f"{name}.layer.weight_ih_{ending}", given.reshape(rows, -1)
            yield f"{name}.layer.weight_hh_{ending}", hidden.reshape(rows, -1)
            yield f"{name}.layer.bias_ih_{ending}", bias
            yield f"{name}.layer.bias_hh_{ending}", np.zeros_like(bias)


def _values(weights: Any) -> np.ndarray:
    return np.array(weights.floatValue, np.float32)
