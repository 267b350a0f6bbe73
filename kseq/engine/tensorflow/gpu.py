"""Whether what TensorFlow is tracing will run on a GPU."""

import tensorflow as tf
from tensorflow.python.eager import context

from kseq.engine.gpu import device


def pinned_to_cpu() -> bool:
    """Whether a `tf.device` block names the CPU: one in the graph, or one around the call that traces it."""
    inner = None if tf.executing_eagerly() else tf.DeviceSpec.from_string(tf.identity(0.0).device).device_type
    return (inner or context.context().device_spec.device_type) == "CPU"


def is_target() -> bool:
    return device.assumed.get() or (bool(tf.config.get_visible_devices("GPU")) and not pinned_to_cpu())
