"""Training. To learn how it works, read these in order:

1. `_plain_step.py`: what one step computes. `_objective.py` calls the user's function for it.
2. `_step.py`: `Step` adds the extras, maps that over the devices, and ties it to a model. Its
   subclass in `_fit_step.py` takes several batches in one dispatch, which `_calls.py` prepares.
3. `_loop.py`: the loop that `fit` runs over that step, with the stopper of `_run/_stopper.py` and
   the counters of `_run/_history.py`. `_fit.py` sets it up, and `_resume.py` restores it.

`_mapping.py` chooses between `pmap` and the ways to run a sharded state, or an objective that mixes
the rows of a batch, which `_row_flow.py` finds.

The extras are `_skipping.py`, which `fit` always uses, `_averaging.py`, `_variance_reduction.py`
and `_ensemble.py`. At first, pass over `_changes.py`, `_code.py` and `_tracing.py`: they notice a
user's edits to the model or the code. `_watching.py` logs each layer's statistics.
"""

from jaxtrain._train._ensemble import (
    EnsembleModel,
    check_ensemble,
    check_learning_rates,
    members_of,
)
from jaxtrain._train._evaluation import evaluate, predict
from jaxtrain._train._fit import Ensemble, fit, fit_ensemble
from jaxtrain._train._forward import Forward
from jaxtrain._train._loop import Stop
from jaxtrain._train._objective import PRECISIONS, Context, Loss, check_model
from jaxtrain._train._options import (
    OPTIMIZER_SETTINGS,
    Options,
    TrainOptions,
    declaration,
    option,
    recorded_options,
)
from jaxtrain._train._own_functions import (
    check_callback,
    check_given_again,
    check_monitor_is_a_name,
    own_metrics,
    takes_keyword,
    with_keyword,
)
from jaxtrain._train._step import Step
