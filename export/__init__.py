"""Exports Keras models to TFLite, ONNX and C, verifies them in the real runtimes, and runs the files."""

from kseq.export.api import to_c, to_onnx, to_tflite
from kseq.export.errors import ExportError
from kseq.export.report import Report
from kseq.export.runtime.runners import Runner, load

__all__ = ["ExportError", "Report", "Runner", "load", "to_c", "to_onnx", "to_tflite"]
