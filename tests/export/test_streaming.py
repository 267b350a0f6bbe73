"""Chunks fed in turn, to a file or to a `Stream`, give what the whole sequence gives."""

import keras
import numpy as np
import pytest
from export_support import both_formats, expected, exported, in_chunks, raw, sequential, tokens
from keras import layers
from support import assert_close, normal, randomize

import kseq


@pytest.fixture(params=["stream", "tflite", "onnx"])
def streamed(request, tmp_path):
    if request.param == "stream":
        return kseq.Stream
    return lambda model: exported(model, tmp_path / f"m.{request.param}", streaming=True)[1]


@both_formats
@pytest.mark.parametrize("library", [kseq, layers], ids=["kseq", "keras"])
def test_a_stateful_model_carries_its_state_and_resets(ending, library, tmp_path):
    model = sequential((2, 3), library.LSTM(4, stateful=True, return_sequences=True), batch_size=2)
    x = normal(2, 6, 3)
    kseq.reset_states(model)
    whole = in_chunks(lambda chunk: expected(model, chunk), x, [2, 2, 2])
    carried = [np.array(state) for state in model.layers[0].states]
    _, run = exported(model, tmp_path / f"m.{ending}")
    assert_close(model.layers[0].states, carried, 0)
    assert_close(in_chunks(run, x, [2, 2, 2]), whole)
    run.reset()
    assert_close(run(x), whole)
    run.reset()
    assert_close(run(x[:1]), whole[:1])  # The batch of training is not the file's.


@both_formats
def test_the_state_is_named_batch_first_and_starts_at_zero(ending, tmp_path):
    model = sequential((None, 3), layers.LSTM(4, name="encoder"))
    report, _ = exported(model, tmp_path / f"m.{ending}", streaming=True)
    names = ["encoder_hidden", "encoder_memory"]
    assert list(report.signature.inputs) == ["x", *(f"state_in_{name}" for name in names)]
    assert list(report.signature.outputs) == ["output_0", *(f"state_out_{name}" for name in names)]
    run, x = raw(report.path), normal(3, 14, 3)
    state = {f"state_in_{name}": np.zeros((3, 4), "float32") for name in names}
    for chunk in np.split(x, [1, 12, 13], axis=1):
        outputs = run({"x": chunk, **state})
        state = {f"state_in_{name}": outputs[f"state_out_{name}"] for name in names}
    assert_close(outputs["output_0"], expected(model, x))


def test_causal_convolutions_stream(streamed):
    model = sequential(
        (20, 4),
        layers.ZeroPadding1D((2, 0)),
        layers.DepthwiseConv1D(3),
        layers.Conv1D(4, 3, padding="causal", dilation_rate=2, groups=2, activation="relu"),
        layers.GRU(4, return_sequences=True),
    )
    x = normal(2, 20, 4)
    assert_close(in_chunks(streamed(model), x, [1, 1, 2, 15, 1]), expected(model, x))


def test_masks_learned_states_and_residuals_stream(streamed):
    stack = [
        kseq.GRU(4, trainable_state=True),
        kseq.RNN(layers.GRUCell(4)),
        kseq.LSTM(4, return_sequences=True),
    ]
    model = sequential((None,), layers.Embedding(9, 4, mask_zero=True), kseq.Stacked(stack, residual=True))
    assert_close(in_chunks(streamed(model), tokens(7, 16), [1, 2, 1, 11, 1]), expected(model, tokens(7, 16)))


def test_a_condition_and_a_shared_layer_stream(streamed):
    x, condition = keras.Input((6, 4), name="x"), keras.Input((4,), name="condition")
    shared = layers.GRU(4, return_sequences=True)
    model = randomize(keras.Model([x, condition], shared(shared(x, initial_state=condition))))
    run, x, condition = streamed(model), normal(2, 6, 4), normal(2, 4)
    assert_close(
        in_chunks(lambda chunk: run(chunk, condition), x, [1, 3, 2]), expected(model, [x, condition])
    )


def test_a_recurrent_layer_within_each_frame_carries_nothing():
    model = sequential((None, 5, 3), layers.TimeDistributed(layers.GRU(4)), kseq.GRU(2, name="outer"))
    stream, x = kseq.Stream(model), normal(2, 4, 5, 3)
    assert_close(in_chunks(stream, x, [1, 3], sequence=False), expected(model, x))
    assert list(stream.state) == ["outer_hidden"]


def test_a_stream_refuses_another_batch_until_reset_and_can_be_resumed(streamed):
    model = sequential((None, 3), kseq.GRU(4))
    run, x = streamed(model), normal(2, 6, 3)
    run(x[:, :3])
    saved = run.state
    with pytest.raises(ValueError, match=r"batch of 2.*reset"):
        run(x[:1])
    with pytest.raises(ValueError, match="empty"):
        run(x[:, :0])
    run.reset()
    assert_close(run(x[:1]), expected(model, x[:1]))
    run.state = saved
    assert_close(run(x[:, 3:]), expected(model, x))


def test_streams_share_a_model_and_see_its_new_weights():
    model = sequential((None, 3), layers.LSTM(4))
    first, second, x = kseq.Stream(model), kseq.Stream(model), normal(2, 4, 3)
    first(x)
    assert_close(second(x), expected(model, x))
    randomize(model, seed=1)
    second.reset()
    assert_close(second(x), expected(model, x))


def test_a_stream_takes_a_layer_that_is_not_yet_built():
    layer, x = kseq.GRU(4, return_sequences=True), normal(2, 5, 3)
    assert_close(in_chunks(kseq.Stream(layer), x, [2, 3]), expected(layer, x))
