"""Runs any cell over time."""

from kseq.engine.backend import gradients
from kseq.engine.dispatch import override, run_all, use_path
from kseq.engine.job import Execution, Job, Operands, Result, gather_operands

__all__ = [
    "Execution",
    "Job",
    "Operands",
    "Result",
    "gather_operands",
    "gradients",
    "override",
    "run_all",
    "use_path",
]
