"""Each operation that the native kernel knows, and its gradient, against TensorFlow's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from step_operations import ACTIVATIONS, EXPRESSIONS, Applies
from support import assert_close, differentiator, mixed_mask, normal, ready

import kseq


def assert_native_agrees_with_plain(cell):
    layer = ready(kseq.RNN(cell, return_sequences=True, return_state=True))
    x, mask = 2 * normal(5, 4, 3), mixed_mask(5, 4)
    cotangents = [normal(*output.shape, seed=i) for i, output in enumerate(layer(x))]
    native = differentiator(layer, "eager")(cotangents, x, mask)
    assert layer.execution.path == "native", layer.execution.reason
    with kseq.use_path("plain"):
        assert_close(native, differentiator(layer, "eager")(cotangents, x, mask), 2e-5)


def test_activations():
    assert_native_agrees_with_plain(Applies([keras.activations.get(name) for name in ACTIVATIONS]))


def test_expressions():
    assert_native_agrees_with_plain(Applies(EXPRESSIONS))


def test_sub_layers_and_weights_used_in_many_ways():
    class Rich(kseq.Cell):
        gates = ("a", "b")

        def build(self, input_shape):
            self.norm = keras.layers.LayerNormalization()
            self.score = keras.layers.Dense(1, "sigmoid")
            self.mix = self.add_weight(shape=(self.units, self.units), name="kernel_mix")
            self.scale = self.add_weight(shape=(), name="scale")

        def step(self, gate, state):
            (hidden,) = state
            middle = self.norm(gate("a", hidden)) * self.score(hidden)
            skew = ops.matmul(middle, self.mix - ops.transpose(self.mix)) + ops.matmul(hidden, self.mix)
            return (ops.tanh(gate("a", middle) + gate("b", skew) * ops.softplus(self.scale)),)

    assert_native_agrees_with_plain(Rich(18))


FUNCTIONS = {
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_over_the_whole_range(name):
    class Function(kseq.Cell):
        def step(self, gate, state):
            return (getattr(ops, name)(gate.x),)

    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 100, 2000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype("float32")
    layer = kseq.RNN(Function(len(x)))
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](x.astype("float64")).astype("float32")
    np.testing.assert_allclose(layer(x[None, None])[0], expected, rtol=6e-7, atol=2e-38)
    assert layer.execution.path == "native"


def test_a_custom_gradient_is_obeyed():
    @tf.custom_gradient
    def spike(z):
        return tf.cast(z > 0, z.dtype), lambda d: d / (1 + z * z)

    layer = ready(kseq.RNN(Applies([spike]), return_state=True))
    x, cotangents = normal(2, 3, 3), [normal(2, 21)] * 3
    found = differentiator(layer)(cotangents, x)
    assert layer.execution.path == "xla"
    with kseq.use_path("plain"):
        assert_close(found, differentiator(layer)(cotangents, x))
