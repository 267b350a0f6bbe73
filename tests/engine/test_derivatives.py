"""Forward-mode and higher derivatives on TensorFlow, in each way that tapes and functions can nest."""

import pytest
import tensorflow as tf
from support import CELLS, assert_close, normal, ready

import kseq

X, V = tf.constant(normal(2, 3, 3)), tf.constant(normal(2, 3, 3, seed=1))


def along_input(call, layer):
    with tf.autodiff.ForwardAccumulator(X, V) as accumulator:
        y = call(X)
    return accumulator.jvp(y)


def along_weights(call, layer):
    weights = [weight.value for weight in layer.weights]
    with tf.autodiff.ForwardAccumulator(weights, list(map(tf.ones_like, weights))) as accumulator:
        y = call(X)
    return accumulator.jvp(y)


def slope(call, scale=1.0):
    with tf.GradientTape() as tape:
        tape.watch(X)
        total = tf.reduce_sum((scale * call(X)) ** 2)
    return tape.gradient(total, X)


def forward_over_reverse(call, layer):
    with tf.autodiff.ForwardAccumulator(X, V) as accumulator:
        found = slope(call)
    return accumulator.jvp(found)


def forward_through_the_backward_pass_alone(call, layer):
    scale = tf.constant(1.5)
    with tf.autodiff.ForwardAccumulator(scale, tf.constant(1.0)) as accumulator:
        found = slope(call, scale)
    return accumulator.jvp(found)


def penalty(call, layer):
    with tf.GradientTape() as outer:
        size = tf.reduce_sum(slope(call) ** 2)
    return outer.gradient(size, layer.trainable_weights)


def third_order(call, layer):
    with tf.GradientTape() as outermost:
        size = tf.reduce_sum(penalty(call, layer)[1] ** 2)
    return outermost.gradient(size, layer.trainable_weights)


FIRST = along_input, along_weights
SECOND = forward_over_reverse, forward_through_the_backward_pass_alone, penalty


@pytest.mark.parametrize(
    ("derivative", "nesting", "path"),
    [
        *(
            (derivative, nesting, "auto")
            for derivative in FIRST + SECOND
            for nesting in ("eager", "inside", "around")
        ),
        (third_order, "eager", "auto"),
        (along_weights, "around", "xla"),
        (penalty, "around", "xla"),
    ],
)
def test_derivatives(derivative, nesting, path):
    layer = ready(kseq.RNN(CELLS["peephole"](3)))
    with kseq.use_path("plain"):
        wanted = derivative(layer, layer)
    call = tf.function(lambda x: layer(x), autograph=False) if nesting == "around" else layer
    run = tf.function(derivative, autograph=False) if nesting == "inside" else derivative
    with kseq.use_path(path):
        call(X)  # A function is then traced before anything watches it.
        assert_close(run(call, layer), wanted, 1e-4)
