"""`Model`: scopes, copies, variables, the Linen bridge, and a model as a pure function."""

from jaxtrain._model._building import sharded
from jaxtrain._model._linen import LinenModule
from jaxtrain._model._lora_scales import LoraScales, lora_scales, rescaled_for
from jaxtrain._model._model import (
    Model,
    as_left_out,
    assign,
    constant_names,
    count_load,
    count_unwritten_steps,
    describe_model,
    frozen_names,
    has_chosen_mode,
    left_out,
    load_counts,
    same_scope,
    set_frozen,
    shallow_copies,
    statistics_held,
    unwritten_steps,
)
from jaxtrain._model._placing import (
    devices_for,
    move,
    warn_of_whole_variables,
)
from jaxtrain._model._pure import ForwardPass, PureModel
from jaxtrain._model._variables import (
    Arrays,
    RecurrentState,
    RowMask,
    digest_of,
    is_as_built,
    mismatches,
    parameter_paths,
    signature,
    stored,
    under,
    values_of,
)
