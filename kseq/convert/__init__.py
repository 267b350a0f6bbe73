"""Copies of Keras models made of kseq layers, and the way back."""

from kseq.convert.aware import QuantizationAware, quantization_aware
from kseq.convert.cells import twin_cell
from kseq.convert.exporting import to_keras
from kseq.convert.importing import from_keras
from kseq.convert.masks import DropMask, KerasMasks

__all__ = [
    "DropMask",
    "KerasMasks",
    "QuantizationAware",
    "from_keras",
    "quantization_aware",
    "to_keras",
    "twin_cell",
]
