import keras
import numpy as np
import pytest
from support import CELLS, assert_close, mixed_mask, normal, random_state, randomize, ready

import kseq
from kseq.tracing import gradient_sizes

X, MASK = normal(5, 4, 3), mixed_mask(5, 4)


@pytest.fixture(autouse=True)
def plain():
    with kseq.use_path("plain"):
        yield


def test_the_values_obey_the_equations_of_the_lstm():
    layer = ready(kseq.LSTM(4))
    start = random_state(layer, 5)
    seen, weights = kseq.trace(layer, X, initial_state=start), layer.cell.get_gate_weights()
    assert (list(seen.gates), list(seen.states)) == (["u", "f", "o", "c"], ["hidden", "memory"])
    hidden, memory = (
        np.hstack([s[:, None], seen[name][:, :-1]]) for s, name in zip(start, seen.states, strict=True)
    )
    total = np.concatenate([hidden, X], -1) @ weights["W_f"].T + weights["b_f"]
    assert_close(seen["f"], 1 / (1 + np.exp(-total)))
    assert_close(seen["memory"], seen["u"] * seen["c"] + seen["f"] * memory)
    assert_close(seen["hidden"], seen["o"] * np.tanh(seen["memory"]))


@pytest.mark.parametrize("name", CELLS)
def test_any_cell_shows_all_its_gates_and_states(name):
    layer = kseq.RNN(CELLS[name](4), return_sequences=True, go_backwards=True)  # Not built yet.
    seen = kseq.trace(layer, np.where(MASK[..., None], X, np.nan), mask=MASK)
    assert set(seen) == {*layer.cell.gates, *layer.cell.state_names}
    assert_close(seen["hidden"], layer(X, mask=MASK))
    for gate, values in seen.gates.items():
        assert np.array_equal(values.any(-1), MASK[:, ::-1]) and np.array_equal(
            seen.masks[gate], MASK[:, ::-1]
        )


def test_a_model_is_traced_by_layer_with_its_mask():
    both = kseq.Bidirectional(kseq.GRU(2, return_sequences=True, name="gru"), name="both")
    stack = kseq.Stacked([kseq.SimpleRNN(4, name="top")], residual=True, name="stack")
    embedding, tokens = keras.layers.Embedding(5, 3, mask_zero=True), np.array([[1, 2, 3, 0]])
    model = randomize(keras.Sequential([keras.Input((None,), dtype="int32"), embedding, both, stack]))
    seen = kseq.trace(model, tokens)
    assert list(seen.states) == ["both/forward_gru/hidden", "both/backward_gru/hidden", "stack/top/hidden"]
    halves = np.concatenate(list(seen.states.values())[:2], axis=-1)
    assert_close(halves[:, :3], both(embedding(tokens))[:, :3])
    assert seen.masks["stack/top/a"].tolist() == [[True, True, True, False]]


def test_each_call_of_a_shared_layer_is_kept():
    x, layer = keras.Input((None, 3)), kseq.GRU(3, return_sequences=True, name="gru")
    model = keras.Model(x, layer(layer(x)))
    assert_close(kseq.trace(model, X).states, {"gru/hidden": layer(X), "gru#2/hidden": model(X)})


def test_a_stateful_layer_is_traced_from_its_state_and_keeps_it():
    layer = ready(kseq.GRU(4, stateful=True, return_sequences=True), batch=5)
    layer(X)
    assert_close(kseq.trace(layer, X)["hidden"], layer(X))


def test_a_keras_cell_shows_its_states():
    layer = ready(kseq.RNN(keras.layers.LSTMCell(4), return_state=True))
    seen = kseq.trace(layer, X)
    assert_close([seen["state_0"][:, -1], seen["state_1"][:, -1]], layer(X)[1:])


@pytest.mark.parametrize("backwards", [False, True])
def test_gradient_sizes_count_valid_steps_from_the_last(backwards):
    halve = keras.initializers.Identity(0.5)
    layer = kseq.SimpleRNN(4, None, recurrent_initializer=halve, go_backwards=backwards, name="rnn")
    assert_close(gradient_sizes(layer, X, mask=MASK), {"rnn": 0.5 ** np.arange(4)})


@pytest.mark.parametrize("layer", [keras.layers.LSTM(2), kseq.LSTMCell(2), "lstm"])
def test_what_cannot_be_traced_is_named(layer):
    with pytest.raises(ValueError, match="from_keras"):
        kseq.trace(layer, X)
