"""Train forecasters, text-line recognisers and your own Flax modules with one pmapped step."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxtrain._version import __version__

if TYPE_CHECKING:
    from jaxtrain import data, experiments, forecast, layers, ocr, optim, zoo
    from jaxtrain._core._ensemble import Ensemble, fit_ensemble
    from jaxtrain._core._errors import JaxtrainError
    from jaxtrain._core._fit import fit
    from jaxtrain._core._hosts import connect_hosts
    from jaxtrain._core._loss import Loss
    from jaxtrain._core._model import Model
    from jaxtrain._core._run import Run, load_run
    from jaxtrain._core._stopper import EarlyStopping
    from jaxtrain._core._variables import RecurrentState, RowMask

__all__ = [
    "EarlyStopping",
    "Ensemble",
    "JaxtrainError",
    "Loss",
    "Model",
    "RecurrentState",
    "RowMask",
    "Run",
    "__version__",
    "connect_hosts",
    "data",
    "experiments",
    "fit",
    "fit_ensemble",
    "forecast",
    "layers",
    "load_run",
    "ocr",
    "optim",
    "zoo",
]

# Names load on first use, so that the command line can answer without importing JAX.
_HOMES = {
    "EarlyStopping": "_stopper",
    "Ensemble": "_ensemble",
    "JaxtrainError": "_errors",
    "Loss": "_loss",
    "Model": "_model",
    "RecurrentState": "_variables",
    "RowMask": "_variables",
    "Run": "_run",
    "connect_hosts": "_hosts",
    "fit": "_fit",
    "fit_ensemble": "_ensemble",
    "load_run": "_run",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxtrain._core.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"jaxtrain.{name}")
    raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
