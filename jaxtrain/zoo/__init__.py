"""Networks, one a file, their heads, and the registry through which you add your own."""

from jaxtrain.zoo._checkpoint import Settings, Tensors
from jaxtrain.zoo._feedforward import FeedForward
from jaxtrain.zoo._forecasting import (
    ForecastNet,
    ForecastSpec,
    Pinned,
    PretrainedNet,
    Scaled,
    Window,
    WithLoss,
    trait,
)
from jaxtrain.zoo._head import Head, Output
from jaxtrain.zoo._heads import (
    HEADS,
    LEVELS,
    FixedQuantiles,
    NegativeBinomial,
    Normal,
    Point,
    Quantiles,
    RelativeQuantiles,
    StudentT,
    between_levels,
    normal_scores,
    pinball,
)
from jaxtrain.zoo._hub import ModelFiles, find_model
from jaxtrain.zoo._mlp import MLP
from jaxtrain.zoo._model_card import ModelCard
from jaxtrain.zoo._ppocr._network import PPOCR_VARIANTS, USUAL_VARIANT, PPOCRv6
from jaxtrain.zoo._recognition import RecognizerNet, RecognizerSpec
from jaxtrain.zoo._registry import (
    check_network_options,
    find_network,
    identify_network,
    model_for,
    names,
    network_names,
    networks_in,
    options_of,
    register,
)
from jaxtrain.zoo._vgsl._network import VGSL
from jaxtrain.zoo._vgsl._syntax import Block, Group, Spec, blocks, parse, parse_layers

__all__ = [
    "MLP",
    "VGSL",
    "ForecastNet",
    "ForecastSpec",
    "Head",
    "ModelFiles",
    "NegativeBinomial",
    "Normal",
    "Output",
    "Pinned",
    "Point",
    "PretrainedNet",
    "Quantiles",
    "RecognizerNet",
    "RecognizerSpec",
    "RelativeQuantiles",
    "Scaled",
    "Settings",
    "StudentT",
    "Tensors",
    "Window",
    "WithLoss",
    "find_model",
    "names",
    "register",
]
