"""Building blocks whose results do not depend on padding or on the number of devices."""

from jaxtrain.layers._dropout import Dropout
from jaxtrain.layers._norms import BatchNorm
from jaxtrain.layers._pooling import max_pool
from jaxtrain.layers._recurrent import LSTM

__all__ = ["LSTM", "BatchNorm", "Dropout", "max_pool"]
