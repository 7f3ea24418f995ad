"""Networks, one a file, and the registry through which you add your own."""

from jaxtrain.zoo._feedforward import FeedForward
from jaxtrain.zoo._forecasting import (
    ForecastNet,
    ForecastSpec,
    Pinned,
    PretrainedNet,
    Scaled,
    Window,
    trait,
)
from jaxtrain.zoo._mlp import MLP
from jaxtrain.zoo._recognition import RecognizerNet, RecognizerSpec
from jaxtrain.zoo._registry import (
    check_network_options,
    find_network,
    identify_network,
    model_for,
    names,
    networks_in,
    options_of,
    register,
)
from jaxtrain.zoo._vgsl._network import VGSL
from jaxtrain.zoo._vgsl._syntax import Block, Group, Spec, blocks, parse, parse_layers

__all__ = [
    "VGSL",
    "ForecastNet",
    "ForecastSpec",
    "Pinned",
    "PretrainedNet",
    "RecognizerNet",
    "RecognizerSpec",
    "Scaled",
    "Window",
    "names",
    "register",
]
