"""Training. To learn how it works, read these in order:

1. `_plain_step.py`: what one step computes. `_objective.py` calls the user's function for it.
2. `_step.py`: `Step`, which adds the extras, maps that over the devices, and ties it to a model.
3. `_loop.py`: the loop over `Step` that `fit` runs, with the stopper of `_run/_stopper.py`.

The extras are `_skipping.py`, `_averaging.py`, `_variance_reduction.py` and `_ensemble.py`.
"""

from jaxtrain._train._ensemble import (
    EnsembleModel,
    check_ensemble,
    check_learning_rates,
    members_of,
)
from jaxtrain._train._evaluation import Forward, evaluate, predict
from jaxtrain._train._fit import Ensemble, fit, fit_ensemble
from jaxtrain._train._loop import Stop
from jaxtrain._train._objective import Context, Loss
from jaxtrain._train._options import Options, TrainOptions, declaration, option
from jaxtrain._train._step import Step
