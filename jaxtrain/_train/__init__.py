"""Training. Read `_plain_step.py` for what a step computes, and `_loop.py` for what `fit` does."""

from jaxtrain._train._ensemble import Ensemble, check_learning_rates, fit_ensemble
from jaxtrain._train._fit import fit
from jaxtrain._train._forward import Forward
from jaxtrain._train._loss import Loss
from jaxtrain._train._options import Options, TrainOptions, declaration, option
from jaxtrain._train._phases import check_ensemble
from jaxtrain._train._team import Team, members_of
