"""Copies of Keras models made of kseq layers, and the way back."""

from kseq.convert.exporting import to_keras
from kseq.convert.importing import from_keras
from kseq.convert.masks import DropMask, KerasMasks
from kseq.convert.twin import twin_cell

__all__ = ["DropMask", "KerasMasks", "from_keras", "to_keras", "twin_cell"]
