"""TensorFlow's side of the GPU kernel."""

import tensorflow as tf

from kseq.engine.gpu import device
from kseq.engine.gpu.device import Gpu


def target() -> Gpu | None:
    """The GPU that operations made here will run on."""
    if assumed := device.assumed.get():
        return assumed
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus or tf.DeviceSpec.from_string(tf.identity(0.0).device).device_type == "CPU":
        return None
    return Gpu(
        min((tf.config.experimental.get_device_details(g).get("compute_capability") or () for g in gpus))
        or None
    )
