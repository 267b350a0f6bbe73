"""Single layers and cells, in both directions. Keras's own layers are the oracle."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers
from support import assert_close, mixed_mask, normal, randomize

import kseq

pytestmark = [pytest.mark.usefixtures("plain_loop"), pytest.mark.filterwarnings("ignore::UserWarning")]

X, MASK = normal(5, 4, 3), mixed_mask(5, 4)

STOCK = {
    "rnn": lambda **options: layers.SimpleRNN(4, activation="relu", **options),
    "lstm": lambda **options: layers.LSTM(4, **options),
    "lstm without bias": lambda **options: layers.LSTM(4, "softsign", "tanh", use_bias=False, **options),
    "gru": lambda **options: layers.GRU(4, **options),
    "gru, reset before": lambda **options: layers.GRU(
        4, "relu", "hard_sigmoid", reset_after=False, **options
    ),
    "gru without bias": lambda **options: layers.GRU(4, use_bias=False, **options),
    "gru with lopsided gates": lambda **options: layers.GRU(4, recurrent_activation="softsign", **options),
    "cell": lambda **options: layers.RNN(layers.GRUCell(4), **options),
    "cells": lambda **options: layers.RNN([layers.LSTMCell(5), layers.GRUCell(4)], **options),
    "own cell": lambda **options: layers.RNN(Leaky(4), **options),
}


class Leaky(layers.SimpleRNNCell):
    def call(self, sequence, states, training=False):
        output = 0.5 * super().call(sequence, states, training)[0] + 0.5 * states[0]
        return output, [output]


def built(layer, shape=(None, None, 3)):
    layer.build(shape)
    return randomize(layer)


def assert_same_both_ways(stock, **call):
    expected, ours = stock(X, **call), kseq.from_keras(stock)
    assert not any(isinstance(layer, layers.RNN) for layer in ours._flatten_layers())
    assert_close(ours(X, **call), expected)
    if not isinstance(ours, kseq.Stacked):
        back = kseq.to_keras(ours)
        assert isinstance(stock, type(back))
        assert_close(back(X, **call), expected)


@pytest.mark.parametrize("kind", STOCK)
def test_every_cell_gives_the_same_outputs_and_states(kind):
    stock = built(STOCK[kind](return_sequences=True, return_state=True))
    state = keras.tree.map_structure(lambda s: normal(*s.shape), stock.get_initial_state(5))
    assert_same_both_ways(stock, mask=MASK, initial_state=state)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)), ids=str)
@pytest.mark.parametrize("kind", ["gru", "cells"])
def test_every_combination_of_loop_options(kind, flags):
    names = "return_sequences", "go_backwards", "unroll", "zero_output_for_mask"
    assert_same_both_ways(built(STOCK[kind](**dict(zip(names, flags, strict=True)))), mask=MASK)


@pytest.mark.parametrize(
    ("merge_mode", "options"),
    [
        ("concat", {}),
        ("sum", {"return_sequences": True, "go_backwards": True}),
        ("mul", {"return_sequences": True, "unroll": True}),
        ("ave", {"return_sequences": True, "unroll": True, "go_backwards": True}),
        (None, {"return_sequences": True, "unroll": True, "return_state": True}),
    ],
)
def test_bidirectional(merge_mode, options):
    backward = layers.LSTM(4, **options | {"go_backwards": not options.get("go_backwards")})
    stock = layers.Bidirectional(layers.LSTM(4, **options), merge_mode, backward_layer=backward)
    assert_same_both_ways(built(stock), mask=MASK)


def test_bidirectional_with_another_backward_layer():
    stock = layers.Bidirectional(layers.LSTM(4), backward_layer=layers.GRU(2, go_backwards=True))
    assert_same_both_ways(built(stock), mask=MASK)


@pytest.mark.parametrize("kind", [layers.SimpleRNN, layers.GRU, layers.LSTM])
def test_every_argument_survives_a_round_trip(kind):
    options = {"dropout": 0.1, "recurrent_dropout": 0.2, "seed": 7, "trainable": False, "name": "mine"}
    for weight in "kernel", "recurrent", "bias":
        options |= {
            f"{weight}_initializer": "ones",
            f"{weight}_regularizer": "l1",
            f"{weight}_constraint": "non_neg",
        }
    options |= {layers.GRU: {"reset_after": False}, layers.LSTM: {"unit_forget_bias": False}}.get(kind, {})
    stock = kind(4, "relu", activity_regularizer="l2", go_backwards=True, dtype="mixed_float16", **options)
    ours = kseq.from_keras(stock)
    assert type(ours).__name__ == kind.__name__ and not ours.built
    assert kseq.to_keras(ours).get_config() == stock.get_config()


@pytest.mark.parametrize("kind", [layers.SimpleRNNCell, layers.GRUCell, layers.LSTMCell])
def test_cells(kind):
    stock = built(kind(4), (None, 3))
    ours = kseq.from_keras(stock)
    state = [normal(5, 4, seed=index) for index in range(len(ours.state_names))]
    assert isinstance(ours, kseq.Cell)
    assert_close(ours(X[:, 0], state), stock(X[:, 0], state))
    assert_close(kseq.to_keras(ours)(X[:, 0], state), stock(X[:, 0], state))


def test_carried_state_is_copied_and_not_shared():
    stock = built(layers.LSTM(4, stateful=True), (5, None, 3))
    stock(X)
    ours = kseq.from_keras(stock)
    back = kseq.to_keras(ours)
    expected = stock(X)
    assert_close(ours(X), expected)
    assert_close(back(X), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: kseq.SimplifiedGRU(4, use_bias=False, return_sequences=True),
        lambda: kseq.GRU(4, zero_output_for_mask=True),
        lambda: kseq.Bidirectional(kseq.LSTM(4, return_sequences=True, unroll=True)),
        lambda: kseq.Stacked([kseq.GRU(3), kseq.LSTM(3)], residual=True, return_sequences=True),
    ],
)
def test_keras_copy_treats_masks_as_kseq_does(make):
    ours = built(make())
    masked = layers.Masking()(X * MASK[..., None])
    assert_close(kseq.to_keras(ours)(masked), ours(masked))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kseq.RNN(kseq.PeepholeLSTMCell(4), name="mine"), "PeepholeLSTMCell.*'mine'"),
        (lambda: kseq.GRU(4, recurrent_activation="tanh", name="mine"), "GRUCell.*'mine'"),
        (lambda: kseq.LSTM(4, trainable_state=True, name="mine"), "'mine'.*trainable_state"),
    ],
)
def test_what_keras_cannot_compute_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        kseq.to_keras(built(make()))


def test_other_loops_are_refused():
    class Doubled(layers.LSTM):
        def call(self, sequences):
            return 2 * super().call(sequences)

    for layer in Doubled(2, name="mine"), layers.ConvLSTM1D(2, 2, name="mine"):
        with pytest.raises(ValueError, match=f"'mine' .{type(layer).__name__}"):
            kseq.from_keras(layer)
    with pytest.raises(ValueError, match="Expected a Keras layer"):
        kseq.from_keras(np.zeros(3))
