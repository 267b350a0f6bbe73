"""Each operation that the native kernel knows, and its gradient, against TensorFlow's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from support import assert_close, differentiator, mixed_mask, normal, ready

import kseq

ACTIVATIONS = [
    "celu",
    "elu",
    "exponential",
    "gelu",
    "hard_shrink",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_shrink",
    "softmax",
    "softplus",
    "softsign",
    "squareplus",
    "tanh",
    "tanh_shrink",
]

EXPRESSIONS = [
    lambda z: ops.sin(z) * ops.cos(z) / (2 + ops.abs(z)) + ops.sqrt(1 + z**2) - ops.log(1 + ops.square(z)),
    lambda z: ops.power(ops.abs(z) + 0.5, ops.tanh(z)) + ops.log1p(ops.exp(z)) + ops.expm1(z) + ops.erf(z),
    lambda z: (
        ops.clip(z, -0.5, 0.7) + ops.maximum(z, z * z) - ops.minimum(0.1, z) + ops.reciprocal(z * z + 1)
    ),
    lambda z: ops.floor(z) + ops.ceil(z) * ops.round(2 * z) + ops.sign(z) * ops.stop_gradient(z) * z,
    lambda z: ops.where((z > 0) & ~(z >= 1) | (z < -1), z, -2 * z) + ops.cast(z <= 0.2, "float32"),
    lambda z: z - ops.max(z, -1, keepdims=True) * ops.min(z, 1)[:, None] + ops.sum(z, axis=1, keepdims=True),
    lambda z: (z - ops.mean(z, -1, keepdims=True)) / ops.std(z, -1, keepdims=True) + ops.ones_like(z),
    lambda z: ops.concatenate([z[:, 3:] * z[..., :-3], ops.tanh(z[:, 2:4]), z[:, -1:]], -1) * z[:, :1],
    lambda z: ops.concatenate(ops.split(ops.tanh(z), [4, 9], axis=1)[::-1], 1) + ops.zeros(ops.shape(z)),
    lambda z: z * np.linspace(-1, 1, 21, dtype="float32") + ops.matmul(z, normal(21, 21) / 4),
]


class Applies(kseq.Cell):
    """Keeps each function's value in a state of its own, so that one kernel tests many."""

    gates = ("a",)

    def __init__(self, functions):
        super().__init__(21)
        self.functions = functions
        self.state_names = ("hidden", *map(str, range(len(functions))))

    def step(self, gate, state):
        z = gate("a", state[0])
        return (ops.tanh(z), *(function(z) for function in self.functions))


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
