import copy

import keras
import numpy as np
import pytest
from keras import ops
from support import assert_close, assert_matches_oracle, differentiator, mixed_mask, normal, randomize, ready

import kseq

X = normal(3, 6, 3)


def model_of(*layers):
    return randomize(keras.Sequential([keras.Input(batch_shape=(3, None, 3)), *layers]))


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: kseq.LSTM(4, **options),
        lambda **options: kseq.GRU(4, state_initializer="random_normal", **options),
        lambda **options: kseq.Stacked([kseq.GRU(3, **options), kseq.LSTM(3, **options)], residual=True),
        lambda **options: kseq.RNN(keras.layers.LSTMCell(4), **options),
    ],
)
def test_chunks_give_the_whole_sequence_and_a_reset_starts_again(make):
    model, whole = model_of(make(return_sequences=True, stateful=True)), model_of(make(return_sequences=True))
    chunks = [model.predict_on_batch(chunk) for chunk in np.split(X, 3, axis=1)]
    assert_close(np.concatenate(chunks, axis=1), whole(X))
    model.layers[0].reset_state()
    assert_close(model(X[:, :2]), chunks[0])


@pytest.mark.parametrize("rows", [[1], 1, np.array([False, True, False]), ops.array([-2])])
def test_some_rows_are_reset_in_every_layer_of_a_nested_model(rows):
    options = {"return_sequences": True, "stateful": True}
    inner = keras.Sequential([kseq.GRU(3, trainable_state=True, **options), keras.layers.GRU(3, **options)])
    model = model_of(inner, kseq.Bidirectional(kseq.LSTM(2, **options)))
    x = X[:, :2]
    first, second = np.array(model(x)), np.array(model(x))
    assert np.abs(first - second).max(axis=(1, 2)).min() > 1e-3
    kseq.reset_states(model)
    assert_close(model(x), first)
    kseq.reset_states(model, rows=rows)
    assert_close(model(x), np.stack([second[0], first[1], second[2]]))


def test_the_carried_state_can_be_read_and_set_and_is_no_weight():
    layer = ready(kseq.LSTM(4, stateful=True, return_state=True), batch=3)
    _, *states = layer(X)
    assert_close(layer.states, states, 0)
    expected = layer(X, initial_state=[normal(3, 4)] * 2)
    for state in layer.states:
        state.assign(normal(3, 4))
    assert_close(layer(X), expected)
    assert len(layer.weights) == 3


def test_gradients_start_from_the_state_that_was_carried_in(default_path):
    stateful, plain = ready(kseq.GRU(4, stateful=True), batch=3), ready(kseq.GRU(4))
    state = np.array(stateful(X))
    _, gradients = differentiator(stateful, "eager")([normal(3, 4)], X)
    _, (dx, _, *expected) = differentiator(plain, "eager")([normal(3, 4)], X, None, [state])
    assert_close(gradients, [dx, *expected])


def test_a_wrong_batch_or_row_is_an_error_that_keeps_the_state():
    layer = ready(kseq.GRU(4, stateful=True), batch=3)
    state = layer(X)
    with pytest.raises(ValueError, match=r"batch of 3.*batch of 1"):
        layer(X[:1])
    for rows in [3], [True, False], [0.5]:
        with pytest.raises(ValueError, match="`rows`"):
            layer.reset_state(rows)
    layer.reset_state([])
    assert_close(layer.states, [state], 0)


def test_a_short_last_batch_is_an_error_in_a_graph():
    model = model_of(kseq.GRU(4, stateful=True))
    with pytest.raises(Exception, match=r"batch.of.3"):
        model.predict(normal(4, 2, 3), batch_size=3, verbose=0)


def test_a_random_initial_state_is_drawn_once_and_saved():
    layer = kseq.LSTM(4, state_initializer="random_normal")
    model = keras.Sequential([keras.Input((None, 3)), layer])
    hidden, memory = map(np.array, layer.get_initial_state(3))
    assert np.all(hidden == hidden[0]) and np.all(hidden != memory)
    assert len(layer.non_trainable_weights) == 2
    for output in model(X), copy.deepcopy(model)(X):
        assert_close(output, layer(X, initial_state=[hidden, memory]), 0)


def test_a_learned_initial_state_gets_its_gradient(default_path):
    layer = ready(kseq.LSTM(4, return_sequences=True, trainable_state=True))
    assert len(layer.trainable_weights) == 5
    assert_matches_oracle(layer, normal(5, 4, 3), mixed_mask(5, 4))


def test_a_stateful_layer_starts_from_its_learned_state_after_loading_and_learns_it():
    model = model_of(kseq.GRU(4, stateful=True, trainable_state=True))
    layer, loaded = model.layers[0], copy.deepcopy(model)
    assert_matches_oracle(layer, X)
    layer.reset_state()
    assert_close(loaded(X), model(X), 0)


class Accumulator(kseq.Cell):
    def step(self, gate, state):
        return (state[0] + 0.01,)


class KerasAccumulator(keras.layers.Layer):
    state_size = 1

    def call(self, inputs, states):
        return states[0] + 0.01, [states[0] + 0.01]


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("cell", [lambda: Accumulator(1), KerasAccumulator])
def test_the_state_is_float32_under_mixed_precision(cell, policy, default_path):
    keras.config.set_dtype_policy(policy)
    x = keras.Input(batch_shape=(1, None, 1))
    model = keras.Model(x, kseq.RNN(cell(), return_state=True, stateful=True)(x))
    for _ in range(2):
        output, state = model.predict_on_batch(np.zeros((1, 2000, 1), "float32"))
    assert (output.dtype.name, state.dtype.name) == (policy.removeprefix("mixed_"), "float32")
    assert (float(output.item()), state.item()) == pytest.approx((40, 40), abs=2e-3)
