"""Networks, one a file, and the registry through which you add your own."""

from jaxtrain.zoo._forecasting import ForecastNet, ForecastSpec, Scaled, Window
from jaxtrain.zoo._recognition import RecognizerNet, RecognizerSpec
from jaxtrain.zoo._registry import names, register
from jaxtrain.zoo._vgsl._network import VGSL

__all__ = [
    "VGSL",
    "ForecastNet",
    "ForecastSpec",
    "RecognizerNet",
    "RecognizerSpec",
    "Scaled",
    "Window",
    "names",
    "register",
]
