"""A cell's step as a small graph of row-wise operations, from which kernels are generated."""

from kseq.program.gradient import Gradient, differentiate
from kseq.program.nodes import Node, Program, Unsupported

__all__ = ["Gradient", "Node", "Program", "Unsupported", "differentiate"]
