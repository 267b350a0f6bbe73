"""TensorFlow's part of the engine."""

from kseq.engine.tensorflow.paths import run_all
from kseq.engine.tensorflow.primitives import eagerly, require_batch, scan

__all__ = ["eagerly", "require_batch", "run_all", "scan"]
