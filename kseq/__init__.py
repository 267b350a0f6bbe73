"""Recurrent layers for Keras 3: write a cell's equations once, train fast, and export verified."""

import importlib
from types import ModuleType

from kseq import quiet  # noqa: F401 (It must come before Keras is imported.)

# isort: split
from kseq.cells import (
    Cell,
    GRUCell,
    LayerNormLSTMCell,
    LSTMCell,
    MinGRUCell,
    PeepholeLSTMCell,
    ProjectedLSTMCell,
    SimpleRNNCell,
    SimplifiedGRUCell,
    Zoneout,
)
from kseq.convert import from_keras, to_keras
from kseq.ctc import CTC, ctc_decode
from kseq.decoding import Beam, Greedy, Sample
from kseq.engine import use_path
from kseq.layers import GRU, LSTM, RNN, Bidirectional, SimpleRNN, SimplifiedGRU, Stacked, reset_states
from kseq.models import Corpus, EncoderDecoder, LanguageModel, Vocabulary
from kseq.streaming.stream import Stream
from kseq.tracing import gradient_sizes, trace

__version__ = "0.1.0"

__all__ = [
    "CTC",
    "GRU",
    "LSTM",
    "RNN",
    "Beam",
    "Bidirectional",
    "Cell",
    "Corpus",
    "EncoderDecoder",
    "GRUCell",
    "Greedy",
    "LSTMCell",
    "LanguageModel",
    "LayerNormLSTMCell",
    "MinGRUCell",
    "PeepholeLSTMCell",
    "ProjectedLSTMCell",
    "Sample",
    "SimpleRNN",
    "SimpleRNNCell",
    "SimplifiedGRU",
    "SimplifiedGRUCell",
    "Stacked",
    "Stream",
    "Vocabulary",
    "Zoneout",
    "ctc_decode",
    "from_keras",
    "gradient_sizes",
    "reset_states",
    "to_keras",
    "trace",
    "use_path",
]


def __getattr__(name: str) -> ModuleType:
    # These bring in converters or matplotlib, so they load when first used.
    if name in ("export", "plot", "testing"):
        return importlib.import_module(f"kseq.{name}")
    raise AttributeError(f"module 'kseq' has no attribute {name!r}")
