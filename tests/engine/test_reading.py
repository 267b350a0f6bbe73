"""A step is known by its trace: what it reads may change, and what it does is seen however rarely."""

import copy
import functools
import gc
import random
import threading
import types

import keras
import numpy as np
import pytest
from keras import ops
from step_operations import ACTIVATIONS
from support import assert_close, differentiator, normal, ready

import kseq
from kseq.engine.backend import backend

ON_JAX = keras.backend.backend() == "jax"
on_tensorflow = pytest.mark.skipif(ON_JAX, reason="It uses TensorFlow's own functions.")
X = normal(9, 3, 3)
GLOBAL = 0.0
MODULE = types.ModuleType("settings")


class Uses(kseq.Cell):
    """h' = tanh(function(cell, z)) for the sum z of its one gate."""

    gates = ("a",)

    def __init__(self, function):
        super().__init__(4)
        self.function = function

    def step(self, gate, state):
        return (ops.tanh(self.function(self, gate("a", state[0]))),)


def layer_of(function):
    return ready(kseq.RNN(type("Own", (Uses,), {})(function)))


def assert_agrees_with_plain(layer, mode="eager"):
    found = differentiator(layer, mode)([normal(9, 4)], X)
    path = layer.execution.path
    with kseq.use_path("plain"):
        assert_close(found, differentiator(layer, "eager")([normal(9, 4)], X))
    return path


def attribute(name, form, get=lambda value: value):
    return lambda cell, value: setattr(cell, name, form(value)), lambda cell: get(getattr(cell, name))


