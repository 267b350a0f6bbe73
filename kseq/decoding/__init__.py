"""Turns any step function into whole sequences, in operations that compile and export."""

from kseq.decoding.beam import Beam
from kseq.decoding.greedy import Greedy
from kseq.decoding.sample import Sample
from kseq.decoding.strategy import END, PAD, UNKNOWN, Strategy

__all__ = ["END", "PAD", "UNKNOWN", "Beam", "Greedy", "Sample", "Strategy"]
