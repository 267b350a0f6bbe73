import itertools

import keras
import numpy as np
import pytest
from keras import ops
from support import (
    assert_close,
    assert_matches_oracle,
    differentiator,
    mixed_mask,
    normal,
    random_state,
    randomize,
    ready,
)

import kseq

TOKENS = np.array([[3, 1, 4, 2], [5, 2, 6, 5]])


@pytest.mark.parametrize(
    ("sequences", "backwards", "zero", "unroll"), list(itertools.product([False, True], repeat=4))
)
def test_masking_rules_hold_under_every_option(sequences, backwards, zero, unroll):
    layer = ready(kseq.RNN(kseq.LSTMCell(2), sequences, True, backwards, False, unroll, zero))
    for state in None, random_state(layer, 5):
        assert_matches_oracle(
            layer, normal(5, 4, 3), mixed_mask(5, 4), state, run=differentiator(layer, "eager")
        )


def test_a_row_of_padding_outputs_zeros_and_keeps_its_state(default_path):
    layer, state = ready(kseq.GRU(4, return_state=True)), normal(2, 4)
    output, final = layer(np.full((2, 3, 3), np.inf), initial_state=state, mask=np.zeros((2, 3), bool))
    assert_close([output, final], [np.zeros((2, 4)), state], 0)


@pytest.mark.parametrize(
    "first",
    [
        lambda: kseq.LSTM(4, return_sequences=True),
        lambda: kseq.GRU(4, return_sequences=True, go_backwards=True),
        lambda: kseq.Bidirectional(kseq.GRU(2, return_sequences=True)),
        lambda: kseq.Stacked([kseq.GRU(3, go_backwards=True), kseq.GRU(3, return_sequences=True)], True),
        lambda: kseq.RNN(keras.layers.GRUCell(4), return_sequences=True),
    ],
)
@pytest.mark.parametrize(
    "second", [lambda: kseq.LSTM(4, zero_output_for_mask=True), keras.layers.GlobalAveragePooling1D]
)
def test_the_mask_reaches_the_next_layer(first, second):
    embedding = keras.layers.Embedding(7, 3, mask_zero=True)
    model = randomize(keras.Sequential([keras.Input((None,), dtype="int32"), embedding, first(), second()]))
    for padding in (0, 3), (2, 1):
        assert_close(model(np.pad(TOKENS, ((0, 0), padding))), model(TOKENS))


def test_the_mask_passes_beside_an_initial_state_and_on_the_sequence_alone():
    tokens, start = keras.Input((None,), dtype="int32"), keras.Input((4,))
    embedded = keras.layers.Embedding(7, 3, mask_zero=True)(tokens)
    sequence, state = kseq.GRU(4, return_sequences=True, return_state=True)(embedded, initial_state=start)
    assert getattr(state, "_keras_mask", None) is None
    model = randomize(keras.Model([tokens, start], kseq.GRU(4)(sequence, initial_state=state)))
    padded = np.pad(TOKENS, ((0, 0), (1, 2)))
    assert_close(model.predict_on_batch([padded, normal(2, 4)]), model([TOKENS, normal(2, 4)]))


def test_the_loss_leaves_out_masked_steps():
    embedding = keras.layers.Embedding(7, 3, mask_zero=True)
    model = keras.Sequential([embedding, kseq.GRU(2, return_sequences=True), keras.layers.Dense(1)])
    model.compile(loss="mse", run_eagerly=True)
    padded = np.pad(TOKENS, ((0, 0), (0, 3)))
    losses = [
        model.evaluate(tokens, 1.0 * (tokens == 0)[..., None], verbose=0) for tokens in (padded, TOKENS)
    ]
    assert losses[0] == pytest.approx(losses[1])


def test_compute_mask_has_the_structure_of_the_outputs():
    mask = ops.array(mixed_mask(5, 4))
    assert kseq.GRU(2).compute_mask(None, mask) is None
    assert kseq.GRU(2, return_sequences=True).compute_mask(None, mask) is mask
    first, *states = kseq.LSTM(2, return_sequences=True, return_state=True, go_backwards=True).compute_mask(
        None, mask
    )
    assert np.array_equal(first, mixed_mask(5, 4)[:, ::-1]) and states == [None, None]


@pytest.mark.parametrize("form", [lambda m: m.astype("int32"), lambda m: m[..., None].astype("float32")])
def test_a_mask_may_be_numbers_and_have_a_last_axis(form):
    layer, x, mask = ready(kseq.GRU(2, return_sequences=True)), normal(5, 4, 3), mixed_mask(5, 4)
    assert_close(layer(x, mask=form(mask)), layer(x, mask=mask), 0)
