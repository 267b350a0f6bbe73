"""The cells that tests run over, random weights and inputs, and the comparison with the oracles."""

import keras
import numpy as np
from keras import ops

import kseq

register = keras.saving.register_keras_serializable("tests")


@register
class MinimalGatedUnit(kseq.Cell):
    gates = ("f", "c")

    def step(self, gate, state):
        (hidden,) = state
        forget = gate("f", hidden, ops.sigmoid)
        candidate = gate("c", forget * hidden, ops.tanh)
        return (forget * candidate + (1 - forget) * hidden,)


@register
class LeakySkipCell(kseq.Cell):
    """Has a weight and a sub-layer of its own, reads the raw input, and has states of two widths."""

    gates = ("a", "g")
    state_names = ("hidden", "summary")
    state_sizes = {"summary": 2}

    def build(self, input_shape):
        self.leak = self.add_weight(name="leak", shape=(self.units,), initializer="zeros")
        super().build(input_shape)
        self.skip = keras.layers.Dense(self.units)

    def step(self, gate, state):
        hidden, summary = state
        mixed = gate("a", hidden, ops.tanh) * gate("g", summary, ops.sigmoid)
        hidden = hidden + ops.sigmoid(self.leak) * (mixed + 0.1 * self.skip(gate.x) - hidden)
        return hidden, 0.5 * summary + hidden[:, :2] * hidden[:, -2:]


@register
class ConditionedCell(kseq.Cell):
    """Takes one constant of shape (batch, width)."""

    gates = ("a", "k")

    def step(self, gate, state):
        return (ops.tanh(gate("a", state[0]) + gate.recurrent("k", gate.constants[0])),)


@register
class AttendingCell(kseq.Cell):
    """Takes one constant of shape (batch, positions, units)."""

    gates = ("a",)

    def step(self, gate, state):
        (hidden,), (memory,) = state, gate.constants
        attention = ops.softmax(ops.sum(memory * hidden[:, None], axis=-1))
        context = ops.sum(attention[..., None] * memory, axis=1)
        return (gate("a", ops.concatenate([hidden, context], axis=-1), ops.tanh),)


# Each value makes a cell from `units` and any of the arguments of `kseq.Cell`.
BASIC_CELLS = {
    "rnn": kseq.SimpleRNNCell,
    "simplified_gru": kseq.SimplifiedGRUCell,
    "gru": kseq.GRUCell,
    "gru_reset_after": lambda units, **options: kseq.GRUCell(units, reset_after=True, **options),
    "lstm": kseq.LSTMCell,
}
FURTHER_CELLS = {
    "layer_norm": kseq.LayerNormLSTMCell,
    "peephole": kseq.PeepholeLSTMCell,
    "projected": lambda units, **options: kseq.ProjectedLSTMCell(units, projection=3, **options),
    "min_gru": kseq.MinGRUCell,
    "zoneout": lambda units, **options: kseq.Zoneout(kseq.LSTMCell(units, **options), rate=0.25),
}
USER_CELLS = {"minimal_gated": MinimalGatedUnit, "leaky_skip": LeakySkipCell}
CELLS = BASIC_CELLS | FURTHER_CELLS | USER_CELLS


def randomize(layer, seed=0):
    """Gives a built layer or model random weights and biases, mild enough that no cell is chaotic."""
    random = np.random.default_rng(seed)
    for weight in layer.weights:
        if weight.path.endswith(("gain", "gamma", "variance")):
            weight.assign(random.uniform(0.3, 0.7, weight.shape))
        elif "float" in weight.dtype:
            scale = 0.7 / np.sqrt(weight.shape[0]) if "kernel" in weight.name else 0.4
            weight.assign(random.normal(0, scale, weight.shape))
    return layer


def ready(layer, features=3, constants=None, batch=None):
    """`layer`, built for `features` numbers a step and these `constants`, with random weights."""
    shapes = [(batch, *constant.shape[1:]) for constant in constants] if constants else None
    layer.build((batch, None, features), constants_shape=shapes)
    return randomize(layer)


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).normal(size=shape).astype("float32")


def random_state(layer, batch):
    return [0.5 * normal(*spec.shape, seed=index) for index, spec in enumerate(layer.state_specs(batch))]


