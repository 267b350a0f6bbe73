"""A `Stream` of each kind of network gives what the model gives for the whole sequence, on either backend."""

from fractions import Fraction

import keras
import numpy as np
import pytest
from keras import layers, ops
from streamed_networks import (
    SEQUENCES,
    SUMMARIES,
    Op,
    assert_streams,
    assert_sums_up,
    attended,
    chain,
    frames_for,
    gru,
    inputs_for,
    running_norm,
    same,
)
from support import assert_close, normal, randomize

import kseq


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_comes_with_the_least_delay(name):
    make, block, rate, delay = SEQUENCES[name]
    stream = kseq.Stream(model := make())
    assert (stream.block, stream.rate, stream.delay) == (block, Fraction(rate), delay)
    assert_streams(
        stream, model, inputs_for(model, frames_for(model, stream)), [1, block - 1 or 1, 5 * block]
    )


@pytest.mark.parametrize("name", SUMMARIES)
def test_an_output_with_no_time_axis_describes_the_blocks_so_far(name):
    make, block, shortest = SUMMARIES[name]
    stream = kseq.Stream(model := make())
    assert (stream.block, stream.rate, stream.delay) == (block, Fraction(1, block), 0)
    assert_sums_up(stream, model, inputs_for(model, frames_for(model, stream)), [1, 5 * block], shortest)


@pytest.mark.parametrize("kind", [kseq.GRU, layers.GRU])
def test_a_wide_layer_streams_though_its_zero_state_is_no_constant(kind):
    """From 1000 values on, `tf.zeros` fills a tensor at run time."""
    model = chain((None, 3), kind(384, return_sequences=True))
    assert_streams(kseq.Stream(model), model, normal(2, 6, 3), [1, 3])


def test_the_decision_is_the_same_whatever_the_weights():
    model = chain((None, 3), layers.Conv1D(4, 3, 2, "same"), same(dilation_rate=400), gru())
    weights = model.get_weights()
    model.set_weights([0 * weight for weight in weights])
    stream = kseq.Stream(model)
    assert (stream.block, stream.delay) == (2, 401)
    model.set_weights(weights)
    assert_streams(stream, model, normal(1, 1700, 3), [850])


@pytest.mark.parametrize("stride", [441, 11])
def test_a_stride_may_be_any_number(stride):
    model = chain((None, 1), layers.Conv1D(2, 500, stride, "same"), layers.Reshape((-1, 14)))
    stream = kseq.Stream(model)
    assert stream.block == 7 * stride
    assert_streams(stream, model, normal(1, frames_for(model, stream, 3), 1), [7 * stride + 1])


def test_outputs_of_one_rate_come_in_step_and_others_have_their_own():
    x = keras.Input((None, 3))
    outputs = {
        "now": gru()(x),
        "late": same(size=5)(x),
        "slow": layers.MaxPooling1D(3)(x),
        "last": kseq.GRU(2)(x),
    }
    model, frames = randomize(keras.Model(x, outputs)), normal(2, 12, 3)
    stream, whole = kseq.Stream(model), model(frames)
    assert stream.rate == {"late": 1, "now": 1, "slow": Fraction(1, 3)}
    assert stream.delay == {"late": 2, "now": 2, "slow": 0}
    pieces = [stream(chunk) for chunk in np.split(frames, [1, 7], 1)]
    for name, count in ("now", 10), ("late", 10), ("slow", 4):
        assert_close(np.concatenate([piece[name] for piece in pieces], 1), whole[name][:, :count])
    assert_close(pieces[-1]["last"], whole["last"])


def test_a_stream_resumes_in_the_middle_of_a_block_and_of_its_warm_up():
    model, x = chain((None, 3), layers.Conv1D(4, 9, 4), gru()), normal(2, 24, 3)
    first, second, given = kseq.Stream(model), kseq.Stream(model), x[:, :6].copy()
    assert first(given).shape == (2, 0, 4)
    given[:] = 0  # The caller may reuse its buffer.
    second.state = first.state
    assert_close(second(x[:, 6:]), model(x))
    with pytest.raises(ValueError, match="lacks 'frames_taken'"):
        first.state = {name: value for name, value in first.state.items() if name != "frames_taken"}
    with pytest.raises(ValueError, match=r"batch of 2.*reset"):
        first(x[:1])
    assert_close(first(x[:, 6:]), model(x))


def test_frames_from_before_the_start_may_be_no_numbers():
    logarithm = Op(lambda x: ops.log(x[:, :-2] * x[:, :-2]))
    model = chain((None, 3), logarithm, gru(trainable_state=True), same(), Op(lambda x: ops.cumsum(x, 1)))
    for sizes in [1], [5]:
        assert_streams(kseq.Stream(model), model, normal(2, 10, 3), sizes)


