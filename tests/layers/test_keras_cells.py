"""Cells written to Keras's protocol, in `kseq.RNN`."""

import copy

import keras
import numpy as np
import pytest
from keras import ops
from support import assert_close, differentiator, mixed_mask, normal, randomize, ready

import kseq

X, MASK = normal(5, 4, 3), mixed_mask(5, 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.layers.LSTMCell(4),
        lambda: keras.layers.GRUCell(4),
        lambda: keras.layers.StackedRNNCells([keras.layers.GRUCell(2), keras.layers.LSTMCell(4)]),
        lambda: [kseq.GRUCell(2), kseq.LSTMCell(4)],
    ],
)
def test_a_cell_runs_as_in_keras(make):
    ours = ready(kseq.RNN(make(), return_sequences=True, return_state=True, go_backwards=True))
    stock = keras.layers.RNN(ours.cell, return_sequences=True, return_state=True, go_backwards=True)
    assert_close(ours(X, mask=MASK), stock(ops.array(X), mask=ops.array(MASK)))


def test_nan_in_masked_steps_reaches_no_gradient():
    layer = ready(kseq.RNN(keras.layers.LSTMCell(4)))
    run = differentiator(layer)
    assert_close(
        run([normal(5, 4)], np.where(MASK[..., None], X, np.nan), MASK), run([normal(5, 4)], X, MASK), 0
    )


def test_dropout_is_drawn_anew_for_each_call():
    layer = ready(kseq.RNN(keras.layers.GRUCell(4, dropout=0.5, recurrent_dropout=0.5)))
    assert not np.array_equal(layer(X, training=True), layer(X, training=True))
    assert np.array_equal(layer(X[:2]), layer(X[:2]))


class OuterProducts(keras.layers.Layer):
    """Sums x xᵀ and x, and counts the steps."""

    def __init__(self, state_size=None, **kwargs):
        super().__init__(**kwargs)
        self.state_size = state_size or [[(3, 3), 3], 1]

    def call(self, x, states):
        (matrix, total), count = states
        matrix = matrix + x[:, :, None] * x[:, None]
        return matrix, [[matrix, total + x], count + 1]


class OuterProductsWithStart(OuterProducts):
    def get_initial_state(self, batch_size=None):
        return [(ops.zeros((batch_size, 3, 3)), ops.zeros((batch_size, 3))), ops.zeros((batch_size, 1))]


@pytest.mark.parametrize("cell", [OuterProducts, OuterProductsWithStart])
def test_a_nested_state_with_a_matrix(cell):
    x, mask = keras.Input((None, 3)), keras.Input((None,), dtype="bool")
    layer = kseq.RNN(cell(), return_sequences=True, return_state=True)
    model = keras.Model([x, mask], keras.tree.flatten(layer(x, mask=mask)))
    assert model.output_shape == [(None, None, 3, 3), (None, 3, 3), (None, 3), (None, 1)]
    valid = X * MASK[..., None]
    sums = np.einsum("bti,btj->btij", valid, valid).cumsum(1)
    expected = [sums, sums[:, -1], valid.sum(1), MASK.sum(1, keepdims=True)]
    assert_close(model.predict_on_batch([X, MASK]), expected)
    _, *state = layer(X[:, :2], mask=MASK[:, :2])
    assert_close(layer(X[:, 2:], mask=MASK[:, 2:], initial_state=state)[1:], expected[1:])


@keras.saving.register_keras_serializable("tests")
class AddsConstant(keras.layers.Layer):
    state_size = 4

    def build(self, input_shape):
        self.kernel = self.add_weight((input_shape[-1], 4))

    def call(self, x, states, constants):
        state = states[0] + ops.matmul(x, self.kernel) + constants[0]
        return state, state


def test_constants_survive_saving():
    x, constant = keras.Input((None, 3)), keras.Input((4,))
    model = randomize(keras.Model([x, constant], kseq.RNN(AddsConstant())(x, constants=constant)))
    assert_close(
        copy.deepcopy(model)([X, normal(5, 4)]), X.sum(1) @ model.get_weights()[0] + 4 * normal(5, 4)
    )


class TwoInputs(keras.layers.Layer):
    state_size = 3

    def call(self, inputs, states):
        state = states[0] + inputs[0] * ops.sum(inputs[1], axis=(1, 2))[:, None]
        return {"sum": state}, [state]


def test_nested_inputs_and_outputs_of_any_rank():
    images = normal(5, 4, 2, 2)
    output = kseq.RNN(TwoInputs())((X, images))
    assert_close(output["sum"], (X * images.sum((2, 3))[..., None]).sum(1))


def test_an_unregistered_cell_works_in_both_directions():
    class Sum(keras.layers.Layer):
        state_size = 3

        def call(self, x, states):
            return states[0] + x, [states[0] + x]

    output = kseq.Bidirectional(kseq.RNN(Sum(), return_sequences=True), "sum")(X)
    assert_close(output, X.sum(1, keepdims=True) + X)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float16"])
def test_a_cell_of_keras_runs_in_half_precision(policy):
    expected = ready(kseq.RNN(keras.layers.LSTMCell(4)))(X)
    keras.config.set_dtype_policy(policy)
    assert_close(ready(kseq.RNN(keras.layers.LSTMCell(4)))(X), expected, 1e-2)
