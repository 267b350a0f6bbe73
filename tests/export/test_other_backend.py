import os
import subprocess
import sys

import pytest

CELL = """
import kseq
from keras import ops

class Leaky(kseq.Cell):
    gates = ("a",)

    def step(self, gate, state):
        return (getattr(self, "gain", 1.0) * gate("a", state[0], ops.FUNCTION),)
"""
SCRIPT = """
import importlib, itertools, pathlib, sys
import keras, kseq, numpy as np, pytest

sys.dont_write_bytecode = True
x = np.random.default_rng(0).normal(size=(2, 5, 3))
layers = [keras.layers.GRU(3, return_sequences=True), kseq.LSTM(4, return_sequences=True)]
model = keras.Sequential([keras.Input((None, 3)), *layers, keras.layers.Lambda(lambda y: keras.ops.sin(y))])
kseq.export.to_tflite(model, "m.tflite", streaming=True)
kseq.export.to_c(model, "m.c")
for run in kseq.Stream(model), kseq.export.load("m.tflite"), kseq.export.load("m.c"):
    np.testing.assert_allclose(np.concatenate([run(x[:, :1]), run(x[:, 1:])], 1), model(x), atol=1e-5)
report = kseq.export.to_tflite(model, "m.tflite", True, "int16x8", itertools.repeat(x[0]))
assert report.calibrated_on.startswith("20,000 sequences")

# A class that is edited between two exports, and then one of this script's own.
for function in "tanh", "sigmoid", "softsign":
    source = sys.argv[1].replace("FUNCTION", function)
    if function == "softsign":
        exec(source)
    else:
        pathlib.Path("mine.py").write_text(source)
        importlib.invalidate_caches()
        Leaky = importlib.reload(importlib.import_module("mine")).Leaky
    model = keras.Sequential([keras.Input((None, 3)), kseq.RNN(Leaky(4), name="leaky")])
    kseq.export.to_onnx(model, "m.onnx")
    np.testing.assert_allclose(kseq.export.load("m.onnx")(x), model(x), atol=1e-5)

# Keras's transforms differ on JAX in windows of odd length, at the ends, and on short signals.
sound = keras.Input((None,))
spectrum = keras.ops.stft(sound, 21, 8, 32)
inverses = [keras.ops.istft(spectrum, 21, 8, 32, window=window) for window in ("hann", None)]
run = kseq.export.load(kseq.export.to_onnx(spectral := keras.Model(sound, inverses), "s.onnx").path)
np.testing.assert_allclose(run(x.reshape(2, 15)), spectral(x.reshape(2, 15)), atol=1e-5)

model.layers[0].cell.gain = 0.3  # No saved copy has this.
with pytest.raises(kseq.export.ExportError, match="layer 'leaky'.*get_config"):
    kseq.export.to_onnx(model, "m.onnx")
"""


def test_a_jax_model_streams_and_its_files_are_held_to_the_live_model(tmp_path):
    pytest.importorskip("jax")
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", SCRIPT, CELL], cwd=tmp_path, env=environment, check=True)