def test_a_model_that_is_written_for_one_length_keeps_its_constants():
    lags = np.subtract.outer(np.arange(12), np.arange(12))
    x, condition = keras.Input((12, 4)), keras.Input((12,))
    y = layers.concatenate([ops.reshape(x, (-1, 12, 2, 2))[..., 0], layers.RepeatVector(12)(condition)])
    y = attended(Op(running_norm)(y), ops.convert_to_tensor((lags >= 0) & (lags < 3))[None])
    model, inputs = randomize(keras.Model([x, condition], gru(12)(y))), [normal(2, 12, 4), normal(2, 12)]
    stream = kseq.Stream(model)
    streamed = [stream(chunk, inputs[1]) for chunk in np.split(inputs[0], [1, 7], 1)]
    assert_close(np.concatenate(streamed, 1), model(inputs))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.front, self.rnn = layers.Conv1D(4, 40, 20, "same"), gru()
        self.pool = layers.AveragePooling1D(16, 1)

    def call(self, sound):
        frames = self.front(self.pool(sound[..., None]))
        batch, steps, width = ops.shape(frames)
        time_first = ops.reshape(ops.transpose(frames, (1, 0, 2)), (steps * batch, width))
        return self.rnn(ops.transpose(ops.reshape(ops.tanh(time_first), (steps, batch, width)), (1, 0, 2)))


def test_a_subclassed_model_streams():
    model, x = Subclassed(), normal(3, 200)
    assert_streams(kseq.Stream(model, example_inputs=x[:, :111]), model, x, [30, 70])


def test_a_frame_may_have_an_axis_of_free_size():
    words = [gru(), Op(lambda x: ops.mean(x[:, :, 1:-1], 2))]
    stream = kseq.Stream(model := chain((None, None, 3), *words, same()))
    for letters in 3, 7:
        assert_streams(stream, model, normal(2, 6, letters, 3), [1, 3])


def test_operations_within_a_frame_stream():
    def within(x):
        x = ops.fori_loop(0, 3, lambda _, value: ops.tanh(value), ops.slice_update(x, (0, 0, 0), x[..., 2:]))
        bins = ops.digitize(x, np.float32([0, 0.3])) + ops.argmax(x, -1)[..., None]
        x = ops.log2(2 + x) + ops.sinc(x) + ops.softsign(x) + ops.squareplus(x)
        return ops.cast(bins, "float32") + ops.cross(x, x * x)

    model = chain((None, 3), same(), layers.Dense(3), Op(within))
    assert_streams(kseq.Stream(model), model, normal(2, 9, 3), [1, 4])


def test_whole_numbers_stay_exact_in_a_state():
    model = chain((None,), Op(lambda x: ops.pad(x, ((0, 0), (1, 0)))[:, :-1]), dtype="int32")
    stream, x = kseq.Stream(model), np.int32([[2**31 - 1, -(2**24) - 1, 7]])
    assert np.concatenate([stream(frame) for frame in np.split(x, 3, 1)], 1).tolist() == [[0, *x[0, :2]]]


def test_a_convolution_streams_in_mixed_precision():
    model = chain((None, 3), layers.Conv1D(4, 3, 2, dtype="mixed_bfloat16"))
    assert_streams(kseq.Stream(model), model, normal(2, 12, 3), [5], tolerance=0.02)


def test_an_inverse_transform_of_a_fixed_length_streams():
    model = chain((48,), lambda x: ops.istft(ops.stft(x, 8, 4, 8), 8, 4, 8, length=48))
    assert_streams(kseq.Stream(model), model, normal(2, 48), [7])


@pytest.mark.filterwarnings("ignore:.*mask")
def test_masked_frames_stay_out_of_attention():
    def zeroed(pair):
        return pair[0] * ops.cast(ops.any(pair[1] != 0, 2, keepdims=True), "float32")

    x = keras.Input((None, 3))
    y = attended(layers.Masking()(x), causal=True, sliding_window=3)
    model, frames = randomize(keras.Model(x, [gru()(y), same()(Op(zeroed)([y, x]))])), normal(2, 12, 3)
    frames[0, :4] = frames[1, 5:9] = 0
    stream = kseq.Stream(model)
    for index, whole in enumerate(model(frames)):
        stream.reset()
        assert_close(np.concatenate([stream(c)[index] for c in np.split(frames, 4, 1)], 1), whole[:, :11])
    with pytest.raises(ValueError, match=r"masked frame the mean of all.*'culprit'.*by their mask"):
        kseq.Stream(keras.Model(x, same(name="culprit")(y)))


@pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="JAX compiles every call, and checks no id."
)
def test_a_frame_streams_where_xla_would_fail_or_keep_silent():
    import tensorflow as tf

    model = chain((None, 2, 2, 1), layers.TimeDistributed(layers.Resizing(3, 3, "bicubic")))
    assert_streams(kseq.Stream(model), model, normal(1, 2, 2, 2, 1), [1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
        kseq.Stream(chain((None,), layers.Embedding(4, 3), gru(), dtype="int32"))(np.int32([[4]]))
