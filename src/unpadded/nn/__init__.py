"""Recurrent layers that read no padding, and cells to build more of them."""

from unpadded.nn.cells import IndRNNCell, LayerNormGRUCell, LayerNormLSTMCell, SLSTMCell, SRUCell
from unpadded.nn.conversion import convert, revert
from unpadded.nn.layers import GRU, LSTM, RNN
from unpadded.nn.recurrent import Recurrent
from unpadded.nn.stateful import Stateful

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "IndRNNCell",
    "LayerNormGRUCell",
    "LayerNormLSTMCell",
    "Recurrent",
    "SLSTMCell",
    "SRUCell",
    "Stateful",
    "convert",
    "revert",
]
