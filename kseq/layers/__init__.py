"""Keras layers that run cells over time."""

from kseq.layers.bidirectional import Bidirectional
from kseq.layers.named import GRU, LSTM, SimpleRNN, SimplifiedGRU
from kseq.layers.recurrent import Recurrent, reset_states
from kseq.layers.rnn import RNN
from kseq.layers.stacked import Stacked

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Bidirectional",
    "Recurrent",
    "SimpleRNN",
    "SimplifiedGRU",
    "Stacked",
    "reset_states",
]
