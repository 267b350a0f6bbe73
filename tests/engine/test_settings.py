"""Training gives the same weights however Keras and TensorFlow are told to run it."""

import gc
import resource
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from small_training import X, Y, fitted, model
from support import (
    CELLS,
    AttendingCell,
    assert_close,
    assert_matches_oracle,
    differentiator,
    mixed_mask,
    normal,
    random_state,
    ready,
)

import kseq
from kseq.engine.recompute import SEGMENT


@pytest.fixture(scope="module")
def expected():
    with kseq.use_path("plain"):
        return fitted().get_weights()


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, "native"),
        ({"jit_compile": False}, "native"),
        ({"jit_compile": True}, "xla"),
        ({"run_eagerly": True}, "native"),
        ({"steps_per_execution": 2}, "native"),
    ],
)
def test_compile_options(options, path, expected):
    made = fitted(**options)
    assert_close(made.get_weights(), expected)
    assert {layer.execution.path for layer in made.layers[1:3]} == {path}


def test_a_custom_loop_with_the_tape_outside_the_graph(expected):
    made = model()
    forward = tf.function(lambda x: made(x))
    for rows in [slice(0, 5), slice(5, 10)] * 2:
        with tf.GradientTape() as tape:
            loss = ops.mean((forward(X[rows]) - Y[rows]) ** 2)
        made.optimizer.apply(tape.gradient(loss, made.trainable_weights), made.trainable_weights)
    assert_close(made.get_weights(), expected)


def test_a_gradient_that_the_inner_tape_does_not_watch_still_reaches_an_outer_one():
    layer, x = ready(kseq.GRU(4)), tf.constant(normal(2, 5, 3))

    def inner(x):
        with tf.GradientTape():
            return tf.reduce_sum(layer(x) ** 2)

    def slope(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = function(x)
        return tape.gradient(total, x)

    found = slope(tf.function(inner))
    with kseq.use_path("plain"):
        assert_close(found, slope(inner))


@pytest.mark.parametrize(("path", "graph"), [("auto", False), ("auto", True), ("xla", True)])
def test_second_order_gradients(path, graph):
    layer, x = ready(kseq.RNN(CELLS["peephole"](4))), tf.constant(normal(2, 5, 3))

    def penalty():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                total = tf.reduce_sum(layer(x) ** 2)
            size = tf.reduce_sum(inner.gradient(total, x) ** 2)
        return outer.gradient(size, layer.trainable_weights)

    with kseq.use_path("plain"):
        wanted = penalty()
    with kseq.use_path(path):
        assert_close((tf.function(penalty) if graph else penalty)(), wanted)


def test_jacobian():
    layer, x = ready(kseq.GRU(2)), tf.constant(normal(1, 4, 3))

    def jacobian():
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = layer(x)
        return tape.jacobian(y, x)

    found = jacobian()
    with kseq.use_path("plain"):
        assert_close(found, jacobian())


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_close_to_float32(policy, expected):
    keras.config.set_dtype_policy(policy)
    made = fitted(auto_scale_loss=False)
    assert_close(made.get_weights(), expected, 1e-2)
    assert made.layers[2].execution.path == "native"


@pytest.mark.parametrize(
    ("name", "mode", "backwards"),
    [("lstm", "graph", False), ("leaky_skip", "dynamic", True), ("gru", "jit", True)],
)
def test_recompute(name, mode, backwards):
    options = {"return_sequences": True, "return_state": True, "go_backwards": backwards, "recompute": True}
    layer, steps = ready(kseq.RNN(CELLS[name](5), **options)), 2 * SEGMENT + 7
    mask = None if mode == "graph" else mixed_mask(5, steps)
    assert_matches_oracle(
        layer, normal(5, steps, 3), mask, random_state(layer, 5), run=differentiator(layer, mode)
    )


def test_a_layer_says_why_it_left_the_native_path():
    class Arctan(kseq.Cell):
        gates = ("a",)

        def step(self, gate, state):
            return (gate("a", state[0], ops.arctan),)

    class Centred(Arctan):
        def step(self, gate, state):
            return (gate("a", state[0], lambda z: z - ops.mean(z, axis=0)),)

    x, memory = normal(3, 4, 3), [normal(3, 2, 5)]
    cases = [
        (kseq.RNN(Arctan(5)), None, "xla", "Atan"),
        (kseq.RNN(AttendingCell(5)), memory, "xla", "constant"),
        (kseq.GRU(5, dtype="float64"), None, "xla", "float"),
        (kseq.RNN(Centred(5)), None, "plain", "mixes the rows"),
    ]
    for layer, constants, path, reason in cases:
        output = layer(x, constants=constants)
        assert (layer.execution.path, reason in layer.execution.reason) == (path, True)
        with kseq.use_path("plain"):
            assert_close(output, layer(x, constants=constants))


def test_a_variable_from_outside_the_cell_gets_its_gradient():
    scale = tf.Variable(0.5)

    class Scaled(kseq.Cell):
        def step(self, gate, state):
            return (state[0] + scale * gate.x,)

    x = normal(2, 5, 3)
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(kseq.RNN(Scaled(3))(x))
    assert_close(tape.gradient(total, scale), x.sum())


def test_a_forward_pass_with_no_backward_pass_leaks_nothing():
    layer, x = ready(kseq.LSTM(64)), tf.constant(normal(16, 400, 3))

    def peak_after(calls):
        for _ in range(calls):
            with tf.GradientTape():
                layer(x, training=True)
            gc.collect(0)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    before = peak_after(10)
    assert peak_after(200) - before < 500  # MB. The histories come to 2,300.


def test_a_saved_model_runs_in_a_process_without_kseq(tmp_path):
    made = fitted()
    made.export(tmp_path / "saved", verbose=False)
    np.save(tmp_path / "x.npy", X)
    script = (
        "import sys, numpy as np, tensorflow as tf\n"
        "loaded = tf.saved_model.load('saved')\n"
        "np.save('y.npy', loaded.serve(np.load('x.npy')))\n"
        "assert 'kseq' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert_close(np.load(tmp_path / "y.npy"), made.predict(X, verbose=0))


def test_a_ragged_tensor_is_refused_by_name():
    with pytest.raises(ValueError, match=r"ragged.*to_tensor"):
        kseq.GRU(4)(tf.RaggedTensor.from_row_lengths(normal(5, 3), [2, 3]))