ARRAY, BOX = np.zeros(4, "float32"), {}
# How to set a number, and how a step reads it.
SETTINGS = {
    "NumPy scalar": attribute("rate", np.float32),
    "tensor": attribute("rate", ops.convert_to_tensor),
    "tuple": attribute("rate", lambda value: (1, value), lambda pair: pair[1]),
    "private": attribute("_rate", float),
    "partial": attribute("rate", lambda value: functools.partial(float, value), lambda get: get()),
    "array changed in place": (lambda _, value: ARRAY.fill(value), lambda _: ARRAY),
    "class": (lambda cell, value: setattr(type(cell), "rate", value), lambda cell: cell.rate),
    "global": (lambda _, value: globals().update(GLOBAL=value), lambda _: GLOBAL),
    "module": (lambda _, value: setattr(MODULE, "rate", value), lambda _: MODULE.rate),
    "dict": (lambda _, value: BOX.update(rate=value), lambda _: BOX["rate"]),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_changed_setting_is_obeyed(kind):
    change, get = SETTINGS[kind]
    cell = type("Own", (Uses,), {})(lambda cell, z: z * get(cell))
    change(cell, 0.5)
    layer = ready(kseq.RNN(cell))
    for value in 0.5, 1.5, -1.0, 0.5:
        change(cell, value)
        weights, h = cell.get_gate_weights(), np.zeros((9, 4))
        for frame in X.swapaxes(0, 1):
            h = np.tanh(value * (np.concatenate([h, frame], 1) @ weights["W_a"].T + weights["b_a"]))
        assert_close(layer(X), h)
        assert layer.execution.path == "native"


@pytest.mark.parametrize("path", ["auto", "xla"])
def test_a_model_that_is_compiled_again_follows_a_setting(path):
    cell = kseq.Zoneout(kseq.GRUCell(4))
    model = keras.Sequential([keras.Input((None, 3)), kseq.RNN(cell)])
    for rate in np.float32([0.1, 0.9]):
        cell.rate = rate
        model.compile()
        with kseq.use_path(path):
            found = model.predict_on_batch(X)
    with kseq.use_path("plain"):
        assert_close(found, model(X))


def test_a_schedule_compiles_one_more_kernel_and_keeps_little():
    layer, libraries = ready(kseq.RNN(kseq.Zoneout(kseq.GRUCell(4)))), backend().cpu_kernel.table.libraries
    known = []
    for rate in np.linspace(0.11, 0.89, 24):
        layer.cell.rate = float(rate)
        found = layer(X)
        known.append(set(libraries))
    assert known[1] == known[-1]
    gc.collect()
    assert sum(len(history.steps) for history in layer.cell.compiled.values()) <= 16
    with kseq.use_path("plain"):
        assert_close(found, layer(X))


def test_a_setting_in_a_branch_that_made_up_numbers_do_not_take():
    def branching(cell, z):
        return ops.cond(ops.min(z) < 0, lambda: z * BOX["rate"], lambda: z)

    BOX["rate"] = 1.0
    layer = layer_of(branching)
    layer(X), layer(X)
    BOX["rate"] = 3.0
    found = layer(X)
    with kseq.use_path("plain"):
        assert_close(found, layer(X))


def spike(_, z):
    @ops.custom_gradient
    def fire(z):
        return ops.cast(
            z > 0, z.dtype
        ), lambda *d, upstream=None: (*d, upstream)[-1 - (upstream is None)] * BOX["slope"]

    return fire(z)


def test_a_setting_that_only_a_custom_gradient_reads():
    BOX["slope"] = 1.0
    layer = layer_of(spike)
    for BOX["slope"] in 1.0, 0.25:
        assert assert_agrees_with_plain(layer) == "xla"


def test_a_change_between_the_passes_gives_the_old_gradient_or_an_error():
    def gradient(path, later):
        BOX["rate"] = 0.5
        with kseq.use_path(path):
            outputs, pull = backend().vjp(layer, ops.convert_to_tensor(X))
            BOX["rate"] = later
            return pull(outputs, [0])

    BOX["rate"] = 0.5
    layer = layer_of(lambda _, z: z * BOX["rate"])
    assert_close(gradient("auto", 2.0), gradient("plain", 0.5))
    with pytest.raises(ValueError, match="has changed since"):
        gradient("xla", 2.0)
    assert_close(gradient("xla", 0.5), gradient("plain", 0.5))


def test_gates_that_stop_sharing_an_operand_get_each_their_own():
    before, after = (ready(kseq.GRU(4, reset_after=after, use_bias=False)) for after in (False, True))
    after(X)
    after.cell.reset_after = False
    assert_close(after(X), before(X))


def test_stop_gradient_on_one_gate_s_operand():
    class Stops(kseq.Cell):
        gates = ("a", "b")

        def step(self, gate, state):
            return (
                gate("a", state[0], ops.tanh) * gate("b", ops.stop_gradient(state[0]) * self.by, ops.tanh),
            )

    class Bare(Stops):
        def step(self, gate, state):
            return (gate("a", state[0], ops.tanh) * gate("b", ops.stop_gradient(state[0]), ops.tanh),)

    Stops.by = 1.0
    found, wanted = (differentiator(ready(kseq.RNN(kind(4))))([normal(9, 4)], X) for kind in (Bare, Stops))
    assert_close(found, wanted)


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout"])
def test_a_wrapper_and_its_cell_have_one_dropout(option):
    cell = kseq.Zoneout(kseq.Zoneout(kseq.GRUCell(4), 0.0), 0.0)
    layer = ready(kseq.RNN(cell))
    assert_close(layer(X, training=True), layer(X))
    setattr(cell.cell.cell, option, 0.9)
    assert not np.allclose(layer(X, training=True), layer(X), atol=0.01)
    setattr(cell, option, 0.0)
    assert getattr(cell.cell.cell, option) == 0
    assert_close(layer(X, training=True), layer(X))


def rare(draw):
    return lambda cell, z: z * ops.cast(draw(cell) > 1e-6, "float32")


def tf_uniform(_):
    import tensorflow as tf

    return tf.random.uniform(())


@pytest.mark.parametrize(
    "function",
    [
        rare(lambda _: keras.random.uniform(())),
        rare(lambda cell: keras.random.uniform((), seed=cell.seed_generator)),
        pytest.param(rare(tf_uniform), marks=on_tensorflow),
        lambda _, z: z + np.float32(np.random.rand()),
        lambda _, z: z + random.random(),
    ],
)
def test_randomness_is_refused_however_rarely_it_shows(function):
    with pytest.raises(ValueError, match=r"not pure.*gate\.noise"):
        layer_of(function)(X)


def test_a_step_that_turns_impure_is_refused():
    layer = layer_of(
        lambda cell, z: (
            z + (keras.random.uniform((), seed=cell.seed_generator) if cell.noisy else 0)
            if hasattr(cell, "noisy")
            else z
        )
    )
    layer(X), layer(X)
    layer.cell.noisy = True
    with pytest.raises(ValueError, match="not pure"):
        layer(X)


@pytest.mark.parametrize(
    ("function", "path"),
    [
        (lambda _, z: z / ops.maximum(ops.sqrt(ops.sum(z * z)), 3.0), "plain"),
        (lambda _, z: z - ops.mean(z, axis=0), "plain"),
        (lambda _, z: z / ops.cast(ops.shape(z)[0], "float32"), "xla"),
        (lambda _, z: ops.flip(z, 0), "xla"),
        (lambda _, z: z * ops.cast(ops.arange(len(z)), "float32")[:, None], "xla" if ON_JAX else "plain"),
    ],
)
def test_a_step_that_depends_on_the_batch_sees_its_own_rows_alone(function, path):
    assert assert_agrees_with_plain(layer_of(function)) == path


def test_a_keras_variable_from_outside_the_cell_is_trained():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            scale = self.scale = self.add_weight((), "ones")
            self.layer = layer_of(lambda _, z: z * scale)

        def call(self, x):
            return self.layer(x)

    model = Model()
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(X, np.zeros((9, 4)), verbose=0)
    assert float(model.scale.numpy()) < 0.95


@on_tensorflow
def test_a_tensor_from_outside_the_cell_gets_its_gradient():
    import tensorflow as tf

    scale = tf.constant(0.5)
    layer = layer_of(lambda _, z: z * scale)
    layer(X), layer(X)

    def gradient():
        with tf.GradientTape() as tape:
            tape.watch(scale)
            total = tf.reduce_sum(layer(X))
        return tape.gradient(total, scale)

    found = gradient()
    with kseq.use_path("plain"):
        assert_close(found, gradient())


def test_each_thread_keeps_its_own_path():
    paths, together = {}, threading.Barrier(3, timeout=60)

    def work(path):
        layer = ready(kseq.SimpleRNN(2))
        with kseq.use_path(path):
            together.wait()
            layer(X[:1, :1])
            paths[path] = layer.execution.path
            together.wait()

    threads = [threading.Thread(target=work, args=(path,)) for path in ("plain", "xla")]
    for thread in threads:
        thread.start()
    layer = ready(kseq.SimpleRNN(2))
    together.wait()
    layer(X)
    together.wait()
    for thread in threads:
        thread.join()
    assert (paths, layer.execution.path) == ({"plain": "plain", "xla": "xla"}, "native")


class Scaled(kseq.Cell):
    gates = ("a",)

    def __init__(self, units, gain=1.0, shift=(0.0, 0.1), doubled=1.0, late=1.0, **kwargs):
        super().__init__(units, **kwargs)
        self.gain, self.shift, self.doubled, self.late = np.float32(gain), shift, doubled, late
        self.doubled *= 2

    def build(self, input_shape):
        self.late *= 3

    def step(self, gate, state):
        return (self.gain * gate("a", state[0], ops.tanh) * self.doubled / self.late + self.shift[1],)


@pytest.mark.parametrize("built", [False, True])
def test_a_changed_argument_is_saved_and_one_that_the_cell_changes_itself_is_not(built, tmp_path):
    layer = kseq.RNN(Scaled(2, 0.1, late=2.0))
    if built:
        ready(layer)
    layer.cell.gain, layer.cell.shift, layer.cell.dropout = np.float32(0.7), (0.0, 0.4), 0.25
    model = keras.Sequential([keras.Input((None, 3)), layer])
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras", {"Scaled": Scaled})
    for other in loaded, copy.deepcopy(model):
        assert_close(other(X), model(X))
        assert (other.layers[0].cell.late, other.layers[0].cell.dropout) == (6.0, 0.25)


def test_a_kink_has_the_slope_that_the_backend_gives_it():
    functions = [
        *map(keras.activations.get, ACTIVATIONS),
        *(ops.abs, lambda a: ops.clip(a, 0, 1), lambda a: ops.maximum(a, 2 * a) + ops.minimum(a, 0)),
    ]

    class Kinks(kseq.Cell):
        state_names = tuple(f"s{i}" for i in range(len(functions)))

        def step(self, gate, state):
            return tuple(function(gate.x) for function in functions)

    kinks = np.array([[[0, 0.5, -0.5, 1, -1, 3, -3, 6]]] * len(functions), "float32")
    layer = ready(kseq.RNN(Kinks(8), return_state=True), features=8)
    # Row i is differentiated through function i alone.
    cotangents = [
        np.repeat(row[:, None], 8, 1) for row in np.eye(len(functions) + 1, len(functions), -1, "float32")
    ]
    found = differentiator(layer, "eager")(cotangents, kinks)
    assert layer.execution.path == "native"
    with kseq.use_path("plain"):
        assert_close(found, differentiator(layer, "eager")(cotangents, kinks))


def test_a_keras_cell_that_holds_dropout_draws_anew_at_each_step_and_call():
    class Dropping(keras.layers.Layer):
        state_size = 3

        def __init__(self):
            super().__init__()
            self.dropout = keras.layers.Dropout(0.5, seed=1)

        def call(self, x, state, training=False):
            return self.dropout(x, training=training), state

    layer, ones = kseq.RNN(Dropping(), return_sequences=True), np.ones((16, 2, 3), "float32")
    first, second = (np.asarray(layer(ones, training=True)) for _ in range(2))
    assert set(first.flat) == {0, 2} and (first != second).any() and (first[:, 0] != first[:, 1]).any()
    model = keras.Sequential([keras.Input((2, 3)), layer, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    assert np.isfinite(model.train_on_batch(ones, ones[..., :1]))
