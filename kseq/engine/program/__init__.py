"""A cell's step as a small graph of row-wise operations, from which kernels are generated."""

from kseq.engine.program.gradient import Gradient, differentiate
from kseq.engine.program.nodes import Node, Unsupported
from kseq.engine.program.step import Program, assemble

__all__ = ["Gradient", "Node", "Program", "Unsupported", "assemble", "differentiate"]
