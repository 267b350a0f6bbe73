"""Tells whether the graph being traced is on its way into a file."""

import traceback

import tensorflow as tf
from tensorflow.python.saved_model import save_context

_EXPORTERS = ("keras.src.export.", "tensorflow.lite.", "tf2onnx.")


def tracing_for_a_file() -> bool:
    if tf.executing_eagerly():
        return False
    # These exporters trace a model before TensorFlow's saving begins, and set no flag while they do.
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return save_context.in_save_context() or any(name.startswith(_EXPORTERS) for name in callers)
