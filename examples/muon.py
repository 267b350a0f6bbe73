"""Keras's Muon optimizer, extended to the kernels of kseq's cells. It suits short runs."""

import common
import keras
from keras import ops


class Muon(keras.optimizers.Muon):
    """Keras leaves all but matrices to Adam, and a cell's kernel has the shape (rows, gates, units)."""

    def __init__(self, peak_rate: float, updates: int, weight_decay: float) -> None:
        super().__init__(
            common.cosine_rate(peak_rate, updates),
            adam_lr_ratio=1.4,
            momentum=0.9,
            ns_steps=4,
            adam_beta_2=0.98,
            epsilon=1e-9,
            weight_decay=weight_decay,
            adam_weight_decay=None,
        )

    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        return "kernel" not in variable.name

    def update_step(self, gradient, variable, learning_rate) -> None:
        # The reshape gives the gradient a static shape.
        super().update_step(ops.reshape(gradient, variable.shape), variable, learning_rate)

    def zeropower_via_newtonschulz5(self, x, steps: int):
        matrix = ops.reshape(x, (x.shape[0], -1))
        return ops.reshape(super().zeropower_via_newtonschulz5(matrix, steps), x.shape)

    def lr_adjust(self, x):
        return ops.reshape(super().lr_adjust(ops.reshape(x, (x.shape[0], -1))), x.shape)


def without_optimizer(model: keras.Model) -> keras.Model:
    """A copy to save, which loads where this file is not at hand."""
    copy = type(model).from_config(model.get_config())
    copy.set_weights(model.get_weights())
    return copy
