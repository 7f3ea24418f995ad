"""`Model`: scopes, copies, variables, the Linen bridge, and a model as a pure function."""

from jaxtrain._model._linen import LinenModule
from jaxtrain._model._lora_scales import lora_scales, rescaled_for
from jaxtrain._model._model import (
    Model,
    as_left_out,
    assign,
    constant_names,
    count_unwritten_steps,
    describe_model,
    frozen_names,
    has_chosen_mode,
    left_out,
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
    digest_of,
    mismatches,
    parameter_paths,
    signature,
    stored,
    under,
    values_of,
)
