"""Making a forecaster's `jt.Model` from its configuration."""

from typing import Any

from flax import nnx

from jaxtrain._model import Model
from jaxtrain._train import EnsembleModel
from jaxtrain.forecast._model._config import ForecasterConfig
from jaxtrain.forecast._model._covariates_as_series import SeriesWrapper
from jaxtrain.forecast._model._wrapper import Wrapper
from jaxtrain.layers import add_lora


def build_model(config: ForecasterConfig, network: Any, seed: int = 0, members: int = 1) -> Model:
    """Return the model, or an ensemble of `members`, in evaluation mode."""
    wrapper = SeriesWrapper if config.covariates_as_series else Wrapper
    models = []
    for index in range(members):
        model = Model("forecaster", wrapper(config, network, nnx.Rngs((seed + index) % 2**32)))
        if config.lora_rank:
            model.freeze(store=False)
            add_lora(model, *network.lora_layers, rank=config.lora_rank, seed=seed)
        models.append(model)
    model = EnsembleModel(models) if members > 1 else models[0]
    model.module.eval()
    return model
