"""A source of frames: its Keras mask, and clips of different lengths."""

import keras
import numpy as np
import pytest
from support import normal
from tiny_models import TARGET, translator

import kseq

CLIPS = [normal(length, 3, seed=length) for length in (5, 2, 3)]
PLACES = [[0, 1, 2, 3, 4], [4, 5], [0, 2, 3]]  # Padded on the right, on the left, and with a hole


def test_frames_behind_a_front_end_follow_their_mask():
    frames = np.zeros((3, 6, 3), "float32")
    for row, places, clip in zip(frames, PLACES, CLIPS, strict=True):
        row[places] = clip
    dense, model = keras.layers.Dense(3, bias_initializer="ones"), translator(source=None, feature_dim=3)
    alone, masked = [dense(clip) for clip in CLIPS], dense(keras.layers.Masking()(frames))
    np.testing.assert_allclose(
        model.log_probability(masked, TARGET), model.log_probability(alone, TARGET), 1e-5
    )
    tokens, scores, weights = model.generate(masked, 4, return_scores=True, return_attention=True)
    wanted = model.generate(alone, 4, return_scores=True)
    np.testing.assert_array_equal(tokens, wanted[0])
    np.testing.assert_allclose(scores, wanted[1], 1e-5)
    assert [np.flatnonzero(row[0]).tolist() for row in weights] == PLACES

    x, y = keras.Input((None, 3)), keras.Input((None,), dtype="int32")
    front = dense(keras.layers.Masking()(x))
    outputs = model((front, y)), model({"source": front, "target": y}), model.generator(4)(front)
    *probabilities, generated = keras.Model((x, y), outputs).predict((frames, TARGET), verbose=0)
    np.testing.assert_allclose(probabilities[0], probabilities[1], atol=1e-6)
    np.testing.assert_array_equal(generated, tokens)
    chosen = np.take_along_axis(probabilities[0], TARGET[..., None], 2)[..., 0]
    np.testing.assert_allclose(
        np.log(chosen + (TARGET == 0)).sum(1), model.log_probability(alone, TARGET), 1e-5
    )


def test_a_silent_frame_that_the_mask_keeps_is_read():
    model, frames = translator(source=None, feature_dim=3), np.pad(CLIPS[0], ((0, 2), (0, 0)))[None]
    kept = keras.layers.Masking(-1.0)(frames)
    np.testing.assert_allclose(model(kept), model(frames + 1e-20), atol=1e-6)


@pytest.mark.parametrize("count", [2, 3])
def test_a_list_of_unequal_clips(count):
    model, clips, target = kseq.EncoderDecoder(None, 5, 4), CLIPS[:count], TARGET[:count]
    model.compile()
    model.fit(clips, target, validation_data=(clips, target), verbose=0)
    each = [
        model.log_probability(clip[None], row[None]).numpy()[0]
        for clip, row in zip(clips, target, strict=True)
    ]
    np.testing.assert_allclose(model.log_probability(clips, target), each, 1e-5)
    assert model.evaluate(clips, target, verbose=0)[0] == pytest.approx(
        -sum(each) / np.count_nonzero(target), 1e-5
    )
    with pytest.raises(ValueError, match="same number of features"):
        model.generate([CLIPS[0], CLIPS[1][:, :2]])
