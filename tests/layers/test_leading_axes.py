"""Sequences of shape (batch, ..., time, features), against a loop over the axes between batch and time."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from matplotlib import pyplot
from support import assert_close, differentiator, mixed_mask, normal, randomize

import kseq
from kseq import export, plot

X, MASK = normal(2, 3, 4, 3), mixed_mask(6, 4).reshape(2, 3, 4)  # One sequence is padding alone.
LETTERS = (np.random.default_rng(0).integers(1, 9, MASK.shape) * MASK).astype("int32")


def looped(layer, x, **tensors):
    """One ordinary call for each index of axis 1."""
    calls = [
        layer(x[:, index], **keras.tree.map_structure(lambda value, i=index: value[:, i], tensors))
        for index in range(x.shape[1])
    ]
    return keras.tree.map_structure(
        lambda *each: np.stack([ops.convert_to_numpy(x) for x in each], 1), *calls
    )


def built(layer, shape=X.shape, **shapes):
    layer.build(shape, **shapes)
    return randomize(layer)


def tagger(words=None, letters=None):
    """A character BiLSTM that feeds a GRU over words."""
    stack = [
        keras.Input((words, letters), dtype="int32"),
        layers.Embedding(9, 3, mask_zero=True),
        kseq.Bidirectional(kseq.LSTM(2), name="letters"),
        kseq.GRU(2, return_sequences=True, name="words"),
    ]
    return randomize(keras.Sequential(stack))


def tagged(model, ids):
    embedding, letters, words = model.layers
    vectors = looped(letters, embedding.get_weights()[0][ids], mask=ids > 0)
    return words(vectors, mask=(ids > 0).any(2))


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda **options: kseq.SimpleRNN(2, unroll=True, **options),
        lambda **options: kseq.SimplifiedGRU(2, zero_output_for_mask=True, **options),
        lambda **options: kseq.GRU(2, go_backwards=True, **options),
        lambda **options: kseq.RNN([layers.GRUCell(2), kseq.LSTMCell(2)], **options),
        lambda **options: kseq.Bidirectional(kseq.LSTM(2, **options), None),
        lambda **options: kseq.Stacked([kseq.GRU(3, go_backwards=True), kseq.LSTM(3)], True, **options),
    ],
)
def test_outputs_states_and_shapes_are_a_loop_s(make, sequences):
    layer = built(make(return_sequences=sequences, return_state=True))
    state = keras.tree.map_structure(lambda spec: normal(2, 3, spec.shape[1]), layer.state_specs(None))
    expected = looped(layer, X, mask=MASK, initial_state=state)
    assert_close(layer(np.where(MASK[..., None], X, np.nan), mask=MASK, initial_state=state), expected)
    shapes = [(None, *value.shape[1:]) for value in keras.tree.flatten(expected)]
    assert [y.shape for y in keras.tree.flatten(layer(keras.Input(X.shape[1:])))] == shapes
    found = []
    keras.tree.map_shape_structure(found.append, layer.compute_output_shape((None, *X.shape[1:])))
    assert found == shapes


def test_two_more_axes_against_numpy():
    x = normal(2, 3, 2, 4, 3)
    layer = built(kseq.SimpleRNN(2), x.shape)
    kernel, recurrent, bias = kseq.to_keras(built(kseq.SimpleRNN(2), (2, 4, 3))).get_weights()
    hidden = np.zeros((2, 3, 2, 2))
    for step in range(4):
        hidden = np.tanh(x[..., step, :] @ kernel + hidden @ recurrent + bias)
    assert_close(layer(x), hidden)


def test_a_learned_state_starts_every_sequence():
    layer = built(kseq.LSTM(2, trainable_state=True))
    assert_close(layer(X, mask=MASK), looped(layer, X, mask=MASK))


def test_gradients_are_a_loop_s_on_the_default_path(default_path):
    layer, weights = built(kseq.GRU(2)), normal(2, 3, 2)
    _, gradients = differentiator(layer)([weights], X, MASK)
    with kseq.use_path("plain"):
        run = differentiator(layer)
        each = [run([weights[:, i]], X[:, i], MASK[:, i])[1] for i in range(3)]
    for found, *parts in zip(gradients, *each, strict=True):
        assert_close(found, np.stack(parts, 1) if found.shape == X.shape else np.sum(parts, 0))


@pytest.mark.parametrize("steps", [4, 1])  # A mask of one step looks like one with a spare last axis.
def test_the_mask_that_comes_out(steps):
    x, mask = X[:, :, :steps], ops.array(MASK[:, :, :steps])
    for given in mask, ops.cast(mask, "float32")[..., None]:
        assert_close(kseq.GRU(2).compute_mask(x, given), np.any(mask, 2))
        backwards = kseq.GRU(2, return_sequences=True, go_backwards=True)
        assert_close(backwards.compute_mask(x, given), np.flip(mask, 2))
    both = kseq.Bidirectional(kseq.GRU(2, return_state=True), None).compute_mask(x, mask)
    assert_close(both[:2], [np.any(mask, 2)] * 2)
    assert both[2:] == (None, None)


def test_a_model_of_free_sizes_masks_empty_words_trains_and_is_saved(tmp_path):
    model = tagger()
    assert model.output_shape == (None, None, 2)
    model.compile("sgd", "mse")
    before = model.layers[1].get_weights()
    model.fit(LETTERS, normal(2, 3, 2), verbose=0)
    assert not any(map(np.array_equal, before, model.layers[1].get_weights()))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    for ids in LETTERS, LETTERS[:1, :2, :1]:
        assert_close(loaded(ids), tagged(model, ids))


def test_a_layer_of_one_s_own_around_it_finds_its_shape_by_tracing():
    class Around(layers.Layer):
        def build(self, shape):
            self.inner = built(kseq.Bidirectional(kseq.GRU(2, return_sequences=True)), shape)

        def call(self, x):
            return self.inner(x)

    for shape in (None, None, 3), (5, None, 3), (None, 4, 3):
        assert Around()(keras.Input(shape)).shape == (None, *shape[:2], 4)


@pytest.mark.parametrize("shape", [(0, 3, 4, 3), (2, 0, 4, 3), (2, 3, 0, 3)])
def test_an_empty_axis(shape):
    assert_close(built(kseq.GRU(2))(np.zeros(shape, "float32")), np.zeros((*shape[:2], 2)))


@keras.saving.register_keras_serializable("tests")
class AddsRows(kseq.Cell):
    def step(self, gate, state):
        return (state[0] + gate.x + ops.sum(gate.constants[0], axis=1),)


def test_each_sequence_has_its_own_constants(tmp_path):
    x, constant = keras.Input((None, None, 3)), keras.Input((None, None, 3))
    layer = kseq.Stacked([kseq.Bidirectional(kseq.RNN(AddsRows(3)), "ave")])
    keras.Model([x, constant], layer(x, constants=constant)).save(tmp_path / "model.keras")
    rows = normal(2, 3, 5, 3)
    assert_close(keras.models.load_model(tmp_path / "model.keras")([X, rows]), X.sum(2) + 4 * rows.sum(2))


def test_each_sequence_has_its_own_dropout():
    layer, same = built(kseq.GRU(8, dropout=0.5, recurrent_dropout=0.5)), X[:, [0, 0]]
    assert not np.allclose(*np.moveaxis(layer(same, training=True), 1, 0))
    assert_close(*np.moveaxis(layer(same), 1, 0))


def test_the_activity_loss_of_a_part_is_divided_by_the_batch_alone():
    layer = built(kseq.Bidirectional(kseq.GRU(2, activity_regularizer=keras.regularizers.L2(1.0))))
    output = layer(X)
    assert_close(sum(layer.losses), np.square(output).sum() / 2)


class Sum(layers.Layer):
    """Takes frames of two axes."""

    state_size = 3

    def call(self, x, states):
        state = states[0] + ops.sum(x, axis=1)
        return state, [state]


def test_a_keras_cell_of_one_s_own_keeps_time_on_axis_one():
    assert_close(kseq.Bidirectional(kseq.RNN(Sum()), "ave")(X), X.sum((1, 2)))
    stack = built(kseq.Stacked([kseq.RNN(Sum()), kseq.GRU(2)]))
    assert_close(stack(X), stack.layers[1](X.sum(2).cumsum(1)))


def test_a_trace_has_the_leading_axes():
    layer = built(kseq.Bidirectional(kseq.GRU(2, go_backwards=True)))
    trace, word = kseq.trace(layer, X, mask=MASK), kseq.trace(layer, X[:, 1], mask=MASK[:, 1])
    assert list(trace) == list(word)
    for name, values in word.items():
        assert_close(trace[name][:, 1], values)
        assert_close(trace.masks[name], MASK[..., ::-1])


def test_a_plot_shows_one_sequence():
    trace = kseq.trace(built(kseq.GRU(2)), X)
    figure = plot.gates(trace, (1, 2), ["hidden"])
    assert_close(figure.axes[0].images[0].get_array().data, trace["hidden"][1, 2].T)
    pyplot.close(figure)


def test_a_stream_carries_nothing_for_a_layer_within_each_frame():
    model = tagger()
    stream = kseq.Stream(model)
    chunks = [stream(chunk) for chunk in np.split(LETTERS, [1], axis=1)]
    assert_close(np.concatenate(chunks, 1), tagged(model, LETTERS))
    assert list(stream.state) == ["words_hidden"]


def test_a_stream_whose_time_is_moved_to_the_layer_s_is_never_wrong():
    along = [layers.Permute((2, 1, 3)), kseq.GRU(2, return_sequences=True), layers.Permute((2, 1, 3))]
    model = randomize(keras.Sequential([keras.Input((None, 4, 3)), *along]))
    try:
        stream = kseq.Stream(model)
    except ValueError as refusal:
        assert "cannot stream" in str(refusal)
    else:
        assert_close(np.concatenate([stream(x) for x in np.split(X, 3, axis=1)], 1), model(X))


@pytest.mark.parametrize(("ending", "streaming"), [("tflite", True), ("onnx", False)])
def test_a_file(ending, streaming, tmp_path):
    model, path = tagger(), tmp_path / f"model.{ending}"
    getattr(export, f"to_{ending}")(model, path, streaming=streaming)
    run = export.load(path)
    chunks = [run(chunk) for chunk in np.split(LETTERS, [1] if streaming else [], axis=1)]
    assert_close(np.concatenate(chunks, 1), tagged(model, LETTERS))


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: kseq.GRU(2, stateful=True)(X), r"stateful.*\(2, 3, 4, 3\)"),
        (lambda: built(kseq.Stacked([kseq.GRU(2, stateful=True)]), (6, 4, 3))(X), "stateful.*rank 3"),
        (lambda: kseq.GRU(2)(X, mask=MASK[:, 0]), r"`mask`.*\(2, 3, 4\).*\(2, 4\)"),
        (lambda: kseq.GRU(2)(X, initial_state=normal(2, 2)), r"`initial_state`.*\(2, 3, 2\).*\(2, 2\)"),
        (lambda: kseq.RNN(AddsRows(3))(X, constants=normal(2, 5, 3)), r"`constants`.*\(2, 3\).*\(2, 5, 3\)"),
        (lambda: kseq.GRU(2)([X, normal(2, 3, 2)]), "initial_state="),
        (lambda: kseq.GRU(2)(X[0, 0]), "rank 3 or more"),
        (lambda: kseq.to_keras(built(kseq.RNN(kseq.GRUCell(2)))), "TimeDistributed"),
        (lambda: kseq.to_keras(tagger()), "'letters'.*TimeDistributed"),
        (lambda: plot.gates(kseq.trace(kseq.GRU(2), X)), r"`row`.*\(2, 3\)"),
    ],
)
def test_an_error_names_its_cause(action, cause):
    with pytest.raises(ValueError, match=cause):
        action()
