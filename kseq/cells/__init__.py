"""The equations, one cell a file. Loops, masks, backends and export live elsewhere."""

from kseq.cells.cell import Cell
from kseq.cells.gate import Gate
from kseq.cells.gru import GRUCell
from kseq.cells.layer_norm_lstm import LayerNormLSTMCell
from kseq.cells.lstm import LSTMCell
from kseq.cells.min_gru import MinGRUCell
from kseq.cells.peephole_lstm import PeepholeLSTMCell
from kseq.cells.projected_lstm import ProjectedLSTMCell
from kseq.cells.simple_rnn import SimpleRNNCell
from kseq.cells.simplified_gru import SimplifiedGRUCell
from kseq.cells.wrapper import Wrapper
from kseq.cells.zoneout import Zoneout

__all__ = [
    "Cell",
    "GRUCell",
    "Gate",
    "LSTMCell",
    "LayerNormLSTMCell",
    "MinGRUCell",
    "PeepholeLSTMCell",
    "ProjectedLSTMCell",
    "SimpleRNNCell",
    "SimplifiedGRUCell",
    "Wrapper",
    "Zoneout",
]
