"""Bidirectional and Stacked."""

import keras
import numpy as np
import pytest
from support import (
    FURTHER_CELLS,
    ConditionedCell,
    assert_close,
    assert_matches_oracle,
    differentiator,
    mixed_mask,
    normal,
    random_state,
    ready,
)

import kseq

X, MASK = normal(5, 4, 3), mixed_mask(5, 4)


def assert_right(layer, constants=None):
    ready(layer, constants=constants)
    run = differentiator(layer, "eager")
    assert_matches_oracle(layer, X, None, None, constants, run=run)
    assert_matches_oracle(layer, X, MASK, random_state(layer, 5), constants, run=run)
    shapes = [output.shape for output in keras.tree.flatten(layer(X, constants=constants))]
    symbolic = layer(
        keras.Input(batch_shape=X.shape), constants=constants and [keras.Input(batch_shape=(5, 2))]
    )
    assert [output.shape for output in keras.tree.flatten(symbolic)] == shapes


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("mode", ["concat", "sum", "mul", "ave", None])
def test_merge_modes(mode, sequences):
    assert_right(kseq.Bidirectional(kseq.LSTM(2, return_sequences=sequences, return_state=True), mode))


def test_a_backward_layer_of_another_kind():
    options = {"return_sequences": True, "return_state": True, "unroll": True}
    backward = kseq.LSTM(3, go_backwards=True, **options)
    layer = kseq.Bidirectional(kseq.GRU(2, **options), backward_layer=backward)
    assert_right(layer)
    assert layer.backward_layer is backward


def test_directions_may_be_swapped():
    assert_right(kseq.Bidirectional(kseq.GRU(2, go_backwards=True, return_sequences=True)))


def test_the_wrapper_of_keras_agrees():
    ours = ready(kseq.Bidirectional(kseq.LSTM(2, return_sequences=True, return_state=True)))
    stock = keras.layers.Bidirectional(kseq.LSTM(2, return_sequences=True, return_state=True))
    stock.build(X.shape)
    stock.set_weights(ours.get_weights())
    state = random_state(ours, 5)
    assert_close(ours(X, mask=MASK, initial_state=state), stock(X, mask=MASK, initial_state=state))


def test_each_direction_draws_its_own_weights_even_with_a_lambda():
    initializer = keras.initializers.RandomNormal()
    layer = kseq.Bidirectional(kseq.SimpleRNN(2, lambda z: z / 2, kernel_initializer=initializer))
    layer(X)
    forward, backward = (part.cell.get_gate_weights()["W_a"] for part in layer.parts)
    assert np.all(forward != backward)


def test_first_weights():
    source = ready(kseq.Bidirectional(kseq.GRU(2)))
    assert_close(kseq.Bidirectional(kseq.GRU(2), weights=source.get_weights())(X), source(X), 0)


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("residual", [False, True])
def test_a_stack_of_every_kind_of_layer(residual, sequences):
    layers = [
        kseq.GRU(3),
        kseq.Bidirectional(kseq.LSTM(3), "sum"),
        kseq.Stacked([kseq.SimpleRNN(4)]),
        kseq.LSTM(4, go_backwards=True, return_sequences=sequences, return_state=True),
    ]
    assert_right(kseq.Stacked(layers, residual=residual))


def test_a_stack_is_its_layers_in_turn():
    first, second = kseq.LSTM(4, return_sequences=True, return_state=True), kseq.GRU(4, return_state=True)
    stack = ready(kseq.Stacked([first, second], residual=True))
    between, *first_states = first(X)
    output, second_state = second(between)
    assert_close(stack(X), [output + between[:, -1], *first_states, second_state])


def test_dropout_falls_between_layers_in_training_only():
    def passing():
        return kseq.SimpleRNN(50, None, kernel_initializer="identity", recurrent_initializer="zeros")

    x, stack = np.ones((20, 2, 50), "float32"), kseq.Stacked([passing(), passing()], dropout=0.2)
    output = np.array(stack(x, training=True))
    assert_close(np.unique(output), np.array([0, 1.25]))
    assert (output == 0).mean() == pytest.approx(0.2, abs=0.04)
    assert_close(stack(x), x[:, -1])


def test_constants_reach_every_layer():
    layers = [kseq.Bidirectional(kseq.RNN(ConditionedCell(2))), kseq.GRU(3), kseq.RNN(ConditionedCell(2))]
    assert_right(kseq.Stacked(layers), [normal(5, 2)])


def test_the_regularizers_of_parts_count():
    layer = ready(
        kseq.Stacked([kseq.Bidirectional(kseq.GRU(2, activity_regularizer=keras.regularizers.L2(1)))])
    )
    output = layer(X)
    assert float(sum(layer.losses)) == pytest.approx(np.square(output).sum() / 5)


@pytest.mark.parametrize("name", FURTHER_CELLS)
def test_the_further_cells_work_in_both(name, default_path):
    def layer():
        return kseq.RNN(FURTHER_CELLS[name](4), return_sequences=True, return_state=True)

    stack = ready(kseq.Stacked([kseq.Bidirectional(layer()), layer()]))
    assert_matches_oracle(stack, X, MASK, random_state(stack, 5), run=differentiator(stack, "eager"))