def mixed_mask(batch, steps):
    """Rows in turn: holes, right padding, left padding, padding only, no padding."""
    random, time = np.random.default_rng(steps), np.arange(steps)
    kinds = [
        lambda: random.random(steps) < 0.6,
        lambda: time <= random.integers(max(steps - 1, 1)),
        lambda: time >= random.integers(max(steps, 1)),
        lambda: time < 0,
        lambda: time >= 0,
    ]
    return np.array([kinds[row % 5]() for row in range(batch)], bool).reshape(batch, steps)


def assert_close(actual, expected, tolerance=1e-5, name=""):
    """Each tensor agrees within `tolerance`, relative to its largest value where that is over 1."""
    for got, want in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        got, want = (np.asarray(ops.convert_to_numpy(value), "float64") for value in (got, want))
        limit = tolerance * np.abs(want).max(initial=1)
        np.testing.assert_allclose(got, want, 0, limit, equal_nan=False, err_msg=name, strict=True)


def differentiator(layer, mode="graph", training=False):
    """A function `(cotangents, x, mask, initial_state, constants)` that gives outputs and gradients.

    `mode` is "eager", "graph", "jit" (compiled as a whole) or "dynamic" (unknown batch and length).
    """
    variables = layer.trainable_weights

    def forward(cotangents, mask, x, state, constants):
        outputs = layer(
            x, initial_state=state or None, mask=mask, constants=constants or None, training=training
        )
        outputs = keras.tree.flatten(outputs)
        pairs = zip(outputs, cotangents, strict=True)
        return sum(ops.sum(output * ops.cast(c, output.dtype)) for output, c in pairs), outputs

    differentiate = {"jax": _on_jax, "tensorflow": _on_tensorflow}[keras.backend.backend()](
        forward, variables, mode
    )

    def run(cotangents, x, mask=None, initial_state=None, constants=None):
        given = cotangents, mask, [x, list(initial_state or ()), list(constants or ())]
        outputs, gradients = differentiate(
            *keras.tree.map_structure(lambda v: v if v is None else ops.convert_to_tensor(v), given)
        )
        return outputs, keras.tree.flatten(gradients)

    return run


def _on_jax(forward, variables, mode):
    import jax

    def loss(sources, cotangents, mask):
        with keras.StatelessScope(list(zip(variables, sources[1], strict=True))):
            return forward(cotangents, mask, *sources[0])

    function = jax.grad(loss, has_aux=True)
    function = function if mode == "eager" else jax.jit(function)
    return lambda cotangents, mask, inputs: function(
        [inputs, [v.value for v in variables]], cotangents, mask
    )[::-1]


def _on_tensorflow(forward, variables, mode):
    import tensorflow as tf

    def differentiate(cotangents, mask, inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss, outputs = forward(cotangents, mask, *inputs)
        sources = [*keras.tree.flatten(inputs), *(variable.value for variable in variables)]
        gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
        return outputs, [tf.convert_to_tensor(gradient) for gradient in gradients]

    if mode == "eager":
        return differentiate
    function = tf.function(differentiate, jit_compile=mode == "jit", autograph=False)
    if mode != "dynamic":
        return function

    def loosened(value):
        if value is None:
            return None
        return tf.TensorSpec(
            [None, None] if value.dtype == tf.bool else [*[None] * (value.ndim - 1), value.shape[-1]],
            value.dtype,
        )

    return lambda *given: function.get_concrete_function(*keras.tree.map_structure(loosened, given))(*given)


def assert_matches_oracle(layer, x, mask=None, initial_state=None, constants=None, *, run=None):
    """Outputs agree with the oracle to 1e-5 and all gradients to 1e-4, with NaN in every masked step.

    Give one `differentiator` as `run` to share its graph between calls.
    """
    import oracles

    if mask is not None:
        x = np.where(mask[..., None], x, np.nan).astype(x.dtype)
    expected = oracles.expected(layer, x, mask, initial_state, constants)
    outputs, gradients = (run or differentiator(layer))(
        expected.cotangents, x, mask, initial_state, constants
    )
    assert_close(outputs, expected.outputs, 1e-5, "outputs")
    names = ["x", *["initial state"] * len(initial_state or ()), *["constant"] * len(constants or ())]
    names += [weight.path for weight in layer.trainable_weights]
    for name, got, want in zip(names, gradients, expected.gradients, strict=True):
        assert_close(got, want, 1e-4, f"gradient of {name}")
