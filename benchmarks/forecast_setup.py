"""The windows and the untrained network of `jt.forecast.train`, for runs made without it."""

from typing import Any

import jaxtrain as jt
from jaxtrain._run import Learnt
from jaxtrain.forecast import check_options, read_for_training
from jaxtrain.forecast._model._building import build_model
from jaxtrain.forecast._predict._assembling import forecaster_in_training
from jaxtrain.forecast._predict._network import NetworkPredictor
from jaxtrain.forecast._train._from_scratch import configured
from jaxtrain.forecast._train._job import Job
from jaxtrain.forecast._windows._choosing import VALIDATION_WINDOWS, validation_origins
from jaxtrain.forecast._windows._sampling import WindowSampler
from jaxtrain.zoo import find_network


class Setup:
    def __init__(self, data: Any, **options: Any) -> None:
        self.options = check_options({"progress": False} | options, None)
        panel = read_for_training(data, self.options)
        self._data, self.config = configured(panel, Job(self.options, None, {}, Learnt()))
        self.training = WindowSampler.for_training(
            self._data.panel, self.config, self._data.lengths
        )

    def validation(self, most: int = VALIDATION_WINDOWS) -> WindowSampler:
        panel, lengths = self._data.panel, self._data.lengths
        return self.training.at(validation_origins(panel, self.config.spec, lengths, most))

    def model(self, seed: int = 0) -> jt.Model:
        return build_model(self.config, find_network(**self.config.network), seed)

    def forecaster(self) -> jt.forecast.Forecaster:
        """Return one with a new model, on one device."""
        model = self.model()
        return forecaster_in_training(NetworkPredictor.of(self.config, model, 1), Learnt(), model)
