"""`Model`: scopes, copies, variables, the Linen bridge, and a model as a pure function."""

from jaxtrain._model._model import (
    Model,
    assign,
    describe_model,
    frozen_names,
    has_chosen_mode,
    set_frozen,
    statistics_held,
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
