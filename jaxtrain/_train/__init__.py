"""Training. Read `_plain_step.py` for what a step computes, and `_loop.py` for what `fit` does."""

from jaxtrain._train._ensemble import (
    EnsembleModel,
    check_ensemble,
    check_learning_rates,
    members_of,
)
from jaxtrain._train._evaluation import Forward, evaluate, predict
from jaxtrain._train._fit import Ensemble, fit, fit_ensemble
from jaxtrain._train._loop import Stop
from jaxtrain._train._objective import Loss
from jaxtrain._train._options import Options, TrainOptions, declaration, option
from jaxtrain._train._step import Step
