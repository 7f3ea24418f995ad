"""Train forecasters, text-line recognisers and your own Flax modules with one pmapped step."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxtrain._version import __version__

if TYPE_CHECKING:
    from jaxtrain import data, experiments, forecast, layers, ocr, optim, zoo
    from jaxtrain._base import InputError, JaxtrainError
    from jaxtrain._model import Model, RecurrentState, RowMask, sharded
    from jaxtrain._parallel import connect_hosts
    from jaxtrain._run import Checkpoints, EarlyStopping, Run, load_run
    from jaxtrain._train import (
        Context,
        Ensemble,
        Loss,
        Step,
        Stop,
        evaluate,
        fit,
        fit_ensemble,
        predict,
    )

__all__ = [
    "Checkpoints",
    "Context",
    "EarlyStopping",
    "Ensemble",
    "InputError",
    "JaxtrainError",
    "Loss",
    "Model",
    "RecurrentState",
    "RowMask",
    "Run",
    "Step",
    "Stop",
    "__version__",
    "connect_hosts",
    "data",
    "evaluate",
    "experiments",
    "fit",
    "fit_ensemble",
    "forecast",
    "layers",
    "load_run",
    "ocr",
    "optim",
    "predict",
    "sharded",
    "zoo",
]

# Names load on first use, so that the command line can answer without importing JAX.
_HOMES = {
    "Checkpoints": "_run",
    "Context": "_train",
    "EarlyStopping": "_run",
    "Ensemble": "_train",
    "InputError": "_base",
    "JaxtrainError": "_base",
    "Loss": "_train",
    "Model": "_model",
    "RecurrentState": "_model",
    "RowMask": "_model",
    "Run": "_run",
    "Step": "_train",
    "Stop": "_train",
    "connect_hosts": "_parallel",
    "evaluate": "_train",
    "fit": "_train",
    "fit_ensemble": "_train",
    "load_run": "_run",
    "predict": "_train",
    "sharded": "_model",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxtrain.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"jaxtrain.{name}")
    raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
