"""Networks, one a file, and the registry through which you add your own."""

from jaxtrain.zoo._forecasting import ForecastNet, ForecastSpec, Scaled, Window
from jaxtrain.zoo._registry import names, register

__all__ = ["ForecastNet", "ForecastSpec", "Scaled", "Window", "names", "register"]
