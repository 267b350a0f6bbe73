"""Quantized C on inputs that go where calibration did not: padding, quiet sound, and very long streams."""

import keras
import numpy as np
import pytest
from export_support import expected, exported, sequential
from keras import layers, ops
from streamed_networks import Op, gru
from support import assert_close, normal

from kseq.export import ExportError, to_c


@pytest.mark.parametrize("value", [-999.0, 1000.1, 0.001])
def test_a_mask_value_that_calibration_lacks_still_masks(value, tmp_path):
    model, x = sequential((None, 3), layers.Masking(value), gru(), layers.Dense(2)), normal(1, 20, 3) / 10
    x[:, ::3] = value
    _, run = exported(model, tmp_path / "m.c", quantize="int8", calibration=normal(20, 30, 3, seed=1) / 10)
    assert_close(run(x), expected(model, x), 0.02)


def log_spectrum(x):
    real, imaginary = ops.stft(x, 128, 64, 128, center=False)
    return ops.log(real * real + imaginary * imaginary + 1e-8)


def test_no_basis_of_a_short_transform_is_rounded(tmp_path):
    model = sequential((None,), Op(log_spectrum))
    tone = (0.5 * np.sin(np.arange(640) * 0.3) + 1e-3 * normal(1, 640)).astype("float32")
    _, run = exported(model, tmp_path / "m.c", quantize="dynamic")
    np.testing.assert_allclose(run(tone), expected(model, tone), atol=0.05)


def test_mel_bands_keep_their_bits_in_quiet_sound(tmp_path):
    mel = layers.MelSpectrogram(256, 128, sampling_rate=8000, num_mel_bins=20, power_to_db=False)
    model = sequential((None,), mel, Op(lambda x: ops.log(ops.transpose(x, (0, 2, 1)) + 1e-6)))
    _, run = exported(model, tmp_path / "m.c", quantize="int8", calibration=0.2 * normal(20, 2560))
    quiet = 0.02 * normal(1, 2560, seed=1)
    found = run(quiet)
    np.testing.assert_allclose(found, expected(model, quiet)[:, : found.shape[1]], atol=0.1)


def positions(x):
    return ops.cast(ops.arange(ops.shape(x)[1]) + 1, "float32")[None, :, None]


def less_running_mean(x):
    return x - ops.cumsum(x, 1) / positions(x)


@pytest.mark.parametrize(
    ("function", "frames"),
    [(less_running_mean, 100), (less_running_mean, 1500), (lambda x: x * (positions(x) % 2), 50)],
)
def test_a_count_that_would_saturate_is_refused(function, frames, tmp_path):
    model = sequential((None, 3), Op(function), layers.Dense(2))
    with pytest.raises(ExportError, match="grows without end"):
        to_c(model, tmp_path / "m.c", quantize="int8", calibration=normal(8, frames, 3) + 3)


def test_tflite_keeps_such_a_count_in_float(tmp_path):
    model, x = sequential((None, 3), Op(less_running_mean), layers.Dense(2)), normal(1, 6000, 3) + 3
    options = {"streaming": True, "quantize": "int8", "calibration": normal(8, 100, 3, seed=1) + 3}
    assert_close(exported(model, tmp_path / "m.tflite", **options)[1](x), expected(model, x), 0.05)


def test_a_model_that_was_called_on_its_own_input(tmp_path):
    inner, x = sequential((None, 3), gru()), normal(2, 5, 3)
    model = keras.Model(inner.inputs[0], layers.Softmax()(inner(inner.inputs[0])))
    assert_close(exported(model, tmp_path / "m.c")[1](x), expected(model, x))
