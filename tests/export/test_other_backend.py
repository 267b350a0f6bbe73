import os
import subprocess
import sys

import pytest

SCRIPT = """
import keras, kseq, numpy as np
layers = [keras.layers.GRU(3, return_sequences=True), kseq.LSTM(4, return_sequences=True)]
model, x = keras.Sequential([keras.Input((None, 3)), *layers]), np.random.normal(size=(2, 5, 3))
kseq.export.to_tflite(model, "m.tflite", streaming=True)
for run in kseq.Stream(model), kseq.export.load("m.tflite"):
    np.testing.assert_allclose(np.concatenate([run(x[:, :1]), run(x[:, 1:])], 1), model(x), atol=1e-5)
"""


def test_a_jax_model_streams_and_exports(tmp_path):
    pytest.importorskip("jax")
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, check=True)
