"""Quantization-aware copies: what they compute, what they learn, and what their export keeps."""

import keras
import numpy as np
import pytest
from keras import layers
from quantized import assert_near, build
from support import assert_close, normal

import kseq
from kseq import export
from kseq.convert import QuantizationAware, quantization_aware

pytestmark = pytest.mark.usefixtures("plain_loop")

X = normal(16, 12, 4)


def limits(model):
    cells = [layer for layer in model._flatten_layers() if isinstance(layer, QuantizationAware)]
    return [np.exp(keras.ops.convert_to_numpy(cell.log_limits)) for cell in cells]


def test_every_recurrent_layer_is_wrapped_and_wide_limits_change_nothing(tmp_path):
    stack = kseq.Stacked(
        [kseq.Bidirectional(kseq.GRU(3)), kseq.LSTM(3, trainable_state=True)], return_sequences=True
    )
    model = build(stack, layers.GRU(2), layers.Dense(2))
    aware = quantization_aware(model, limit=50)
    aware.save(tmp_path / "aware.keras")
    assert len(limits(aware)) == 4
    assert_close(keras.saving.load_model(tmp_path / "aware.keras")(X), model(X))
    with pytest.raises(ValueError, match="already"):
        quantization_aware(aware)


def test_training_sees_a_state_of_8_bits():
    aware = quantization_aware(build(kseq.GRU(5, return_sequences=True)), limit=0.5)
    steps = keras.ops.convert_to_numpy(aware(X, training=True)) / 0.5 * 127
    assert_close(steps, np.round(steps))
    assert np.round(np.abs(steps).max()) == 127


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Export needs TensorFlow.")
def test_limits_are_learned_and_become_the_ranges_of_the_file(tmp_path):
    model = build(kseq.LSTM(8, return_sequences=True))
    aware = quantization_aware(model, limit=0.3)
    aware.compile(keras.optimizers.Adam(0.05), "mse")
    losses = aware.fit(X, model(X), epochs=12, verbose=0).history["loss"]
    (learned,) = limits(aware)
    assert losses[-1] < losses[0] and learned[1] > 0.35
    report = export.to_tflite(
        aware, tmp_path / "aware.tflite", streaming=True, quantize="int8", calibration=X
    )
    _, *states = report.signature.inputs.values()
    assert [state.dtype for state in states] == ["int8", "int8"]
    assert_close(np.array([127 * state.scale for state in states]), learned)
    assert_near(export.load(report.path)(X), aware(X), 0.06)
