"""`Model`: scopes, copies, variables, the Linen bridge, and a model as a pure function."""

from jaxtrain._model._model import (
    Model,
    assign,
    count_unwritten_steps,
    describe_model,
    frozen_names,
    has_chosen_mode,
    same_scope,
    set_frozen,
    statistics_held,
    unwritten_steps,
)
from jaxtrain._model._pure import ForwardPass, PureModel
from jaxtrain._model._variables import (
    Arrays,
    RecurrentState,
    RowMask,
    mismatches,
    signature,
    stored,
    under,
    values_of,
)
