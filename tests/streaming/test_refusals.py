"""What cannot stream is refused, naming the layer, the operation and the reason."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from streamed_networks import Op, band, chain, gru

import kseq


def culprit(function):
    return Op(function, name="culprit")


def attention(**options):
    layer = layers.MultiHeadAttention(1, 2, name="culprit")
    return lambda x: layer(x, x, **options)


def before_only(x):
    scores = ops.where(band(x, 3, -1), ops.matmul(x, ops.transpose(x, (0, 2, 1))), -1e9)
    return ops.matmul(ops.softmax(scores), x)


def by_length(x):
    return x if (x.shape[1] or 0) < 5000 else -x


REFUSED = {
    "keras both ways": (lambda: layers.Bidirectional(layers.GRU(2), name="culprit"), "backwards"),
    "both ways": (lambda: kseq.Bidirectional(kseq.GRU(2), name="culprit"), "backwards"),
    "backwards": (lambda: kseq.GRU(2, go_backwards=True, name="culprit"), "backwards"),
    "flipped": (lambda: culprit(lambda x: ops.flip(x, 1)), "`(ReverseV2|rev)` reads the sequence backwards"),
    "centred": (lambda: culprit(lambda x: x - ops.mean(x, 1, keepdims=True)), "whole sequence.*each frame"),
    "groups": (lambda: layers.GroupNormalization(1, name="culprit"), "whole sequence"),
    "a softmax": (lambda: layers.Softmax(1, name="culprit"), "needs the future"),
    "rolled": (lambda: culprit(lambda x: ops.concatenate([x[:, -1:], x[:, :-1]], 1)), "comes later"),
    "twice": (lambda: culprit(lambda x: ops.concatenate([x, x], 1)), "one sequence after another"),
    "half": (lambda: culprit(lambda x: x[:, : ops.shape(x)[1] // 2]), "depends on the length"),
    "the first thousand": (lambda: culprit(lambda x: x[:, :1000]), "length"),
    "by its length": (lambda: culprit(lambda x: x / ops.cast(ops.shape(x)[1], "float32")), "length|whole"),
    "a far branch": (lambda: culprit(by_length), "changes with the length"),
    "a running product": (lambda: culprit(lambda x: ops.cumprod(x, 1)), "`[Cc]umprod` works along time"),
    "all attention": (attention, "all later frames"),
    "causal attention": (lambda: attention(use_causal_mask=True), "all earlier frames.*sliding_window"),
    "no key": (lambda: culprit(before_only), "first frames no key"),
    "the first frame": (lambda: culprit(lambda x: x[:, 0]), "first frames alone"),
    "noise": (
        lambda: lambda x: layers.Dropout(1e-6, name="culprit")(x, training=True),
        "random at inference",
    ),
    "an unknown operation": (
        lambda: culprit(lambda x: ops.real(ops.eig(x[..., None] * x[:, :, None])[0])),
        "not know",
    ),
    "time last": (lambda: layers.Permute((2, 1), name="culprit"), "time is not axis 1"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_layer_is_refused_for_its_own_reason(name):
    make, reason = REFUSED[name]
    with pytest.raises(ValueError, match=f"layer 'culprit.*({reason})"):
        kseq.Stream(chain((None, 3), gru(3), make()))


def test_a_window_that_is_read_as_one_is_refused():
    with pytest.raises(ValueError, match=r"'dense'.*mixes all frames.*'flat' \(Flatten\) laid the frames"):
        kseq.Stream(chain((8, 3), layers.Flatten(name="flat"), layers.Dense(2, name="dense")))
    table = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
    with pytest.raises(ValueError, match=r"'culprit'.*a value of its own for each position"):
        kseq.Stream(chain((8, 3), culprit(lambda x: x + table)))
    with pytest.raises(ValueError, match=r"'culprit'.*49 frames.*multiple of 2"):
        kseq.Stream(chain((49, 3), layers.Conv1D(2, 3, 2), kseq.GRU(2, name="culprit")))
    with pytest.raises(ValueError, match="'culprit'"):
        kseq.Stream(chain((6, 3), culprit(lambda x: ops.stack([x[:, t] * t for t in range(6)], 1))))


def test_decibels_below_the_loudest_frame_are_refused_with_their_remedy():
    mel = layers.MelSpectrogram(32, 16, num_mel_bins=4, name="mel")
    with pytest.raises(ValueError, match=r"'mel'.*whole sequence.*power_to_db=False"):
        kseq.Stream(chain((None,), mel, layers.Permute((2, 1))))


def test_a_state_that_the_whole_sequence_gives_is_refused():
    x = keras.Input((None, 3))
    model = keras.Model(x, gru(name="second")(x, initial_state=kseq.GRU(4, name="first")(x)))
    with pytest.raises(ValueError, match=r"'first'.*whole sequence.*'second'"):
        kseq.Stream(model)


def test_a_condition_is_not_taken_for_the_sequence():
    x, condition = keras.Input((8, 3)), keras.Input((4,))
    summary = kseq.Bidirectional(kseq.GRU(2), name="culprit")(x)
    with pytest.raises(ValueError, match=r"'culprit'.*backwards"):
        kseq.Stream(keras.Model([x, condition], layers.concatenate([summary, condition])))
