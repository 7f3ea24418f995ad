"""`Model`: scopes, copies, variables, the Linen bridge, and a model as a pure function."""

from jaxtrain._model._model import Model, assign, describe_model
from jaxtrain._model._network import Network, Pass
from jaxtrain._model._variables import (
    Arrays,
    RecurrentState,
    RowMask,
    mismatches,
    part_of,
    signature,
    stored,
)
