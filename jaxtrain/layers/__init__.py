"""Building blocks whose results do not depend on padding or on the number of devices."""

from jaxtrain.layers._attention import SelfAttention, rotated
from jaxtrain.layers._back_ends import computed_once
from jaxtrain.layers._bits import uniform, zeros
from jaxtrain.layers._conformer import ConformerBlock, GatedConvolution
from jaxtrain.layers._convolution import convolve
from jaxtrain.layers._ctc import ctc_decode, ctc_loss, frames_needed
from jaxtrain.layers._dense import dense
from jaxtrain.layers._depthwise import depthwise
from jaxtrain.layers._dropout import Dropout
from jaxtrain.layers._joining import join
from jaxtrain.layers._lora import add_lora, merge_lora
from jaxtrain.layers._norms import BatchNorm, GroupNorm
from jaxtrain.layers._pooling import max_pool
from jaxtrain.layers._recurrent import GRU, LSTM
from jaxtrain.layers._stacked import stacked_lstms

__all__ = [
    "GRU",
    "LSTM",
    "BatchNorm",
    "ConformerBlock",
    "Dropout",
    "GatedConvolution",
    "GroupNorm",
    "SelfAttention",
    "add_lora",
    "ctc_decode",
    "ctc_loss",
    "dense",
    "join",
    "max_pool",
    "merge_lora",
    "rotated",
    "stacked_lstms",
    "uniform",
]
